"""The estimates from a weighted sample, against exact intervals, ppi-python and simulation."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from marginal_abuse.stats import prevalence
from marginal_abuse.stats.prevalence import WeightedSample, chances_among, sampling_weights

EDGES = np.array([0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9])
MIDDLES = (EDGES + np.append(EDGES[1:], 1)) / 2
CUT = 7


def traffic(rng, size, share, skill):
    """Simulated labels, and probabilities that are calibrated only if the skill is 2.5."""
    labels = (rng.random(size) < share) * 1.0
    return labels, expit(2.5 * (rng.normal(size=size) + skill * labels - 1.25) - 2)


def draw(rng, labels, probabilities, n, counts=None):
    counts = np.ones(len(labels)) if counts is None else counts
    bins = np.searchsorted(EDGES, probabilities, "right") - 1
    sizes = np.bincount(bins, counts, len(EDGES))
    weights = sampling_weights(sizes, MIDDLES, [CUT])[bins] * counts
    priorities = rng.random(len(labels)) / weights
    order = priorities.argsort()
    rows = order[:n]
    chances = chances_among(weights[rows], priorities[order], n)
    return rows, WeightedSample(
        sizes, MIDDLES, [CUT], bins[rows], counts[rows], chances, labels[rows]
    )


def figures(sample):
    share, [live] = sample.estimates()
    return np.array([share, live["precision"], live["recall"]], float)


def truth(labels, probabilities, counts=1):
    positives, flagged = labels * counts, probabilities >= EDGES[CUT]
    weights = np.ones(len(labels)) * counts
    caught = positives @ flagged
    return np.array(
        [positives.sum() / weights.sum(), caught / (weights @ flagged), caught / positives.sum()]
    )


@pytest.mark.parametrize("hits", [0, 2, 30, 100])
def test_a_simple_random_sample_gets_the_exact_binomial_interval(hits, monkeypatch):
    monkeypatch.setattr(prevalence, "_DRAWS", 20_000)
    ones = np.ones(100)
    labels = (np.arange(100) < hits) * 1.0
    sample = WeightedSample(
        np.array([1e8]), MIDDLES[:1], [], ones.astype(int) - 1, ones, ones / 1e6, labels
    )
    exact = binomtest(hits, 100).proportion_ci()
    np.testing.assert_allclose(sample.estimates()[0], [hits / 100, *exact], atol=0.003)


def test_the_estimate_is_that_of_prediction_powered_inference():
    from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

    rng = np.random.default_rng(0)
    labels, probabilities = traffic(rng, 200_000, 0.15, 2.5)
    rows, sample = draw(rng, labels, probabilities, 3000)
    arguments = labels[rows], probabilities[rows], probabilities
    [theirs] = ppi_mean_pointestimate(*arguments, w=1 / sample.chances)
    low, high = np.ravel(ppi_mean_ci(*arguments, alpha=0.05, w=1 / sample.chances))
    ours = sample.estimates()[0]
    assert abs(ours.value - theirs) < (high - low) / 8
    assert 0.9 < (ours.high - ours.low) / (high - low) < 1.2


@pytest.mark.parametrize(
    ("share", "skill", "repeated", "skipped"),
    [(0.2, 2.5, False, 0), (0.01, 0, False, 0), (0.03, -2.5, True, 0), (0.1, 2.5, True, 0.5)],
    ids=["good", "useless", "perverse, with repeats", "raters skip abuse"],
)
def test_the_intervals_hold(share, skill, repeated, skipped, monkeypatch):
    monkeypatch.setattr(prevalence, "_DRAWS", 200)
    rng = np.random.default_rng(1)
    labels, probabilities = traffic(rng, 5000, share, skill)
    counts = rng.zipf(2.2, len(labels)) if repeated else np.ones(len(labels))
    true = truth(labels, probabilities, counts)
    answers = np.where(rng.random(len(labels)) < skipped * labels, np.nan, labels)
    found = np.array(
        [figures(draw(rng, answers, probabilities, 150, counts)[1]) for _ in range(150)]
    )
    values, low, high = found.T
    assert ((true >= low.T) & (true <= high.T)).mean(axis=0).min() >= 0.93
    assert (high - low)[0].mean() < 0.15
    if not skipped:
        assert values[0].mean() == pytest.approx(true[0], abs=0.003)


def test_a_good_model_saves_labels(monkeypatch):
    monkeypatch.setattr(prevalence, "_DRAWS", 2)
    rng = np.random.default_rng(2)
    labels, probabilities = traffic(rng, 20_000, 0.12, 2.5)
    errors = []
    for _ in range(150):
        sample = draw(rng, labels, probabilities, 300)[1]
        errors.append(sample.estimates()[0].value - labels.mean())
    assert labels.var() / np.mean(np.square(errors)) > 600


def test_labelling_everything_leaves_no_doubt_but_for_the_unanswered():
    rng = np.random.default_rng(3)
    labels, probabilities = traffic(rng, 80, 0.3, 2.5)
    counts = rng.integers(1, 9, 80)
    true = truth(labels, probabilities, counts)
    found = figures(draw(rng, labels, probabilities, 80, counts)[1])
    np.testing.assert_allclose(found, np.tile(true[:, None], 3))
    answers = np.r_[np.nan, labels[1:]]
    ends = [truth(np.r_[y, labels[1:]], probabilities, counts) for y in (0, 1)]
    found = figures(draw(rng, answers, probabilities, 80, counts)[1])
    np.testing.assert_allclose(found[:, 1:], np.sort(ends, axis=0).T)
