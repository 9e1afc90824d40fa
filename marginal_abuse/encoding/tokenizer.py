"""A tokenizer that can be stored as text, and the ragged token arrays that it makes."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from marginal_abuse.errors import UserError

_CHUNK = 4096  # texts at a time: the library's result objects are large


@dataclass(frozen=True, eq=False)
class Tokens:
    """Rows of token ids, end to end. Row i is `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    truncated: NDArray[np.bool_]

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]], truncated: Sequence[bool]) -> "Tokens":
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        ids = np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1])
        return cls(ids, offsets, np.array(truncated, dtype=bool))

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def pad(
        self, rows: NDArray[np.integer], pad_id: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Some rows' ids, padded to the longest, and their attention mask."""
        columns = np.arange(self.lengths[rows].max())
        mask = columns < self.lengths[rows, None]
        ids = np.full(mask.shape, pad_id, dtype=np.int64)
        ids[mask] = self.ids[(self.offsets[rows, None] + columns)[mask]]
        return ids, mask.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """All that is needed to tokenise with no network. Its fields are plain values.

    Attributes:
        files: The tokenizer's files by name, their bytes decoded as Latin-1.
        prefix: The special tokens before each text.
        suffix: The special tokens after each text.
        pad_id: The token that fills short rows.
    """

    files: Mapping[str, str]
    prefix: list[int]
    suffix: list[int]
    pad_id: int

    @classmethod
    def from_transformers(cls, source: Any) -> "Tokenizer":
        """Take over a Hugging Face tokenizer."""
        with tempfile.TemporaryDirectory() as folder:
            source.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
            files = {path.name: path.read_bytes().decode("latin-1") for path in paths}
        bare = source("a", add_special_tokens=False)["input_ids"]
        full = source("a")["input_ids"]
        start = next(i for i in range(len(full)) if full[i : i + len(bare)] == bare)
        return cls(files, full[:start], full[start + len(bare) :], source.pad_token_id or 0)

    @cached_property
    def fingerprint(self) -> str:
        content = [self.files.get("tokenizer.json", self.files), self.prefix, self.suffix]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids in full, without special tokens. A `[SEP]` in a text stays text."""
        return self._split(list(texts))

    def wrap(self, ids: Sequence[int]) -> list[int]:
        """Add the special tokens. The result is never empty."""
        return [*self.prefix, *ids, *self.suffix] or [self.pad_id]

    def room(self, max_length: int) -> int:
        """How many of a text's own tokens fit in a row."""
        return max_length - len(self.prefix) - len(self.suffix)

    def encode(self, texts: Sequence[str], max_length: int) -> Tokens:
        """One row a text. Longer texts lose their end, and are marked."""
        room = self.room(max_length)
        chunks = []
        for start in range(0, max(len(texts), 1), _CHUNK):
            rows = self.split(texts[start : start + _CHUNK])
            wrapped = [self.wrap(row[:room]) for row in rows]
            chunks.append(Tokens.from_rows(wrapped, [len(row) > room for row in rows]))
        return Tokens(
            np.concatenate([chunk.ids for chunk in chunks]),
            np.cumsum(np.concatenate([[0], *(chunk.lengths for chunk in chunks)])),
            np.concatenate([chunk.truncated for chunk in chunks]),
        )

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
        """Rebuild one of the few tokenizers, such as BERTweet's, that are written in Python."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                if Path(name).name != name:
                    raise UserError(f"The stored tokenizer has a bad file name, {name!r}.")
                Path(folder, name).write_bytes(content.encode("latin-1"))
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, split_special_tokens=True, model_max_length=10**30
            )
