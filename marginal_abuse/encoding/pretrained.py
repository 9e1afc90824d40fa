"""Get an encoder and its tokenizer from the hub, from a folder, or untrained."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tokenizers
import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.logging import set_tqdm_hook

from marginal_abuse.encoding.encoder import Encoder, Readout, model_class
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, listed, silenced

logger = logging.getLogger(__name__)

SCRATCH = "scratch"


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings, and draw its progress bars on a terminal only."""
    # To tqdm, `disable=None` means: unless the output is a terminal.
    before = set_tqdm_hook(lambda bar, args, options: bar(*args, **{"disable": None} | options))
    try:
        with silenced("transformers"):
            yield
    finally:
        set_tqdm_hook(before)


def load_pretrained(name: str, readout: Readout) -> tuple[Encoder, Tokenizer]:
    """Load by hub name or folder, in float32 whatever the stored type."""
    try:
        with quiet_transformers():  # missing weights get a warning of our own
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            # A folder that holds the encoder alone, as of T5, loads as the whole of its kind.
            config.is_encoder_decoder |= getattr(type(config), "is_encoder_decoder", False)
            source = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, loading = model_class(readout).from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the encoder {name!r}. Give a Hugging Face model's name, a folder that "
            f"holds one, or {SCRATCH!r}. ({reason})"
        ) from error
    encoder = Encoder(model, readout)
    tokenizer = _fit_tokenizer(name, source, getattr(encoder.model.config, "vocab_size", None))
    if readout == "first" and not encoder.reads_whole_text():
        raise UserError(
            f"{name!r} reads from left to right, so its first token sees none of the text that "
            "follows. Use the readout 'mean' (--model.readout mean) in place of 'first'."
        )
    body = (
        encoder.model.base_model if readout == "native" else encoder
    )  # the head is meant to be new
    used, lacking = set(body.parameters()), set(loading["missing_keys"])
    names = (key for key, value in model.named_parameters() if value in used and key in lacking)
    if missing := [key for key in names if "pooler" not in key]:
        logger.warning("%r lacks weights, which start at random: %s.", name, listed(missing, 3))
    return encoder, tokenizer


def _fit_tokenizer(name: str, source: Any, size: int | None) -> Tokenizer:
    """Take over the tokenizer, so that it gives only the first `size` ids, which the model has."""
    size = size or len(source)
    # Gemma 3 has a token for images past its embeddings. In a text, a special token stays text.
    beyond = [token.content for i, token in source.added_tokens_decoder.items() if i >= size]
    source.add_tokens([tokenizers.AddedToken(word, special=True) for word in beyond], True)
    # A folder with no tokenizer files loads all the same, and every word is unknown.
    if size / 2 <= len(source) - len(beyond) <= size:
        tokenizer = Tokenizer.from_transformers(source)
        if max(tokenizer.wrap([0])) < size:
            return tokenizer if tokenizer.pad_id < size else replace(tokenizer, pad_id=0)
    raise UserError(
        f"The tokenizer of {name!r} has {len(source):,} tokens and its model has "
        f"{size:,}. Its tokenizer files are missing or belong to another model."
    )


def make_scratch(texts: Sequence[str], readout: Readout) -> tuple[Encoder, Tokenizer]:
    """A tiny untrained BERT whose vocabulary is the commonest words of the training texts."""
    normalizer = tokenizers.normalizers.BertNormalizer()
    splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
    counts = Counter(
        word
        for text in texts[:: max(1, len(texts) // 20_000)]
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    )
    words = sorted(counts, key=lambda word: (-counts[word], word))[:8000]
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    files = {"tokenizer.json": backend.to_str().encode().decode("latin-1")}
    config = AutoConfig.for_model(
        "bert",
        vocab_size=len(vocabulary),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
    )
    return Encoder(model_class(readout).from_config(config), readout), Tokenizer(
        files, [2], [3], 0, [3]
    )


def length_limit(encoder: Encoder) -> int | None:
    """The most tokens that the model takes. Tokenizers often report a limit that is wrong."""
    positions: Any = getattr(encoder.model.config, "max_position_embeddings", None)
    if positions is None or positions <= 0:  # relative positions
        return None
    embeddings = getattr(encoder.model.base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa counts from just past this index
    return positions if reserved is None else positions - reserved - 1
