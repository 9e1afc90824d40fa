import json

import numpy as np
import polars as pl
import pytest

from marginal_abuse.evaluation.breakdowns import default_slices
from marginal_abuse.shipping import evaluate
from tests.evaluation import synthetic


@pytest.fixture(scope="module")
def two_views():
    """Votes by two teams who see different things, and each item as the team `day` sees it."""
    random = np.random.default_rng(0)
    seen = random.normal(size=(400, 1)) + 0.7 * random.normal(size=(400, 2))
    items, raters = np.nonzero(random.random((400, 24)) < 0.25)
    felt = seen[items, raters % 2] + random.normal(0, 0.3, len(items))
    team, grades = np.array(["day", "night"])[raters % 2], np.searchsorted([0, 1], felt)
    votes = {"item": items, "rater": raters, "team": team, "yes": felt > 0, "grade": grades}
    return pl.DataFrame(votes), seen[:, 0]


def test_the_model_follows_the_team_whose_view_it_has(cli, two_views, tmp_path):
    votes, seen = two_views
    votes.drop("team").write_csv(labels := tmp_path / "votes.csv")
    votes.select("rater", "team").unique().write_csv(people := tmp_path / "people.csv")
    pl.DataFrame({"item": range(400), "score": seen}).write_csv(scores := tmp_path / "scores.csv")
    options = ["--label=yes", "--rater_groups=team", "--backgrounds", people, "--out", tmp_path]
    result = cli("evaluate", "--scores", scores, labels, *options)
    found = json.loads((tmp_path / "evaluation.json").read_text())
    day, night = found["rater_groups"]["team"].values()
    assert day["agreement_low"] > night["agreement_high"]
    assert day["differs"]
    assert day["gap"] == pytest.approx(day["agreement"] - night["agreement"], abs=0.05)
    assert day["n_votes"] + night["n_votes"] == found["raters"]["overall"]["n_votes"]
    for output in (result.out, (tmp_path / "report.html").read_text()):
        assert "the model follows some raters more closely" in output


def test_each_question_has_its_own_groups(two_views, tmp_path):
    votes, seen = two_views
    answer = np.eye(3)[np.searchsorted([0, 1], seen)]
    columns = {f"{name}.p_{k}": answer[:, k] for name in ("grade", "class") for k in range(3)}
    asked = {"grade": {"grades": [0, 1, 2]}, "class": {"label": "grade"}}
    scores = pl.DataFrame({"item": range(400), **columns})
    found = evaluate(
        votes, scores=scores, questions=asked, rater_groups="team", out=tmp_path, doubts="ignore"
    )
    for own in found.summary["questions"].values():
        day = own["rater_groups"]["team"]["day"]
        assert day["differs"]
        assert day["gap_low"] > 0.1
    assert (tmp_path / "report.html").read_text().count("Raters by team") == 2


def test_a_run_whose_labels_are_gone_needs_a_file_of_backgrounds(cli, tmp_path):
    run = synthetic.write_run(tmp_path / "run")
    result = cli("evaluate", run, "--rater_groups=team")
    assert result.status == 2
    assert "--backgrounds" in result.err
    people = pl.DataFrame({"rater": [f"r{n}" for n in range(12)], "team": ["a"] * 6 + ["b"] * 6})
    groups = evaluate(run, rater_groups=["team"], backgrounds=people).summary["rater_groups"]
    assert groups["team"]["a"]["positive_rate"] < groups["team"]["b"]["positive_rate"]


def test_a_verdict_names_no_background_since_the_model_card_quotes_it(tmp_path):
    items = np.arange(1200)
    labels = pl.DataFrame({"item": items, "rater": items % 12, "label": items // 12 % 2})
    labels = labels.with_columns(creed=pl.col("rater") < 3)
    scores = labels.select("item", score=0.8 * (pl.col("label").cast(bool) | pl.col("creed")))
    for rows, named in ((labels, False), (labels.with_columns(rater=items % 7), True)):
        found = evaluate(rows, scores=scores, groups=["creed"], out=tmp_path).summary
        assert any(row["overflagged"] for row in found["groups"]["creed"])
        assert ("creed" in str(found["verdict"])) == named


def test_our_own_bookkeeping_is_no_slice():
    marks = dict.fromkeys(("suggested_as", "later_raters"), ["test", None] * 300)
    assert default_slices(synthetic.predictions().with_columns(**marks)) == ["forum", "about"]
