from itertools import combinations

import numpy as np
import polars as pl
import pytest
from scipy import stats

from marginal_abuse.evaluation import evaluate
from marginal_abuse.evaluation.raters import _mean, survey_equivalence
from marginal_abuse.evaluation.summary import view_evaluations
from tests.evaluation import synthetic


def panel_model(seed, worth, n_items=3000, n_votes=5):
    """A model whose score is the mean of `worth` further raters' votes."""
    random = np.random.default_rng(seed)
    chances = random.beta(0.7, 1.3, (n_items, 1))
    scores = ((random.random((n_items, worth)) < chances).sum(axis=1) + 0.5) / (worth + 1)
    votes = (random.random((n_items, n_votes)) < chances).astype(int)
    return synthetic.scored(votes.max(axis=1), scores, votes=votes.tolist())


@pytest.mark.parametrize("worth", [0, 1, 2, 3])
def test_a_model_made_of_k_raters_is_worth_k(worth):
    found = survey_equivalence(panel_model(1, worth), panel_model(2, worth), 0.95)
    assert found["low"] <= worth <= found["high"]
    assert found["value"] == pytest.approx(worth, abs=0.4)


def test_the_interval_allows_for_skewed_errors():
    samples = np.random.default_rng(0).normal(size=(2000, 40)) ** 2  # their true mean is 1
    _, low, high = np.array([_mean(values, np.arange(40), 0.95) for values in samples]).T
    plain = stats.ttest_1samp(samples, 1, axis=1).confidence_interval()
    assert np.mean(plain.high < 1) > 0.06
    assert max(np.mean(high < 1), np.mean(low > 1)) < 0.045
    _, *ends = _mean(even := np.linspace(0, 1, 40), np.arange(40), 0.95)
    assert ends == pytest.approx(stats.ttest_1samp(even, 0).confidence_interval())


def test_a_worth_beyond_the_votes_is_not_extrapolated():
    found = evaluate(*(panel_model(seed, 30, 1000, 3) for seed in (1, 2)))["survey_equivalence"]
    assert (found["value"], found["most"]) == (None, 2)
    assert found["sentence"].startswith("The model is worth more than 2 raters, with 95% conf")


def test_one_vote_an_item_gives_no_figure():
    found = evaluate(*(panel_model(seed, 2, 100, 1) for seed in (1, 2)))["survey_equivalence"]
    assert (found["value"], found["text"], found["curve"]) == (None, None, [])
    assert "two or more votes" in found["sentence"]


def test_a_panels_error_is_that_of_trying_every_panel():
    items = panel_model(1, 2, n_items=200, n_votes=4)
    tries = pl.DataFrame(
        [
            {"yeses": sum(votes[k] for k in panel), "hidden": votes[hidden]}
            for votes in items.table["votes"].to_list()
            for hidden in range(4)
            for panel in combinations({*range(4)} - {hidden}, 2)
        ]
    )
    miss = pl.col("hidden") - pl.col("hidden").mean().over("yeses")
    found = survey_equivalence(items, items, 0.95)["curve"][2]["panel_error"]
    assert found == pytest.approx(tries.select((miss**2).mean()).item(), abs=1e-4)


def test_every_decision_has_its_worth_and_a_better_model_more():
    tasks = {"severity": synthetic.SEVERITY, "topic": synthetic.TOPIC}
    good, poor = (
        view_evaluations(evaluate(*(synthetic.asked(tasks, 300, n, noise) for n in (1, 2))))
        for noise in (1.2, 6)
    )
    assert len(good) == 5
    for key, view in good.items():
        assert view["survey_equivalence"]["low"] > poor[key]["survey_equivalence"]["high"]
        assert view["survey_equivalence"]["sentence"].startswith("The model is worth")
        assert "worth" not in str(view["verdict"])
