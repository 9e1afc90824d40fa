"""Texts' tokens and frozen features, computed once and kept in the cache."""

import logging
from dataclasses import asdict, dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray

from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data.annotations import Input
from marginal_abuse.encoding import SMALL_ENCODER as SMALL_ENCODER
from marginal_abuse.encoding.batching import Batching, choose_device
from marginal_abuse.encoding.encoder import Encoder, weights_hash
from marginal_abuse.encoding.pretrained import SCRATCH, length_limit, load_pretrained, make_scratch
from marginal_abuse.encoding.tokenizer import Tokenizer, Tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TextFeatures:
    """What an encoder that is left as it is makes of texts, as float32 [texts, width]."""

    encoder: Encoder
    tokenizer: Tokenizer
    max_length: int

    @classmethod
    def load(
        cls,
        encoder: str = SMALL_ENCODER,
        max_length: int = 256,
        texts: list[str] | None = None,
        device: str = "auto",
    ) -> "TextFeatures":
        """Return the encoder as `--model.frozen` reads it, by default on a GPU if there is one.

        The encoder `scratch` is untrained, always the same, and knows the words of `texts`.
        """
        with torch.random.fork_rng([]):  # a run's own random numbers must not move
            torch.default_generator.manual_seed(0)
            model, tokenizer = (
                make_scratch(sorted(texts or []), "middle_and_last")
                if encoder == SCRATCH
                else load_pretrained(encoder, "middle_and_last")
            )
        model.to(choose_device(device))
        return cls(model, tokenizer, min(max_length, length_limit(model) or max_length))

    def cached(self, inputs: list[Input]) -> NDArray[np.float32]:
        """Return the features, from the cache if these texts have been encoded before."""
        distinct = sorted(set(inputs))  # so that every split and fold of some data shares one file

        def compute() -> Arrays:
            logger.info("Computing the features of %s texts, once.", f"{len(distinct):,}")
            return {"features": self.computed(distinct)}

        model = [weights_hash(self.encoder), self.encoder.config_json, self.encoder.readout]
        key = [model, self.tokenizer.fingerprint, self.max_length, [*map("\0".join, distinct)]]
        place = {text: row for row, text in enumerate(distinct)}
        arrays, reused = cached_arrays("features", ["features"], key, compute)
        if reused:
            logger.info("Reusing cached features.")
        return arrays["features"][[place[text] for text in inputs]]

    def computed(self, inputs: list[Input]) -> NDArray[np.float32]:
        """Return the features without the cache, for texts that are seen only once."""
        encoder = self.encoder.eval()
        if not inputs:
            return np.empty((0, encoder.width), dtype=np.float32)
        tokens = _encode(self.tokenizer, inputs, self.max_length)
        batching = Batching.on(str(encoder.model.device), 32, encoder.width)
        features = batching.run(encoder.features, tokens, self.tokenizer.pad_id, self.max_length)
        return features.astype(np.float32, copy=False)


def cached_tokens(tokenizer: Tokenizer, inputs: list[Input], max_length: int) -> Tokens:
    """Return one row of tokens for each input, from the cache if possible."""
    names = [field.name for field in fields(Tokens)]
    key = [names, tokenizer.fingerprint, max_length, [*map("\0".join, inputs)]]
    arrays, _ = cached_arrays(
        "tokens", names, key, lambda: asdict(_encode(tokenizer, inputs, max_length))
    )
    return Tokens(**arrays)


def _encode(tokenizer: Tokenizer, inputs: list[Input], max_length: int) -> Tokens:
    texts, *contexts = zip(*inputs, strict=True)
    return tokenizer.encode(texts, max_length, *contexts)
