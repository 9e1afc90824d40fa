"""Any Hugging Face encoder, as a module from token ids to one vector a text."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from marginal_abuse.encoding import Readout as Readout
from marginal_abuse.encoding.dropout import use_quick_dropout
from marginal_abuse.errors import UserError

_BERT_LIKE = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")


class Encoder(nn.Module):
    """A transformer, and the way its token vectors become one."""

    def __init__(self, model: Any, readout: Readout = "mean") -> None:
        super().__init__()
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
        use_quick_dropout(model)
        self.model, self.readout = model, readout
        self.width: int = width or model.config.hidden_size * (1 + (readout == "middle_and_last"))
        self.train()  # pretrained models arrive with dropout off

    @classmethod
    def from_config(cls, config_json: str, readout: Readout) -> "Encoder":
        """Rebuild the architecture with no network, ready for stored weights."""
        settings = _settings(config_json)
        try:
            config = AutoConfig.for_model(**settings)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"This release of transformers cannot build a {settings.get('model_type')!r} model."
            ) from error
        model = model_class(readout).from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
        return cls(model, readout)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Features in float32, [texts, width]. The mean leaves out a context, which has type 0."""
        typed = token_type_ids is not None and getattr(self.model.config, "type_vocab_size", 0) > 1
        mask, two_layers = attention_mask, self.readout == "middle_and_last"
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
        own = attention_mask if token_type_ids is None else attention_mask * token_type_ids
        weights = own.unsqueeze(-1).float()
        return (hidden.float() * weights).sum(1) / weights.sum(1)

    @torch.inference_mode()
    def features(self, inputs: Sequence[NDArray[np.int64]]) -> NDArray[np.float32]:
        """Return `forward` of NumPy arrays, wherever the weights are. This is a `Backend`."""
        device = self.model.device
        return self(*(torch.from_numpy(array).to(device) for array in inputs)).cpu().numpy()

    def freeze_unused(self) -> None:
        """Freeze the weights that no output depends on, such as a pooler's. DDP refuses them."""
        with self._probing() as ids:
            self._freeze(self(ids, torch.ones_like(ids)), used=False)

    def freeze_lower(self, n_layers: int) -> None:
        """Freeze the embeddings, the lowest layers, and any weights that they share with others."""
        with self._probing() as ids:
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            states = self.model(**inputs, output_hidden_states=True).hidden_states
            if not 0 <= n_layers < len(states):
                raise UserError(
                    f"Cannot freeze {n_layers} layers: the encoder has {len(states) - 1}."
                )
            self._freeze(states[n_layers], used=True)

    def reads_whole_text(self) -> bool:
        """Whether the features depend on more than the first token."""
        with self._probing() as ids, torch.no_grad():
            other = ids + (torch.arange(ids.shape[1], device=ids.device) > 0)
            mask = torch.ones_like(ids)
            return not torch.allclose(self(ids, mask), self(other, mask), atol=1e-7)

    @contextmanager
    def _probing(self) -> Iterator[Tensor]:
        """Yield a made-up text, with gradients on and dropout off."""
        training = self.training
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield torch.full((1, 8), 2, device=next(self.eval().parameters()).device)
        finally:
            self.train(training)

    def _freeze(self, output: Tensor, used: bool) -> None:
        """Freeze the weights that `output` is computed from, or else all the others."""
        if output.requires_grad:
            output.sum().backward()
        for parameter in self.parameters():
            if (parameter.grad is not None) == used:
                parameter.requires_grad_(False)
            parameter.grad = None


def model_class(readout: Readout) -> Any:
    return AutoModelForSequenceClassification if readout == "native" else AutoModel


def last_layer(classifier: Any) -> str:
    """The name of the layer that gives a sequence classifier's logits."""
    config, body = classifier.config, set(classifier.base_model.modules())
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


def weights_hash(module: nn.Module) -> str:
    """Tells two sets of weights apart, so that results of different models are never paired."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _settings(config_json: str) -> dict[str, Any]:
    """A config without what names a folder on this machine, or code to fetch and run."""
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
