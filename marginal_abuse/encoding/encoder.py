"""Any Hugging Face encoder, as a module from token ids to one vector a text.

An encoder comes with its tokenizer from the hub or a folder, or is made untrained.

That vector is the text's features, and `width` is its length. The readout is how it is made from
the tokens' vectors: `Readout` lists the ways.
"""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tokenizers
import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import set_tqdm_hook

from marginal_abuse.data.annotations import Ints
from marginal_abuse.encoding import SCRATCH, Readout, chosen_threads, split_revision
from marginal_abuse.encoding.tokenizer import Features, Tokenizer
from marginal_abuse.errors import UserError, listed, silenced

logger = logging.getLogger(__name__)

_BERT_LIKE = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")


class Encoder(nn.Module):
    """A transformer, and the way its token vectors become one."""

    def __init__(self, model: Any, readout: Readout = "mean") -> None:
        """Wrap a transformers `model`, in place. For `native`, it must be a sequence classifier."""
        super().__init__()
        # torch knows the process's affinity, but not a container's quota.
        torch.set_num_threads(min(torch.get_num_threads(), chosen_threads()))
        config = model.config
        self.config_json = json.dumps(_settings(config.to_json_string(use_diff=False)), indent=2)
        width = 0
        if readout == "native":  # a method's head takes the place of the last layer
            name = last_layer(model)
            width = model.get_submodule(name).in_features
            model.set_submodule(name, nn.Identity())
        elif config.is_encoder_decoder:
            model = model.get_encoder()
        if not hasattr(model.config, "hidden_size"):  # it reads images too: take the text part
            model = model.get_decoder()
        self._bert_like = config.model_type in _BERT_LIKE and not getattr(config, "is_decoder", 0)
        if self._bert_like and not width:  # stored weights hold the unused pooler of any other type
            model.pooler = None
        model.config.use_cache = False
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Dropout:
                    setattr(parent, name, QuickDropout(child.p))
        self.model = model
        self.readout = readout
        n_layers = 2 if readout == "middle_and_last" else 1
        self.width: int = width or model.config.hidden_size * n_layers
        self.train()  # pretrained models arrive with dropout off

    @classmethod
    def from_config(cls, config_json: str, readout: Readout) -> "Encoder":
        """Return the architecture with random weights, ready for stored ones. It needs no hub."""
        settings = _settings(config_json)
        try:
            config = AutoConfig.for_model(**settings)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"This release of transformers cannot build a {settings.get('model_type')!r} model."
            ) from error
        model = _model_class(readout).from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
        return cls(model, readout)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Return float32 features [texts, width] from inputs of [texts, tokens].

        `token_type_ids` is 0 on a context, such as a parent comment, and 1 on the text that follows
        it. A mean leaves out the context.
        """
        typed = token_type_ids is not None and getattr(self.model.config, "type_vocab_size", 0) > 1
        mask = attention_mask
        two_layers = self.readout == "middle_and_last"
        if self._bert_like:  # given a mask to expand, transformers would wait for the device
            mask = (1 - mask[:, None, None, :].to(self.model.dtype)) * -1e4
        output = self.model(
            input_ids=input_ids,
            attention_mask=mask,
            output_hidden_states=two_layers,
            **({"token_type_ids": token_type_ids} if typed else {}),
        )
        hidden = output[0]
        if self.readout == "native":
            return hidden.float()
        if self.readout == "first":
            return hidden[:, 0].float()
        if two_layers:
            states = output.hidden_states
            hidden = torch.cat([states[(len(states) - 1) // 2], hidden], dim=-1)
        counted = attention_mask if token_type_ids is None else attention_mask * token_type_ids
        weights = counted.unsqueeze(-1).float()
        return (hidden.float() * weights).sum(1) / weights.sum(1)

    @torch.inference_mode()
    def features(self, inputs: Sequence[Ints]) -> Features:
        """Return features [texts, width] from `forward`'s arguments, with NumPy arrays for both.

        It works wherever the weights are. This is a `Backend`.
        """
        device = self.model.device
        return self(*(torch.from_numpy(array).to(device) for array in inputs)).cpu().numpy()

    def freeze_unused(self) -> None:
        """Freeze the weights that no output depends on, such as a pooler's. DDP refuses them."""
        with self._probing() as inputs:
            self._freeze(self(**inputs), used=False)

    def freeze_lower(self, n_layers: int) -> None:
        """Freeze the embeddings, the lowest layers, and any weights that they share with others."""
        with self._probing() as inputs:
            states = self.model(**inputs, output_hidden_states=True).hidden_states
            if not 0 <= n_layers < len(states):
                raise UserError(
                    f"Cannot freeze {n_layers} layers: the encoder has {len(states) - 1}."
                )
            self._freeze(states[n_layers], used=True)

    def reads_whole_text(self) -> bool:
        """Return whether the features depend on more than the first token."""
        with self._probing() as inputs, torch.no_grad():
            before = self(**inputs)
            inputs["input_ids"][:, 1:] += 1
            return not torch.allclose(before, self(**inputs), atol=1e-7)

    @contextmanager
    def _probing(self) -> Iterator[dict[str, Tensor]]:
        """Yield `input_ids` and `attention_mask` of a dummy text, with gradients and no dropout."""
        training = self.training
        try:
            with torch.inference_mode(False), torch.enable_grad():
                ids = torch.full((1, 8), 2, device=self.eval().model.device)
                yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        finally:
            self.train(training)

    def _freeze(self, output: Tensor, used: bool) -> None:
        """Freeze the weights that `output` is computed from if `used`, or else all the others."""
        if output.requires_grad:
            output.sum().backward()
        for parameter in self.parameters():
            if (parameter.grad is not None) == used:
                parameter.requires_grad_(False)
            parameter.grad = None


