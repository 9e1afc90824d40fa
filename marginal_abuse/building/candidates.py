"""The models that compete in a build, and how one is chosen from their out-of-fold predictions."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import polars as pl

from marginal_abuse.encoding.composite import NGRAMS
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.evaluation.against import overall_gaps
from marginal_abuse.runs import RunFolder
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.tasks import dotted

_WEIGHTS = (0.25, 0.5, 0.75)
_WORTH_A_BLEND = 0.003  # of merit, for one more encoder's time


@dataclass(eq=False)
class Candidate:
    """A model, by its predictions for items that it did not learn from.

    Attributes:
        kind: `frozen`, `fine-tuned`, `student`, `blend`, `majority vote` or `n-grams`.
        encoders: The names of its encoders.
        predictions: They are sorted by `item`, so that all candidates' rows match.
        runs: The runs that it is made of, with their weights.
    """

    kind: str
    encoders: list[str]
    predictions: Predictions
    runs: dict[RunFolder, float]

    @classmethod
    def of(cls, kind: str, encoder: str, run: RunFolder) -> "Candidate":
        """Return the candidate that a cross-fitted run holds."""
        stored = Predictions.load(run.predictions("val"))
        predictions = Predictions(stored.table.sort("item"), stored.metadata)
        return cls(kind, [encoder], predictions, {run: 1})

    @property
    def encoder(self) -> str:
        return " + ".join(self.encoders)

    def __str__(self) -> str:
        return f"{self.encoder} ({self.kind})"

    @cached_property
    def metrics(self) -> Figures:
        return compute_metrics(self.predictions)

    @property
    def pr_auc(self) -> float:
        return self.metrics["pr_auc"] or 0

    @property
    def merit(self) -> float:
        """PR AUC less cross-entropy. The first rewards ranking, and the second has less noise."""
        return self.pr_auc - self.metrics["cross_entropy"]

    def pr_auc_if_unanimous(self) -> float | None:
        """Return the PR AUC on the items whose raters all agree, on every question."""
        columns = [dotted(name, "votes") for name in self.predictions.tasks]
        votes = pl.col(columns).list.n_unique().fill_null(1)
        agreed = self.predictions.table.select(pl.all_horizontal(votes == 1)).to_series()
        return compute_metrics(self.predictions.select(agreed.to_numpy()))["pr_auc"]

    def against(self, chosen: "Candidate", build: RunFolder) -> Figures:
        """Return this candidate's entry in the build.json of `build`.

        It has `kind`, `encoder`, `chosen`, `pr_auc`, `roc_auc`, `cross_entropy`, and its `runs`
        within `build`. `status` says whether its PR AUC is clearly `better` or `worse` than the
        chosen one's, or is `unclear`, and `interval` is the 95% interval of that difference.
        """
        scores = [each.predictions.decision_scores for each in (self, chosen)]
        gaps = overall_gaps("", self.predictions, scores, ["pr_auc"], 0.95)
        return {
            "kind": self.kind,
            "encoder": self.encoder,
            "chosen": self is chosen,
            **{name: self.metrics[name] for name in FIGURES},
            "runs": [run.path.relative_to(build).as_posix() for run in self.runs],
            "status": gaps["status"],
            "interval": gaps["pr_auc"]["interval"],
        }


def best_blend(leader: Candidate, others: list[Candidate]) -> Candidate:
    """Return the leader, blended with one of the others after another while that earns its cost."""
    blends = []
    for other, weight in product(others, _WEIGHTS):
        if other.runs.keys().isdisjoint(leader.runs):
            ours, theirs = leader.predictions.windows, other.predictions.windows
            mean = leader.predictions.with_windows(
                {
                    name: (1 - weight) * ours(name).probabilities
                    + weight * theirs(name).probabilities
                    for name in leader.predictions.tasks
                }
            )
            runs = {run: (1 - weight) * share for run, share in leader.runs.items()}
            runs |= dict.fromkeys(other.runs, weight)
            blends.append(Candidate("blend", leader.encoders + other.encoders, mean, runs))
    best = choose([leader, *blends])
    return leader if best is leader else best_blend(best, others)


def choose(candidates: list[Candidate]) -> Candidate:
    """Return the one to ship: that with the most merit, less a price for each of its encoders."""
    return max(candidates, key=lambda each: each.merit - _WORTH_A_BLEND * len(each.runs))


def baseline_cautions(chosen: Candidate, candidates: list[Candidate]) -> list[str]:
    """Return a caution if the cheap baseline ships, or ranks the items better than what does."""
    return [
        f"A cheap baseline wins: counting letter sequences ({NGRAMS}) reaches a PR AUC of "
        f"{other.pr_auc:.3f}, and no language model that was tried does better. More time, or "
        "other --encoders, may."
        for other in candidates
        if other.encoder == NGRAMS and other.pr_auc >= chosen.pr_auc
    ]
