"""Scores that come from no run, and labels that come from experts."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from sklearn.metrics import average_precision_score

from marginal_abuse import shipping
from marginal_abuse.data import Source, load_questions
from marginal_abuse.errors import UserError
from marginal_abuse.shipping.external_scores import file_assessment
from tests.evaluation.synthetic import predictions, write_run

ITEMS = predictions(400, seed=2).table.with_columns(author=pl.int_range(400) // 10)
VOTES = ITEMS.select("item", "text", "author", rater="raters", label="votes").explode(
    "rater", "label"
)
SCORES = ITEMS.select("item", "score")
GOLD = ITEMS[::4].select("item", label=(pl.col("soft_label") > 0.3).cast(pl.Int8))


def divided(votes=VOTES, scores=SCORES, missing=None, **fields):
    return file_assessment(scores, load_questions(votes, **fields), Source(**fields), missing)


def test_scores_need_no_run_and_their_threshold_is_on_their_own_scale(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = pl.col("label").replace_strict({0: "fine", 1: "toxic"})
    VOTES.with_columns(words).write_csv("labels.csv")
    logits = SCORES.with_columns(score=logit(SCORES["score"].to_numpy()))[20:]
    logits.write_csv("vendor.csv")
    SCORES.write_csv("other.csv")
    flags = (
        "--scores vendor.csv labels.csv --positive toxic --target_recall 0.8 --against other.csv"
    )
    result = cli("evaluate", *flags.split(), "--missing", "skip")
    assert "Fit to ship for 80% recall" in result.out
    assert "20 of the 400 labelled items have no score" in result.out
    found = json.loads((tmp_path / "runs/evaluation/evaluation.json").read_text())
    test = divided(scores=logits, missing="skip").test
    assert (found["validation"]["n_items"] + len(test), found["test"]["n_items"]) == (
        380,
        len(test),
    )
    original = test.table.select("item").join(logits, "item", maintain_order="left")["score"]
    assert found["test"]["pr_auc"] == pytest.approx(average_precision_score(test.labels, original))
    threshold = found["threshold"]
    assert (original >= threshold["original"]).sum() == threshold["test"]["n_flagged"]
    assert (found["against"]["pr_auc"]["difference"], found["against"]["changed"]) == (0, [])
    assert "ckpt" not in (tmp_path / "runs/evaluation/report.html").read_text()


def test_groups_stay_on_one_side_and_are_the_units():
    found = divided(group="author")
    val, test = (set(each.table["author"]) for each in (found.validation, found.test))
    assert (len(val), len(test), val & test) == (20, 20, set())
    assert found.test.units.max() == 19


@pytest.mark.parametrize(
    ("splits", "fields", "sizes"),
    [
        (["train", "train", "val", "test"], {}, (100, 100)),
        (["train", "train", "val", "test"], {"split": "none"}, (200, 200)),
        (["train", "train", "train", "test"], {}, (300, 100)),
        (["test"] * 4, {}, (200, 200)),
        (["train"] * 4, {"test_fraction": 0.75}, (100, 300)),
        (["train"] * 4, {"test_fraction": 0.15}, (340, 60)),
    ],
)
def test_the_datas_own_splits_are_kept_where_they_serve(splits, fields, sizes):
    found = divided(VOTES.with_columns(split=np.repeat(splits, 500)), **fields)
    assert (len(found.validation), len(found.test)) == pytest.approx(sizes, abs=1)
    assert bool(found.notes) == (sum(sizes) < 400)


def test_label_options_and_label_files_are_refused_without_scores(cli, tmp_path):
    assert "the option is --groups" in cli("evaluate", write_run(tmp_path), "--group", "a").err
    assert "add --scores" in cli("evaluate", tmp_path / "labels.csv").err


def test_gold_items_of_outside_scores_are_all_tested(tmp_path):
    found = shipping.evaluate(VOTES, scores=SCORES, gold=GOLD, against=SCORES, out=tmp_path).summary
    gold, judged = found["gold"], ITEMS[::4]
    assert (gold["n_items"], gold["n_left_out"], found["against"]["gold"]["n_items"]) == (
        100,
        0,
        100,
    )
    for name, labels in (("experts", GOLD["label"]), ("vote", judged["label"])):
        assert gold[name]["pr_auc"] == pytest.approx(
            average_precision_score(labels, judged["score"])
        )
    assert gold["raters"]["accuracy"] == (GOLD["label"] == judged["label"]).mean() < 1


def test_gold_given_after_training_judges_on_test_items_alone(cli, tmp_path):
    run = predictions(400, seed=2)
    parts = (
        type(run)(run.table[rows], run.metadata) for rows in (slice(100, 200), slice(200, None))
    )
    write_run(tmp_path, *parts)
    GOLD.write_csv(tmp_path / "gold.csv")
    result = cli("evaluate", tmp_path, "--gold", tmp_path / "gold.csv")
    assert "50 other gold items were left out" in result.out
    gold = json.loads((tmp_path / "evaluation/evaluation.json").read_text())["gold"]
    expected = average_precision_score(GOLD["label"][50:], ITEMS[200::4]["score"])
    assert gold["experts"]["pr_auc"] == pytest.approx(expected)
    with pytest.raises(UserError, match="None of the 50 gold items is in the test split"):
        shipping.evaluate(tmp_path, gold=GOLD[:50])
