import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from sklearn.metrics import average_precision_score, log_loss

from marginal_abuse import shipping
from marginal_abuse.data import Source, assign_splits, load
from marginal_abuse.data.history import History
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.runs import RunFolder
from marginal_abuse.shipping.external_scores import load_rivals
from marginal_abuse.shipping.score_files import ScoreFile
from marginal_abuse.tasks import Binary
from tests.evaluation.synthetic import predictions, write_run

V1 = Path(__file__).parents[1] / "compatibility" / "v1"
VAL, TEST = predictions(seed=1), predictions(seed=2)
WORSE = predictions(seed=2, noise=3)  # the same items and votes


def load_rival(given):
    return load_rivals(given, TEST)[""]


def save_used(run, items):
    History.of(items).save(run.history)


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", VAL, TEST)


def test_a_vendors_file_gives_the_paired_difference_and_the_items_that_changed_sides(cli, run):
    vendor = run.parent / "vendor.csv"
    WORSE.table.select("item", "score")[50:].reverse().write_csv(vendor)
    assert "no score for 50 of the 600 items" in cli("evaluate", run, "--against", vendor).err
    result = cli("evaluate", run, "--against", vendor, "--missing", "skip")
    assert "Better than vendor.csv" in result.out
    assert "50 of the 600 test items were left out" in result.out
    found = json.loads((run / "evaluation/evaluation.json").read_text())["against"]
    labels, pair = TEST.labels[50:], (TEST.scores[50:], WORSE.scores[50:])
    ours, theirs = (average_precision_score(labels, scores) for scores in pair)
    low, high = found["pr_auc"]["interval"]
    assert 0 < low < found["pr_auc"]["difference"] == pytest.approx(ours - theirs)
    assert high - low < 0.15
    news = (TEST.table["forum"][50:] == "news").to_numpy()
    [row] = [row for row in found["slices"]["forum"] if row["value"] == "news"]
    assert row["pr_auc"]["theirs"] == pytest.approx(
        average_precision_score(labels[news], pair[1][news])
    )
    count = found["decisions"]["ours"]["n_flagged"]
    tops = [set(TEST.table["item"][50:].gather(np.argsort(-scores)[:count])) for scores in pair]
    changed = pl.read_csv(run / "evaluation/changed.csv")
    assert set(changed["item"]) == {row["item"] for row in found["changed"]} == tops[0] ^ tops[1]
    assert set(changed.filter("flagged")["item"]) == tops[0] - tops[1]
    threshold = json.loads((run / "evaluation/evaluation.json").read_text())["threshold"]["value"]
    assert changed["flagged"].equals(changed["probability"] >= threshold)
    cli("evaluate", run)
    assert not (run / "evaluation/changed.csv").exists()


def test_a_slice_on_which_the_other_scorer_wins_is_named(tmp_path):
    games = TEST.table["forum"] == "games"
    ours = TEST.with_columns(score=np.where(games, WORSE.scores, TEST.scores))
    found = shipping.evaluate(write_run(tmp_path, VAL, ours), against=TEST.table["item", "score"])
    assert found.summary["against"]["status"] == "worse"
    [note] = [note for note in found.summary["against"]["notes"] if "'forum'" in note]
    assert "'games'" in note


