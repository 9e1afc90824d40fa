"""Texts to feature vectors: what training and serving share. `tokenizer` needs no torch."""

import os
from typing import Literal

Readout = Literal["mean", "first", "middle_and_last", "native", "ngrams"]
"""How a text's token vectors become one: the mean of the last layer's, the first token's, or the
means of the middle and last layers side by side. `native` is the architecture's own classification
head, up to its last layer. `ngrams`, which `build` sets, reads only the tokens' spelling."""

SMALL_ENCODER = "auto-small"
"""The encoder for work that should take minutes on a CPU: a MiniLM for the texts' languages."""


def chosen_threads() -> int:
    """Return the threads that `OMP_NUM_THREADS` asks for, or else the cores that we were given.

    Those are the physical cores, unless the process's affinity or its container's quota is lower.
    """
    from joblib import cpu_count

    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked if asked.isdecimal() else 0) or cpu_count(only_physical_cores=True)
