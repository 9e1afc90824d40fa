"""From texts to rows of token ids, with no torch and no network.

`Tokenizer` can be stored as text. `read_windows` gives the rows in which a text is read, the same
in training, evaluation and serving: overlapping ones that cover any length, and its sentences.

A row, or window, is what the encoder reads at once: at most `max_length` tokens. A context, such as
a parent comment, comes before the text in its row, and the two are then `paired`.
"""

import hashlib
import json
import logging
import math
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, pairwise, repeat, tee, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from marginal_abuse import normalise
from marginal_abuse.data.annotations import Ints, Mask
from marginal_abuse.errors import UserError
from marginal_abuse.files import temporary_folder
from marginal_abuse.tasks.windows import EMPTY, MANY, PART, WHOLE
from marginal_abuse.text import SENTENCE, mend_surrogates

logger = logging.getLogger(__name__)

Features = NDArray[np.float32]  # what an encoder makes of rows of tokens: [rows, width]

CUDA_MULTIPLE = 16  # CUDA plans its attention once for each length, so batches get few lengths
_NOTABLE_SHARE = 0.05
_PIECE = 2**15  # characters: a tokenizer takes about a hundred times its input's size in memory
_TEXTS_AT_ONCE = 64
_PIECES = re.compile(
    rf"""
    .{{1,{_PIECE}}}\Z  # the rest of the text, if it fits;
    | .{{0,{_PIECE - 2}}}\S(?=[ ])  # or up to the last end of a word, which splits no token;
    | .{{{_PIECE}}}  # or as much as fits
    """,
    re.DOTALL | re.VERBOSE,
)
_SAMPLES = (
    "The moderators removed the comment, and nobody was surprised.",
    "@sam you're WRONG!!! see https://example.org/a?b=12 #politics 🙄",
    "  Ça alors,  très naïve…\nПривет, 你好 ",
)


class Window(NamedTuple):
    """One row for the encoder.

    Attributes:
        owner: The position of its text.
        ids: The row's tokens.
        start: Where the text begins in the row.
        truncated: Whether part of the text goes unread.
        context_truncated: Whether the row lacks part of the context.
        kind: `PART` for one sentence of several, `EMPTY` for no text, `MANY` or else `WHOLE`.
    """

    owner: int
    ids: list[int]
    start: int
    truncated: bool
    context_truncated: bool
    kind: int


