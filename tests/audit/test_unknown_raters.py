"""Made-up rater ids follow the labels, and nothing may take them for people."""

import numpy as np
import polars as pl
import pytest

from marginal_abuse.aggregation import aggregate_votes
from marginal_abuse.audit import audit
from marginal_abuse.data import load, load_questions
from marginal_abuse.data.loading import storable
from marginal_abuse.training.preparation import DataSettings, prepare

N = 600
RNG = np.random.default_rng(0)
VOTES = np.sort(RNG.random((N, 5)) < np.where(RNG.random((N, 1)) < 0.2, 0.75, 0.1)).astype(int)
TABLE = pl.DataFrame(VOTES).with_row_index("id")
LAYOUTS = [
    (TABLE.unpivot(index="id", value_name="label").drop("variable"), {"rater": "none"}),
    (TABLE, {"rater": "none", "raters": "column_*"}),
    (TABLE.select("id", yes=VOTES.sum(axis=1), no=5 - VOTES.sum(axis=1)), {"counts": "no,yes"}),
]


@pytest.mark.parametrize(("table", "source"), LAYOUTS)
def test_equal_votes_get_equal_labels(table, source):
    labels = aggregate_votes(table, "bayesian", **source)
    chances = labels.items.sort(pl.col("item").cast(int))["p_1"].to_numpy()
    assert (chances > 0.5).tolist() == (VOTES.sum(axis=1) > 2).tolist()
    assert labels.raters.columns == ["rater", "n_votes"]


def test_the_audit_judges_nobody(tmp_path, capsys):
    table, source = LAYOUTS[1]
    result = audit(table, "majority", out=tmp_path, **source)
    assert set(result.raters["verdict"]) == {"unclear"}
    result.show()
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "Nobody knows who gave" in " ".join(text.split())
        assert "column_4</bdi>" not in text
        assert "Skill is" not in text


def test_no_head_learns_the_majority_as_its_rater(tmp_path):
    table, fields = LAYOUTS[0]
    source = storable(table.with_columns(text=pl.format("post {}", "id")), tmp_path, **fields)
    data = prepare(DataSettings(source=source), load_questions(source), 0, None, "cpu")
    votes = data.train.questions.only
    agrees = votes.label_index == votes.majority()[votes.item_index]
    assert np.ptp(np.bincount(votes.rater_index, agrees) / votes.n_items) < 0.07


def test_each_row_of_a_survey_is_one_person():
    assert not load(TABLE.drop("id"), items="column_*", rater="none").report.anonymous
