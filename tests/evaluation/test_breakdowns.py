from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from marginal_abuse.evaluation.breakdowns import default_slices, group_metrics, slice_metrics
from marginal_abuse.evaluation.raters import rater_accuracy, uncertainty
from tests.evaluation.synthetic import predictions, scored


def test_group_aucs_equal_their_definitions():
    run = predictions()
    labels, scores, about = run.labels, run.scores.round(1), run.table["about"]
    rows = group_metrics(scored(labels, scores, about=about), "about", 0.5)
    assert [row["group"] for row in rows] == ["men", "migrants", "women", None]
    for row in rows:
        member = np.array([(row["group"] or "") in cell.split("|") for cell in about])
        for name, keep in {
            "subgroup_auc": member,
            "bpsn_auc": member != labels,
            "bnsp_auc": member == labels,
            "overall_auc": slice(None),
        }.items():
            assert row[name] == pytest.approx(roc_auc_score(labels[keep], scores[keep]))
        assert row["false_positive_rate"] == (scores >= 0.5)[member & (labels == 0)].mean()


@pytest.mark.parametrize("cells", [["a | b|a", "b", None, " "], [["a", "b", "a"], ["b"], None, []]])
def test_an_item_is_in_several_groups_or_in_none(cells):
    rows = group_metrics(scored([1, 0, 1, 0], [0.9, 0.2, 0.6, 0.7], g=cells), "g", None)
    assert pl.DataFrame(rows).select(
        "group", "n_items", "subgroup_auc", "false_positive_rate"
    ).rows() == [
        ("a", 1, None, None),
        ("b", 2, 1.0, None),
        (None, 2, 0.0, None),
    ]


DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(50)]


@pytest.mark.parametrize(
    ("values", "first"),
    [
        (list(range(50)), "0 to 9"),
        ([str(n) for n in range(50)], "0 to 9"),
        ([n / 7 for n in range(50)], "0.0 to 1.28571"),
        (DAYS, "2024-01-01 to 2024-01-10"),
        ([f"{day}T10:00:00Z" for day in DAYS], "2024-01-01 to 2024-01-10"),
    ],
)
def test_many_numbers_or_dates_are_sliced_by_range(values, first):
    rows = slice_metrics(scored([0, 1] * 26, [0.5] * 52, x=[*values, None, None]), "x", 0.5)
    assert [row["n_items"] for row in rows] == [10, 10, 10, 10, 10, 2]
    assert (rows[0]["value"], rows[-1]["value"]) == (first, None)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (["10", "9", "", "9"], ["9", "10", None]),
        (["007", "7", "7", "7"], ["007", "7"]),
        ([True, False, None, True], ["false", "true", None]),
        ([1.0, float("nan"), None, 1.0], ["1.0", None]),
        ([None] * 4, [None]),
    ],
)
def test_few_values_keep_their_names(values, names):
    rows = slice_metrics(scored([0, 1] * 2, [0.5] * 4, x=values), "x", 0.5)
    assert [row["value"] for row in rows] == names


def test_default_slices_are_the_datas_categories():
    assert default_slices(predictions(heads=True)) == ["forum", "about"]
    assert default_slices(scored([0, 1] * 2, [0.5] * 4, x=[timedelta(1), timedelta(2)] * 2)) == []


def test_accuracy_on_individual_votes_in_a_worked_example():
    run = scored(
        [1, 0],
        [0.5, 0.2],
        raters=[["a", "b", "c"], ["a"]],
        votes=pl.Series([[1, 1, 0], [0]], dtype=pl.List(pl.UInt8)),
        vote_scores=[[0.9, 0.8, 0.1], [0.6]],
    )
    found = rater_accuracy(run)
    assert found["overall"]["accuracy"] == 3 / 4
    assert (found["floor_answer"], found["overall"]["floor_accuracy"]) == ("no", 2 / 4)
    mostly_yes = rater_accuracy(scored([1], [0.1], raters=[["a", "b", "c"]], votes=[[1, 1, 0]]))
    assert (mostly_yes["floor_answer"], mostly_yes["overall"]["floor_accuracy"]) == ("yes", 2 / 3)
    keys = ("rater", "n_votes", "accuracy", "head_accuracy", "others_accuracy")
    assert [tuple(row[key] for key in keys) for row in found["by_rater"]] == [
        ("a", 2, 1.0, 0.5, 0.5),
        ("b", 1, 1.0, 1.0, 0.5),
        ("c", 1, 0.0, 1.0, 0.0),
    ]


def test_both_kinds_of_doubt_are_held_against_disagreement():
    run = predictions(heads=True)
    minority = [min(sum(votes), 5 - sum(votes)) for votes in run.table["votes"]]
    found = uncertainty(run)["measures"]
    doubts = {"score": -abs(run.scores - 0.5), "rater_variance": run.table["rater_variance"]}
    for name, doubt in doubts.items():
        assert found[name]["spearman"] == pytest.approx(spearmanr(doubt, minority).statistic)


def test_single_or_unanimous_votes_leave_the_correlation_undefined():
    assert uncertainty(scored([0, 1], [0.2, 0.6], n_votes=[1, 1], soft_label=[0, 1])) is None
    found = uncertainty(scored([0, 1], [0.2, 0.6], n_votes=[3, 3], soft_label=[0, 1]))
    assert found["measures"]["score"]["spearman"] is None
