"""Whether `build`'s promises hold for the model that ships, in replays on MD-Agreement.

The same items choose the model and set its thresholds, and the model that ships is not one that
scored them. A replay draws labelled items from the training and validation splits, and the items
that it leaves are the truth. They are drawn singly ("plain"), in groups of about eight similar
tweets ("groups"), or with a third picked as those that a model is least sure of ("picked").

The candidates are frozen MiniLM, frozen toxic-bert, the better of them on the majority vote, and
blends. `build`'s own code chooses among them, calibrates and sets thresholds. So that a replay
takes a moment, the heads are the NumPy ones of `suggest`, on the features' first principal axes,
and there is no fine-tuning, no int8 and no scoring of sentences. As in `build`, the folds share a
penalty, and the mean of their weights ships. A promise may fail in 5% of replays; in 1,000, that is
uncertain by 1.4 points.
"""

from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.special import expit

from benchmarks.harness import command_line, print_table
from marginal_abuse.building.plan import FOLDS
from marginal_abuse.building.search import Candidate, best_blend, choose
from marginal_abuse.data import load_questions
from marginal_abuse.encoding.languages import shortlist
from marginal_abuse.evaluation import Predictions, Target
from marginal_abuse.evaluation.assessment import _calibrate
from marginal_abuse.evaluation.predictions import prediction_table
from marginal_abuse.labelling.head import Whitening, _search, frozen_features
from marginal_abuse.runs import RunFolder
from marginal_abuse.tasks import Binary
from marginal_abuse.tasks.windows import WHOLE

AXES = 192
TARGETS = [Target(precision=0.8), Target(precision=0.7), Target(recall=0.9)]
CASES = [("plain", 1500), ("groups", 1500), ("picked", 1500), ("plain", 200)]


class Population:
    def __init__(self):
        questions = load_questions("md_agreement")
        questions = questions.select_items((questions.items["split"] != "test").to_numpy())
        self.n = questions.n_items
        self.labels = questions.first.majority()
        self.shares = questions.first.class_shares()
        self.features = {}
        for encoder in shortlist(questions.items["text"], gpu=False):
            features, _ = frozen_features(questions, encoder)
            self.features[encoder] = Whitening(features)(features)[:, -AXES:]
        # Groups of about eight tweets that resemble each other, and so tend to share their label.
        tree = linkage(np.hstack([*self.features.values()]), "ward")
        self.groups = fcluster(tree, self.n // 8, "maxclust")
        outputs = {"": {"row": np.arange(self.n), "score": np.zeros(self.n)}}
        table = prediction_table(questions.items[["item"]], questions, {"": Binary()}, outputs)
        self.table = table.select("score", "label", "soft_label").with_row_index("item")

    def cross_fit(self, encoder, rows, folds, targets):
        """Return (out-of-fold scores of the rows, the shipped model's scores of every item)."""
        features = self.features[encoder]
        tried = _search(Binary(), features[rows], targets[rows], folds, FOLDS)
        best = min(tried, key=lambda fit: fit.losses.sum())
        logits = [features @ head.weights + head.biases for head in best.heads]
        return best.out_of_fold[:, 1], expit(np.mean(logits, axis=0)[:, 0])

    def draw(self, case, n_items, random):
        """Return (the labelled rows, their units, how many of the first may certify, the rest)."""
        units = self.groups if case == "groups" else np.arange(self.n)
        order = np.argsort(random.permutation(units.max() + 1)[units], kind="stable")
        rows = order[:n_items]
        rest = order[n_items:]
        if case != "picked":
            return rows, units[rows], n_items, rest[units[rest] != units[rows[-1]]]
        n_fair = 2 * n_items // 3
        fair, pool, rest = np.split(order, [n_fair, n_fair + 2 * n_items])
        _, scores = self.cross_fit([*self.features][-1], fair, fair % FOLDS, self.shares)
        rows = np.r_[fair, pool[np.argsort(abs(scores[pool] - 0.5))[: n_items - n_fair]]]
        return rows, units[rows], n_fair, rest

    def replay(self, case, n_items, random):
        """Return (precision, recall) on the unseen items for each target; NaN with no threshold."""
        rows, units, n_fair, rest = self.draw(case, n_items, random)
        folds = random.integers(FOLDS, size=units.max() + 1)[units]
        items = Predictions(self.table[rows[:n_fair]].cast({"item": str}), {"out_of_fold": True})
        items = items.with_columns(unit=units[:n_fair])
        shipped = {}

        def candidate(kind, encoder, targets):
            run = RunFolder(Path(kind, encoder))
            scores, shipped[run] = self.cross_fit(encoder, rows, folds, targets)
            windows = np.c_[np.full(n_fair, WHOLE), 1 - scores[:n_fair], scores[:n_fair]].tolist()
            scored = items.with_columns(score=scores[:n_fair], windows=windows)
            return Candidate(kind, [encoder], scored, {run: 1})

        frozen = [candidate("frozen", encoder, self.shares) for encoder in self.features]
        leader, *others = sorted(frozen, key=lambda each: -each.merit)
        majority = candidate("majority vote", leader.encoders[0], np.eye(2)[self.labels])
        chosen = choose([majority, best_blend(leader, others)])
        scores = sum(weight * shipped[run][rest] for run, weight in chosen.runs.items())
        outcomes = []
        for target in TARGETS:
            calibrator, choice, _ = _calibrate(chosen.predictions, target)
            if choice.value is None:
                outcomes.append((np.nan, np.nan))
            else:
                hits = self.labels[rest][calibrator(scores) >= choice.value]
                outcomes.append((hits.mean(), hits.sum() / self.labels[rest].sum()))
        return outcomes


def build_promises(repeats: int = 1000, seed: int = 0):
    """How often a replayed build gets a threshold, and how often its promise fails."""
    population = Population()

    def rows(case, n_items):
        random = np.random.default_rng(seed)
        results = np.array([population.replay(case, n_items, random) for _ in range(repeats)])
        for target, (precision, recall) in zip(TARGETS, results.transpose(1, 2, 0), strict=True):
            yield {
                "Items": f"{n_items:,}, {case}",
                "Target": str(target),
                "Gets a threshold": np.mean(recall >= 0),
                "Promise fails": np.mean(
                    (precision if target.precision else recall) < target.least
                ),
                "Mean precision": np.nanmean(precision),
                "Mean recall": np.nanmean(recall),
            }

    print_table((row for case in CASES for row in rows(*case)), ".1%")


EXPERIMENTS = [build_promises]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
