"""How often a threshold's promise holds, in simulations whose true rates are known.

A promise at 95% confidence may fail in 5% of repeats. "Target missed" is how often a threshold
was given that does not truly reach the target. "Test bound failed" is how often, when one was
given, the "at least" figure on the test split was too high.

coverage
    Each repeat draws a validation and a test split. Logits are normal with unit variance in each
    class, so any threshold's true precision and recall follow from the normal distribution. In
    "groups that share 50%", half of the variance of labels and scores is common to a group. The
    naive rule keeps the lowest threshold whose own exact bound passes, and ignores groups. With
    400 repeats, the standard error is 1.1 points at 5%. At a ROC AUC of 0.50 no threshold can meet
    the target, so that row's test bound rests on the few repeats that gave one.

retest
    A shipped threshold is judged on new labels, as `evaluate MODEL LABELS` judges it. It lies
    where the true figure is exactly the target, or some points below it.

long_texts
    A tiny model is trained on simulated short texts. A population of 10,000 stands for traffic:
    half of its texts have several harmless ones around them. Each repeat draws 1,000 validation
    and 1,000 test items from it, and chooses a threshold as `evaluate` does, or else on each
    text's start. The truth is the precision of the bundle's flags on the whole population.
"""

import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr

from benchmarks.harness import command_line, print_table
from marginal_abuse import data, training
from marginal_abuse.evaluation import Assessment, Predictions, Target
from marginal_abuse.serving import Scorer, score
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.stats.bounds import at_prevalence, bounded_metrics, p_value
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import sweep
from marginal_abuse.stats.thresholds import choose_threshold

N_POPULATION, N_SPLIT = 10_000, 1000
OUTCOMES = "Threshold given", "Target missed", "Test bound failed"


