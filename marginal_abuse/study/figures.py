"""Each run's scores and figures, beside the labels as they are now."""

from typing import Any

import numpy as np

from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.metrics import compute_metrics
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.study.plan import Run
from marginal_abuse.study.statistics import SIGNS
from marginal_abuse.study.store import Store
from marginal_abuse.tasks import dotted

FIGURES = ("pr_auc", "roc_auc", "cross_entropy", "f1", "accuracy")


class Figures:
    """A run that diverged counts as a model that has learnt nothing.

    Leaving it out would flatter an unstable method.
    """

    def __init__(self, store: Store, metric: str) -> None:
        self._store, self._metric = store, metric
        self._known: dict[tuple[str, str], dict[str, Any]] = {}
        self._questions: dict[tuple[str, str], dict[str, Any]] = {}

    def __call__(self, run: Run, split: str) -> dict[str, Any]:
        if (run.key, split) not in self._known:
            found = compute_metrics(self.predictions(run, split))
            found.setdefault("f1", found.get("macro_f1"))
            self._known[run.key, split] = {name: found.get(name) for name in FIGURES}
            self._questions[run.key, split] = found.get("questions", {})
        return self._known[run.key, split]

    def merit(self, run: Run) -> float:
        """The study's metric on validation, with its sign chosen so that more is better."""
        return SIGNS[self._metric] * self(run, "val")[self._metric]

    def questions(self, run: Run, split: str) -> dict[str, dict[str, Any]]:
        """Each named question's own figures."""
        self(run, split)
        return self._questions[run.key, split]

    def predictions(self, run: Run, split: str) -> Predictions:
        """The split's items in the data's order, with the run's scores."""
        folder, blank = self._store.run(run.key), run.cell.data.division(run.fold).blank[split]
        if folder.diverged:
            return blank
        names = [
            dotted(question, name)
            for question, task in blank.tasks.items()
            for name in task.columns(np.eye(len(task.classes)))
        ]
        stored = Predictions.load(folder.predictions(split)).table.select("item", *names)
        table = blank.table.drop(names).join(stored, on="item", how="inner", maintain_order="left")
        if split == "test" and not len(table) == len(stored) == len(blank):
            raise UserError(
                f"{folder.path} holds predictions for other test items. Remove the folder."
            )
        return Predictions(table, blank.metadata)
