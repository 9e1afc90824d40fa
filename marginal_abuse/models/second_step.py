"""Poolings that are fitted on the heads' training predictions, with the network frozen.

The first step trains a head for each rater. The second, here, learns to make one score of the
heads' logits.
"""

import logging
from abc import abstractmethod
from typing import Any

import numpy as np

from marginal_abuse.aggregation import Aggregator, DawidSkene, aggregate
from marginal_abuse.aggregation.alarms import log_alarms
from marginal_abuse.errors import Diverged, UserError
from marginal_abuse.migrations import Stored
from marginal_abuse.models.batch import gathered
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.models.multi_rater import LearnedPooling, MultiLabel, MultiTask
from marginal_abuse.plugins import class_path
from marginal_abuse.runs import BEST, checkpoint_of
from marginal_abuse.tasks.kinds import Logits, Positions
from marginal_abuse.tasks.pooling import Pooling, head_votes

logger = logging.getLogger(__name__)


class SecondStep(LearnedPooling):
    """Fits its pooling before each validation, so the best checkpoint holds its own."""

    def __init__(
        self, first_step: str | None = None, pooling_items: int = 20_000, **kwargs: Any
    ) -> None:
        """Keep the settings.

        Args:
            first_step: A multi-label or multi-task checkpoint. Its weights stay frozen and only
                the pooling is fitted. Without one, `fit` trains the heads as well.
            pooling_items: The most training items to fit the pooling on.
        """
        super().__init__(**kwargs)
        if pooling_items < 2:
            raise UserError(f"pooling_items must be at least 2, not {pooling_items}.")
        self._pooling: Pooling | None = None
        self._is_due = True  # whether the next validation fits it, even outside training

    @abstractmethod
    def fit_pooling(self, logits: Logits, majority: Positions) -> Pooling:
        """Return the pooling fitted on logits [items, heads] and majority votes [items], 0 or 1."""

    def load_first_step(self, fingerprint: str) -> None:
        """Take the first step's weights, and ask the next validation to fit the pooling.

        `fingerprint` is the hash of the present data and splits. The first step's must be the same.
        """
        path = self.hparams.first_step
        checkpoint = read_checkpoint(checkpoint_of(path))
        stored = {"frozen": False} | checkpoint["hyper_parameters"]  # which the earliest lack
        wanted = class_path(MultiTask if self.has_softmax else MultiLabel)
        if (stored_class := checkpoint[KEY]["class_path"]) != wanted:
            raise UserError(f"first_step must hold a {wanted}, and {path} holds a {stored_class}.")
        if checkpoint[KEY]["data"]["fingerprint"] != fingerprint:
            raise UserError(f"{path} was trained on other data or splits than these.")
        for name in ("encoder", "readout", "max_length", "frozen"):
            self.hparams[name] = stored[name]
        self.restore(checkpoint).requires_grad_(False)
        self._is_due = True

    def learned_pooling(self) -> Pooling:
        """Return the pooling that was fitted last, or refuse if none was."""
        if self._pooling is None:
            raise UserError(
                f"This checkpoint was saved before its pooling was fitted. Use {BEST}, resume "
                "the run, or pass --model.pooling mean."
            )
        return self._pooling

    def on_validation_epoch_start(self) -> None:
        """Fit the pooling on a sample of the training items. Every rank scores its share."""
        if not (self._is_due or self.stage == "fit"):
            return
        trainer: Any = self.trainer  # whose `datamodule` Lightning does not declare
        self._is_due = False
        parts = []
        for batch in trainer.datamodule.scoring_loader("train", self.hparams.pooling_items):
            with trainer.precision_plugin.forward_context():
                (logits,) = self.all_logits(trainer.strategy.batch_to_device(batch))
            parts.append({"logits": logits.float().cpu().numpy()} | batch.labels())
        outputs = gathered(parts)
        if not np.isfinite(outputs["logits"]).all():
            raise Diverged("Training diverged: the heads give non-finite outputs.")
        logger.info(f"Fitting the pooling on {len(outputs['row']):,} training items.")
        self._pooling = self.fit_pooling(outputs["logits"], outputs["majority"])

    def on_save_checkpoint(self, checkpoint: Stored) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["pooling"] = self._pooling and self._pooling.state()

    def on_load_checkpoint(self, checkpoint: Stored) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint[KEY].get("pooling")
        self._pooling = state and Pooling.from_state(state)
        self._is_due = False


class TwoStep(SecondStep):
    """A dense layer on the frozen heads' logits, trained on the majority vote.

    Its inputs never change, so they are computed once and the layer is solved to convergence, as
    a logistic regression with a unit L2 penalty.
    """

    def fit_pooling(self, logits: Logits, majority: Positions) -> Pooling:
        """Return a logistic regression of the majority votes on the heads' logits."""
        from sklearn.linear_model import LogisticRegression

        if majority.min() == majority.max():
            raise UserError("The pooling's training items hold one class. Raise pooling_items.")
        scale = logits.shape[1] ** -0.5  # the same penalty whatever the number of heads
        layer = LogisticRegression(max_iter=1000).fit(logits.astype(np.float64) * scale, majority)
        return Pooling("dense", layer.coef_[0] * scale, float(layer.intercept_[0]))


class LabelModelPooling(SecondStep):
    """A label model that takes the heads' decisions for votes."""

    def __init__(self, aggregator: Aggregator | None = None, **kwargs: Any) -> None:
        """Keep the settings.

        Args:
            aggregator: Any aggregator; Dawid-Skene by default.
        """
        super().__init__(**kwargs)
        self._alarmed: set[str] = set()  # the pooling is fitted again before each validation

    def fit_pooling(self, logits: Logits, majority: Positions) -> Pooling:
        """Return the aggregator's model of the heads' yes/no decisions. `majority` is not used."""
        aggregator = self.hparams.aggregator or DawidSkene()
        fitted = aggregate(aggregator, head_votes(logits), quiet=True)
        new = [alarm for alarm in fitted.alarms if alarm.kind not in self._alarmed]
        log_alarms({type(aggregator).__name__: new})
        self._alarmed.update(alarm.kind for alarm in new)
        return Pooling("label_model", label_model=fitted.model)
