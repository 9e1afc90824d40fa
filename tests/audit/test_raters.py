import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest

from marginal_abuse.audit import audit, flagged_raters
from marginal_abuse.data import simulate


def raters_of(votes):
    return audit(votes, methods=()).raters.sort("rater")


def test_rates_leave_the_raters_own_vote_out_and_have_exact_intervals(from_matrix, honest_votes):
    matrix, _ = honest_votes(80, 5)
    matrix[:, 1:][np.random.default_rng(1).random((80, 4)) < 0.4] = -1
    for column, row in enumerate(raters_of(from_matrix(matrix)).to_dicts()):
        own, others = matrix[:, column], np.delete(matrix, column, axis=1)
        lead = (others == 1).sum(axis=1) - (others == 0).sum(axis=1)
        for name, label, among in (("sensitivity", 1, lead > 0), ("specificity", 0, lead < 0)):
            seen = own[among & (own >= 0)]
            test = binomtest(int((seen == label).sum()), len(seen))
            found = [row[name], row[f"{name}_low"], row[f"{name}_high"]]
            assert found == pytest.approx([test.statistic, *test.proportion_ci()], abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_simulated_spammers_are_flagged_and_ranked_last(seed):
    crowd = simulate(n_spammers=4, seed=seed)
    raters, planted = raters_of(crowd.annotations), crowd.raters["spammer"]
    assert sorted(raters.filter(planted)["rank"]) == [37, 38, 39, 40]
    assert set(raters.filter(planted)["verdict"]) == {"random"}
    assert not raters.filter(~planted)["flagged"].any()
    assert flagged_raters(crowd.annotations) == raters.filter(planted)["rater"].to_list()


def test_each_way_to_be_wrong_gets_its_own_verdict(from_matrix, honest_votes):
    matrix, truth = honest_votes(1500, 15)
    draw = np.random.default_rng(1).random((5, 1500))
    planted = {
        "constant": np.zeros(1500),
        "random": draw[0] < 0.5,
        "contrary": 1 - matrix[:, 2],
        "noisy": np.where(draw[1] < 0.32, 1 - truth, truth),
        "strict": draw[2] < np.where(truth, 0.99, 0.4),
        "lenient": draw[3] < np.where(truth, 0.4, 0.005),
    }
    matrix[:, :6] = np.column_stack(list(planted.values()))
    raters = raters_of(from_matrix(matrix))
    assert raters["verdict"].to_list() == [*planted, *["consistent"] * 9]
    assert sorted(raters["rank"][:4]) == [12, 13, 14, 15]
    assert raters["flagged"].to_list() == [True] * 4 + [False] * 11


@pytest.mark.parametrize("kind", ["always 0", "always 1", "coin", "swapped"])
def test_one_bad_rater_in_a_panel_of_three_takes_all_the_blame(from_matrix, honest_votes, kind):
    matrix, _ = honest_votes(600, 3)
    coin = np.random.default_rng(1).integers(2, size=600)
    matrix[:, 0] = {"always 0": 0, "always 1": 1, "coin": coin, "swapped": 1 - matrix[:, 0]}[kind]
    assert raters_of(from_matrix(matrix))["flagged"].to_list() == [True, False, False]


def test_of_two_raters_who_disagree_neither_is_blamed(from_matrix, honest_votes):
    matrix, _ = honest_votes(600, 2)
    matrix[:, 0] = np.random.default_rng(1).integers(2, size=600)
    assert set(raters_of(from_matrix(matrix))["verdict"]) == {"unclear"}


def test_five_votes_show_neither_skill_nor_fault(from_matrix, honest_votes):
    matrix, truth = honest_votes(400, 8)
    few = np.full((400, 3), -1)
    few[:5] = np.column_stack([truth[:5], np.zeros(5), [*(1 - truth[:3]), *truth[3:5]]])
    raters = raters_of(from_matrix(np.hstack([matrix, few])))[8:]
    assert set(raters["verdict"]) == {"unclear"}
    assert raters["agreement"][0] == 1
    assert raters["agreement_low"][0] < 0.5
    assert (raters["skill_high"] - raters["skill_low"] > 1).all()


@pytest.mark.parametrize("prevalence", [0.03, 0.3])
def test_thousands_of_honest_raters_with_few_votes_are_not_flagged(prevalence):
    crowd = simulate(n_items=8000, n_raters=3000, prevalence=prevalence)
    raters = raters_of(crowd.annotations)
    assert (raters["agreement"] < 0.5).sum() > 20  # whom a plain cut-off would blame
    assert not raters["flagged"].any()


def test_a_rater_given_only_hard_items_is_not_noisy(from_matrix, honest_votes):
    matrix, _ = honest_votes(2000, 9, slip=0.05)
    matrix[:400] = honest_votes(400, 9, seed=1, slip=0.6)[0]
    matrix[400:, 0] = -1
    raters = raters_of(from_matrix(matrix))
    assert raters["agreement"][0] < raters["agreement"][1:].min() - 0.2
    assert not raters["flagged"].any()


def test_a_rater_given_mostly_positive_items_is_not_strict(from_matrix, honest_votes):
    matrix, truth = honest_votes(1000, 6)
    matrix[200:, 0][truth[200:] == 0] = -1
    row = raters_of(from_matrix(matrix)).row(0, named=True)
    assert row["positive_rate"] > 0.55
    assert row["verdict"] == "consistent"


def test_spammers_are_found_among_four_classes(from_matrix, honest_votes):
    matrix, _ = honest_votes(400, 8, shares=(0.4, 0.3, 0.2, 0.1), slip=0.3)
    matrix[:, 0], matrix[:, 1] = 2, np.random.default_rng(1).integers(4, size=400)
    raters = raters_of(from_matrix(matrix, classes="abcd"))
    assert raters["verdict"].to_list() == ["constant", "random", *["consistent"] * 6]
    assert "sensitivity" not in raters.columns


def test_raters_who_share_no_item_have_no_rates(from_matrix):
    raters = raters_of(from_matrix([[0, -1], [1, -1], [-1, 1]] * 20))
    assert set(raters["verdict"]) == {"unclear"}
    assert raters.select(pl.col("agreement", "sensitivity_low").null_count()).row(0) == (2, 2)


def noisy_crowd(seed, n_items, n_raters, per_item):
    """Raters who differ in strictness and agree about as little as real crowds do."""
    random = np.random.default_rng(seed)
    felt = random.normal(size=(n_items, 1)) + random.normal(0, 0.4, n_raters)
    votes = felt + 0.9 * random.normal(size=felt.shape) > 0.8
    return np.where(random.random(votes.shape).argsort(axis=1) < per_item, votes, -1)


@pytest.mark.parametrize(("n_raters", "seed"), [(6, 0), (40, 1), (260, 2)])
def test_coins_that_cast_most_of_the_votes_are_all_flagged(from_matrix, n_raters, seed):
    coins = np.random.default_rng(9).choice([-1, 0, 1], (1500, 4), p=[0.24, 0.38, 0.38])
    raters = raters_of(from_matrix(np.hstack([noisy_crowd(seed, 1500, n_raters, 3), coins])))
    assert raters["verdict"][-4:].to_list() == ["random"] * 4
    assert not raters["flagged"][:-4].any()


def test_a_crowd_with_many_poor_raters_needs_more_evidence_to_clear_one(from_matrix):
    matrix = noisy_crowd(0, 1500, 260, 9)
    blind = np.where(matrix[:, :80] >= 0, np.random.default_rng(1).random((1500, 80)) < 0.3, -1)
    sound, mixed = (
        raters_of(from_matrix(votes))["verdict"].is_in(["consistent", "strict", "lenient"])
        for votes in (matrix, np.hstack([blind, matrix[:, 80:]]))
    )
    assert sound[80:].mean() > 0.8
    assert mixed[80:].mean() < sound[80:].mean()
    assert mixed[:80].sum() < 0.05 * mixed.sum()


def test_most_of_popquorns_raters_are_judged(real_data):
    verdicts = audit("popquorn", methods=(), positive=[3, 4, 5]).summary["verdicts"]
    assert verdicts["unclear"] < 75
    assert verdicts["consistent"] + verdicts["strict"] + verdicts["lenient"] > 180
