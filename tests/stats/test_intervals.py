import json

import numpy as np
import pytest
from scipy.stats import binom, binomtest, ttest_rel
from sklearn.metrics import average_precision_score, log_loss

from benchmarks.intervals import Scenario, simulate
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.bootstrap import FIGURES, Resampler
from tests.evaluation.synthetic import predictions, scored

REPEATS = 100
MOST_MISSES = binom.ppf(0.995, REPEATS, 0.05) / REPEATS + 1e-9


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("groups", 400, 120, group=20),
        Scenario("nearly perfect", 100, 10, separation=5),
    ],
    ids=lambda scenario: scenario.name,
)
def test_intervals_hold_where_the_plain_bootstrap_fails(scenario):
    for found in simulate(scenario, REPEATS, n_resamples=60, n_true=50_000).values():
        assert found["Interval given"] > 0.9
        worst = max(found["Missed"], found["Difference missed"], found["False alarms"])
        assert worst <= MOST_MISSES < found["Plain: missed"]


@pytest.mark.parametrize(("n_positive", "group"), [(0, 1), (1, 1), (3, 1), (60, 20), (200, 1)])
def test_too_few_units_of_a_class_give_no_interval(n_positive, group):
    rng, items = (
        np.random.default_rng(0),
        Resampler.binary(np.arange(200) < n_positive, np.arange(200) // group),
    )
    one, other = (items.estimates(rng.random(200)) for _ in range(2))
    for name in FIGURES:
        gap = one[name] - other[name]
        assert (one[name].interval(), gap.interval(), gap.error, gap.p) == (None,) * 4


def test_a_perfect_scorer_gets_the_exact_binomial_bound_on_its_positives():
    labels = np.arange(1000) < 100
    low, high = Resampler.binary(labels).estimates(labels)["pr_auc"].interval()
    assert (low, high) == pytest.approx(binomtest(100, 100).proportion_ci(), abs=0.002)


def test_with_much_data_the_errors_are_the_textbook_ones():
    run = predictions(1500)
    labels, scores, items = run.labels, run.scores, Resampler.binary(run.labels)
    one, other = items.estimates(scores), items.estimates(scores**1.1)
    assert (one["roc_auc"].draws == other["roc_auc"].draws).all()
    wins = scores[labels == 1, None] > scores[labels == 0]
    delong = sum(wins.mean(axis).var() / wins.shape[1 - axis] for axis in (0, 1)) ** 0.5
    assert np.ptp(one["roc_auc"].interval()) == pytest.approx(2 * 1.96 * delong, rel=0.1)
    losses = (-np.log(np.where(labels, each, 1 - each)) for each in (scores, scores**1.1))
    paired = ttest_rel(*losses).confidence_interval()
    found = (one["cross_entropy"] - other["cross_entropy"]).interval()
    assert found == pytest.approx(paired, abs=0.05 * np.ptp(paired))


def test_several_runs_give_their_mean_and_copies_of_an_item_add_no_certainty():
    run = predictions(200)
    runs = np.array([run.scores, run.scores.round(1).clip(0.01, 0.99)])
    once = Resampler.binary(run.labels).estimates(runs)
    for name, figure in (("pr_auc", average_precision_score), ("cross_entropy", log_loss)):
        assert once[name].value == pytest.approx(np.mean([figure(run.labels, s) for s in runs]))
    copied = Resampler.binary(run.labels.repeat(5), np.arange(200).repeat(5)).estimates(
        runs.repeat(5, 1)
    )
    for name in FIGURES:
        assert copied[name].interval() == pytest.approx(once[name].interval())


def test_units_come_from_their_column_or_else_from_texts_and_the_runs_group(tmp_path):
    columns = {"text": ["a", "A ", "b", "c"], "author": ["x", "y", "z", "z"]}
    assert scored([0] * 4, [0.5] * 4, unit=[7, 3, 7, 1], **columns).units.tolist() == [0, 1, 0, 2]
    # As version 0.1 wrote it, for data that has a column called `unit`.
    path, old = tmp_path / "old.parquet", scored([0] * 4, [0.5] * 4, unit=["sales"] * 4, **columns)
    old.table.write_parquet(path, metadata={"marginal_abuse": json.dumps({"format_version": 1})})
    assert Predictions.load(path).units.tolist() == [0, 0, 1, 2]
    assert Predictions.load(path, group="absent").units.tolist() == [0, 0, 1, 2]
    grouped = Predictions.load(path, group="Author")
    assert grouped.units.tolist() == [0, 0, 1, 1]
    assert grouped.table["data.unit"].to_list() == ["sales"] * 4
