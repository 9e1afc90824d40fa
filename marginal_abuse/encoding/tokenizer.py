"""From texts to rows of token ids, with no torch and no network.

`Tokenizer` can be stored as text. It gives a row for each text, as training reads them, and
`read_windows` gives overlapping rows that cover a text of any length.
"""

import hashlib
import json
import logging
import re
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from marginal_abuse.errors import UserError
from marginal_abuse.text import mend_surrogates

logger = logging.getLogger(__name__)

CUDA_MULTIPLE = 16  # CUDA plans its attention once for each length, so batches get few lengths
_CHUNK = 4096  # texts at a time: the library's result objects are large
_NOTABLE_SHARE = 0.05
_PIECE = 2**15  # characters: a tokenizer takes about a hundred times its input's size in memory
_TEXTS_AT_ONCE = 64
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)
_SENTENCES = (
    "The moderators removed the comment, and nobody was surprised.",
    "@sam you're WRONG!!! see https://example.org/a?b=12 #politics 🙄",
    "  Ça alors,  très naïve…\nПривет, 你好 ",
)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Rows of token ids, end to end. Row i is `ids[offsets[i]:offsets[i + 1]]`.

    Attributes:
        truncated: Which texts were cut.
        starts: Where each row's text begins, after its context. Empty if there is no context.
        context_cut: Which contexts were cut. Empty if there is no context.
    """

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    truncated: NDArray[np.bool_]
    starts: NDArray[np.int64]
    context_cut: NDArray[np.bool_]

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Sequence[int] | NDArray[np.int32]],
        truncated: Sequence[bool],
        starts: Sequence[int] = (),
        context_cut: Sequence[bool] = (),
    ) -> "Tokens":
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        ids = np.concatenate([[], *rows], dtype=np.int32, casting="unsafe")
        cut, shortened = np.array(truncated, dtype=bool), np.array(context_cut, dtype=bool)
        return cls(ids, offsets, cut, np.array(starts, dtype=np.int64), shortened)

    def segments(self, rows: NDArray[np.integer], length: int) -> NDArray[np.int64] | None:
        """Return padded rows' token types, if there is context: 0 on it, 1 from the text on."""
        if not len(self.starts):
            return None
        return (np.arange(length) >= self.starts[rows, None]).astype(np.int64)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def pad(
        self, rows: NDArray[np.integer], pad_id: int, multiple: int = 1, max_length: int = 2**62
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return some rows' ids and their attention mask, padded to the longest row.

        That length is rounded up to a `multiple`, but not past `max_length`.
        """
        longest = self.lengths[rows].max()
        columns = np.arange(max(longest, min(longest + -longest % multiple, max_length)))
        mask = columns < self.lengths[rows, None]
        ids = np.full(mask.shape, pad_id, dtype=np.int64)
        ids[mask] = self.ids[(self.offsets[rows, None] + columns)[mask]]
        return ids, mask.astype(np.int64)

    def inputs(self, rows: NDArray[np.integer], *padding: int) -> list[NDArray[np.int64]]:
        """Return what an encoder takes: the arrays of `pad`, and any `segments`."""
        ids, mask = self.pad(rows, *padding)
        segments = self.segments(rows, ids.shape[1])
        return [ids, mask] if segments is None else [ids, mask, segments]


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
        with tempfile.TemporaryDirectory() as folder:
            source.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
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
        pair, around = source("a", "a")["input_ids"], len(copy.prefix) + len(bare)
        between = pair[around : len(pair) - len(bare) - len(copy.suffix)]
        return replace(copy, separator=between or copy.split(["\n"])[0])  # decoders have none

    @cached_property
    def fingerprint(self) -> str:
        content = [self.files.get("tokenizer.json", self.files), self.prefix, self.suffix]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @cached_property
    def unknown_id(self) -> int | None:
        """The token that stands for any word outside the vocabulary, if there is one."""
        if "tokenizer.json" not in self.files:
            return self._python_tokenizer().unk_token_id
        model = json.loads(self.files["tokenizer.json"].encode("latin-1"))["model"]
        return model["unk_id"] if "unk_id" in model else model["vocab"].get(model.get("unk_token"))

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids in full, with no special tokens. A `[SEP]` in it stays text."""
        return self._split(list(texts))

    def wrap(self, ids: Sequence[int]) -> list[int]:
        """Return the ids between the special tokens. The result is never empty."""
        return [*self.prefix, *ids, *self.suffix] or [self.pad_id]

    def pair(
        self, context: Sequence[int], ids: Sequence[int], max_length: int
    ) -> tuple[list[int], int]:
        """Return a row of a context and a text that fits the `room`, and where the text starts.

        The context gives way, and loses its beginning: what came last is nearest to the text.
        """
        excess = len(context) + len(ids) - self.room(max_length, paired=True)
        before = [*context[max(excess, 0) :], *self.separator]
        row = self.wrap([*before, *ids])
        return row, min(len(self.prefix) + len(before), len(row) - 1)

    def room(self, max_length: int, paired: bool = False) -> int:
        """Return how many of a text's own tokens fit in a row."""
        separator = len(self.separator) if paired else 0
        return max_length - len(self.prefix) - len(self.suffix) - separator

    def encode(
        self, texts: Sequence[str], max_length: int, contexts: Sequence[str] | None = None
    ) -> Tokens:
        """Return one row a text, after any context. Longer texts lose their end."""
        if (room := self.room(max_length, contexts is not None)) < 1:
            raise UserError(f"A max_length of {max_length} tokens leaves no room for the text.")
        rows, cut, starts, context_cut = [], [], [], []
        for at in range(0, len(texts), _CHUNK):
            befores = [] if contexts is None else self.split(contexts[at : at + _CHUNK])
            for position, ids in enumerate(self.split(texts[at : at + _CHUNK])):
                cut.append(len(ids) > room)
                kept = ids[:room]
                if contexts is not None:
                    row, start = self.pair(befores[position], kept, max_length)
                    starts.append(start)
                    context_cut.append(len(befores[position]) + len(kept) > room)
                else:
                    row = self.wrap(kept)
                rows.append(np.array(row, dtype=np.int32))  # a list takes ten times the memory
        return Tokens.from_rows(rows, cut, starts, context_cut)

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files into a folder."""
        for name, content in self.files.items():
            if Path(name).name != name:
                raise UserError(f"The stored tokenizer has a bad file name, {name!r}.")
            (folder / name).write_bytes(content.encode("latin-1"))

    def __getstate__(self) -> dict[str, Any]:  # worker processes rebuild the backend
        return {name: value for name, value in vars(self).items() if name != "_split"}

    @cached_property
    def _split(self) -> Callable[[list[str]], list[list[int]]]:
        if "tokenizer.json" not in self.files:
            slow = self._python_tokenizer()
            return lambda texts: [slow.encode(text, add_special_tokens=False) for text in texts]
        backend = tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"].encode("latin-1"))
        backend.no_truncation()  # a saved tokenizer keeps the settings of its last call
        backend.no_padding()
        backend.encode_special_tokens = True
        return lambda texts: [
            row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _python_tokenizer(self) -> Any:
        """Return one of the few tokenizers, such as BERTweet's, that are written in Python."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, split_special_tokens=True, model_max_length=10**30
            )


