import numpy as np
import pytest

from marginal_abuse.audit import audit
from marginal_abuse.audit.camps import Polychoric, find_camps
from marginal_abuse.data import load, simulate


def crowd(views, n_items=2000, per_item=6, shared=0.5, strictness=0.2, seed=0):
    """Each view is a score for each item; a rater adds noise to it and applies a threshold."""
    random, views = np.random.default_rng(seed), np.array(views)
    scores = random.normal(size=(n_items, views.max() + 2))
    scores = np.sqrt(shared) * scores[:, -1:] + np.sqrt(1 - shared) * scores[:, views]
    scores += 0.5 * random.normal(size=scores.shape)
    votes = scores > 0.6 + np.linspace(-strictness, strictness, len(views))
    return np.where(random.random(votes.shape).argsort(axis=1) < per_item, votes, -1)


@pytest.mark.parametrize("sizes", [(3, 3), (12, 4), (6, 6, 6)])
def test_planted_views_are_recovered(from_matrix, sizes):
    views = np.repeat(range(len(sizes)), sizes)
    groups = find_camps(from_matrix(crowd(views)))
    assert groups.all()
    assert np.array_equal(groups[:, None] == groups, views[:, None] == views)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("n_raters", "n_spammers"), [(6, 0), (40, 8), (200, 10)])
def test_a_crowd_with_one_view_has_no_groups(n_raters, n_spammers, seed):
    votes = simulate(1500, n_raters, n_spammers=n_spammers, seed=seed).annotations
    assert not find_camps(votes).any()


@pytest.mark.parametrize("seed", range(3))
def test_a_smooth_range_of_strictness_is_not_two_groups(from_matrix, seed):
    matrix = crowd([0] * 16, n_items=5000, strictness=1.2, seed=seed)
    assert not find_camps(from_matrix(matrix)).any()


def test_a_minority_view_is_not_flagged_and_a_spammer_still_is(from_matrix):
    matrix = crowd([0] * 9 + [1] * 3, per_item=12, shared=0.1)
    matrix[:, 0] = np.random.default_rng(1).integers(2, size=len(matrix))
    raters = audit(from_matrix(matrix), methods=()).raters.sort("rater")
    assert raters["group"].to_list() == [None] + [1] * 8 + [2] * 3
    assert raters["flagged"].to_list() == [True] + [False] * 11


def test_two_raters_who_swapped_the_labels_are_no_group(from_matrix, honest_votes):
    matrix, _ = honest_votes(800, 9)
    matrix[:, :2] = 1 - matrix[:, :2]
    result = audit(from_matrix(matrix), methods=())
    assert result.summary["groups"] == []
    assert result.raters.sort("rater")["verdict"][:2].to_list() == ["contrary"] * 2


def test_hs_brexit_has_two_consistent_groups_and_no_bad_rater(real_data):
    summary = audit(load("hs_brexit"), methods=()).summary
    groups = summary["groups"]
    assert [g["raters"] for g in groups] == [["Ann1", "Ann2", "Ann3"], ["Ann4", "Ann5", "Ann6"]]
    assert [g["positive_rate"] for g in groups] == pytest.approx([0.05, 0.20], abs=0.01)
    assert summary["flagged_raters"] == []
    assert summary["findings"][0]["topic"] == "groups"


def test_six_raters_who_differ_only_in_strictness_are_not_two_groups(from_matrix):
    found = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        felt = random.normal(size=(1200, 1)) + 0.5 * random.normal(size=(1200, 6))
        found.append(find_camps(from_matrix(felt > np.repeat([0.2, 1.5], 3))).any())
    assert sum(found) <= 1


@pytest.mark.parametrize("cuts", [[0.0], [-0.5, 0.3, 1.0]])
def test_the_correlation_of_impressions_is_recovered_whatever_the_thresholds(from_matrix, cuts):
    felt = np.random.default_rng(0).multivariate_normal([0.3, -1.2], [[1, 0.7], [0.7, 1]], 40_000)
    matrix, first = np.searchsorted(cuts, felt), np.array([True, False])
    thresholds = Polychoric(from_matrix(matrix, "abcd"[: len(cuts) + 1], ordered=True))
    observed = np.corrcoef(matrix.T)[0, 1:]
    assert observed < 0.55
    assert thresholds.latent(observed, first, ~first) == pytest.approx(0.7, abs=0.02)
