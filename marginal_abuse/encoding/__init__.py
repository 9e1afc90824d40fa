"""Texts to feature vectors: what training and serving share. `tokenizer` needs no torch."""
