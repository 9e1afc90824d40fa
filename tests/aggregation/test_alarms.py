import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from marginal_abuse.aggregation import FlyingSquid, Snorkel, aggregate, get_aggregator
from marginal_abuse.data import simulate


def alarms(aggregator, votes):
    return {alarm.kind: alarm.message for alarm in aggregate(aggregator, votes).alarms}


@pytest.mark.parametrize(
    "method", ["majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian"]
)
def test_a_healthy_crowd_raises_none(method):
    assert not alarms(get_aggregator(method), simulate(n_items=2000, n_spammers=2).annotations)


def test_a_wrong_prior_moves_prevalence_and_overturns_unanimous_votes():
    votes = simulate(n_items=1000, votes_per_item=3, prevalence=0.1).annotations
    found = alarms(FlyingSquid(prior=0.95), votes)
    assert f"majority vote to {(votes.positive_share() > 0.5).mean():.1%}" in found["prevalence"]
    assert f"of {np.isin(votes.positive_share(), [0, 1]).sum()} unanimous" in found["overturned"]


@pytest.mark.parametrize(
    ("prior", "wording"),
    [
        (0.001, "{0:.1%} if no tie goes to it ({1:.1%}"),
        (0.99, "{1:.1%} if all ties go to it ({0:.1%}"),
    ],
)
def test_the_prevalence_alarm_says_how_ties_were_counted(prior, wording):
    votes = simulate(n_items=1000, votes_per_item=4, prevalence=0.2).annotations
    shares = (votes.positive_share() > 0.5).mean(), (votes.positive_share() >= 0.5).mean()
    assert wording.format(*shares) in alarms(FlyingSquid(prior=prior), votes)["prevalence"]


def test_ties_that_go_the_other_way_are_no_shift():
    votes = simulate(n_items=2000, votes_per_item=2, prevalence=0.1, n_raters=10).annotations
    assert "prevalence" not in alarms(Snorkel(prior=0.1), votes)


@pytest.mark.parametrize("method", ["dawid_skene", "snorkel", "bayesian", "one_coin"])
def test_step_limit(method, small):
    assert "n_iter" in alarms(get_aggregator(method, n_iter=1), small)["convergence"]


def test_raters_who_share_few_items():
    votes = simulate(n_items=300, n_raters=300, votes_per_item=2, skew=0).annotations
    assert "fewer than 10 items" in alarms(Snorkel(), votes)["overlap"]


def test_mostly_single_votes(votes_of):
    rows = [(item, "a", item % 2) for item in range(100)]
    votes = votes_of(rows + [(item, "b", item % 2) for item in range(20)])
    assert "80% of the items have one vote" in alarms(Snorkel(), votes)["overlap"]


@pytest.mark.parametrize("seed", range(3))
def test_groups_with_no_item_in_common_are_counted_as_scipy_does(seed, votes_of):
    pairs = np.random.default_rng(seed).integers(0, 200, (110, 2))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]].repeat(10, axis=0)
    votes = votes_of((item, rater, item % 2) for (item, _), rater in np.ndenumerate(pairs))
    links = np.zeros((votes.n_raters,) * 2)
    links[tuple(votes.rater_index.reshape(-1, 2).T)] = 1
    n_groups, _ = connected_components(links, directed=False)
    assert f"form {n_groups} groups" in alarms(FlyingSquid(), votes)["overlap"]


def test_a_shift_in_prevalence_comes_with_advice():
    votes = simulate(n_items=1000, votes_per_item=3, prevalence=0.1).annotations
    assert "Read some of the items" in alarms(FlyingSquid(0.95), votes)["prevalence"]


def test_falling_back_for_want_of_overlap_is_one_alarm():
    found = alarms(get_aggregator("bayesian"), simulate(n_items=200, votes_per_item=1).annotations)
    assert list(found) == ["fallback"]
    assert "overlap too little" in found["fallback"]
