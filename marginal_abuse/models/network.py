"""The layers of a model: one encoder, and a head for each question."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningModule
from numpy.typing import NDArray
from torch import Tensor, nn

from marginal_abuse.encoding.encoder import Encoder, Readout
from marginal_abuse.encoding.pretrained import length_limit
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.links import CutPoints
from marginal_abuse.models.scaler import Scaler
from marginal_abuse.models.spec import Crowd, TrainingSpec
from marginal_abuse.tasks import Task

Line = tuple[NDArray[np.float64], NDArray[np.float64]]
"""A linear head: its weights [logits, width], and its biases."""


class Network(LightningModule):
    """The part of `Classifier` that builds the layers and runs them."""

    spec: TrainingSpec
    encoder: Encoder
    head: nn.Module
    others: nn.ModuleList
    is_warm = False  # whether the head was carried over from an earlier model

    def build(
        self, spec: TrainingSpec, encoder: Encoder, starts: Mapping[str, Line] | None = None
    ) -> None:
        """Put a new head for each question on an encoder. It starts as in `starts`, if there."""
        self.encoder = encoder
        members = [self, *(type(self)(**self.hparams) for _ in range(len(spec.crowds) - 1))]
        for member, question in zip(members, spec.crowds, strict=True):
            member.build_head(spec, question, encoder.width, (starts or {}).get(question))
        self.others = nn.ModuleList(members[1:])

    def build_head(
        self, spec: TrainingSpec, question: str, width: int, start: Line | None = None
    ) -> None:
        self.spec, self.question, self.width, self._start = spec, question, width, start
        self.scaler: Any = Scaler(width) if self.hparams["frozen"] else nn.Identity()
        self.head = self.make_head(width)
        with torch.random.fork_rng([]):
            self.n_heads = self.head(torch.zeros(2, width)).shape[1] // self.task.n_scores
        cut = self.task.n_logits > self.task.n_scores
        self.cuts: Any = CutPoints(self._usual_logits(), self.n_heads) if cut else nn.Identity()

    def follow(self, spec: TrainingSpec) -> None:
        """Keep the network, under a spec with the same questions and as many raters."""
        for member in self.members:
            member.spec = spec

    def make_head(self, width: int) -> nn.Module:
        """A module from features [items, width] to [items, heads × `task.n_scores`]."""
        return self.alike_heads(width, 1)

    def alike_heads(self, width: int, n_heads: int) -> nn.Linear:
        """Heads that start equal, so that raters' names and order change nothing."""
        size = self.task.n_scores
        start = torch.randn(size, width) * 0.02
        if self._start is not None:
            start = torch.from_numpy(self._start[0][:size]).float()
        with torch.random.fork_rng([]):
            heads = nn.Linear(width, n_heads * size)
        with torch.no_grad():
            heads.weight.copy_(start.repeat(n_heads, 1))
            heads.bias.copy_(self._usual_logits()[:size].repeat(n_heads))
        return heads

    def _usual_logits(self) -> Tensor:
        if self._start is not None:
            return torch.from_numpy(self._start[1]).float()
        shares = np.maximum(self.crowd.shares, 1e-3)
        return torch.from_numpy(self.task.logits(shares / shares.sum())).float()

    def whole_head(self) -> nn.Module:
        """From the encoder's features to this question's logits."""
        return nn.Sequential(self.scaler, self.head, self.cuts)

    @torch.no_grad()
    def linear_head(self, width: int) -> Line:
        """`whole_head` as one layer, found by trying unit vectors. Exact if that is linear."""
        head = deepcopy(self.whole_head()).double().eval()
        bias = head(torch.zeros(1, width, dtype=torch.float64))[0]
        return (head(torch.eye(width, dtype=torch.float64)) - bias).T.numpy(), bias.numpy()

    def length_for(self, encoder: Encoder) -> int:
        wanted = self.hparams["max_length"]
        return min(wanted, length_limit(encoder) or wanted)

    @property
    def is_built(self) -> bool:
        return hasattr(self, "spec")

    @property
    def readout(self) -> Readout:
        """A frozen encoder cannot bring what a head needs up to its last layer."""
        both = self.hparams["frozen"] and self.hparams["readout"] == "mean"
        return "middle_and_last" if both else self.hparams["readout"]

    @property
    def crowd(self) -> Crowd:
        return self.spec.crowds[self.question]

    @property
    def task(self) -> Task:
        return self.crowd.task

    @property
    def members(self) -> list[Self]:
        """The instance that answers each question. The first is this one."""
        return [self, *self.others]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.spec.tokenizer

    @property
    def max_length(self) -> int:
        return self.spec.max_length

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Every question's logits, side by side."""
        return self.head_logits(self.encoder(input_ids, attention_mask, token_type_ids))

    def head_logits(self, features: Tensor) -> Tensor:
        device = "cpu" if features.is_meta else features.device.type  # `meta` has no autocast
        with torch.autocast(device, enabled=False):  # half-precision logits tie
            features = features.to(self.dtype)
            return torch.cat([member.whole_head()(features) for member in self.members], dim=1)

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return list(logits.split([m.n_heads * m.task.n_logits for m in self.members], dim=1))

    def all_logits(self, batch: Batch) -> list[Tensor]:
        """Each question's logits, from cached features if the batch has them."""
        if batch.features is not None:
            return self.split_logits(self.head_logits(batch.features))
        segments = [] if batch.token_type_ids is None else [batch.token_type_ids]
        return self.split_logits(self(batch.input_ids, batch.attention_mask, *segments))
