"""Texts' tokens and frozen features, computed once and kept in the cache."""

import logging
import math
from dataclasses import asdict, dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray

from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data.annotations import Input
from marginal_abuse.encoding import SMALL_ENCODER as SMALL_ENCODER
from marginal_abuse.encoding.encoder import Encoder, weights_hash
from marginal_abuse.encoding.pretrained import SCRATCH, length_limit, load_pretrained, make_scratch
from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE, Tokenizer, Tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TextFeatures:
    """What an encoder that is left as it is makes of texts, as float32 [texts, width]."""

    encoder: Encoder
    tokenizer: Tokenizer
    max_length: int

    @classmethod
    def load(
        cls, encoder: str = SMALL_ENCODER, max_length: int = 256, texts: list[str] | None = None
    ) -> "TextFeatures":
        """The features of `--model.frozen`, on a GPU if there is one.

        The encoder `scratch` is untrained, always the same, and knows the words of `texts`.
        """
        with torch.random.fork_rng([]):  # a run's own random numbers must not move
            torch.default_generator.manual_seed(0)
            model, tokenizer = (
                make_scratch(sorted(texts or []), "middle_and_last")
                if encoder == SCRATCH
                else load_pretrained(encoder, "middle_and_last")
            )
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        return cls(model, tokenizer, min(max_length, length_limit(model) or max_length))

    def cached(self, inputs: list[Input]) -> NDArray[np.float32]:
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

    @torch.inference_mode()
    def computed(self, inputs: list[Input]) -> NDArray[np.float32]:
        """The features without the cache, for texts that are seen only once."""
        features = np.empty((len(inputs), self.encoder.width), dtype=np.float32)
        if not inputs:
            return features
        tokens = _encode(self.tokenizer, inputs, self.max_length)
        device = next(self.encoder.eval().parameters()).device
        multiple = CUDA_MULTIPLE if device.type == "cuda" else 1
        order = np.argsort(-tokens.lengths, kind="stable")
        for rows in np.array_split(order, math.ceil(len(order) / 32)):
            arrays = tokens.inputs(rows, self.tokenizer.pad_id, multiple, self.max_length)
            features[rows] = self.encoder(*(torch.from_numpy(a).to(device) for a in arrays)).cpu()
        return features


def cached_tokens(tokenizer: Tokenizer, inputs: list[Input], max_length: int) -> Tokens:
    names = [field.name for field in fields(Tokens)]
    key = [names, tokenizer.fingerprint, max_length, [*map("\0".join, inputs)]]
    arrays, _ = cached_arrays(
        "tokens", names, key, lambda: asdict(_encode(tokenizer, inputs, max_length))
    )
    return Tokens(**arrays)


def _encode(tokenizer: Tokenizer, inputs: list[Input], max_length: int) -> Tokens:
    texts, *contexts = zip(*inputs, strict=True)
    return tokenizer.encode(texts, max_length, *contexts)
