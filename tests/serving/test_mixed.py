"""Bundles for classes, grades, several questions and context. The data is simulated."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import average_precision_score

from benchmarks import kills
from marginal_abuse.data import load
from marginal_abuse.encoding.tokenizer import read_windows
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.summary import view_evaluations
from marginal_abuse.files import read_json
from marginal_abuse.models import Classifier
from marginal_abuse.serving import Scorer, score
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.tasks import dotted
from marginal_abuse.training.batches import Split

SIMULATED = "--data.source.path=simulated:n_items=250,n_raters=8,prevalence=0.5"
MIXED = [f"{SIMULATED},questions=3,context=1", "--data.source.context=[post]"]
CLASSES = ("general", "person", "together")
VIEWS = [
    "rude",
    *(f"severity.at_least_{grade}" for grade in (1, 2, 3)),
    *(f"target.is_{name}" for name in CLASSES),
]
ANSWERS = [
    "rude.score",
    *(f"severity.{name}" for name in ("score", "predicted", "p_0", "p_1", "p_2", "p_3")),
    *(f"target.{name}" for name in ("predicted", *(f"p_{own}" for own in CLASSES))),
]
ONE_OF_EACH = ["rude.score", "severity.score", "target.p_person"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A run that was stopped and resumed on two processes, and its bundle with every backend."""
    root, usual = tmp_path_factory.mktemp("mixed"), kills.fit_command
    options = [*MIXED, "--model.max_length=48", "--trainer.max_epochs=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kills, "fit_command", lambda run, **more: [*usual(run, **more), *options])
        assert kills.wait(kills.start([kills.fit_command(root / "calm")], 2)) == [0, 0]
        kills.kill_and_resume(run := root / "run", root / "calm", 2, signal.SIGTERM, False, seed=0)
    commands = [[name, f"--ckpt_path={run / 'best.ckpt'}"] for name in ("validate", "test")]
    assert kills.wait(kills.start(commands, 2)) == [0, 0]
    evaluate(run, groups=["group"])
    return run, export(run, root / "bundle", int8=True, int8_tolerance=1).path


@pytest.fixture(scope="module")
def table(mixed, stored):
    return stored(mixed[0])


@pytest.fixture(scope="module")
def scorer(mixed):
    return Scorer.load(mixed[1], backend="onnx", long_texts="truncate")


def raw(scorer, texts, contexts):
    return scorer.table(texts, contexts)[ONE_OF_EACH].to_numpy()


def assert_close(found, expected):
    assert_frame_equal(found, expected, rel_tol=0, abs_tol=1e-5)


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_trained_on_two_processes_and_resumed_it_scores_as_its_checkpoint(
    cli, mixed, table, tmp_path, backend
):
    table.select("item", "text", "post").write_csv(path := tmp_path / "texts.csv")
    options = ["--backend", backend, "--long_texts=truncate", "--out", tmp_path / "out.parquet"]
    assert cli("score", mixed[1], path, *options).status == 0
    found, same = pl.read_parquet(tmp_path / "out.parquet"), ["item", *ANSWERS, "truncated"]
    assert_close(found[same], table[same])
    assert min(np.ptp(found[name].to_numpy()) for name in ANSWERS if "score" in name) > 1e-3
    assert 0 < found["context_truncated"].sum() < len(found)
    decisions = {f"{view}.{column}" for view in VIEWS for column in ("flagged", "probability")}
    assert set(found.columns) == {*same, *decisions, "context_truncated", "n_windows"}


def test_each_views_flags_are_those_that_evaluate_reported(mixed, table, scorer):
    found = scorer.table(table["text"], table)
    views = view_evaluations(read_json(mixed[0] / "evaluation" / "evaluation.json"))
    assert list(scorer.thresholds) == [dotted(*names) for names in views] == VIEWS
    for (question, name), view in views.items():
        flagged = found[dotted(question, name, "flagged")].filter(table[f"{question}.label"] >= 0)
        assert scorer.thresholds[dotted(question, name)] == view["threshold"]["value"]
        assert flagged.sum() == view["threshold"]["test"]["n_flagged"]


def test_int8_is_measured_as_the_mean_over_views_and_questions(mixed, table, scorer):
    record, val = read_json(mixed[1] / "bundle.json")["int8"], mixed[0] / "val"
    reported = read_json(val / "metrics.json")["pr_auc"]
    assert record["float32"]["pr_auc"] == pytest.approx(reported, abs=1e-3)
    assert record["worst"]["name"] in VIEWS
    assert record["worst"]["loss"] >= record["float32"]["pr_auc"] - record["int8"]["pr_auc"]
    rough = raw(Scorer.load(mixed[1], long_texts="truncate"), table["text"], table)
    assert 1e-6 < np.abs(rough - raw(scorer, table["text"], table)).max() < 0.02


def test_the_card_has_a_row_for_each_view_and_no_contexts(mixed, table):
    card = (mixed[1] / "README.md").read_text()
    answered = table.drop_nulls("severity.label")
    pr_auc = average_precision_score(answered["severity.label"] == 3, answered["severity.p_3"])
    rows = {line.split(" | ")[0][2:].replace("\\", ""): line for line in card.splitlines()}
    assert rows.keys() >= set(VIEWS)
    assert f"| {pr_auc:.3f} (" in rows["severity.at_least_3"]
    assert "needs these columns: post." in card
    content = b"".join(path.read_bytes() for path in mixed[1].rglob("*") if path.is_file())
    assert not [post for post in table["post"] if post and post.encode() in content]


def test_contexts_in_any_form_give_a_column_of_scores_for_each_question(table, scorer):
    texts, posts = table["text"], table["post"]
    expected = table[ONE_OF_EACH].to_numpy()
    for contexts in (table, table[["post"]].to_pandas(), {"Post": posts.to_list()}, iter(posts)):
        np.testing.assert_allclose(raw(scorer, texts, contexts), expected, atol=1e-5)
    assert np.abs(raw(scorer, texts, posts.reverse()) - expected).max() > 1e-4
    assert np.ptp(raw(scorer, ["hi"] * 3, ["", None, float("nan")]), axis=0).max() < 1e-12
    assert raw(scorer, [], []).shape == (0, 3)
    assert scorer.table([], []).schema == scorer.table(texts, posts).schema


@pytest.mark.parametrize(
    ("contexts", "message"),
    [
        (None, "lacks 'post'"),
        ({"parent": ["a", "b"]}, "lacks 'post'"),
        (["a"], "2 texts, but the context 'post' has 1"),
        ("ab", "list of contexts"),
        (["a", 3], "context at position 1 is int"),
    ],
)
def test_wrong_contexts_are_refused(scorer, contexts, message):
    with pytest.raises(UserError, match=message):
        raw(scorer, ["one", "two"], contexts)


def test_several_contexts_are_joined_as_in_training(scorer):
    votes = {"item": [1, 2], "rater": "a", "label": [0, 1], "reply": ["yes", "no"]}
    frame = pl.DataFrame(votes | {"text": [" a post ", None], "Title": ["007", "b\nc "]})
    split = Split.of(load(frame, text="reply", context=["title", "text"]))
    contexts = [context for _, context in split.inputs()]
    of_two = Scorer(replace(scorer.bundle, context=tuple(split.context)), "torch")
    with patch("marginal_abuse.serving.scorer.read_windows", wraps=read_windows) as reader:
        of_two.table(frame["reply"], frame)
    assert reader.call_args.args[2] == contexts
    assert [context.split() for context in contexts] == [["007", "a", "post"], ["b", "c"]]


def test_score_refuses_a_file_without_the_context_unless_it_is_named(cli, mixed, table, tmp_path):
    table.select("item", "text", parent="post").write_csv(path := tmp_path / "texts.csv")
    result = cli("score", mixed[1], path, "--out", out := tmp_path / "scores.csv")
    assert (result.status, "'post'" in result.err, out.exists()) == (2, True, False)
    assert "model reads 'post'" in cli("score", mixed[1], path, "--context=[parent,item]").err
    found = score(mixed[1], path, context="parent", backend="onnx", long_texts="truncate")
    assert_close(found[ANSWERS], table[ANSWERS])


def test_thresholds_are_replaced_all_at_once_or_by_name(cli, mixed, table, scorer, tmp_path):
    table.select("text", "post").write_csv(path := tmp_path / "texts.csv")

    def flags(*options):
        found = pl.read_csv(cli("score", mixed[1], path, *options).out.encode())
        return {view: found[f"{view}.flagged"].sum() for view in VIEWS}

    assert flags("--threshold", 0) == dict.fromkeys(VIEWS, len(table))
    named = flags("--threshold", "{severity.at_least_1: 1, rude: 0}")
    assert named == flags() | {"severity.at_least_1": 0, "rude": len(table)}
    assert "It has 'rude', " in cli("score", mixed[1], path, "--threshold", "{severity: 1}").err


def test_a_long_text_gets_each_questions_and_each_views_highest_window(mixed, table):
    words = [word for word in " ".join(table["text"]).split() if word.isalpha()][:120]
    windows = Scorer.load(mixed[1], backend="onnx", batch_size=1)  # a row has room for 45 tokens
    parts = [words[:45], *(words[start : start + 43] for start in (0, 33, 66, 77))]
    each = windows.table(map(" ".join, parts), [" ".join(words[:2])] * len(parts))
    found = windows.table([" ".join(words)], [" ".join(words[:2])])
    assert found["n_windows"].item() == each["n_windows"].sum() == 5
    # No class of `target` is named harmless, or sounds so, and `general` is the commonest.
    each = each.with_columns((1 - pl.col("target.p_general")).alias("target.score"))
    for question in windows.tasks:
        own = [name for name in ANSWERS if name.startswith(question)]
        assert_close(found[own], each[each[f"{question}.score"].arg_max()][own])
    probabilities = each.select(f"{view}.probability" for view in VIEWS)
    assert_close(found[probabilities.columns], probabilities.max())
    assert len({column.arg_max() for column in probabilities}) > 1


def test_onnx_needs_no_torch(mixed):
    code = "import sys; from marginal_abuse.serving import score; "
    code += "score(sys.argv[1], [{'text': 'a', 'post': 'b'}]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, mixed[1]]).returncode == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own["views"].pop("at_least_2"), "at_least_2"),
        (lambda own: own["views"]["at_least_2"].update(threshold=2), "severity.threshold"),
        (lambda own: own["pooling"]["task"]["classes"].pop(), "damaged"),
    ],
)
def test_an_altered_question_is_refused(mixed, tmp_path, change, message):
    path = shutil.copytree(mixed[1], tmp_path / "copy") / "bundle.json"
    change((manifest := read_json(path))["questions"]["severity"])
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=message):
        Scorer.load(path.parent)


