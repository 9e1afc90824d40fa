"""One head, trained on one aggregated label an item."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from marginal_abuse.models.base import Classifier
from marginal_abuse.models.batch import Batch


class Baseline(Classifier):
    """Learns the data module's targets: majority vote, or any other aggregator's labels."""

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """KL(target ‖ score). On hard targets the entropy is zero, which leaves BCE."""
        target = batch.target
        bce = binary_cross_entropy_with_logits(logits[:, 0], target, reduction="none")
        entropy = -torch.xlogy(target, target) - torch.xlogy(1 - target, 1 - target)
        return batch.mean_over_items(bce - entropy)
