"""Actions: their thresholds, their verdict, their file, and the counts of posts."""

import numpy as np
import pytest

from marginal_abuse import UserError
from marginal_abuse.evaluation import Assessment, EvaluationResult, Target
from marginal_abuse.shipping import evaluate
from marginal_abuse.tasks import Binary, Classes
from marginal_abuse.tasks.actions import actions_for
from tests.evaluation.synthetic import SEVERITY, asked, predictions, write_run

REMOVE, REVIEW = {"name": "remove", "precision": 0.85}, {"name": "review", "recall": 0.9}
VAL, TEST = predictions(seed=1), predictions(seed=2)
TASKS = {"hate": Binary(), "severity": SEVERITY, "spam": Binary()}


def assess(*actions, splits=(VAL, TEST), **target):
    return Assessment(*splits, Target(actions=list(actions), **target), slices=()).result()


def test_each_entry_is_what_its_target_gives_alone():
    settings = {"confidence": 0.9, "prevalence": 0.3}
    both = assess(REMOVE, REVIEW, **settings)
    alone = [assess(precision=0.85, **settings), assess(recall=0.9, **settings)]
    assert both.actions == [action for result in alone for action in result.actions]
    assert [action["threshold"] for action in both.actions] == [each.threshold for each in alone]
    assert (both.status, both.threshold) == ("fit", alone[0].threshold)
    review = both.actions[1]
    caught = both.calibrators[""](TEST.scores)[TEST.labels == 1] >= review["threshold"]
    assert review["test"]["recall"] == pytest.approx(caught.mean())
    assert f"recall is {caught.mean():.1%} (at least" in both.verdict.grounds[-1]
    assert assess().actions == []


def test_a_later_entry_with_no_threshold_decides_the_verdict():
    result = assess(REVIEW, {"name": "ban", "precision": 0.999})
    assert (result.decisions[0].verdict.status, result.status) == ("fit", "unproven")
    assert "never apply, as the data supports no threshold: 'ban'" in result.verdict.cautions[0]
    assert result.posts["counts"]["ban"] == [0, 0]


def test_entries_on_one_decision_share_its_calibrator_and_labels():
    val, test = (
        each.with_columns(gold=[*each.labels[:150], *[None] * 450]) for each in (VAL, TEST)
    )
    val.metadata["gold_sample"] = "random"
    strict = {"name": "ban", "precision": 0.95}  # which takes more positives than the experts have
    assert not assess(strict, splits=(val, test)).decisions[0].threshold.by_experts
    result = assess(REVIEW, strict, splits=(val, test))
    assert result.decisions[0].threshold.by_experts
    assert "experts' labels on 150 validation items" in result.actions[1]["verdict"]["grounds"][0]
    assert sum(result.posts["n_items"]) == 150


def test_an_uncovered_decision_flags_nothing_and_spoils_no_verdict():
    splits = [asked(TASKS, 400, seed, shifts={"spam": -9}) for seed in (1, 2)]
    result = assess(
        REVIEW | {"decision": "severity.at_least_low"}, REVIEW | {"decision": "hate"}, splits=splits
    )
    assert [name for name, value in result.thresholds.items() if value is None] == [
        "severity.at_least_high",
        "spam",
    ]
    assert [question.verdict.status for question in result.questions] == ["fit", "fit", "no_target"]
    assert result.status == "fit"


def test_a_class_that_sounds_harmless_is_not_removed():
    tasks = {"kind": Classes(("fine", "non-consensual"), presumed="fine")}
    result = assess(precision=0.6, splits=[asked(tasks, 200, seed) for seed in (1, 2)])
    assert [action["decision"] for action in result.actions] == ["kind.is_non-consensual"]
    assert result.thresholds["kind.is_fine"] is not None


def test_a_topic_gives_no_text_an_action_unless_it_is_named():
    topic = {"topic": Classes(("news", "sport"), presumed="news")}

    def covered(tasks, **entry):
        return [action["decision"] for action in actions_for([{"name": "remove", **entry}], tasks)]

    both = topic | {"rude": Binary()}
    assert covered(both) == ["rude"]
    assert covered(both, decision="topic") == ["topic.is_news", "topic.is_sport"]
    assert covered(topic, decision="topic") == ["topic.is_news", "topic.is_sport"]
    assert covered(topic) == []


