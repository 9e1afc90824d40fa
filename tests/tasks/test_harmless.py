"""No class is harmless because it comes first in the alphabet."""

import numpy as np
import polars as pl
import pytest

from marginal_abuse import UserError, training
from marginal_abuse.data import load, load_questions
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.web.settings import ATTRIBUTES
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.tasks import Task

WORDS = {
    "abuse": ["idiot", "moron", "fool"],
    "normal": ["tea", "rain", "garden"],
    "spam": ["buy", "cheap", "offer"],
}
SETTINGS = {"model.max_length": 8, "trainer.enable_progress_bar": False}
SHORT = ["idiot moron fool idiot fool", "tea rain garden tea rain"]
LONG = "tea rain garden " * 4 + "idiot moron fool " * 3 + "garden tea rain " * 4


def labels(classes=("abuse", "normal", "spam", "abuse")):
    """Simulated texts that their words give away. The harmless class is not the commonest."""
    random = np.random.default_rng(0)
    rows = [
        (str(item), " ".join(random.choice(WORDS[label], 6)), label)
        for item, label in enumerate(classes * 40)
    ]
    items = pl.DataFrame(rows, ["item", "text", "label"], orient="row")
    return items.join(pl.DataFrame({"rater": ["a", "b"]}), how="cross")


def fit(out, data, **options):
    return training.fit(data, out=out, encoder="scratch", frozen=True, settings=SETTINGS, **options)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("named"), labels(), harmless="Normal")


def test_score_is_the_chance_of_any_class_but_the_harmless_one(named, tmp_path):
    assert [*evaluate(named).thresholds] == ["is_abuse", "is_spam"]
    for model in (named, export(named, tmp_path / "bundle", onnx=False)):
        table = Scorer.load(model).table([*SHORT, LONG])
        np.testing.assert_allclose(table["score"], 1 - table["p_normal"])
        assert (table["score"] > 0.5).to_list() == [True, False, True]
        assert table["predicted"].to_list() == ["abuse", "normal", "abuse"]
        assert table.select(pl.col("^.*flagged$")).columns == [
            "is_abuse.flagged",
            "is_spam.flagged",
        ]


def test_other_labels_take_the_models_harmless_class(named, tmp_path):
    new = labels().with_columns(pl.col("text") + " today")
    assert [*evaluate(named, new, out=tmp_path).thresholds] == ["is_abuse", "is_spam"]


def test_without_it_there_is_no_score_and_the_abusive_window_is_reported(named, tmp_path):
    run = fit(tmp_path / "run", labels())
    assert "score" not in training.test(run).predictions.table
    evaluate(run, against=named, out=tmp_path / "evaluation")  # which lacks a decision
    for model in (run, export(run, tmp_path / "bundle", onnx=False)):
        table = Scorer.load(model).table([*SHORT, LONG])
        assert "score" not in table
        assert table["predicted"].to_list() == ["abuse", "normal", "abuse"]


def test_a_warm_start_keeps_it_unless_the_labels_are_read_anew(named, tmp_path):
    kept = fit(tmp_path / "kept", labels(), warm_start=named, score=[])
    assert Scorer.load(kept).decisions == ["is_abuse", "is_spam"]
    anew = fit(tmp_path / "anew", labels(), warm_start=named, negative="normal", score=[])
    assert Scorer.load(anew).decisions == [""]


def test_of_two_classes_the_other_one_answers_as_toxicity():
    two = labels(("abuse", "normal"))
    assert ATTRIBUTES.decisions({"": Task.of(load(two))}, None) == {}
    task = Task.of(load(two, harmless="normal"))
    assert ATTRIBUTES.decisions({"": task}, None) == {"TOXICITY": "is_abuse"}


def test_with_no_telling_name_the_commonest_class_is_no_flag():
    votes = load(labels(("abuse", "normal", "normal")).with_columns(pl.col("label").str.reverse()))
    assert Task.of(votes).score(np.array([[0.9, 0.1], [0.01, 0.99]])).argmax() == 0


def test_a_tie_goes_against_the_harmless_class_and_gold_labels_keep_their_meaning():
    tied = pl.DataFrame({"item": ["1", "1"], "rater": ["a", "b"], "label": ["abuse", "normal"]})
    votes = load(tied, harmless="normal", gold={"1": "normal"})
    assert votes.classes[votes.majority()[0]] == "abuse"
    assert votes.classes[votes.items["gold"][0]] == "normal"


def test_each_question_has_its_own():
    table = labels().with_columns(other="label", flag=pl.col("label") == "spam")
    questions = "{label: {}, other: {harmless: spam}, flag: {}}"
    votes = load_questions(table, questions=questions, harmless="normal").votes
    assert [question.harmless for question in votes.values()] == ["normal", "spam", None]


@pytest.mark.parametrize(
    "settings",
    [
        {"harmless": "nromal"},
        {"harmless": "normal", "positive": "abuse,spam"},
        {"harmless": "spam", "grades": "normal,spam,abuse"},
        {"harmless": "normal", "questions": "{a: {label: label}, b: {label: label, harmless: x}}"},
    ],
)
def test_one_that_would_be_ignored_is_refused(settings):
    with pytest.raises(UserError, match=r"`harmless` is .* no class of"):
        load_questions(labels(), **settings)
