"""How often the threshold's bounds hold, in simulated splits whose true rates are known.

    python benchmarks/threshold_coverage.py [--repeats 1000] [--retest]

Logits are normal with unit variance in each class, so any threshold's true precision and recall
follow from the normal distribution. The naive rule tries every threshold and keeps the lowest whose
exact bound passes, and takes every item as independent.

With --retest, a shipped threshold is judged on new labels, as `evaluate MODEL LABELS` judges it. It
lies where the true figure is exactly the target, or some points below it.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr

from marginal_abuse.evaluation import Assessment, Predictions
from marginal_abuse.stats.bounds import at_prevalence, bounded_metrics, p_value
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import sweep
from marginal_abuse.stats.thresholds import Target, choose_threshold


class Scenario(NamedTuple):
    target: Target
    n_items: int  # in each of validation and test
    positive_rate: float
    separation: float  # between the classes' mean logits; ROC AUC is Φ(separation / √2)
    step: float = 0.0  # logits are rounded down to this, which makes ties
    group: int = 1  # items in a group
    shared: float = 0.5  # the share of the variance of labels and of scores that a group shares

    @property
    def units(self):
        return np.arange(self.n_items) // self.group

    @property
    def cells(self):
        """The start of its row in a table."""
        kind = ", tied scores" if self.step else ""
        kind += f", groups of {self.group} that share {self.shared:.0%}" if self.group > 1 else ""
        return f"| {self.target}{kind} | {self.n_items:,} | {self.positive_rate:.0%}"

    def draw(self, rng):
        def noise():
            own, common = rng.normal(size=(2, self.n_items))
            return (1 - self.shared) ** 0.5 * own + self.shared**0.5 * common[self.units]

        labels = (ndtr(noise()) < self.positive_rate).astype(np.int64)
        logits = noise() + self.separation * labels
        return labels, expit(np.floor(logits / self.step) * self.step if self.step else logits)

    def truth(self, cut):
        """The true value of the target's figure when logits from `cut` up are flagged."""
        if self.step:
            cut = np.ceil(cut / self.step - 1e-6) * self.step
        recall, false_rate = ndtr(self.separation - cut), ndtr(-cut)
        rate = self.target.prevalence or self.positive_rate
        precision = rate * recall / (rate * recall + (1 - rate) * false_rate)
        return recall if self.target.recall else precision


SCENARIOS = [
    Scenario(Target(precision=0.9), 1100, 0.37, 2.0),
    Scenario(Target(precision=0.8), 1100, 0.37, 1.6),
    Scenario(Target(precision=0.8), 1100, 0.37, 1.6, step=0.25),
    Scenario(Target(precision=0.9), 20_000, 0.03, 3.0),
    Scenario(Target(precision=0.8, confidence=0.8), 1100, 0.37, 1.6),
    Scenario(Target(precision=0.5, prevalence=0.05), 3000, 0.37, 2.0),
    Scenario(Target(precision=0.505), 3000, 0.5, 0.0),  # out of reach, by a hair, everywhere
    Scenario(Target(recall=0.9), 1100, 0.37, 1.6),
    Scenario(Target(precision=0.8), 2000, 0.37, 2.0, group=20),
    Scenario(Target(precision=0.8), 2000, 0.37, 2.0, group=20, shared=0.95),
    Scenario(Target(precision=0.8), 2000, 0.37, 2.0, group=20, shared=0),
    Scenario(Target(precision=0.7), 400, 0.37, 2.5, group=20),
    Scenario(Target(precision=0.5, prevalence=0.1), 2000, 0.37, 2.0, group=20),
    Scenario(Target(recall=0.8), 2000, 0.37, 1.6, group=20),
    Scenario(Target(recall=0.8), 1000, 0.37, 1.6, group=20, shared=0.95),
    Scenario(Target(precision=0.9), 200, 0.3, 4.5),  # a gap, in which the threshold may move
    Scenario(Target(recall=0.9), 200, 0.3, 4.5),
]


