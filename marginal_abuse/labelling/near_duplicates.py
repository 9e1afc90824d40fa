"""Tell which texts nearly repeat others, in any script and with no model."""

import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer

from marginal_abuse.data.annotations import Input

SIMILAR = 0.8  # the cosine between two texts' sets of four characters in a row
_MOST_CHARACTERS = 2000  # more than a model reads; whole books would all look alike
_BLOCK = 10_000  # known texts compared at a time
_NOISE = re.compile(rf"https?://\S+|@\w+|[{re.escape(string.punctuation)}]")


class Known:
    """Texts that are labelled or chosen already. With context, both parts must be alike."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._blocks = [_grams(inputs[k : k + _BLOCK]) for k in range(0, len(inputs), _BLOCK)]

    def admit(self, inputs: Sequence[Input], most: int) -> list[int]:
        """Add the first few that are unlike the known texts and each other. Return their places."""
        grams, barred = _grams(inputs), np.zeros(len(inputs), dtype=bool)
        for block in self._blocks:
            barred[_alike(grams, block)[0]] = True
        rows, others = _alike(grams, grams)
        admitted: list[int] = []
        for place in range(len(inputs)):
            if len(admitted) < most and not barred[place]:
                admitted.append(place)
                barred[others[rows == place]] = True
        if admitted:
            self._blocks.append([part[admitted] for part in grams])
        return admitted


def _grams(inputs: Sequence[Input]) -> list[Any]:
    """A sparse matrix for the texts, and one for the contexts. Each row has length 1."""
    hasher = HashingVectorizer(
        analyzer="char",
        ngram_range=(4, 4),
        preprocessor=_plain,
        binary=True,
        alternate_sign=False,
        dtype=np.float32,
    )
    return [sparse.csr_array(hasher.transform(part)) for part in zip(*inputs, strict=True)]


def _plain(text: str) -> str:
    """Without case, links, handles or punctuation, and padded so that any text has a 4-gram."""
    text = text[:_MOST_CHARACTERS].casefold()
    return f"\0\0{' '.join(_NOISE.sub(' ', text).split() or text.split())}\0\0"


def _alike(ours: list[Any], theirs: list[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The pairs of rows that are near-duplicates."""
    alike = ours[0] @ theirs[0].T >= SIMILAR
    if len(ours) > 1 and alike.nnz:
        alike = alike.multiply(ours[1] @ theirs[1].T >= SIMILAR)
    return alike.nonzero()
