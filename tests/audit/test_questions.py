import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse.audit import audit
from marginal_abuse.data import Questions

METHODS = ["majority", "flyingsquid"]


@pytest.fixture(scope="module")
def questions(from_matrix, honest_votes):
    """A spammer on one question, a question that is skipped, a rare one, and one of two raters."""
    hate, _ = honest_votes(300, 6)
    hate[:, 0] = np.random.default_rng(1).integers(2, size=300)
    severity, _ = honest_votes(300, 6, 2, shares=(0.5, 0.3, 0.2))
    rare = np.zeros((300, 6))
    rare[:2] = 1
    texts = {"text": [f"text {number}" for number in range(300)]}
    votes = {
        "hate": from_matrix(hate, **texts),
        "severity": from_matrix(severity, ("none", "mild", "strong"), ordered=True, **texts),
        "threat": from_matrix(rare, **texts),
        "^target.*$": from_matrix(severity[:, :2], "abc", **texts),
    }
    votes["severity"] = votes["severity"].select_items(np.arange(300) % 3 > 0)
    return Questions.of(votes)


@pytest.fixture(scope="module")
def result(questions):
    return audit(questions, METHODS)


def test_each_question_is_audited_as_if_it_were_alone(questions, result):
    assert list(result.summary["questions"]) == list(questions.votes)
    for name, votes in questions.votes.items():
        alone = audit(votes, METHODS)
        assert result.summary["questions"][name] == alone.summary == result.questions[name].summary
        assert repr(result.questions[name]) == repr(alone)
        assert_frame_equal(result.raters.filter(question=name)[alone.raters.columns], alone.raters)
        items = alone.items.select("item", "label", "n_votes", "doubt").sort("item")
        own = result.items[["item", *(f"{name}.{column}" for column in items.columns[1:])]]
        assert own.drop_nulls().sort("item").rows() == items.rows()


def test_every_finding_of_a_question_reaches_the_top(questions, result):
    overall = result.summary["findings"]
    for name, votes in questions.votes.items():
        for finding in audit(votes, METHODS).summary["findings"]:
            if (finding["topic"], finding["level"]) != ("raters", "good"):  # others are flagged
                assert any(
                    (top["topic"], top["level"]) == (finding["topic"], finding["level"])
                    and repr(name) in top["detail"]
                    for top in overall
                ), (name, finding)


def test_disagreement_is_reported_once_with_its_advice(from_matrix, honest_votes):
    slips = {"hate": 0.35, "spam": 0.02, "rude": 0.35}
    votes = {name: from_matrix(honest_votes(300, 5, slip=slip)[0]) for name, slip in slips.items()}
    lines = repr(audit(Questions.of(votes), methods=())).splitlines()
    assert lines[-2:] == [
        "- Raters often disagree on 2 questions. See 'hate', 'rude'. "
        "A single vote is unreliable here, so collect several.",
        "- Raters agree well on 1 question. See 'spam'.",
    ]


def test_an_item_has_one_row_and_is_ranked_by_its_most_urgent_question(questions, result):
    items = result.items
    assert items.columns[:6] == ["rank", "item", "question", "doubt", "priority", "text"]
    assert len(items) == 300
    assert items["priority"].is_sorted(descending=True)
    assert (items["severity.n_votes"] == 0).sum() == items["severity.label"].null_count() == 100
    for row in items.to_dicts():
        most = max(row[f"{name}.priority"] or 0 for name in questions.votes)
        assert row["priority"] == row[row["question"] + ".priority"] == most


def test_a_rare_question_and_a_failing_aggregator_stop_nothing(result):
    assert result.summary["flagged_raters"] == ["r0000"]
    found = {finding["topic"]: finding["detail"] for finding in result.summary["findings"]}
    assert found["raters"].startswith("Review 'r0000' on 'hate'. To train without")
    assert found["rare"] == "See 'threat'."
    assert any(trial["error"] for trial in result.questions["^target.*$"].summary["aggregators"])


def test_a_question_with_no_positive_vote_is_reported_by_every_aggregator(from_matrix):
    result = audit(from_matrix(np.zeros((40, 4))))
    assert not result.summary["judged"]
    assert "Too few items are labelled positive" in repr(result)
    assert all(t["error"] or t["prevalence"] == 0 for t in result.summary["aggregators"])


def test_the_page_opens_with_one_table_and_each_question_works_when_opened(
    questions, open_page, tmp_path
):
    markup = "<img src=x onerror=alert(1)>"
    votes = {"hate": questions.votes["hate"], markup: questions.votes["severity"]}
    votes = {name: replace(own, context=("text",)) for name, own in votes.items()}
    audit(Questions.of(votes), ["majority"], out=tmp_path)
    tab = open_page(tmp_path / "report.html")
    assert tab.locator("table:visible").count() == 1
    assert tab.locator("#question-table td:first-child").all_inner_texts() == ["hate", markup]
    ids = tab.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))
    tab.locator("details.part > summary").first.click()
    tab.fill("[data-filter=q1-rater-table]", "flagged")
    assert tab.inner_text("[data-filter=q1-rater-table] + output") == "1 of 6 rows"
    assert "Show context" in tab.inner_text("#q1-item-table")
    assert "text 1" not in tab.inner_text("#q1-item-table")


def test_the_command_prints_one_table(cli, tmp_path):
    data = "simulated:questions=3,n_items=200,n_raters=8"
    result = cli("audit", data, "--methods=majority", "--out", tmp_path)
    summary = json.loads((tmp_path / "audit.json").read_text(encoding="utf-8"))
    assert summary["format_version"] == 2
    assert [line.split()[0] for line in result.out.splitlines()[3:6]] == list(summary["questions"])
    assert result.out.count("alpha") == 1
    assert len(pl.read_csv(tmp_path / "raters.csv")) == 3 * 8