@pytest.mark.parametrize(
    ("scale", "probabilities"),
    [
        (lambda p: 100 * p, True),
        (lambda p: [f" {100 * each} %" for each in p], True),
        (lambda p: [str(each).replace(".", ",") for each in p], True),
        (logit, False),
        (lambda p: 500 * logit(p), False),
        (lambda p: 1 + 4 * p, False),
    ],
)
def test_another_scale_gives_the_same_ranking_and_no_false_cross_entropy(scale, probabilities):
    frame = pl.DataFrame({"ID": TEST.table["item"], "Toxicity": scale(TEST.scores)})
    rival = load_rival(frame)
    assert (rival.scores.argsort() == TEST.scores.argsort()).all()
    assert rival.probabilities == probabilities
    assert not probabilities or np.allclose(rival.scores, TEST.scores)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"item": ["i1", "i1"], "score": [0.1, 0.2]}, "different scores to the same item: 'i1'"),
        ({"item": ["7", "8"], "score": [0.1, 0.2]}, "items like '7', '8'"),
        ({"item": ["i1", "i2"], "score": ["0.1", "I cannot help"]}, "item 'i2' is 'I cannot"),
        ({"item": ["i1", "i2"], "score": ["1,250", "3"]}, "thousands or decimals"),
        ({"item": ["i1"], "insult": [0.1], "threat": [0.2]}, "'insult', 'threat'"),
        ({"item": ["i1"], "score": ["NA"]}, "no scores"),
        ({"item": TEST.table["item"], "score": np.r_[-1, TEST.scores[1:]]}, "apart from -1"),
    ],
)
def test_unusable_scores_are_refused_with_the_cause(columns, words):
    with pytest.raises(UserError, match=words):
        load_rival(pl.DataFrame(columns))


def test_a_language_models_answers_are_matched_by_text_and_flag_their_yeses():
    yes = WORSE.scores > 0.5
    answers = pl.DataFrame({"text": TEST.table["text"], "answer": np.where(yes, "Yes", "no")})
    rival = load_rival(answers.reverse())
    assert ((rival.flagged == yes).all(), rival.probabilities) == (True, False)


def test_ids_that_restart_in_each_split_need_a_split_column():
    items = pl.DataFrame({"item": ["1", "1", "2"], "split": ["val", "test", "test"]})
    scores = pl.DataFrame(
        {"item": [1, 1, 1], "score": ["no", "Yes", "yes"], "split": ["dev", "test", "test"]}
    )
    np.testing.assert_equal(
        ScoreFile(scores, {"": Binary()}, items).columns["score"].scaled, [0, 1, np.nan]
    )
    with pytest.raises(UserError, match="`split` column"):
        ScoreFile(scores[0, :2], {"": Binary()}, items)


def test_items_that_the_other_run_used_are_left_out_and_it_keeps_its_threshold(run, tmp_path):
    old = RunFolder(write_run(tmp_path / "old", VAL, WORSE))
    used = TEST.table[:100].select(pl.col("text").str.to_uppercase() + ".", split=pl.lit("train"))
    save_used(old, used)
    theirs = shipping.evaluate(old, target_recall=0.95).summary
    found = shipping.evaluate(run, against=old).summary["against"]
    assert (found["n_items"], found["n_used"], found["n_missing"]) == (500, 100, 0)
    assert "100 of the 600 test items were left out" in found["notes"][0]
    assert found["decisions"]["theirs"]["recall"] == pytest.approx(
        theirs["threshold"]["test"]["recall"], abs=0.02
    )
    save_used(old, TEST.table.select("text", split=pl.lit("val")))
    with pytest.raises(UserError, match="validated on all of them"):
        shipping.evaluate(run, against=old)


def test_a_run_whose_training_items_are_unknown_is_compared_on_its_own_test_items(tmp_path):
    old = write_run(tmp_path, VAL, Predictions(WORSE.table[:200], WORSE.metadata))
    shutil.copy(V1 / "best.ckpt", old)
    rival = load_rival(old)
    np.testing.assert_equal(rival.scores, np.r_[WORSE.scores[:200], [np.nan] * 400])
    assert "Only items in its own test split" in rival.notes[0]
    assert not np.isnan(load_rivals(old, TEST, unseen=True)[""].scores).any()


def test_a_run_without_a_checkpoint_needs_some_of_the_same_test_items(tmp_path):
    other = WORSE.with_columns(text=WORSE.table["text"] + " elsewhere")
    with pytest.raises(UserError, match=r"no best\.ckpt to score them"):
        load_rivals(write_run(tmp_path, VAL, other), TEST, unseen=True)