@dataclass(frozen=True, eq=False)
class Tokens:
    """Rows of token ids, end to end. Row i is `ids[offsets[i]:offsets[i + 1]]`.

    Attributes:
        owners: The position of each row's text. A text's rows follow each other.
        kinds: Each row's `Window.kind`.
        truncated: Which rows' texts were cut.
        starts: Where each row's text begins, after its context. Empty if there is no context.
        context_cut: Which contexts were cut.
    """

    ids: NDArray[np.int32]
    offsets: Ints
    owners: Ints
    kinds: Ints
    truncated: Mask
    starts: Ints
    context_cut: Mask

    @classmethod
    def of(cls, windows: Iterable[Window], paired: bool = False) -> "Tokens":
        """Return the rows of some windows, whose texts follow a context if they are `paired`."""
        ids, marks = array("i"), array("q")  # lists are slower, and take ten times the memory
        for owner, row, *others in windows:
            ids.fromlist(row)
            marks.fromlist([len(ids), owner, *others])
        ends, owners, starts, cut, context_cut, kinds = np.reshape(marks, (-1, 6)).T
        starts = starts if paired else starts[:0]
        offsets = np.append(0, ends)
        return cls(np.asarray(ids), offsets, owners, kinds, cut > 0, starts, context_cut > 0)

    @cached_property
    def bounds(self) -> Ints:
        """Each text's first row, and then the number of rows."""
        return np.append(0, np.bincount(self.owners).cumsum())

    def rows_of(self, texts: Ints) -> tuple[Ints, Ints]:
        """Return the rows of the texts at these positions, and each row's place among `texts`."""
        counts = self.bounds[texts + 1] - self.bounds[texts]
        places = np.arange(len(texts)).repeat(counts)
        return np.arange(len(places)) + (self.bounds[texts + 1] - counts.cumsum())[places], places

    def distinct(self) -> tuple[Ints, Ints]:
        """Return the rows that repeat no earlier one, and which of those each row equals."""
        rows = (self.ids[start:end].tobytes() for start, end in pairwise(self.offsets.tolist()))
        first: dict[tuple[bytes, int], int] = {}
        keys = zip_longest(rows, self.starts.tolist())
        return np.unique([first.setdefault(k, i) for i, k in enumerate(keys)], return_inverse=True)

    @property
    def is_long(self) -> Mask:
        """Which texts are past the length limit."""
        return np.bincount(self.owners, (self.kinds != PART) * (1 + self.truncated)) > 1

    @cached_property
    def lengths(self) -> Ints:
        """The number of tokens in each row."""
        return np.diff(self.offsets)

    def inputs(
        self, rows: Ints, pad_id: int, multiple: int = 1, max_length: int = 2**62
    ) -> list[Ints]:
        """Return what an encoder takes for the rows at these positions: [ids, attention mask].

        Each is [rows, tokens], and the ids are padded with `pad_id` to the longest row. That length
        is rounded up to a `multiple`, but not past `max_length`. If there is context, a third array
        has the token types: 0 on the context, and 1 from the text on.
        """
        longest = self.lengths[rows].max()
        columns = np.arange(min(longest + -longest % multiple, max_length))
        mask = columns < self.lengths[rows, None]
        ids = np.full(mask.shape, pad_id, dtype=np.int64)
        ids[mask] = self.ids[(self.offsets[rows, None] + columns)[mask]]
        types = [columns >= self.starts[rows, None]] if len(self.starts) else []
        return [part.astype(np.int64) for part in (ids, mask, *types)]


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """All that is needed to tokenise with no network. Its fields are plain values.

    Attributes:
        files: The tokenizer's files by name, their bytes decoded as Latin-1.
        prefix: The special tokens before each text.
        suffix: The special tokens after each text.
        pad_id: The token that fills short rows.
        separator: The tokens between a context and its text.
        normalising: The version of `normalise` that texts go through first, or 0 for none.
        sentences: Whether a text's sentences are each read alone too. An empty text has none, so
            it counts as harmless.
        many: From so many sentences on, a text's whole windows are of the kind `MANY`. 0 is never.
    """

    files: Mapping[str, str]
    prefix: list[int]
    suffix: list[int]
    pad_id: int
    separator: list[int] = field(default_factory=list)
    normalising: int = 0
    sentences: bool = False
    many: int = 0

    @classmethod
    def from_transformers(cls, source: Any) -> "Tokenizer":
        """Return a copy of a Hugging Face tokenizer, once it is known to give the same tokens."""
        with temporary_folder() as folder:
            source.save_pretrained(folder)
            paths = sorted(filter(Path.is_file, folder.iterdir()))
            files = {path.name: path.read_bytes().decode("latin-1") for path in paths}
        if type(source).__name__ in ("BertweetTokenizer", "PhobertTokenizer"):
            files["bpe.codes"] = _restore_merges(source).encode().decode("latin-1")
        bare = source("a", add_special_tokens=False)["input_ids"]
        full = source("a")["input_ids"]
        start = next(i for i in range(len(full)) if full[i : i + len(bare)] == bare)
        copy = cls(files, full[:start], full[start + len(bare) :], source.pad_token_id or 0)
        for text, ids in zip(_SAMPLES, copy.split(_SAMPLES), strict=True):
            if [*copy.prefix, *ids, *copy.suffix] != source(text)["input_ids"]:
                raise UserError(
                    f"{type(source).__name__} gives other tokens after it is saved and loaded, so "
                    f"a checkpoint cannot hold it. Choose another encoder. (The text was {text!r}.)"
                )
        pair = source("a", "a")["input_ids"]
        around = len(copy.prefix) + len(bare)
        between = pair[around : len(pair) - len(bare) - len(copy.suffix)]
        return replace(copy, separator=between or copy.split(["\n"])[0])  # decoders have none

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the tokens, as a key for caches."""
        vocabulary = self.files.get("tokenizer.json", self.files)
        special = self.prefix, self.separator, self.suffix
        content = [vocabulary, *special, self.normalising, self.sentences, self.many]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @cached_property
    def unknown_id(self) -> int | None:
        """The token that stands for any word outside the vocabulary, if there is one."""
        if "tokenizer.json" not in self.files:
            return self._backend.unk_token_id
        model = json.loads(self.files["tokenizer.json"].encode("latin-1"))["model"]
        return model["unk_id"] if "unk_id" in model else model["vocab"].get(model.get("unk_token"))

    def vocabulary(self) -> dict[str, int]:
        """Return each token's id, by the piece of text that it stands for."""
        return self._backend.get_vocab()

    def normalised(self, text: str) -> str:
        """Return the text as the model reads it."""
        if not self.normalising:
            return text
        pieces = _PIECES.findall(mend_surrogates(text))
        return "".join(normalise.normalise(piece, self._lexicon) for piece in pieces)

    def parts(self, text: str) -> list[str]:
        """Return the normalised text, and then any of its sentences that are read alone."""
        text = self.normalised(text)
        sentences = SENTENCE.findall(text) if self.sentences else []
        return [text, *dict.fromkeys(sentences)] if len(sentences) > 1 else [text]

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids in full, with no special tokens. A `[SEP]` in it stays text."""
        texts = list(map(mend_surrogates, texts))
        if "tokenizer.json" not in self.files:
            return [self._backend.encode(text, add_special_tokens=False) for text in texts]
        return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def wrap(self, ids: Sequence[int]) -> list[int]:
        """Return the ids between the special tokens. The result is never empty."""
        return [*self.prefix, *ids, *self.suffix] or [self.pad_id]

    def room(self, max_length: int, paired: bool = False) -> int:
        """Return how many tokens of text and context fit in a row, beside the special ones."""
        separator = len(self.separator) if paired else 0
        return max_length - len(self.prefix) - len(self.suffix) - separator

    def encode(
        self,
        texts: Sequence[str],
        max_length: int,
        contexts: Sequence[str] | None = None,
        truncate: bool = True,
    ) -> Tokens:
        """Return the rows that `read_windows` gives for the same arguments."""
        paired = contexts is not None
        if self.room(max_length, paired) < 1:
            raise UserError(f"A max_length of {max_length} tokens leaves no room for the text.")
        return Tokens.of(read_windows(self, texts, contexts, max_length, truncate), paired)

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files into a folder."""
        for name, content in self.files.items():
            if Path(name).name != name:
                raise UserError(f"The stored tokenizer has a bad file name, {name!r}.")
            (folder / name).write_bytes(content.encode("latin-1"))

    def __getstate__(self) -> dict[str, Any]:  # worker processes rebuild the backend
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _lexicon(self) -> normalise.Lexicon:
        """The whole words in the vocabulary. Tokenizers number the commoner ones first."""
        pieces = sorted(ids := self.vocabulary(), key=ids.__getitem__)
        marked = [piece[1:] for piece in pieces if piece[:1] in "▁Ġ"]
        return normalise.lexicon_of(marked if len(marked) > 100 else pieces)

    @cached_property
    def _backend(self) -> Any:
        """The library's tokenizer. Those with no tokenizer.json, as BERTweet's, are in Python."""
        if stored := self.files.get("tokenizer.json"):
            backend = tokenizers.Tokenizer.from_buffer(stored.encode("latin-1"))
            backend.no_truncation()  # a saved tokenizer keeps the settings of its last call
            backend.no_padding()
            backend.encode_special_tokens = True
            return backend
        from transformers import AutoTokenizer

        with temporary_folder() as folder:
            self.save(folder)
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, split_special_tokens=True, model_max_length=10**30
            )


