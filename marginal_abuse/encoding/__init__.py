"""Texts to feature vectors: what training and serving share. `tokenizer` needs no torch."""

from typing import Literal

Readout = Literal["mean", "first", "middle_and_last", "native"]
"""How a text's token vectors become one: the mean of the last layer's, the first token's, or the
means of the middle and last layers side by side. `native` is the architecture's own classification
head, up to its last layer."""

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
"""The encoder for work that should take minutes on a CPU. It reads English."""
