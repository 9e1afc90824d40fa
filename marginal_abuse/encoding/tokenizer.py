"""From texts to rows of token ids, with no torch and no network.

`Tokenizer` can be stored as text. `read_windows` gives overlapping rows that cover a text of any
length, and training reads the first of them.

A row, or window, is what the encoder reads at once: at most `max_length` tokens. A context, such as
a parent comment, comes before the text in its row, and the two are then `paired`.
"""

import hashlib
import json
import logging
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from marginal_abuse.errors import UserError
from marginal_abuse.files import temporary_folder
from marginal_abuse.text import mend_surrogates

logger = logging.getLogger(__name__)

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
_SENTENCES = (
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
    """

    owner: int
    ids: list[int]
    start: int
    truncated: bool
    context_truncated: bool


@dataclass(frozen=True, eq=False)
class Tokens:
    """Rows of token ids, end to end. Row i is `ids[offsets[i]:offsets[i + 1]]`.

    Attributes:
        truncated: Which texts were cut.
        starts: Where each row's text begins, after its context. Empty if there is no context.
        context_cut: Which contexts were cut.
    """

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    truncated: NDArray[np.bool_]
    starts: NDArray[np.int64]
    context_cut: NDArray[np.bool_]

    @classmethod
    def of(cls, windows: Iterable[Window], paired: bool = False) -> "Tokens":
        """Return the rows of some windows, whose texts follow a context if they are `paired`."""
        ids, marks = array("i"), array("q")  # lists are slower, and take ten times the memory
        for _, row, start, truncated, context_truncated in windows:
            ids.fromlist(row)
            marks.fromlist([len(ids), start, truncated, context_truncated])
        ends, starts, cut, context_cut = np.reshape(marks, (-1, 4)).T
        starts = starts if paired else starts[:0]
        return cls(np.asarray(ids), np.append(0, ends), cut > 0, starts, context_cut > 0)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each row."""
        return np.diff(self.offsets)

    def inputs(
        self, rows: NDArray[np.integer], pad_id: int, multiple: int = 1, max_length: int = 2**62
    ) -> list[NDArray[np.int64]]:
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
    """

    files: Mapping[str, str]
    prefix: list[int]
    suffix: list[int]
    pad_id: int
    separator: list[int] = field(default_factory=list)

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
        for text, ids in zip(_SENTENCES, copy.split(_SENTENCES), strict=True):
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
        content = [vocabulary, self.prefix, self.separator, self.suffix]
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
        self, texts: Sequence[str], max_length: int, contexts: Sequence[str] | None = None
    ) -> Tokens:
        """Return one row of token ids a text, after its context if `contexts` has one for each.

        A text that does not fit in `max_length` tokens loses its end.
        """
        paired = contexts is not None
        if self.room(max_length, paired) < 1:
            raise UserError(f"A max_length of {max_length} tokens leaves no room for the text.")
        return Tokens.of(read_windows(self, texts, contexts, max_length, truncate=True), paired)

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files into a folder."""
        for name, content in self.files.items():
            if Path(name).name != name:
                raise UserError(f"The stored tokenizer has a bad file name, {name!r}.")
            (folder / name).write_bytes(content.encode("latin-1"))

    def __getstate__(self) -> dict[str, Any]:  # worker processes rebuild the backend
        return {name: value for name, value in vars(self).items() if name != "_backend"}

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
    """Yield every text's windows, made as they are read. The first is the row that training reads.

    In that row a long text leaves no room for its context. So the windows that follow go over the
    whole text again, and give the end of the context up to a quarter of their room. A context
    that does not fit loses its beginning: what came last is nearest to the text.

    `contexts` has one string for each text, if there is any. With `truncate`, a text gets only its
    first window.
    """
    room = tokenizer.room(max_length, contexts is not None)
    separator = [] if contexts is None else tokenizer.separator
    endings: Iterable[list[int]] = repeat([], len(texts))
    if contexts is not None:
        endings = (list(deque(tokens, room + 1)) for tokens in _token_streams(tokenizer, contexts))
    streams = _token_streams(tokenizer, texts)
    for owner, (tokens, context) in enumerate(zip(streams, endings, strict=True)):
        opening = list(islice(tokens, room + 1))
        rows: Iterable[list[int]] = [opening[:room]]
        if (long := len(opening) > room) and not truncate:
            kept = min(len(context), room // 4)
            later = slide(chain(opening, tokens), room - kept)
            rows = chain(rows, later if kept else islice(later, 1, None))
        for row in rows:
            excess = max(len(context) + len(row) - room, 0)
            lead = context[excess:] + separator
            ids = tokenizer.wrap(lead + row)
            start = min(len(tokenizer.prefix) + len(lead), len(ids) - 1)
            yield Window(owner, ids, start, long and truncate, excess > 0)


def slide(tokens: Iterator[int], room: int) -> Iterator[list[int]]:
    """Yield windows of `room` tokens that cover all. Each shares a quarter or more with the next.

    The last is moved back so that it is full: a few closing tokens would be judged out of context.
    """
    window = list(islice(tokens, room))
    yield window
    while following := list(islice(tokens, room - room // 4)):
        window = (window + following)[-room:]
        yield window


def _token_streams(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Iterator[int]]:
    """Yield an iterator of token ids for each text. All but huge ones are tokenised in bulk."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        batch = texts[start : start + _TEXTS_AT_ONCE]
        rows = tokenizer.split(["" if len(text) > _PIECE else text for text in batch])
        for text, ids in zip(batch, rows, strict=True):
            yield _in_pieces(tokenizer, text) if len(text) > _PIECE else iter(ids)


def _in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Yield a huge text's tokens, made a piece at a time as they are read."""
    for piece in _PIECES.finditer(text):
        yield from tokenizer.split([piece[0]])[0]


def warn_of_unreadable_texts(tokenizer: Tokenizer, tokens: Tokens, split: str) -> None:
    """Warn if many of a split's texts are empty, or lose their meaning to unknown tokens.

    `tokens` has a row for each text, and `split` is the split's name, for the message.
    """
    starts = tokens.starts if len(tokens.starts) else len(tokenizer.prefix)
    firsts = tokens.offsets[:-1] + starts
    ends = tokens.offsets[1:] - len(tokenizer.suffix)
    sizes = ends - firsts  # the text's tokens, without a context or special tokens
    filled = (sizes == 1) & (tokens.ids[ends - 1] == tokenizer.pad_id)
    empty = sizes <= 0 if tokenizer.prefix or tokenizer.suffix else filled
    places = np.flatnonzero(tokens.ids == tokenizer.unknown_id)
    unknown = np.searchsorted(places, ends) - np.searchsorted(places, firsts)
    mostly = ~empty & (2 * unknown > sizes)
    partly = np.flatnonzero(~empty & ~mostly & (unknown > 0))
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