def read_windows(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    contexts: Sequence[str] | None,
    max_length: int,
    truncate: bool,
) -> Iterator[Window]:
    """Yield every text's windows, made as they are read: its start, the rest, and its sentences.

    In the first, a long text leaves no room for its context. So the windows that follow go over the
    whole text again, and give the end of the context up to a quarter of their room. A context
    that does not fit loses its beginning: what came last is nearest to the text.

    `contexts` has one string for each text, if there is any. With `truncate`, nothing past the
    first window is read.
    """
    room = tokenizer.room(max_length, contexts is not None)
    separator = [] if contexts is None else tokenizer.separator
    endings: Iterable[list[int]] = repeat([], len(texts))
    if contexts is not None:
        before = _token_streams(tokenizer, map(tokenizer.normalised, contexts))
        endings = (list(deque(tokens, room + 1)) for tokens in before)

    def row_of(context: list[int], text: list[int]) -> tuple[list[int], int]:
        """Return the row of a text and as much context as fits, and where the text begins."""
        lead = context[max(len(context) + len(text) - room, 0) :] + separator
        ids = tokenizer.wrap(lead + text)
        return ids, min(len(tokenizer.prefix) + len(lead), len(ids) - 1)

    by_text, flat = tee(map(tokenizer.parts, texts))
    streams = _token_streams(tokenizer, chain.from_iterable(flat))
    for owner, (parts, context) in enumerate(zip(by_text, endings, strict=True)):
        opening = list(islice(tokens := next(streams), room + 1))
        rows: Iterable[list[int]] = [opening[:room]]
        kept = min(len(context), room // 4)
        if (long := len(opening) > room) and not truncate:
            later = slide(chain(opening, tokens), room - kept)
            rows = chain(rows, later if kept else islice(later, 1, None))
        kind = MANY if 0 < tokenizer.many < len(parts) else WHOLE
        if tokenizer.sentences and not (opening or context):
            kind = EMPTY
        for row in rows:
            lacks_context = len(context) + len(row) > room
            yield Window(owner, *row_of(context, row), long and truncate, lacks_context, kind)
        unread = room if long and truncate else math.inf
        for tokens in islice(streams, len(parts) - 1):
            unread -= len(row := list(islice(tokens, room + 1)))
            if 0 < len(row) <= min(room, unread):  # the windows have read a longer one
                ending = context[-min(kept, 3 * len(row)) :]  # so that tiny ones stay cheap
                yield Window(owner, *row_of(ending, row), long and truncate, False, PART)


def slide(tokens: Iterator[int], room: int) -> Iterator[list[int]]:
    """Yield windows of `room` tokens that cover all. Each shares a quarter or more with the next.

    The last is moved back so that it is full: a few closing tokens would be judged out of context.
    """
    window = list(islice(tokens, room))
    yield window
    while following := list(islice(tokens, room - room // 4)):
        window = (window + following)[-room:]
        yield window


def _token_streams(tokenizer: Tokenizer, texts: Iterator[str]) -> Iterator[Iterator[int]]:
    """Yield an iterator of token ids for each text. All but huge ones are tokenised in bulk."""
    while batch := list(islice(texts, _TEXTS_AT_ONCE)):
        rows = tokenizer.split(["" if len(text) > _PIECE else text for text in batch])
        for text, ids in zip(batch, rows, strict=True):
            yield _in_pieces(tokenizer, text) if len(text) > _PIECE else iter(ids)


def _in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Yield a huge text's tokens, made a piece at a time as they are read."""
    for piece in _PIECES.finditer(text):
        yield from tokenizer.split([piece[0]])[0]


def warn_of_unreadable_texts(tokenizer: Tokenizer, tokens: Tokens, split: str) -> None:
    """Warn if many of a split's texts are empty, or lose their meaning to unknown tokens.

    Uncased BERT vocabularies, MiniLM's among them, have no emoji, so two texts that differ only in
    one look alike to them. Each text is judged by its first row in `tokens`. `split` is the
    split's name, for the message.
    """
    openings = tokens.bounds[:-1]
    starts = tokens.starts[openings] if len(tokens.starts) else len(tokenizer.prefix)
    firsts = tokens.offsets[openings] + starts
    ends = tokens.offsets[openings + 1] - len(tokenizer.suffix)
    sizes = ends - firsts  # the text's tokens, without a context or special tokens
    filled = (sizes == 1) & (tokens.ids[ends - 1] == tokenizer.pad_id)
    empty = sizes <= 0 if tokenizer.prefix or tokenizer.suffix else filled
    places = np.flatnonzero(tokens.ids == tokenizer.unknown_id)
    unknown = np.searchsorted(places, ends) - np.searchsorted(places, firsts)
    mostly = ~empty & (2 * unknown > sizes)
    partly = openings[~empty & ~mostly & (unknown > 0)]
    rows = Counter(tokens.ids[slice(*tokens.offsets[i : i + 2])].tobytes() for i in partly)
    alike = sum(n for n in rows.values() if n > 1)
    counts = {
        "are empty": empty.sum(),
        "are mostly unknown tokens": mostly.sum(),
        "hold an unknown token and look the same as another": alike,
    }
    if sum(counts.values()) > _NOTABLE_SHARE * len(sizes):
        faults = " and ".join(f"{n:,} {what}" for what, n in counts.items() if n)
        logger.warning(
            f"Of the {len(sizes):,} {split} texts, {faults}, so the model cannot tell them apart. "
            "Check the text column, or choose an encoder whose tokenizer knows their language and "
            "emoji."
        )


def _restore_merges(source: Any) -> str:
    """Return the merges of BERTweet's kind of tokenizer, as the text of a file that it can read.

    It drops each line's last field as a count, but saves no counts. Read back, it splits every
    word into letters. `source` is mended too, in case it came from such a file.
    """
    lines = Path(source.merges_file).read_text(encoding="utf-8").split("\n")[:-1]
    source.bpe_ranks = {tuple(line.split()[:2]): rank for rank, line in enumerate(lines)}
    source.cache = {}
    return "".join(" ".join([*line.split()[:2], "1\n"]) for line in lines)
