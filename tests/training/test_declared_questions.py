"""Questions and context that a config or the command line declares reach the model."""

import re
from pathlib import Path

import polars as pl
import pytest

from marginal_abuse.data import Source, simulate
from marginal_abuse.training.parsing import RunCLI, resolve

PAGE = (Path(__file__).parents[2] / "docs" / "questions.md").read_text()
CONFIG = re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1]
COMMANDS = [
    "fit policy.yaml --out run --encoder scratch --trainer.max_steps 3",
    "evaluate run",
    "export run --out bundle",
    "score bundle new_replies.csv --text reply --out scores.csv",
]


def test_the_documented_policy_is_trained_shipped_and_scored(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = simulate(200, n_raters=5, votes_per_item=3, prevalence=0.4, grades=4, context=1)
    votes = made.annotations
    grade = votes.label_index
    votes.items.select("item", "post", reply="text")[votes.item_index].with_columns(
        rater=votes.rater_index,
        hate=pl.Series(["no", None, "yes", "yes"]).gather(grade),
        severity=pl.Series(["none", "low", "medium", "high"]).gather(grade),
        rules=pl.Series(["", "insult", "threat", "insult|threat"]).gather(grade),
    ).write_csv("labels.csv")
    Path("policy.yaml").write_text(CONFIG)
    Path("new_replies.csv").write_text("id,post,reply\na,who wants cake,not from you\n")
    for command in COMMANDS:
        result = cli(*command.split())
        assert result.status == 0, (command, result.err)
    named = {"hate.score", "breaks_insult.score", "severity.at_least_high.flagged"}
    assert named | {"severity.p_high", "context_truncated"} <= set(
        pl.read_csv("scores.csv").columns
    )
    Path("bare.csv").write_text("id,text\na,not from you\n")
    refusal = cli("score", "bundle", "bare.csv")
    assert refusal.status == 2
    assert "'post'" in refusal.err


ASKED = "{no: {label: a.b, positive: [010, yes]}, z.1: {grades: [1, 0, -1]}}"


@pytest.mark.parametrize(
    "config", [None, "questions: %s", "data: {questions: %s}", "data: {source: {questions: %s}}"]
)
def test_questions_reach_fit_as_typed_and_survive_its_stored_settings(cli, config, tmp_path):
    path, args = tmp_path / "c.yaml", ["--data.source.questions", ASKED]
    if config:
        path.write_text(config % ASKED)
        args = ["--config", str(path)]
    path.write_text(cli("fit", *args, "--print_config").out)
    settings = RunCLI(resolve([path]).items()).datamodule.settings
    assert settings.source == Source(questions=ASKED).with_defaults()
    assert settings.source.questions[0]["positive"] == ["010", "yes"]
    stored = resolve([{"data": settings.plain()}])
    assert stored["data.source.questions"] == settings.source.questions


def test_fit_refuses_two_questions_of_one_name(cli, tmp_path):
    (tmp_path / "c.yaml").write_text("data: {source: {questions: {a: {label: x}, a: {label: y}}}}")
    result = cli("fit", "--config", tmp_path / "c.yaml")
    assert result.status == 2
    assert "Two questions are named 'a'" in result.err