class Scenario(NamedTuple):
    target: Target
    n_items: int  # in each of validation and test
    positive_rate: float
    separation: float  # between the classes' mean logits; ROC AUC is Φ(separation / √2)
    step: float = 0.0  # logits are rounded down to this, which makes ties
    group: int = 1  # items in a group
    shared: float = 0.5  # the share of the variance of labels and of scores that a group shares
    copies: int = 0  # of the commonest text; the k-th commonest has a k-th as many, by Zipf's law

    @property
    def units(self):
        if self.copies:
            texts = np.arange(self.n_items)
            return texts.repeat(np.maximum(self.copies // (texts + 1), 1))[: self.n_items]
        return np.arange(self.n_items) // self.group

    @property
    def cells(self):
        """The start of its row in a table."""
        kind = ", tied scores" if self.step else ""
        kind += f", groups of {self.group} that share {self.shared:.0%}" if self.group > 1 else ""
        kind += f", up to {self.copies} copies of a text" if self.copies else ""
        size = {"Items": f"{self.n_items:,}", "Positive": f"{self.positive_rate:.0%}"}
        return {"Target": f"{self.target}{kind}", **size}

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
    Scenario(Target(precision=0.8), 4000, 0.2, 2.5, shared=1, copies=100),
    Scenario(Target(precision=0.7), 4000, 0.2, 3.0, shared=1, copies=300),
]
RETESTS = [
    Scenario(Target(precision=0.8), 1000, 0.3, 2.0),
    Scenario(Target(precision=0.8), 300, 0.04, 3.0),
    Scenario(Target(precision=0.8), 1000, 0.3, 2.0, group=20),
    Scenario(Target(precision=0.5, prevalence=0.05), 1000, 0.3, 2.0),
    Scenario(Target(recall=0.8), 300, 0.04, 3.0),
    Scenario(Target(recall=0.8), 400, 0.3, 2.0, group=20, shared=0.95),
]


def chosen(labels, scores, target, units=None):
    """Return the calibrator, and the threshold on its scale or None."""
    calibrator = Calibrator.fit(labels, scores)
    return calibrator, choose_threshold(labels, calibrator(scores), target, units).value


def simulate(scenario, repeats, seed=0):
    """Shares of repeats: a threshold is given, it misses, its test bound fails, naive misses."""
    target, rng = scenario.target, np.random.default_rng(seed)
    name = "recall" if target.recall else "precision"
    given = missed = failed = naive_missed = 0
    for _ in range(repeats):
        labels, scores = scenario.draw(rng)
        naive = naive_threshold(labels, scores, target)
        naive_missed += naive is not None and scenario.truth(logit(naive)) < target.least
        calibrator, value = chosen(labels, scores, target, scenario.units)
        if value is None:
            continue
        truth = scenario.truth((logit(value) - calibrator.intercept) / calibrator.slope)
        labels, scores = scenario.draw(rng)
        flagged = calibrator(scores) >= value
        test = bounded_metrics(
            labels, flagged, target.confidence, target.prevalence, scenario.units
        )
        given += 1
        missed += truth < target.least
        failed += truth < ((test["at_prevalence"] or test)[f"{name}_lower"] or 0)
    return given / repeats, missed / repeats, failed / max(given, 1), naive_missed / repeats


def naive_threshold(labels, scores, target):
    values, flagged, hits = sweep(labels, scores)
    alpha = 1 - target.confidence
    if target.recall:
        return max(values[p_value(hits, hits[-1], target.recall) <= alpha], default=None)
    rate = at_prevalence(target.precision, target.prevalence, target.prevalence and labels.mean())
    return min(values[p_value(hits, flagged, rate) <= alpha], default=None)


def status_shares(scenario, shortfall, repeats, seed=0):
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


def population(random):
    crowd = data.simulate(n_items=N_POPULATION, prevalence=0.35, seed=1).annotations
    texts, labels = crowd.items["text"].to_list(), crowd.majority()
    harmless = [text for text, label in zip(texts, labels, strict=True) if not label]
    for row in range(0, N_POPULATION, 2):
        parts = [harmless[k] for k in random.integers(len(harmless), size=random.integers(2, 6))]
        parts.insert(random.integers(len(parts) + 1), texts[row])
        texts[row] = " ".join(parts)
    table = pl.DataFrame({"text": texts, "label": labels, "rater": "majority"})
    return table.with_columns(item=pl.format("live-{}", pl.int_range(N_POPULATION)))


def scores_of(folder, items):
    """Return the labels, and the scores of each text's start, of `evaluate` and of `score`."""
    settings = {"model.max_length": 40, "trainer.max_epochs": 3}
    run = training.fit(
        "simulated:n_items=2000,prevalence=0.35",
        out=folder / "run",
        encoder="scratch",
        settings=settings | {"trainer.enable_progress_bar": False},
    )

    def scored(split, rows):
        rows.with_columns(split=pl.lit(split)).write_parquet(path := folder / f"{split}.parquet")
        command = training.test if split == "test" else training.validate
        return command(
            run, out=run.path / split, settings={"data.source.path": str(path)}
        ).predictions

    # One whole pass, to check that the repeats flag the texts that an exported bundle flags.
    validation = scored("val", items[:N_SPLIT])
    test = scored("test", items[N_SPLIT:])
    evaluation = evaluate(run, target_precision=0.6)
    live = items.join(test.table.select("item"), on="item", maintain_order="right")
    found = score(export(run, folder / "bundle"), live["item", "text"])
    calibrator, value = chosen(validation.labels, validation.scores, Target(precision=0.6))
    assert np.isclose(value, evaluation.threshold)
    assert np.array_equal(calibrator(found["score"]) >= value, found["flagged"])
    cut = Scorer.load(run, long_texts="truncate").predict(live)["score"].to_numpy()
    return test.labels, cut, test.scores, found["score"].to_numpy()


def failures(labels, judged, served, target, repeats):
    """Shares of repeats: a threshold is given, the truth misses the target, or the test's bound."""
    random, given, missed, failed = np.random.default_rng(0), 0, 0, 0
    for _ in range(repeats):
        val, test = random.integers(len(labels), size=(2, N_SPLIT))
        calibrator, value = chosen(labels[val], judged[val], target)
        if value is None:
            continue
        truth = labels[calibrator(served) >= value].mean()
        flagged = calibrator(judged[test]) >= value
        bound = bounded_metrics(labels[test], flagged, target.confidence, None, None)
        given += 1
        missed += truth < target.precision
        failed += truth < (bound["precision_lower"] or 0)
    return given / repeats, missed / repeats, failed / max(given, 1)


def coverage(repeats: int = 400):
    """How often a chosen threshold misses its target, and how often the test's bound fails."""
    print_table(
        (
            case.cells
            | {"ROC AUC": f"{ndtr(case.separation / 2**0.5):.2f}"}
            | {"Allowed to fail": f"{1 - case.target.confidence:.0%}"}
            | dict(
                zip([*OUTCOMES, "Naive rule missed"], simulate(case, repeats, seed), strict=True)
            )
            for seed, case in enumerate(SCENARIOS)
        ),
        ".1%",
    )


def retest(repeats: int = 500):
    """How often new labels give a shipped threshold the wrong verdict."""

    def row(seed, case):
        met, near, far = (status_shares(case, gap, repeats, seed) for gap in (0, 0.05, 0.15))
        return case.cells | {
            "Just met, called unfit": met["unfit"],
            "5 points short, called fit": near["fit"],
            "15 points short, called fit": far["fit"],
        }

    print_table((row(*numbered) for numbered in enumerate(RETESTS)), ".1%")


def long_texts(repeats: int = 500):
    """How often the promise holds for the flags of `score`, when half of the texts are long."""
    with tempfile.TemporaryDirectory() as folder:
        labels, cut, whole, served = scores_of(Path(folder), population(np.random.default_rng(0)))
    rows = []
    for target in (Target(precision=least) for least in (0.6, 0.7, 0.8)):
        for name, judged in (("whole texts", whole), ("their starts", cut)):
            shares = zip(OUTCOMES, failures(labels, judged, served, target, repeats), strict=True)
            rows.append({"Target": str(target), "Chosen on": name, **dict(shares)})
    print_table(rows, ".1%")


EXPERIMENTS = [coverage, retest, long_texts]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
