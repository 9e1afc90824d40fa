"""Run an encoder over many rows of tokens: on which device, and how many rows at a time.

Every text that is scored outside training goes through `Batching.run`. Importing this module
loads no torch.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE, Tokens

Backend = Callable[[Sequence[NDArray[np.int64]]], NDArray[np.floating]]
"""One pass of an encoder: from `Tokens.inputs`, each [rows, tokens], to features [rows, width]."""

# For each thread, with an encoder as wide as MiniLM or wider:
_WIDTH = 384
_TOKENS = 384  # in a larger pass, the layers' outputs overflow the processor's cache
_PADDING = 16  # starting another pass costs about as much as this many tokens


def choose_device(name: str) -> str:
    """Return the torch device that a name stands for. `auto` is a GPU if there is one."""
    if name != "auto":
        return "cuda" if name == "gpu" else name  # `gpu` is Lightning's name for it
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def chosen_threads() -> int:
    """Return the threads that `OMP_NUM_THREADS` asks for, or 0, which means every core."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdecimal() else 0


@dataclass(frozen=True)
class Batching:
    """The limits of one pass, so that little time goes on padding. A single row always fits.

    Attributes:
        rows: The most rows.
        tokens: The most tokens, with padding.
        padding: The most tokens of padding.
        multiple: A pass's length is rounded up to a multiple of this.
    """

    rows: int
    tokens: float = math.inf
    padding: float = math.inf
    multiple: int = 1

    @classmethod
    def on(cls, device: str, rows: int, width: int) -> "Batching":
        """Return the limits that suit a device, for an encoder whose features are this wide."""
        if device != "cpu":
            return cls(rows, multiple=CUDA_MULTIPLE if device.startswith("cuda") else 1)
        threads = chosen_threads() or os.cpu_count() or 1
        # A token's memory goes with the width, and its work with the square of the width.
        cheaper = max(_WIDTH / width, 1)
        return cls(rows, _TOKENS * threads * cheaper, _PADDING * threads * cheaper**2)

    def split(self, lengths: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
        """Yield the positions of each pass's rows, longest first so that memory is reused."""
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            longest = lengths[order[: self.rows]]
            padded = longest[0] * np.arange(1, len(longest) + 1)
            fits = (padded <= self.tokens) & (padded - longest.cumsum() <= self.padding)
            rows, order = np.split(order, [max(fits.sum(), 1)])
            yield rows

    def run(
        self, backend: Backend, tokens: Tokens, pad_id: int, max_length: int
    ) -> NDArray[np.floating]:
        """Return the features of one row of tokens or more, in their order, as [rows, width]."""
        features = None
        for rows in self.split(tokens.lengths):
            found = backend(tokens.inputs(rows, pad_id, self.multiple, max_length))
            if features is None:
                features = np.empty((len(tokens.lengths), found.shape[1]), found.dtype)
            features[rows] = found
        assert features is not None
        return features
