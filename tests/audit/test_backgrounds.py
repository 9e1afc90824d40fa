import json
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.audit import audit
from marginal_abuse.audit.results import compare_backgrounds
from marginal_abuse.data import load
from marginal_abuse.stats.rater_groups import (
    LEAST_RATERS,
    POOLED,
    RaterEffects,
    anonymous_groups,
    in_order,
)


def crowd(gap=0.0, worse_texts=False):
    """Forty raters. Those of the team `night` feel texts as worse by `gap`, or get worse texts."""
    random = np.random.default_rng(0)
    night, severity = np.arange(40) < 15, random.normal(size=(600, 1))
    felt = severity + gap * night + random.normal(0, 0.1, 40) + random.normal(0, 0.6, (600, 40))
    chance = np.where(worse_texts & (night != (severity > 0)), 0.04, 0.2)
    items, raters = np.nonzero(random.random(felt.shape) < chance)
    grades = np.searchsorted([0, 1], felt[items, raters])
    team = np.where(night, "night", "day")[raters]
    columns = {"item": items, "rater": raters, "grade": grades, "team": team}
    return pl.DataFrame(columns).with_columns(
        yes=pl.col("grade") > 0, topic=pl.Series(["a", "b", "c"]).gather(grades)
    )


def test_popquorns_rates_by_race(cli, real_data, tmp_path):
    options = ["--positive=[3,4,5]", "--rater_groups=race", "--methods=majority"]
    result = cli("audit", "popquorn", *options, "--out", tmp_path)
    groups = json.loads((tmp_path / "audit.json").read_text())["rater_groups"]["race"]
    figures = {
        name: (row["n_votes"], round(row["positive_rate"], 3)) for name, row in groups.items()
    }
    assert figures["White"] == (9804, 0.247)
    assert figures["Black or African American"] == (1685, 0.346)
    assert sum(row["n_votes"] for row in groups.values()) == 13036
    for output in (result.out, *(path.read_text() for path in tmp_path.glob("*.json"))):
        assert "Black or African American" in output
        assert "Arab American" not in output


def test_a_gap_is_found_on_every_kind_of_question(cli, tmp_path):
    crowd(gap=0.6).write_csv(path := tmp_path / "votes.csv")
    asked = "--questions={yes: {}, topic: {}, grade: {grades: [0, 1, 2]}}"
    result = cli("audit", path, asked, "--rater_groups=Team", "--methods=", "--out", tmp_path)
    questions = json.loads((tmp_path / "audit.json").read_text())["questions"]
    yes, topic, grade = (own["rater_groups"]["team"]["night"] for own in questions.values())
    assert yes["differs"] and topic["differs"] and grade["differs"]  # noqa: PT018
    assert yes["gap_low"] < 0.197 < yes["gap_high"]  # the normal curve's share from 0 to 0.6 / 1.17
    assert (topic["gap"] > 0) == (topic["gap_class"] == "c")
    assert grade["gap_low"] < 0.367 < grade["gap_high"]
    assert "By 'team', raters vote differently on 3 questions" in result.out
    assert (tmp_path / "report.html").read_text().count("Raters by team") == 3


def test_a_group_that_got_worse_texts_has_no_gap():
    summary = audit(crowd(worse_texts=True), [], label="yes", rater_groups="team").summary
    day, night = summary["rater_groups"]["team"].values()
    assert night["positive_rate_low"] > day["positive_rate_high"] + 0.2
    assert night["gap_low"] < 0 < night["gap_high"]
    assert not night["differs"]


def test_groups_that_share_few_items_or_none():
    votes = crowd(gap=0.6)
    apart = (pl.col("team") == "night") == (pl.col("item") % 2 == 0)
    few = audit(votes.filter(apart | (pl.col("item") == 1)), [], label="yes", rater_groups="team")
    night = few.summary["rater_groups"]["team"]["night"]
    assert -1 <= night["gap_low"] < night["gap_high"] == 1  # it would reach further
    none = audit(votes.filter(apart), [], label="yes", rater_groups="team")
    assert "No item has votes from two of the groups" in json.dumps(none.summary)


def test_shuffled_backgrounds_rarely_show_a_gap_though_raters_differ_widely():
    votes = load(crowd(gap=1), label="yes")
    facts = (votes.backgrounds.select("rater", pl.col("team").shuffle(n)) for n in range(40))
    assert sum(compare_backgrounds(votes, own)["team"]["day"]["differs"] for own in facts) <= 2


def test_names_and_row_order_change_nothing():
    rows = crowd(gap=0.1)
    renamed = rows.with_columns(rater=99 - pl.col("rater")).reverse()
    one, other = (load(own, label="yes") for own in (rows, renamed))
    one, other = (compare_backgrounds(own, own.backgrounds)["team"] for own in (one, other))
    assert one == other


def test_rater_effects_are_those_of_least_squares():
    votes = load(crowd(gap=0.6).filter(pl.col("item") < 80), label="yes")
    values, n_items = votes.label_index * 1.0, votes.n_items
    design = np.c_[np.eye(n_items)[votes.item_index], np.eye(40)[votes.rater_index]]
    expected = np.linalg.lstsq(design, values)[0][n_items:]
    found = RaterEffects(votes.item_index, votes.rater_index, 40, 1e-6).of(values)
    assert found - found.mean() == pytest.approx(expected - expected.mean(), abs=1e-4)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=7))
def test_no_group_is_small_enough_to_expose_anyone(sizes):
    values = [None] * LEAST_RATERS + [f"g{n}" for n, size in enumerate(sizes) for _ in range(size)]
    groups = Counter(anonymous_groups(pl.Series(values, dtype=pl.String)))
    assert min(groups.values()) >= LEAST_RATERS
    assert groups.total() == len(values)
    assert all(size == sizes[int(name[1:])] for name, size in groups.items() if name[0] == "g")
    assert (POOLED in groups) == any(0 < size < LEAST_RATERS for size in sizes)


def test_ages_are_cut_into_ranges_that_hide_the_extremes():
    groups = anonymous_groups(pl.Series([*map(str, range(20, 59)), "97"]))
    assert in_order(groups[::-1]) == ["under 30", "30 to under 40", "40 to under 50", "50 or more"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--rater_groups=grade", "The backgrounds are 'team'"),
        ("--backgrounds=gone.csv", "gone.csv"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, option, cause):
    crowd().write_csv(path := tmp_path / "votes.csv")
    result = cli("audit", path, "--label=yes", option)
    assert result.status == 2
    assert cause in result.err.splitlines()[-1]
