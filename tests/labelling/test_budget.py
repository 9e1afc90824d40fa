"""`budget` gives the answers that simulated raters are built to have."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import ttest_1samp
from sklearn.metrics import average_precision_score

from marginal_abuse.data import Annotations, Questions, simulate
from marginal_abuse.labelling import Budget, budget
from marginal_abuse.labelling.curves import (
    Judge,
    Learner,
    Plan,
    Point,
    Prices,
    Tradeoffs,
    doubling,
    interval,
    plans_for,
)


def crowd(counts, slips=0.0, signal=4.0):
    """Items with so many votes each, and their features. A slip is a vote for the wrong class."""
    rng, n_items = np.random.default_rng(0), len(counts)
    features = rng.normal(size=(n_items, 40)).astype(np.float32)
    truth = rng.random(n_items) < expit(signal * features[:, 0] - 1)
    rows, raters = np.repeat(range(n_items), counts), np.concatenate([*map(np.arange, counts)])
    votes = truth[rows] ^ (rng.random(len(rows)) < slips)
    items = pl.DataFrame({"item": map(str, range(n_items))})
    names = [f"r{k}" for k in range(max(counts))]
    return Questions.of(Annotations.build(items, names, "01", rows, raters, votes)), features


def tradeoffs(labels, features, draws=3, **prices):
    judge = Judge(labels, np.arange(labels.n_items), 0)
    return Tradeoffs(labels, features, judge, Prices(**prices), draws)


def weighed(*args, **options):
    return Budget(tradeoffs(*args, **options), "none").summary


def test_raters_who_never_differ_make_further_votes_a_waste():
    found = weighed(*crowd([3] * 600), draws=6)
    assert (found["training"]["decision"], found["testing"]["decision"]) == ("items", "items")
    assert [plan["n_items"] for plan in found["training"]["plans"]] == [480, 240, 160]
    assert [plan["cost_ratio"] for plan in found["testing"]["plans"]] == pytest.approx([1, 2, 3])
    ways = found["doubling"]["ways"]
    assert ways["items_with_one_vote"]["gain"] > ways["items"]["gain"] > ways["votes"]["gain"]
    assert ways["votes"]["gain"] < ways["items"]["gain"] / 5


def test_two_votes_make_no_better_a_test_than_one():
    """With ties broken at random, their majority is one random vote."""
    found = weighed(*crowd([3] * 800, slips=0.3), draws=8, vote=0.1, item=5)
    one, two, three = (plan["pr_auc"] for plan in found["testing"]["plans"])
    assert two == pytest.approx(one, abs=0.02)
    assert three > two


def test_careless_raters_and_costly_items_call_for_more_votes():
    found = weighed(*crowd([5] * 800, slips=0.25), draws=6, vote=0.1, item=5)
    assert (found["training"]["decision"], found["testing"]["decision"]) == ("votes", "votes")
    assert found["cost"] == pytest.approx(800 * 5.5)
    for plan in found["training"]["plans"]:
        spent = plan["n_items"] * (5 + 0.1 * plan["votes_per_item"])
        assert spent == pytest.approx(found["training"]["cost"], rel=0.005)
    ways = found["doubling"]["ways"]
    assert ways["votes"]["votes_per_item"] == pytest.approx(60)
    assert ways["votes"]["gain"] > ways["items"]["gain"] / 2


@pytest.mark.parametrize(
    ("counts", "signal", "cause", "ways"),
    [([3] * 300, 0, "no better than guessing", []), ([1] * 300, 4, "a second vote", ["items"])],
)
def test_labels_that_cannot_answer_say_why(counts, signal, cause, ways, tmp_path):
    result = Budget(tradeoffs(*crowd(counts, 0.1, signal)), "none")
    found = result.summary
    for part in (found["training"], found["testing"]):
        assert (part["decision"], cause in part["reason"]) == ("unknown", True)
    assert list(found["doubling"]["ways"]) == ways
    result.write_page(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count(cause) == 1


def test_no_model_is_judged_on_a_copy_of_what_it_trained_on():
    labels, features = crowd([1] * 60, signal=0)
    units, one = np.repeat(range(60), 5), labels.first
    items = pl.DataFrame({"item": map(str, range(300))})
    votes = (np.arange(300), np.zeros(300, int), one.label_index[units])
    copies = Questions.of(Annotations.build(items, ["r"], "01", *votes))
    figures = []
    for own in (units, np.arange(300)):
        learner = Learner(copies, features[units], Judge(copies, own, 0), 2)
        figures.append(learner.point(plans_for(copies, Prices())[0], 300).charted().pr_auc)
    assert figures[0] < 0.6 < 0.9 < figures[1]


def test_pr_auc_is_scikit_learns_averaged_over_grades_and_then_questions():
    labels, rng = simulate(n_items=200, questions=2).questions, np.random.default_rng(0)
    answers = {n: rng.dirichlet([1] * v.n_classes, 200) for n, v in labels.votes.items()}
    expected = [
        np.mean(
            [
                average_precision_score(
                    own.majority() >= k, answers[name][labels.rows[name], k:].sum(axis=1)
                )
                for k in range(1, own.n_classes)
            ]
        )
        for name, own in labels.votes.items()
    ]
    found = Judge(labels, np.arange(200), 0).pr_auc([answers])
    assert found[0, 0] == pytest.approx(np.mean(expected))


def exactly(values):
    """Each replay's figure, which the luck of the items does not move."""
    return np.tile(values, (9, 1)).T