class QuickDropout(nn.Dropout):
    """Dropout that is quicker on a CPU, where torch spends a tenth of a step on its random draws.

    It takes 16 random bits an element, seeded by torch's generator. Elsewhere it is torch's own.
    """

    def forward(self, input: Tensor) -> Tensor:
        quick = self.training and input.device.type == "cpu" and 0 < self.p < 0.999
        if not quick or torch.compiler.is_compiling():
            return super().forward(input)
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        draws = generator.random_raw((input.numel() + 3) // 4).view(np.uint16)[: input.numel()]
        keep = torch.from_numpy((draws >= round(self.p * 2**16)).view(np.uint8)).view(input.shape)
        return input * keep.to(input.dtype).mul_(1 / (1 - self.p))


def load_pretrained(name: str, readout: Readout) -> tuple[Encoder, Tokenizer]:
    """Return (encoder, tokenizer) from a folder or a hub name, which may end in `@REVISION`.

    The weights are always float32.
    """
    place, revision = split_revision(name)
    options: Any = {"revision": revision, "trust_remote_code": False}
    try:
        with quiet_transformers():  # missing weights get a warning of our own
            config = AutoConfig.from_pretrained(place, **options)
            # A folder that holds the encoder alone, as of T5, loads as the whole of its kind.
            config.is_encoder_decoder |= getattr(type(config), "is_encoder_decoder", False)
            source = AutoTokenizer.from_pretrained(place, **options)
            model, loading = _model_class(readout).from_pretrained(
                place, config=config, dtype=torch.float32, output_loading_info=True, **options
            )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        # The hub's advice, as for a gated model, takes several lines. Others list every model.
        reason = error if isinstance(error, OSError) else str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the encoder {name!r}. Give a Hugging Face model's name, a folder that "
            f"holds one, or {SCRATCH!r}. Downloads are kept in {constants.HF_HUB_CACHE}. ({reason})"
        ) from error
    encoder = Encoder(model, readout)
    tokenizer = _fit_tokenizer(name, source, getattr(encoder.model.config, "vocab_size", None))
    if readout == "first" and not encoder.reads_whole_text():
        raise UserError(
            f"{name!r} reads from left to right, so its first token sees none of the text that "
            "follows. Use the readout 'mean' (--model.readout mean) in place of 'first'."
        )
    # A native head is meant to be new.
    body = encoder.model.base_model if readout == "native" else encoder
    used = set(body.parameters())
    if missing := [
        key
        for key, weights in model.named_parameters()
        if weights in used and key in loading["missing_keys"] and "pooler" not in key
    ]:
        logger.warning(f"{name!r} lacks weights, which start at random: {listed(missing, 3)}.")
    return encoder, tokenizer


def _fit_tokenizer(name: str, source: Any, size: int | None) -> Tokenizer:
    """Return a copy of the Hugging Face tokenizer `source` that gives only ids below `size`.

    `size` is that of the model's vocabulary, if known. `name` is the model's, for the error if the
    two do not belong together.
    """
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
    """Return (a tiny untrained BERT, a tokenizer that knows the commonest words of `texts`)."""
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
    backend.normalizer = normalizer
    backend.pre_tokenizer = splitter
    files = {"tokenizer.json": backend.to_str().encode().decode("latin-1")}
    config = AutoConfig.for_model(
        "bert",
        vocab_size=len(vocabulary),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
    )
    tokenizer = Tokenizer(files, prefix=[2], suffix=[3], pad_id=0, separator=[3])
    return Encoder(_model_class(readout).from_config(config), readout), tokenizer


def length_limit(encoder: Encoder, wanted: int) -> int:
    """Return the most tokens to read at once: `wanted`, or the model's limit if that is lower.

    The limit is read from the model, because tokenizers often report a wrong one.
    """
    positions: Any = getattr(encoder.model.config, "max_position_embeddings", None)
    if positions is None or positions <= 0:  # relative positions
        return wanted
    embeddings = getattr(encoder.model.base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa counts from just past this index
    return min(wanted, positions if reserved is None else positions - reserved - 1)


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


def _model_class(readout: Readout) -> Any:
    """Return the class of transformers' that builds the model for a readout."""
    return AutoModelForSequenceClassification if readout == "native" else AutoModel


def last_layer(classifier: Any) -> str:
    """Return the name of the layer that gives a sequence classifier's logits."""
    config = classifier.config
    body = set(classifier.base_model.modules())
    names = [
        name
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.Linear) and layer not in body
        if layer.out_features == config.num_labels and layer.bias is not None
    ]
    if not names or config.is_encoder_decoder:
        raise UserError(
            f"The readout 'native' does not work with a {config.model_type!r} model. It needs an "
            "encoder whose classification head ends in a linear layer with a bias, as BERT's, "
            "RoBERTa's and ModernBERT's do."
        )
    return names[-1]


def weights_hash(weights: nn.Module | dict[str, Tensor]) -> str:
    """Return a hash of a module or its state, so that results of different models are never paired.

    Stored results hold it, and it follows the order of the modules, so that order must not change.
    """
    digest = hashlib.sha256()
    for tensor in (weights if isinstance(weights, dict) else weights.state_dict()).values():
        digest.update(tensor.cpu().float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _settings(config_json: str) -> dict[str, Any]:
    """Return a model's JSON config as a dict, less keys that name a local folder or code to run."""
    return json.loads(
        config_json,
        object_hook=lambda settings: {
            key: value
            for key, value in settings.items()
            if not key.startswith("_")
            and "implementation" not in key
            and key not in ("auto_map", "quantization_config")
        },
    )
