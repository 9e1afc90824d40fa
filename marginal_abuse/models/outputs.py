"""Collect a model's outputs over a split, from every rank, in the split's own order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import distributed

from marginal_abuse.errors import Diverged
from marginal_abuse.evaluation.metrics import judged_means, view_aucs
from marginal_abuse.models.batch import Batch
from marginal_abuse.tasks import Task

Outputs = dict[str, NDArray[Any]]


class Collector:
    """Arrays by name. Those named `vote_*` have one entry a vote; the rest, one an item."""

    def __init__(self) -> None:
        self._parts: list[Outputs] = []

    def add(self, batch: Batch, outputs: Outputs) -> None:
        rows = batch.row.cpu().numpy()
        labels = {
            "majority": batch.majority.long().cpu().numpy(),
            "answered": (batch.item_weight > 0).cpu().numpy(),
        }
        vote_rows = rows[batch.vote_item.cpu().numpy()]
        self._parts.append({**outputs, **labels, "row": rows, "vote_row": vote_rows})

    def gather(self) -> Outputs:
        """Everything since the last call, without fillers. Every rank must call this."""
        parts, self._parts = self._parts, []
        if distributed.is_available() and distributed.is_initialized():
            ranks: list[list[Outputs]] = [[] for _ in range(distributed.get_world_size())]
            distributed.all_gather_object(ranks, parts)
            parts = [part for rank in ranks for part in rank]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        items = np.argsort(joined["row"], kind="stable")[np.sum(joined["row"] == -1) :]
        votes = np.argsort(joined["vote_row"], kind="stable")
        return {
            name: array[votes if name.startswith("vote_") else items]
            for name, array in joined.items()
        }


def check_scores(outputs: Outputs) -> None:
    """Refuse scores that would give plausible but meaningless metrics."""
    scores = outputs["score"].astype(np.float64)
    if bad := int(np.sum(~((scores >= 0) & (scores <= 1)).reshape(len(scores), -1).all(1))):
        raise Diverged(
            f"Training diverged: {bad:,} of {len(scores):,} scores are non-finite or outside 0 to "
            "1. Lower --model.learning_rate, or use --trainer.precision 32-true."
        )


def ranking_metrics(questions: list[tuple[Task, Outputs]]) -> dict[str, float]:
    """The means of ROC AUC and PR AUC that `compute_metrics` reports, where they are defined."""
    each = [
        view_aucs(task, found["majority"][kept], task.expand(found["score"][kept]))
        for task, found in questions
        for kept in [found["answered"]]
    ]
    return {name: value for name, value in judged_means(each).items() if value is not None}
