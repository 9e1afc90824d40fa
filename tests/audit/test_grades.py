import json

import krippendorff
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from marginal_abuse.audit import audit, krippendorff_alpha
from marginal_abuse.audit.agreement import Others

SCALE = ("none", "low", "medium", "high", "extreme")
EVEN, SKEWED = [-1.5, -0.5, 0.5, 1.5], [0.8, 1.4, 2.0, 2.6]


@pytest.fixture(scope="session")
def graded(from_matrix):
    return lambda matrix, scale=SCALE: from_matrix(matrix, scale, ordered=True)


def panel(n_items, n_raters, seed=0, cuts=EVEN, noise=0.5):
    random = np.random.default_rng(seed)
    seen = random.normal(0, 1.2, (n_items, 1)) + random.normal(0, noise, (n_items, n_raters))
    return np.searchsorted(cuts, seen)


def raters_of(votes):
    return audit(votes, methods=()).raters.sort("rater")


@given(seed=st.integers(0, 999), missing=st.floats(0, 0.7), unused=st.booleans())
def test_ordinal_alpha_equals_the_krippendorff_package(graded, seed, missing, unused):
    matrix = panel(60, 6, seed)
    matrix[unused & (matrix == 3)] = 4
    matrix[:, 1:][np.random.default_rng(seed).random((60, 5)) < missing] = -1
    expected = krippendorff.alpha(
        np.where(matrix < 0, np.nan, matrix).T, level_of_measurement="ordinal"
    )
    assert krippendorff_alpha(graded(matrix)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("size", [3, 4, 5])
def test_each_vote_is_compared_with_the_median_of_the_others(graded, size):
    matrix = panel(50, size, noise=1.5)
    others = np.sort([np.delete(matrix, rater, axis=1) for rater in range(size)]).swapaxes(0, 1)
    lower, upper = others[..., (size - 2) // 2], others[..., (size - 1) // 2]
    found = Others(graded(matrix)).majority()
    assert found.tolist() == np.where(lower == upper, upper, -1).ravel().tolist()


def test_labels_are_medians_and_a_wide_tie_is_queued_before_a_narrow_one(graded):
    rows = [[0, 1, 2, 3, 4], [0, 0, 1, 1, -1], [0, 0, 4, 4, -1], [0, 0, 2, 4, 4]]
    result = audit(graded([*rows, *panel(200, 5)]), methods=["majority"])
    items = result.items.sort(pl.col("item").cast(int))[:4]
    assert items["label"].to_list() == ["medium", "low", "extreme", "medium"]
    assert items["priority"][2] > 2 * items["priority"][1]
    assert (result.summary["kind"], result.summary["n_tied"]) == ("grades", 2)
    assert result.summary["aggregators"][0]["labels_changed"] == 0


def test_two_grades_are_judged_as_yes_and_no_are(from_matrix, graded, honest_votes):
    matrix, _ = honest_votes(300, 6)
    matrix[:, 0] = np.random.default_rng(1).integers(2, size=300)
    binary, scale = audit(from_matrix(matrix), ()), audit(graded(matrix, ("0", "1")), ())
    for table, column in (("raters", "skill"), ("items", "doubt"), ("items", "priority")):
        one, other = (getattr(result, table)[column].to_numpy() for result in (binary, scale))
        assert one == pytest.approx(other, abs=1e-5)
    assert binary.summary["flagged_raters"] == scale.summary["flagged_raters"] == ["r0000"]


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize("cuts", [EVEN, SKEWED])
def test_a_rater_who_is_one_grade_off_is_named_and_not_flagged(graded, cuts, noise):
    matrix = panel(600, 9, cuts=cuts, noise=noise)
    matrix[:, 0], matrix[:, 1] = (matrix[:, 0] + 1).clip(0, 4), (matrix[:, 1] - 1).clip(0, 4)
    matrix[:, 2] = np.random.default_rng(1).permutation(matrix[:, 2])
    result = audit(graded(matrix), methods=())
    raters = result.raters.sort("rater")
    assert raters["verdict"].to_list() == ["strict", "lenient", "random", *["consistent"] * 6]
    assert raters["agreement"][0] < 0.3 < 0.8 < raters["within_one"][0]
    assert "(1 strict, 1 lenient)" in repr(result)


def test_each_way_to_ignore_a_scale_is_flagged(graded):
    matrix = panel(400, 8)
    matrix[:, 0], matrix[:, 1] = 2, 4 - matrix[:, 1]
    matrix[:, 2] = matrix[:, 2].clip(1, 3)  # shunning the extremes is no fault
    verdicts = raters_of(graded(matrix))["verdict"].to_list()
    assert verdicts == ["constant", "contrary", *["consistent"] * 6]


def test_the_colleagues_of_one_strict_rater_are_not_lenient(graded):
    matrix = panel(600, 3)
    matrix[:, 0] = (matrix[:, 0] + 1).clip(0, 4)
    raters = raters_of(graded(matrix))
    assert (raters["shift_high"][1:] < -0.3).all()
    assert raters["verdict"].to_list() == ["strict", "consistent", "consistent"]


def test_a_rater_given_the_worst_items_is_not_strict(graded):
    matrix = panel(800, 6)
    matrix[panel(800, 1, noise=0)[:, 0] < 3, 0] = -1
    row = raters_of(graded(matrix)).row(0, named=True)
    gaps = (matrix[:, 0] - matrix[:, 1:].mean(axis=1))[matrix[:, 0] >= 0]
    assert row["mean_grade"] > matrix[:, 1:].mean() + 1
    assert row["verdict"] == "consistent"
    expected = [gaps.mean(), *ttest_1samp(gaps, 0).confidence_interval()]
    assert [row["shift"], row["shift_low"], row["shift_high"]] == pytest.approx(expected, abs=0.002)


def test_equal_raters_with_few_votes_are_rarely_named_and_their_intervals_hold(graded):
    crowds = []
    for seed in range(5):
        matrix = panel(500, 60, seed, SKEWED if seed % 2 else EVEN)
        matrix[np.random.default_rng(seed).random(matrix.shape).argsort() >= 4] = -1
        crowds.append(raters_of(graded(matrix)))
    raters = pl.concat(crowds)
    assert (raters["shift"].abs() > 0.2).sum() > 10  # whom a plain cut-off would name
    assert raters["verdict"].is_in(["strict", "lenient"]).sum() <= 1
    assert not raters["flagged"].any()
    assert 0.92 < (raters["shift_low"] * raters["shift_high"] <= 0).mean() < 0.99


def test_groups_are_views_and_not_levels(graded):
    views = np.hstack([panel(600, 3, seed=0), panel(600, 3, seed=1)])
    views[:200] = panel(200, 6, seed=2)  # on which the two sides agree
    assert len(audit(graded(views), ()).summary["groups"]) == 2
    levels = (panel(600, 6) + np.repeat([0, 1], 3)).clip(0, 4)
    assert not audit(graded(levels), ()).summary["groups"]


def test_gold_grades_count_near_misses(graded):
    votes = graded([[0, 1, 1], [2, 2, 4], [0, 0, 4]])
    gold = audit(votes, (), gold={"0": "low", "1": "high", "2": "high"}).summary["gold"]["majority"]
    assert (gold["accuracy"], gold["within_one"]) == pytest.approx((1 / 3, 2 / 3))


def test_the_command_gives_strictness_in_every_output(cli, tmp_path):
    matrix = panel(150, 5)
    matrix[:, 0] = (matrix[:, 0] + 1).clip(0, 4)
    rows = [f"{item},r{rater},{SCALE[k]}" for (item, rater), k in np.ndenumerate(matrix)]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["item,rater,label", *rows]))
    grades = f"--grades=[{','.join(SCALE)}]"
    result = cli("audit", labels, grades, "--methods=bayesian", "--out", tmp_path)
    assert "ordinal alpha" in result.out
    assert "'r0' by +0." in result.out
    assert json.loads((tmp_path / "audit.json").read_text())["verdicts"]["strict"] == 1
    assert pl.read_csv(tmp_path / "raters.csv").filter(rater="r0")["shift_low"].item() > 0.5
    assert "gives higher grades" in (tmp_path / "report.html").read_text(encoding="utf-8")