def test_with_no_luck_in_the_items_a_difference_has_students_interval_over_the_replays():
    values = [0.61, 0.58, 0.66, 0.60, 0.64]
    found = interval(exactly(values) - 0.5, n_claims=2)
    expected = ttest_1samp(np.subtract(values, 0.5), 0).confidence_interval(0.975)
    assert (found.low, found.high) == pytest.approx(expected)


def test_the_extrapolation_follows_a_known_law():
    def law(n_items, votes):
        return 0.9 - 2 * (n_items / (0.3 + 0.7 / votes)) ** -0.4

    plans = [Plan(k, np.full(1000, k), Prices()) for k in (1, 3)]
    points = [
        Point(plan, float(size), False, [], exactly([law(size, plan.limit)] * 2))
        for plan in plans
        for size in (100, 200, 400, 800)
    ]
    found = doubling(points, 0)
    assert found.pr_auc_now == pytest.approx(law(1000, 3))
    assert found.ways["items"].gain == pytest.approx(law(2000, 3) - law(1000, 3))
    assert found.ways["votes"].gain == pytest.approx(law(1000, 6) - law(1000, 3))


@given(st.lists(st.integers(1, 14), min_size=1, max_size=20))
def test_a_plan_pays_for_the_votes_that_it_gets(counts):
    labels = crowd(counts)[0]
    plans = plans_for(labels, Prices())
    sizes = [plan.bought(labels, 0).n_votes for plan in plans]
    assert sizes == [round(plan.cost_per_item * len(counts)) for plan in plans]
    assert sizes == sorted({*sizes, sum(counts)})


def test_the_command_on_grades_classes_and_yes_or_no(cli, tmp_path):
    data = "simulated:n_items=200,votes_per_item=2,questions=3,prevalence=0.5"
    result = cli("budget", data, "--encoder=scratch", "--draws=2", "--out", tmp_path)
    assert result.status == 0, result.err
    found = json.loads((tmp_path / "budget.json").read_text())
    page = (tmp_path / "report.html").read_text()
    assert (found["cost"], list(found["judged"])) == (400, ["rude", "severity", "target"])
    for part in ("training", "testing", "doubling"):
        assert found[part]["sentence"] in result.out
        assert found[part]["sentence"] in page
    assert "extrapolation" in found["doubling"]["sentence"]
    assert (page.count("<img"), "simulated" in page) == (1, True)


def test_row_order_raters_names_blank_texts_and_what_a_model_picked_change_nothing():
    votes = simulate(n_items=130, n_raters=5, votes_per_item=2, prevalence=0.4).annotations
    votes = replace(votes, items=votes.items.with_columns(pl.col("text") + " " + pl.col("item")))
    table = votes.items["item", "text"][votes.item_index].with_columns(
        rater=votes.rater_index, label=votes.label_index
    )
    picked = table.head(6).with_columns(rater=pl.lit(9), kind=pl.lit("again"), priority=1)
    new = picked.with_columns(pl.col("item", "text") + "!", kind=pl.lit("new"))
    blank = table.head(6).with_columns(pl.col("item") + "?", text=pl.lit(" "))
    other = pl.concat([table.reverse(), picked[::2], new[::2], blank], how="diagonal")
    first, second = (
        budget(own, encoder="scratch", draws=2).table
        for own in (table, other.with_columns(9 - pl.col("rater")))
    )
    assert first.equals(second)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["simulated:n_items=50"], "at least 100 items"),
        (["simulated:n_items=200,prevalence=0"], "same majority label"),
        (["simulated", "--vote_cost=0"], "more than 0"),
        (["simulated", "--item_cost=nan"], "item_cost"),
        (["simulated", "--draws=1"], "from 2 to 100"),
        (["simulated", "--out", __file__], "is a file"),
    ],
)
def test_mistakes_are_named(cli, args, cause):
    result = cli("budget", *args)
    assert (result.status, cause in result.err) == (2, True), result.err