def simulate(scenario, repeats, seed=0):
    """Shares of repeats: a threshold is given, it misses, its test bound fails, naive misses."""
    target, rng = scenario.target, np.random.default_rng(seed)
    name = "recall" if target.recall else "precision"
    wanted = getattr(target, name)
    given = missed = failed = naive_missed = 0
    for _ in range(repeats):
        labels, scores = scenario.draw(rng)
        naive = _naive(labels, scores, target)
        naive_missed += naive is not None and scenario.truth(logit(naive)) < wanted
        calibrator = Calibrator.fit(labels, scores)
        value = choose_threshold(labels, calibrator(scores), target, scenario.units).value
        if value is None:
            continue
        truth = scenario.truth((logit(value) - calibrator.intercept) / calibrator.slope)
        labels, scores = scenario.draw(rng)
        flagged = calibrator(scores) >= value
        test = bounded_metrics(
            labels, flagged, target.confidence, target.prevalence, scenario.units
        )
        given += 1
        missed += truth < wanted
        failed += truth < ((test["at_prevalence"] or test)[f"{name}_lower"] or 0)
    return given / repeats, missed / repeats, failed / max(given, 1), naive_missed / repeats


def _naive(labels, scores, target):
    values, flagged, hits = sweep(labels, scores)
    alpha = 1 - target.confidence
    if target.recall:
        return max(values[p_value(hits, hits[-1], target.recall) <= alpha], default=None)
    rate = at_prevalence(target.precision, target.prevalence, target.prevalence and labels.mean())
    return min(values[p_value(hits, flagged, rate) <= alpha], default=None)


RETESTS = [
    Scenario(Target(precision=0.8), 1000, 0.3, 2.0),
    Scenario(Target(precision=0.8), 300, 0.04, 3.0),
    Scenario(Target(precision=0.8), 1000, 0.3, 2.0, group=20),
    Scenario(Target(precision=0.5, prevalence=0.05), 1000, 0.3, 2.0),
    Scenario(Target(recall=0.8), 300, 0.04, 3.0),
    Scenario(Target(recall=0.8), 400, 0.3, 2.0, group=20, shared=0.95),
]


def retest(scenario, shortfall, repeats, seed=0):
    """Each status's share of the repeats, if the true figure is `shortfall` below the target."""
    target, rng = scenario.target, np.random.default_rng(seed)
    cut = brentq(lambda cut: scenario.truth(cut) - (target.least - shortfall), -5, 8)
    shipped = {"thresholds": {"": expit(cut)}, "calibrators": {"": Calibrator()}}
    items = pl.DataFrame({"item": range(scenario.n_items), "unit": scenario.units}).cast(pl.String)
    statuses = Counter()
    for _ in range(repeats):
        labels, scores = scenario.draw(rng)
        test = Predictions(items.with_columns(label=labels, score=scores))
        statuses[Assessment(test.select(labels < 0), test, target, **shipped).result().status] += 1
    return {status: statuses[status] / repeats for status in ("fit", "unproven", "unfit")}


def print_choices(repeats):
    print(
        "| Target | Items | Positive | ROC AUC | Allowed to fail | Threshold given "
        "| Target missed | Test bound failed | Naive rule missed |\n" + "| --- " * 9 + "|"
    )
    for seed, case in enumerate(SCENARIOS):
        shares = " | ".join(f"{value:.1%}" for value in simulate(case, repeats, seed))
        print(
            f"{case.cells} | {ndtr(case.separation / 2**0.5):.2f} "
            f"| {1 - case.target.confidence:.0%} | {shares} |",
            flush=True,
        )


def print_retests(repeats):
    print(
        "| Target | Items | Positive | Just met, called unfit | 5 points short, called fit "
        "| 15 points short, called fit |\n" + "| --- " * 6 + "|"
    )
    for seed, case in enumerate(RETESTS):
        wrong = {0: "unfit", 0.05: "fit", 0.15: "fit"}
        shares = [retest(case, gap, repeats, seed)[status] for gap, status in wrong.items()]
        print(f"{case.cells} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--retest", action="store_true")
    arguments = parser.parse_args()
    (print_retests if arguments.retest else print_choices)(arguments.repeats)