class Window(NamedTuple):
    """One row for the encoder.

    Attributes:
        owner: The position of its text.
        ids: The row's tokens.
        start: Where the text begins in the row, if it follows a context.
        truncated: Whether part of the text goes unread.
        context_truncated: Whether the row lacks part of the context.
    """

    owner: int
    ids: list[int]
    start: int
    truncated: bool
    context_truncated: bool


def read_windows(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    contexts: Sequence[str] | None,
    max_length: int,
    truncate: bool,
) -> Iterator[Window]:
    """Yield every text's windows, made as they are read. The first is the row that training reads.

    In that row a long text leaves no room for its context. So the windows that follow go over the
    whole text again, and give the end of the context up to a quarter of their room.
    """
    room = tokenizer.room(max_length, contexts is not None)
    befores = repeat(iter(()), len(texts)) if contexts is None else _token_runs(tokenizer, contexts)
    for owner, (runs, before) in enumerate(
        zip(_token_runs(tokenizer, texts), befores, strict=True)
    ):
        context = [*deque(chain.from_iterable(before), maxlen=room + 1)]
        opening: list[int] = []
        while len(opening) <= room and (run := next(runs, None)) is not None:
            opening += run
        rows: Iterable[list[int]] = [opening[:room]]
        if (long := len(opening) > room) and not truncate:
            kept = min(len(context), room // 4)
            later = slide(chain([opening], runs), room - kept)
            rows = chain(rows, later if kept else islice(later, 1, None))
        for row in rows:
            ids, start = (
                (tokenizer.wrap(row), 0)
                if contexts is None
                else tokenizer.pair(context, row, max_length)
            )
            yield Window(owner, ids, start, long and truncate, len(context) + len(row) > room)


def _token_runs(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Iterator[list[int]]]:
    """Yield each text's tokens, in one run or more. A huge text is tokenised as it is read."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        pieces = [_pieces(text) for text in texts[start : start + _TEXTS_AT_ONCE]]
        firsts = tokenizer.split([next(text) for text in pieces])
        for first, rest in zip(firsts, pieces, strict=True):
            yield chain([first], (tokenizer.split([piece])[0] for piece in rest))


def slide(runs: Iterable[list[int]], room: int) -> Iterator[list[int]]:
    """Yield windows over runs of tokens end to end. Each shares a quarter or more with the next.

    The last is moved back so that it is full: a few closing tokens would be judged out of context.
    """
    stride = room - room // 4
    held: list[int] = []
    start = 0
    for run in runs:
        held += run
        while start + room < len(held):
            yield held[start : start + room]
            start += stride
        done = max(len(held) - room, 0)
        held, start = held[done:], start - done
    yield held


def _pieces(text: str) -> Iterator[str]:
    """Yield one piece or more. A cut falls before a space if it can, which splits no token."""
    start = 0
    while len(text) - start > _PIECE:
        words = _LAST_WORD_END.match(text, start, start + _PIECE)
        end = words.end() if words else start + _PIECE
        yield mend_surrogates(text[start:end])
        start = end
    yield mend_surrogates(text[start:])


def warn_of_unreadable_texts(tokenizer: Tokenizer, tokens: Tokens, split: str) -> None:
    """Warn if many of a split's texts are empty, or lose their meaning to unknown tokens."""
    starts = tokens.starts if len(tokens.starts) else len(tokenizer.prefix)
    firsts, ends = tokens.offsets[:-1] + starts, tokens.offsets[1:] - len(tokenizer.suffix)
    own = ends - firsts  # the text's tokens, without a context or special tokens
    filled = (own == 1) & (tokens.ids[ends - 1] == tokenizer.pad_id)
    empty = own <= 0 if tokenizer.prefix or tokenizer.suffix else filled
    found = np.flatnonzero(tokens.ids == tokenizer.unknown_id)
    unknown = np.searchsorted(found, ends) - np.searchsorted(found, firsts)
    mostly = ~empty & (2 * unknown > own)
    partly = np.flatnonzero(~empty & ~mostly & (unknown > 0))
    rows = Counter(tokens.ids[slice(*tokens.offsets[i : i + 2])].tobytes() for i in partly)
    alike = sum(n for n in rows.values() if n > 1)
    counts = {
        "are empty": int(empty.sum()),
        "are mostly unknown tokens": int(mostly.sum()),
        "hold an unknown token and look the same as another": alike,
    }
    if sum(counts.values()) > _NOTABLE_SHARE * len(own):
        logger.warning(
            "Of the %s %s texts, %s, so the model cannot tell them apart. Check the text column, "
            "or choose an encoder whose tokenizer knows their language and emoji.",
            f"{len(own):,}",
            split,
            " and ".join(f"{n:,} {what}" for what, n in counts.items() if n),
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
