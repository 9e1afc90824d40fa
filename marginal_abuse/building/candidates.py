"""The models that compete in a build, and how one is chosen from their out-of-fold predictions."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import text_inputs
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.evaluation.against import overall_gaps
from marginal_abuse.runs import RunFolder
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.metrics import Figures

_WEIGHTS = (0.25, 0.5, 0.75)
_WORTH_A_BLEND = 0.003  # of merit, for a second encoder's time
_LONGEST = 2_000  # characters of a text that TF-IDF reads
_MOST_ITEMS = 20_000  # that TF-IDF learns from


@dataclass(eq=False)
class Candidate:
    """A model, by its predictions for items that it did not learn from.

    Attributes:
        kind: `frozen`, `fine-tuned`, `student`, `blend`, `majority vote` or `character TF-IDF`.
        encoders: The names of its encoders.
        predictions: They are sorted by `item`, so that all candidates' rows match.
        runs: The runs that it is made of, with their weights. One with none cannot be shipped.
    """

    kind: str
    encoders: list[str]
    predictions: Predictions
    runs: dict[RunFolder, float] = field(default_factory=dict)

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
        return f"{self.encoder} ({self.kind})" if self.encoders else self.kind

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
        votes = pl.col(r"^(.*\.)?votes$").list.n_unique().fill_null(1)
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


def best_blend(leader: Candidate, others: list[Candidate]) -> Candidate | None:
    """Return the best weighted mean of the leader's probabilities and one other's, if any."""
    blends = []
    for other in others:
        for weight in _WEIGHTS:
            probabilities = [each.predictions.probabilities for each in (leader, other)]
            weights = [weight, 1 - weight]
            mean = leader.predictions.with_probabilities(np.average(probabilities, 0, weights))
            runs = dict(zip([*leader.runs, *other.runs], weights, strict=True))
            blends.append(Candidate("blend", leader.encoders + other.encoders, mean, runs))
    return max(blends, key=lambda blend: blend.merit, default=None)


def choose(candidates: list[Candidate]) -> Candidate:
    """Return the one to ship: that with the most merit, where a blend must earn its cost."""
    shippable = [candidate for candidate in candidates if candidate.runs]
    return max(shippable, key=lambda each: each.merit - _WORTH_A_BLEND * len(each.runs))


def baseline_cautions(chosen: Candidate, candidates: list[Candidate]) -> list[str]:
    """Return a caution if the cheap baseline ranks the items better than the chosen model does."""
    return [
        f"A cheap baseline wins: counting letter sequences ({other}) reaches a PR AUC of "
        f"{other.pr_auc:.3f}, against this model's {chosen.pr_auc:.3f}. More time, or other "
        "--encoders, may suit these texts better."
        for other in candidates
        if not other.runs and other.pr_auc > chosen.pr_auc
    ]


def character_tfidf(questions: Questions, like: Predictions) -> Candidate:
    """Return the cheap baseline: a ridge regression of the vote shares on character n-grams.

    It learns from the training items of `questions`, fold by fold, and scores the items of `like`.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge

    pool = questions.select_split("train")
    step = 1 + pool.n_items // _MOST_ITEMS
    pool = pool.select_items(np.arange(pool.n_items) % step == 0)

    def texts(items: pl.DataFrame) -> list[str]:
        """Return the start of each text. The brackets keep an empty one from being refused."""
        return [f"[ {text[:_LONGEST]} ]" for (text,) in text_inputs(items, ())]

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    learnt = vectorizer.fit_transform(texts(pool.items))
    judged = vectorizer.transform(texts(like.table))
    folds = like.table[FOLD].to_numpy()
    answers = []
    for name, votes in pool.votes.items():
        shares = np.zeros((len(like), votes.n_classes))
        for fold in np.unique(folds):
            if (kept := (votes.items[FOLD] != fold).to_numpy()).any():
                ridge = Ridge(tol=1e-2).fit(
                    learnt[pool.rows[name][kept]], votes.class_shares()[kept]
                )
                shares[folds == fold] = ridge.predict(judged[folds == fold])
        shares = np.logaddexp(0, 30 * shares)  # positive, and in the same order
        answers.append(shares / shares.sum(1, keepdims=True))
    return Candidate("character TF-IDF", [], like.with_probabilities(np.hstack(answers)))
