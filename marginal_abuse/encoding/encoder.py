"""Any Hugging Face encoder, as a module from token ids to one vector a text."""

import json
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from marginal_abuse.encoding.lean import lean_forward, supports_lean
from marginal_abuse.errors import UserError

Readout = Literal["mean", "first"]


class Encoder(nn.Module):
    """A transformer, and the way its token vectors become one: their mean, or the first."""

    def __init__(self, model: Any, readout: Readout = "mean") -> None:
        super().__init__()
        self.config_json: str = model.config.to_json_string(use_diff=False)
        self.width: int = model.config.hidden_size
        self.readout = readout
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        if getattr(model, "pooler", None) is not None and supports_lean(model):
            model.pooler = None
        self.model = model
        self.lean = supports_lean(model)
        self.train()  # pretrained models arrive with dropout off

    @classmethod
    def from_config(cls, config_json: str, readout: Readout) -> "Encoder":
        """Rebuild the architecture with no network, ready for stored weights."""
        # A stored config must not be able to name code to fetch and run.
        settings = {
            key: value
            for key, value in json.loads(config_json).items()
            if not key.startswith("_")
            and "implementation" not in key
            and key not in ("auto_map", "quantization_config")
        }
        try:
            config = AutoConfig.for_model(**settings)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"This release of transformers cannot build a {settings.get('model_type')!r} model."
            ) from error
        model = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return cls(model, readout)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Features in float32, [texts, width]."""
        first = self.readout == "first"
        if self.lean:
            hidden = lean_forward(self.model, input_ids, attention_mask, first)
        else:
            hidden = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        if first:
            return hidden[:, 0].float()
        weights = attention_mask.unsqueeze(-1).float()
        return (hidden.float() * weights).sum(1) / weights.sum(1)

    def freeze_unused(self) -> None:
        """Freeze the weights that no output depends on, such as a pooler's. DDP refuses them."""
        if self.lean:
            return
        tokens = torch.full((1, 8), 5, device=next(self.parameters()).device)
        with torch.inference_mode(False), torch.enable_grad():
            self(tokens.clone(), torch.ones_like(tokens)).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
            parameter.grad = None
