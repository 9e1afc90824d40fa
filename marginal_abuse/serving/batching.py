"""Group rows of tokens into passes of the encoder, so that little time goes on padding."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE
from marginal_abuse.serving.backends import chosen_threads

# For each thread, with an encoder as wide as MiniLM or wider:
_WIDTH = 384
_TOKENS = 384  # in a larger pass, the layers' outputs overflow the processor's cache
_PADDING = 16  # starting another pass costs about as much as this many tokens


@dataclass(frozen=True)
class Batching:
    """The limits of one pass. A single row always fits.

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
        """The limits that suit a device, for an encoder whose features are this wide."""
        if device != "cpu":
            return cls(rows, multiple=CUDA_MULTIPLE if device.startswith("cuda") else 1)
        threads = chosen_threads() or os.cpu_count() or 1
        # A token's memory goes with the width, and its work with the square of the width.
        cheaper = max(_WIDTH / width, 1)
        return cls(rows, _TOKENS * threads * cheaper, _PADDING * threads * cheaper**2)

    def split(self, lengths: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
        """The positions of each pass's rows. The longest come first, so that memory is reused."""
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            own = lengths[order[: self.rows]]
            padded = own[0] * np.arange(1, len(own) + 1)
            fits = (padded <= self.tokens) & (padded - own.cumsum() <= self.padding)
            rows, order = np.split(order, [max(fits.sum(), 1)])
            yield rows