def test_a_model_equals_its_own_bundle_and_its_own_checkpoint(cli, tmp_path):
    run, old = shutil.copytree(V1 / "evaluated", tmp_path / "run"), RunFolder(tmp_path / "old")
    old.path.mkdir()
    shutil.copy(V1 / "best.ckpt", old.path)
    test = Predictions.load(run / "test/predictions.parquet")
    save_used(old, test.table[:3].select("text", split=pl.lit("train")))
    assert "--unseen" in cli("evaluate", run, "--against", V1 / "bundle").err
    for other, rows in ((V1 / "bundle", slice(None)), (old, slice(3, None))):
        found = shipping.evaluate(run, against=other, unseen=True).summary["against"]
        assert found["pr_auc"]["difference"] == pytest.approx(0, abs=1e-9)
        assert found["n_items"] == len(test.labels[rows])
        shares, scores = test.soft_labels[rows], test.scores[rows]
        loss = log_loss(
            [1, 0] * len(scores), scores.repeat(2), sample_weight=np.c_[shares, 1 - shares].ravel()
        )
        assert found["cross_entropy"]["theirs"] == pytest.approx(loss, abs=1e-4)
    assert sorted(path.name for path in old.path.iterdir()) == ["best.ckpt", "history.safetensors"]
    assert "neither a run nor a bundle" in cli("evaluate", run, "--against", tmp_path).err


def test_last_months_run_is_judged_fairly_after_its_label_file_is_overwritten(tmp_path):
    from marginal_abuse.training import fit

    labels, gold = tmp_path / "labels.csv", tmp_path / "gold.csv"
    votes = TEST.table.select("item", "text", rater="raters", label="votes").explode(
        "rater", "label"
    )
    TEST.table["item", "label"][550:].write_csv(gold)
    options = {"encoder": "scratch", "settings": {"trainer.max_steps": 2}}
    votes[: 5 * 300].write_csv(labels)
    old = fit(labels, "majority", out=tmp_path / "old", draw="stratified", **options)
    earlier = assign_splits(load(labels), Source(draw="stratified"))
    unused = set(earlier.select_split("test").items["item"])
    votes.write_csv(labels)
    new = fit(labels, "majority", out=tmp_path / "new", gold=str(gold), **options)
    found = shipping.evaluate(new, against=old).summary
    tested = set(Predictions.load(new.predictions("test")).table["item"])
    fair = tested & (unused | set(TEST.table["item"][300:]))
    assert found["against"]["n_items"] == len(fair) == len(tested) - found["against"]["n_used"]
    assert len(fair) < len(tested)
    assert found["gold"]["n_items"] == found["against"]["gold"]["n_items"] == 50


def test_a_rival_and_a_model_on_labels_both_lose_the_groups_that_they_saw(run, tmp_path, caplog):
    threads = pl.Series([f"t{row // 10}" if row < 500 else None for row in range(600)])
    test = TEST.with_columns(thread=threads)
    write_run(run, VAL, test)
    (run / "config.yaml").write_text("data: {source: {group: thread}}")
    old = RunFolder(write_run(tmp_path / "old", VAL, WORSE))
    shutil.copy(V1 / "best.ckpt", old.path)
    # It learnt other texts, under all of the same ids. Only ten threads have the same names.
    seen = test.table.select(
        "item",
        text="another " + pl.col("text"),
        split=pl.lit("train"),
        thread=pl.when(pl.int_range(600) < 100).then("thread"),
    )
    History.of(seen, group="thread").save(old.history)
    against = shipping.evaluate(run, against=old).against
    assert (against["n_items"], against["n_used"]) == (500, 100)
    assert "others of their 'thread'" in caplog.text
    assert shipping.evaluate(run, against=old, unseen=True).against["n_items"] == 600

    votes = test.table.select("item", "text", "thread", rater="raters", label="votes")
    for unseen, n_items in ((False, 500), (True, 600)):
        result = shipping.evaluate(
            old,
            votes.explode("rater", "label"),
            target_recall=0.5,
            group="thread",
            unseen=unseen,
            out=tmp_path / "o",
        )
        assert result.validation["n_items"] + result.test["n_items"] == n_items
