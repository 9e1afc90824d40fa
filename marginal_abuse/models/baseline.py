"""One head, trained on one aggregated label an item."""

import torch
from torch import Tensor

from marginal_abuse.models.base import Classifier
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.links import log_probabilities


class Baseline(Classifier):
    """Learns the data module's targets: majority vote, or any other aggregator's labels."""

    any_question = True

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return KL(target ‖ score), which on hard targets is the cross-entropy.

        On soft ones it is the cross-entropy less a constant, so the two train the same model.
        """
        target = batch.target
        if target.ndim == 1:
            target = torch.stack([1 - target, target], dim=1)
        losses = torch.xlogy(target, target) - target * log_probabilities(self.task, logits)
        return batch.mean_over_items(losses.sum(1))