def test_every_question_is_checked_against_the_checkpoint(mixed, tmp_path, monkeypatch):
    def shifted(model, features, right=Classifier.head_logits):
        logits = right(model, features)
        logits[:, -1] += 0.1  # of the last question
        return logits

    monkeypatch.setattr(Classifier, "head_logits", shifted)
    with pytest.raises(UserError, match="not its head's"):
        export(mixed[0], tmp_path / "bundle")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("majority_soft", [f"{SIMULATED},grades=4", "--model.frozen=true"]),
        ("multi_task", [*MIXED, "--model.pooling=vote"]),
        ("multi_label_label_model", [f"{SIMULATED},context=1", MIXED[1]]),
    ],
)
def test_other_methods_and_lone_questions_export(fit, stored, tmp_path, method, options):
    bundle = export(fit(tmp_path / "run", *options, method=method), tmp_path / "bundle")
    scorer, table = Scorer.load(bundle), stored(tmp_path / "run")
    found = scorer.table(table["text"], table if scorer.context else None)
    same = [name for name in found.columns if name in table and "predicted" not in name]
    assert_close(found[same], table[same])
    assert bundle.thresholds == scorer.thresholds
    if not scorer.context:
        assert found.columns[:7] == [
            "score",
            "predicted",
            *(f"p_{k}" for k in range(4)),
            "at_least_1.flagged",
        ]
        np.testing.assert_allclose(scorer.predict(table)["score"], table["score"], atol=1e-5)
        with pytest.raises(UserError, match="trained without context"):
            raw(scorer, ["a text"], ["a context"])
