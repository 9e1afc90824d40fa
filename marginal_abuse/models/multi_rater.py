"""A head for each rater (Davani, Díaz and Prabhakaran, 2022).

"The paper" below is another, by Shin and Schoenauer Sebag, which docs/methods.md cites.
"""

from abc import abstractmethod
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from marginal_abuse.errors import UserError, listed
from marginal_abuse.models.base import Classifier
from marginal_abuse.models.batch import Batch, Outputs
from marginal_abuse.models.links import CutPoints, log_probabilities
from marginal_abuse.tasks.kinds import Logits, Task
from marginal_abuse.tasks.pooling import Pooling


class MultiRater(Classifier):
    """Predicts each rater's vote, and learns from the votes that were cast."""

    any_question = True
    has_softmax = False  # whether a head also has weights for the first class

    def __init__(self, pooling: Literal["mean", "vote"] = "mean", **kwargs: Any) -> None:
        """Keep the settings.

        Args:
            pooling: A text's score is the mean of the heads' probabilities, or the share of heads
                above 0.5. It can be changed at evaluation time.
        """
        super().__init__(**kwargs)

    def make_head(self, width: int) -> nn.Module:
        """Return a module from features [items, width] to [items, raters × `task.n_scores`]."""
        # One matrix, because DDP refuses separate heads that a batch leaves unused.
        heads = self.alike_heads(width, len(self.crowd.raters))
        return SoftmaxHeads(heads, len(self.crowd.raters)) if self.has_softmax else heads

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the mean cross-entropy of the votes that were cast, with the prior's penalty."""
        heads = logits.reshape(-1, self.task.n_logits)
        cast = heads.index_select(0, batch.vote_item * self.n_heads + batch.vote_rater)
        chosen = log_probabilities(self.task, cast).gather(1, batch.vote_label.long()[:, None])
        return batch.mean_over_votes(-chosen) + self._penalty() / sum(self.crowd.n_votes)

    def _penalty(self) -> Tensor | float:
        """Return the negative log of the prior on the raters' own terms."""
        return self.cuts.penalty() if isinstance(self.cuts, CutPoints) else 0.0

    def pool(self) -> Pooling:
        """Return the pooling that the settings name, with all raters weighed alike."""
        return Pooling(self.hparams.pooling, task=self.task)

    def describe(self, logits: Logits, batch: Batch) -> Outputs:
        """Return one question's columns in the predictions, by name, for a batch's logits.

        Returns:
            `score`: The pooled P(yes) [items], or [items, classes] for classes and grades.
            `rater_variance`: The variance of the heads' scores, [items].
            `vote_scores`: For each vote, its own rater's score, or the pooled one if they have no
                head.
            `rater_scores`: Every head's score, [items, raters], if that setting allows it.
        """
        task = self.task
        pooled = self.pool()(logits)
        scores = task.score(task.expand(pooled))
        heads = task.score(task.link(logits.reshape(len(logits), self.n_heads, -1)))
        items = batch.vote_item.cpu().numpy()
        raters = batch.vote_rater.cpu().numpy()
        outputs: Outputs = {
            "score": pooled,
            "rater_variance": heads.var(1),
            "vote_scores": np.where(raters >= 0, heads[items, raters], scores[items]),
        }
        wanted = self.hparams.rater_scores
        if wanted or (wanted is None and self.n_heads <= 1000):
            outputs["rater_scores"] = heads.astype(np.float32)
        return outputs


class MultiLabel(MultiRater):
    """One sigmoid for each rater; with classes or grades, one head of that kind."""


class MultiTask(MultiRater):
    """One softmax for each rater, with weights of its own for every class."""

    has_softmax = True


class SoftmaxHeads(nn.Module):
    """A logit for each rater and class. This returns their differences from the first class."""

    def __init__(self, positive: nn.Linear, n_heads: int) -> None:
        """`positive` has the logits of every class but the first, whose own start at zero."""
        super().__init__()
        self.positive = positive
        self.negative = nn.utils.skip_init(nn.Linear, positive.in_features, n_heads)
        for parameter in self.negative.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        """Return [items, raters × `task.n_scores`] from features [items, width]."""
        others = self.positive(features).unflatten(1, (self.negative.out_features, -1))
        return (others - self.negative(features)[:, :, None]).flatten(1)


class LearnedPooling(MultiRater):
    """Multi-label or multi-task heads, under a pooling that is learned (the paper's Appendix D)."""

    any_question = False

    def __init__(
        self,
        heads: Literal["multi_label", "multi_task"] = "multi_label",
        pooling: Literal["learned", "mean", "vote"] = "learned",
        **kwargs: Any,
    ) -> None:
        """Keep the settings.

        Args:
            heads: The kind of heads.
            pooling: `mean` or `vote` sets the learned pooling aside, at evaluation time too.
        """
        super().__init__(pooling="mean", **kwargs)
        self.hparams.pooling = pooling
        self.has_softmax = heads == "multi_task"

    def check_questions(self, tasks: dict[str, Task]) -> None:
        super().check_questions(tasks)
        if len(tasks) > 1:
            raise UserError(
                f"{type(self).__name__} learns one yes/no question, and there are {listed(tasks)}. "
                "Choose a method such as shared_rater or multi_label."
            )

    @abstractmethod
    def learned_pooling(self) -> Pooling:
        """Return the learned pooling, as it is now."""

    def pool(self) -> Pooling:
        return self.learned_pooling() if self.hparams.pooling == "learned" else super().pool()