def test_a_topic_alone_gets_thresholds_and_no_actions(cli, tmp_path):
    topic = {"": Classes(("news", "sport"), presumed="news")}
    write_run(tmp_path, *(asked(topic, 300, seed) for seed in (1, 2)))
    printed = cli("evaluate", tmp_path, "--target_precision=0.7").out
    assert "none gets one unless it is named" in printed
    result = EvaluationResult.read(tmp_path / "evaluation/evaluation.json")
    assert (result.actions, result.posts) == ([], None)
    assert None not in result.thresholds.values()
    assert "Of 1,000 posts" not in (tmp_path / "evaluation/report.html").read_text(encoding="utf-8")
    uncovered = evaluate(tmp_path, actions=[{"name": "remove", "precision": 0.7}])
    assert (uncovered.actions, uncovered.status) == ([], "no_target")


def test_a_large_test_split_is_counted_whole_and_embedded_in_part():
    test = predictions(7000, 2)
    result = assess(splits=(VAL, test))
    missed = (result.calibrators[""](test.scores) < result.threshold) & (test.labels == 1)
    assert result.posts["counts"]["allow"][1] == pytest.approx(1000 * np.mean(missed))
    assert all(1000 <= len(side) <= 2000 for side in result.posts["scores"][""])


def test_a_run_keeps_its_actions_until_it_gets_a_new_target(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(evaluate.__globals__, "write_page", lambda *_: None)  # plots are slow
    write_run(tmp_path, *(asked({"": Binary()}, 200, seed) for seed in (1, 2)))
    (file := tmp_path / "actions.yaml").write_text(
        "- {name: hide, precision: 0.7}\n- name: review\n  recall: 0.8\n"
    )
    out = cli("evaluate", tmp_path, "--actions", file).out
    assert "review at 80% recall (fit): precision is" in out
    assert "worth" not in out
    stored = EvaluationResult.read(tmp_path / "evaluation/evaluation.json").actions
    assert [action["name"] for action in stored] == ["hide", "review"]
    assert evaluate(tmp_path).actions == stored
    assert "--actions FILE --confidence 0.8" in cli("evaluate", tmp_path, "--confidence=0.8").err
    assert [action["name"] for action in evaluate(tmp_path, target_recall=0.8).actions] == [
        "review"
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("- {name: a, precison: 0.8}", "Action 1, .*no key 'precison'"),
        ("- {name: a, recall: 0.8}\n- {name: b, recall: 80}", "Action 2, .*0.8 for 80%"),
        ("- {name: a, recall: 80.0}", "Action 1, .*below 1"),
        ("- {name: a, recall: 0.8, precision: 0.8}", "Action 1, .*not both"),
        ("- {name: a}", "needs a `precision` or a `recall`"),
        ("- {name: Allow, recall: 0.8}", "other than 'allow'"),
        ("- {recall: 0.8}", "needs a `name`"),
        ("- {name: off, recall: 0.8}", "`name` cannot be False.*boolean"),
        ("- {name: a, decision: no, recall: 0.8}", "`decision` cannot be False"),
        ("- {name: a, decision: hat, recall: 0.8}", "no decision 'hat'.*'hate', 'severity.at_"),
        ("[]", "one or more"),
        ("- remove", "one or more"),
        ("name: a\nrecall: 0.8", "must be a list"),
        ("- {name: a", "Cannot read the actions in"),
    ],
)
def test_a_bad_file_is_refused_before_the_test_split_is_needed(tmp_path, content, cause):
    asked(TASKS, 20).save(tmp_path / "val/predictions.parquet")
    (tmp_path / "actions.yaml").write_text(content)
    with pytest.raises(UserError, match=cause):
        evaluate(tmp_path, actions=tmp_path / "actions.yaml")


def test_two_targets_point_to_actions(cli, tmp_path):
    result = cli("evaluate", tmp_path, "--target_precision=0.8", "--target_recall=0.8")
    assert (result.status, "--actions" in result.err) == (2, True)
    with pytest.raises(UserError, match="--actions or --target_recall"):
        evaluate(tmp_path, actions=[REMOVE], target_recall=0.8)
