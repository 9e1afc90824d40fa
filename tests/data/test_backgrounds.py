import polars as pl
import pytest

from marginal_abuse.data import Source, assign_splits, load, load_questions, storable
from marginal_abuse.errors import UserError

VOTES = pl.DataFrame(
    {
        "item": [1, 1, 2, 2, 3, 3, 4, 4],
        "rater": ["a", "b", "a", "c", "b", "c", "a", ""],
        "label": [0, 1, 0, 0, 1, 1, 0, 1],
        "team": ["North", "South", " north", None, "South", None, None, "East"],
        "seconds": range(8),
    }
)
TEAMS = [("a", "North"), ("b", "South"), ("c", None)]


def test_columns_that_are_constant_for_each_rater_are_kept():
    for rows in (VOTES, VOTES.reverse()):
        votes = load(rows)
        assert votes.backgrounds.filter(pl.col("rater") != "").sort("rater").rows() == TEAMS
        assert "team" not in votes.items.columns
    assert assign_splits(votes, Source()).select_split("train").backgrounds is votes.backgrounds
    assert votes.fingerprint == load(VOTES.drop("team")).fingerprint


def test_a_survey_with_a_row_for_each_rater_keeps_its_other_columns():
    rows = pl.DataFrame({"rater": ["a", "b"], "age": [20, 30], "Q1": [0, 1], "Q2": [1, 1]})
    assert load(rows, items="Q*").backgrounds.rows() == [("a", "20"), ("b", "30")]


def test_our_own_bookkeeping_is_no_background():
    marks = dict.fromkeys(("suggested_as", "later_raters"), pl.lit("test"))
    assert load(VOTES.with_columns(**marks)).backgrounds.columns == ["rater", "team"]


def test_a_second_file_is_joined_even_from_the_labels_folder(tmp_path, caplog):
    VOTES.write_csv(tmp_path / "votes.csv")
    (path := tmp_path / "people.csv").write_text("Worker ID;age\n b ;31\na;20\nz;50\na;20\n")
    found = load(tmp_path, backgrounds=path).backgrounds
    assert found.rows() == [("a", "20", "North"), ("b", "31", "South"), ("c", None, None)]
    assert "no row for 1 of the 3 raters: 'c'" in caplog.text


def test_ids_that_became_decimals_still_match():
    votes = VOTES.head(7).with_columns(pl.col("rater").replace({"a": "1", "b": "2", "c": "3.0"}))
    ages = pl.DataFrame({"rater": ["1.0", "2", "3.0"], "age": [20, 30, 40]})
    assert load(votes, backgrounds=ages).backgrounds["age"].to_list() == ["20", "30", "40"]


def test_a_frame_keeps_its_backgrounds_when_it_is_stored(tmp_path):
    ages = pl.DataFrame({"rater": ["a", "b", "c"], "age": [20, 30, 40]})
    stored = load_questions(storable(VOTES, tmp_path, backgrounds=ages))
    assert stored.backgrounds.select("rater", "team").rows() == TEAMS
    assert stored.backgrounds["age"].to_list() == ["20", "30", "40"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("rater,age\na,20\na,30\n", "two values of 'age'"),
        ("rater,age\nx,20\n", "none of the raters who voted"),
        ("age,team\n20,North\n", "one column of rater ids"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    (path := tmp_path / "people.csv").write_text(content)
    with pytest.raises(UserError, match=cause):
        load(VOTES, backgrounds=path)
