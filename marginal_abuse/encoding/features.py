"""Run an encoder over many texts: on which device, how many at a time, and with a cache.

Every text that is encoded outside a Trainer, by a `Scorer` or by `TextFeatures`, goes through
`Batching.run`, on the device from `choose_device`. Importing this module loads no torch.

A text's features are the encoder's vector for it, and `width` is that vector's length. A row is one
window's token ids, and a pass is one call of the encoder on some rows. An `Input` is (text,) or
(text, context).
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse import normalise
from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data.annotations import Input, Ints
from marginal_abuse.encoding import SCRATCH, SMALL_ENCODER, chosen_threads
from marginal_abuse.encoding.languages import choose_encoder
from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE, Features, Tokenizer, Tokens

if TYPE_CHECKING:
    from marginal_abuse.encoding.encoder import Encoder

logger = logging.getLogger(__name__)

Backend = Callable[[Sequence[Ints]], NDArray[np.floating]]
"""One pass of an encoder: from `Tokens.inputs`, each [rows, tokens], to features [rows, width]."""

# For each thread, with an encoder as wide as MiniLM or wider:
_WIDTH = 384
_TOKENS = 384  # in a larger pass, the layers' outputs overflow the processor's cache
_PADDING = 16  # starting another pass costs about as much as this many tokens
_GPU_TOKENS = 16_384  # enough to fill a GPU, and meant to take a large encoder only a few GiB


def choose_device(name: str) -> str:
    """Return the torch device that a name stands for. `auto` is a GPU if there is one."""
    if name != "auto":
        return "cuda" if name == "gpu" else name  # `gpu` is Lightning's name for it
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def has_bf16(device: str) -> bool:
    """Return whether a device is a GPU, and all that torch sees compute bf16 without emulation."""
    from torch import cuda

    cards = map(cuda.get_device_capability, range(cuda.device_count()))
    return "cuda" in device and min(cards, default=()) >= (8, 0)


@dataclass(frozen=True)
class Batching:
    """One pass's precision, and limits that waste little on padding. A single row always fits.

    Attributes:
        rows: The most rows.
        tokens: The most tokens, with padding.
        padding: The most tokens of padding.
        multiple: A pass's length is rounded up to a multiple of this.
        bf16: Whether the passes run under CUDA's autocast to bf16.
    """

    rows: int
    tokens: float = math.inf
    padding: float = math.inf
    multiple: int = 1
    bf16: bool = False

    @classmethod
    def on(cls, device: str, rows: int | None, width: int, float32: bool = False) -> "Batching":
        """Return the limits that suit a device, for features this wide.

        `rows` is the most rows, if any is given. A GPU that has bf16 uses it, unless `float32`.
        """
        if device != "cpu":
            bf16 = has_bf16(device) and not float32
            return cls(rows or 1024, _GPU_TOKENS, multiple=CUDA_MULTIPLE, bf16=bf16)
        threads = chosen_threads()
        # A token's memory goes with the width, and its work with the square of the width.
        cheaper = max(_WIDTH / width, 1)
        return cls(rows or 32, _TOKENS * threads * cheaper, _PADDING * threads * cheaper**2)

    def split(self, lengths: Ints) -> Iterator[Ints]:
        """Yield, for each pass, its rows' positions in `lengths`, which counts each row's tokens.

        The longest come first, so that memory is reused.
        """
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            longest = lengths[order[: self.rows]]
            # As rounded up, so that a GPU meets few shapes: it plans its attention for each.
            length = longest[0] + -longest[0] % self.multiple
            padded = length * np.arange(1, len(longest) + 1)
            fits = (padded <= self.tokens) & (padded - longest.cumsum() <= self.padding)
            rows, order = np.split(order, [max(fits.sum(), 1)])
            yield rows

    def run(self, backend: Backend, tokens: Tokens, pad_id: int, max_length: int) -> NDArray[Any]:
        """Return the features [rows, width] of all the rows of `tokens`, in their order.

        There must be a row. `backend` runs each pass, whose rows are padded with `pad_id`, never
        past `max_length` tokens. Equal rows are encoded once.
        """
        if self.bf16:
            import torch

            backend = torch.autocast("cuda", torch.bfloat16)(backend)  # readouts stay in float32
        distinct, places = tokens.distinct()
        features = None
        for rows in self.split(tokens.lengths[distinct]):
            output = backend(tokens.inputs(distinct[rows], pad_id, self.multiple, max_length))
            if features is None:
                features = np.empty((len(distinct), output.shape[1]), output.dtype)
            features[rows] = output
        assert features is not None
        return features[places]


@dataclass(frozen=True, eq=False)
class TextFeatures:
    """A fixed encoder with its tokenizer, which turns texts into float32 features.

    With `truncate` it reads only the first `max_length` tokens of each text. A GPU that has bf16
    computes in that, unless `float32` is set.
    """

    encoder: "Encoder"
    tokenizer: Tokenizer
    max_length: int
    float32: bool = False
    truncate: bool = True

    @classmethod
    def load(
        cls,
        encoder: str = SMALL_ENCODER,
        max_length: int = 256,
        texts: Sequence[str] = (),
        device: str = "auto",
        float32: bool = False,
    ) -> "TextFeatures":
        """Return the `TextFeatures` of a Hugging Face name or folder, by default on any GPU.

        As with `--model.frozen`, the features are the means of the middle and last layers, side by
        side. The encoder `scratch` is untrained, always the same, and knows the words of `texts`.
        The default is chosen for their languages. Each text is normalised, and has one window.
        """
        import torch

        from marginal_abuse.encoding.encoder import length_limit, load_pretrained, make_scratch

        with torch.random.fork_rng([]):  # a run's own random numbers must not move
            torch.default_generator.manual_seed(0)
            model, tokenizer = (
                make_scratch(sorted(texts), "middle_and_last")
                if encoder == SCRATCH
                else load_pretrained(choose_encoder(encoder, texts), "middle_and_last")
            )
        model.to(choose_device(device))
        tokenizer = replace(tokenizer, normalising=normalise.VERSION)
        return cls(model, tokenizer, length_limit(model, max_length), float32)

    def cached(self, inputs: list[Input]) -> Features:
        """Return features [windows, width], from the cache if these texts were encoded before."""
        by_input = self.by_input(inputs)
        return np.concatenate([by_input[each] for each in inputs])

    def by_input(self, inputs: list[Input]) -> dict[Input, Features]:
        """Return what `cached` does, for each input apart."""
        from marginal_abuse.encoding.encoder import weights_hash

        distinct = sorted(set(inputs))  # so that every split and fold of some data shares one file

        def compute() -> Arrays:
            logger.info(f"Computing the features of {len(distinct):,} texts, once.")
            tokens = _encode(self.tokenizer, distinct, self.max_length, self.truncate)
            return {"features": self._of_tokens(tokens), "bounds": tokens.bounds}

        model = weights_hash(self.encoder), self.encoder.config_json, self.encoder.readout
        key = [model, self.tokenizer.fingerprint, self.max_length, self.truncate, distinct]
        if has_bf16(str(self.encoder.model.device)) and not self.float32:
            key.append("bf16")
        arrays, reused = cached_arrays("features", ["features", "bounds"], key, compute)
        if reused:
            logger.info("Reusing cached features.")
        return dict(zip(distinct, np.split(arrays["features"], arrays["bounds"][1:]), strict=False))

    def computed(self, inputs: list[Input]) -> Features:
        """Return features [windows, width] without the cache, for texts that are seen only once."""
        if not inputs:
            return np.empty((0, self.encoder.width), dtype=np.float32)
        return self._of_tokens(_encode(self.tokenizer, inputs, self.max_length, self.truncate))

    def _of_tokens(self, tokens: Tokens) -> Features:
        encoder = self.encoder.eval()
        batching = Batching.on(str(encoder.model.device), None, encoder.width, self.float32)
        return batching.run(encoder.features, tokens, self.tokenizer.pad_id, self.max_length)


def cached_tokens(
    tokenizer: Tokenizer, inputs: list[Input], max_length: int, truncate: bool = True
) -> Tokens:
    """Return the inputs' rows of tokens, from the cache if possible."""
    names = [field.name for field in fields(Tokens)]
    key = tokenizer.fingerprint, max_length, truncate, inputs
    arrays, _ = cached_arrays(
        "tokens", names, key, lambda: vars(_encode(tokenizer, inputs, max_length, truncate))
    )
    return Tokens(**arrays)


def _encode(tokenizer: Tokenizer, inputs: list[Input], max_length: int, truncate: bool) -> Tokens:
    """Return the rows of tokens of the inputs, each a text and any context."""
    texts, *contexts = zip(*inputs, strict=True)
    return tokenizer.encode(texts, max_length, contexts[0] if contexts else None, truncate)
