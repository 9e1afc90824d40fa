"""A blend: the weighted mean of several trained models' probabilities, as one model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from scipy.linalg import block_diag
from torch import Tensor, nn

from marginal_abuse.encoding import split_revision
from marginal_abuse.encoding.composite import SideBySide
from marginal_abuse.errors import UserError
from marginal_abuse.models.base import Classifier, Line
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.checkpoint import Crowd
from marginal_abuse.tasks.pooling import Pooling


class Blend(Classifier):
    """The models' encoders run side by side, and all of their heads are pooled by a weighted mean.

    So a blend is an encoder with linear heads like any other model, and a bundle can hold it.
    """

    any_question = True

    def __init__(
        self,
        head_weights: Mapping[str, list[float]] = {},
        sharpenings: Mapping[str, list[float]] = {},
        **kwargs: Any,
    ) -> None:
        """Keep the settings. `build` makes a blend, and `fit` cannot train one.

        Args:
            head_weights: By each question's name, the weight of each head in the mean.
            sharpenings: The same for the `sharpening` of its pooling, if it has one.
        """
        super().__init__(**kwargs)

    @classmethod
    def of(
        cls, models: Sequence[Classifier], weights: Sequence[float], sharpenings: Mapping[str, Any]
    ) -> "Blend":
        """Return the blend of models with the same questions and tokens, which pool by a mean."""
        head_weights = {}
        starts = {}
        for members in zip(*(model.members for model in models), strict=True):
            question = members[0].question
            matrices, biases = zip(*(member.linear_head() for member in members), strict=True)
            starts[question] = block_diag(*matrices), np.concatenate(biases)
            shares = []
            for member, weight in zip(members, weights, strict=True):
                votes = member.pool().weights
                votes = np.ones(member.n_heads) if votes is None else votes
                shares += (weight * votes / votes.sum()).tolist()
            head_weights[question] = shares
        names = (Path(split_revision(model.hparams.encoder)[0]).name for model in models)
        max_length = models[0].max_length
        blend = cls(head_weights, sharpenings, encoder=" + ".join(names), max_length=max_length)
        blend.build(models[0].spec, SideBySide([model.encoder for model in models]), starts)
        return blend

    def build_head(
        self, question: str, crowd: Crowd, width: int, start: Line | None = None
    ) -> None:
        """Give the question one linear layer, which has the logits of every model's every head."""
        self.question = question
        self.crowd = crowd
        self.task = crowd.task
        self.width = width
        self.n_heads = len(self.hparams.head_weights[question])
        self.scaler = self.cuts = nn.Identity()
        self.head = nn.Linear(width, self.n_heads * self.task.n_logits)
        if start:
            self.head.weight.data, self.head.bias.data = map(Tensor, start)

    def pool(self) -> Pooling:
        weights = np.array(self.hparams.head_weights[self.question])
        sharpening = self.hparams.sharpenings.get(self.question)
        return Pooling(weights=weights, task=self.task, sharpening=sharpening)

    def loss(self, logits: Tensor, batch: Batch) -> NoReturn:
        raise UserError("A blend is made by `build`, and cannot be trained. Choose another method.")
