"""Rivals, outside scores and experts' labels, for grades, several questions and context."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from scipy.stats import wasserstein_distance
from sklearn.metrics import accuracy_score, average_precision_score

from marginal_abuse import shipping
from marginal_abuse.data import Questions, Source, assign_splits, load, simulate
from marginal_abuse.data.history import History
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.evaluation.predictions import prediction_table
from marginal_abuse.evaluation.summary import view_evaluations
from marginal_abuse.runs import RunFolder
from marginal_abuse.shipping.external_scores import load_rivals
from marginal_abuse.tasks import Binary
from tests.evaluation.synthetic import SEVERITY, TOPIC, asked, predictions, write_run

TASKS = {"severity": SEVERITY, "topic": TOPIC, "hate": Binary()}
SKIPPED = {"severity": 0.2}
VAL, TEST = (asked(TASKS, 300, seed, skipped=SKIPPED) for seed in (1, 2))
WORSE = asked(TASKS, 300, 2, noise=3, skipped=SKIPPED)
SCORE_COLUMNS = pl.col(r"^item|.*\.(score|predicted|p_.*)$")


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", VAL, TEST)


def test_a_file_as_score_writes_it_is_compared_on_the_questions_that_it_has(cli, run):
    theirs = WORSE.table.select(SCORE_COLUMNS).drop("^topic.*$")[:290]
    theirs.rename(lambda name: name.upper().replace("_", " ")).write_csv(run / "theirs.csv")
    result = cli("evaluate", run, "--against", run / "theirs.csv", "--missing", "skip")
    assert "theirs.csv has no scores for 'topic.is_faith'" in result.out
    found = json.loads((run / "evaluation/evaluation.json").read_text())
    high = view_evaluations(found)["severity", "at_least_high"]["against"]
    answered = WORSE.table[60:290]
    assert (high["n_items"], high["n_missing"]) == (230, 10)
    assert high["pr_auc"]["theirs"] == pytest.approx(
        average_precision_score(answered["severity.label"] == 2, answered["severity.p_high"])
    )
    each = compute_metrics(Predictions(WORSE.table[:290], WORSE.metadata))["questions"]
    mean = (each["severity"]["pr_auc"] + each["hate"]["pr_auc"]) / 2
    assert found["against"]["pr_auc"]["theirs"] == pytest.approx(mean)
    assert found["against"]["status"] == "better"
    decisions = set(pl.read_csv(run / "evaluation/changed.csv")["decision"])
    assert decisions == {"severity.at_least_low", "severity.at_least_high", "hate"}


def test_a_question_that_no_test_item_answers_is_not_blamed_on_the_rival(tmp_path):
    run = write_run(tmp_path, VAL, asked(TASKS, 300, 2, skipped={"hate": 1}))
    theirs = WORSE.table.select(SCORE_COLUMNS).drop("^topic.*$")
    notes = shipping.evaluate(run, against=theirs).against["notes"]
    [lacking] = [note for note in notes if "has no scores" in note]
    assert ("'topic.is_race'" in lacking, "'hate'" in lacking) == (True, False)
    assert "No test item that both can be judged on has a vote on 'hate'." in notes


def test_one_score_ranks_every_grade_and_is_no_probability():
    test, scores = TEST.question("severity"), WORSE.table.select("item", toxic="severity.score")
    rivals = load_rivals(scores, test)
    assert list(rivals) == list(test.decisions)
    assert not any(rival.probabilities for rival in rivals.values())


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"score": 0.5}, "columns such as 'severity.p_none'"),
        ({f"topic.p_{name}": 0.5 for name in TOPIC.classes}, "add up to 1 or to 100"),
    ],
)
def test_columns_that_fit_no_question_are_refused(columns, words):
    with pytest.raises(UserError, match=words):
        load_rivals(TEST.table.select("item", **columns), TEST)


def test_another_run_is_matched_by_its_questions_and_keeps_its_thresholds(run, tmp_path):
    old = RunFolder(write_run(tmp_path / "old", VAL, WORSE))
    History.of(TEST.table[:70].select("text", split=pl.lit("train"))).save(old.history)
    thresholds = view_evaluations(shipping.evaluate(old, target_recall=0.9).summary)
    found = view_evaluations(shipping.evaluate(run, against=old).summary)
    assert [view["against"]["n_used"] for view in found.values()] == [10, 10, 70, 70, 70, 70]
    for key, view in found.items():
        assert view["against"]["decisions"]["theirs"]["recall"] == pytest.approx(
            thresholds[key]["threshold"]["test"]["recall"], abs=0.06
        )
    with pytest.raises(UserError, match="shares no question"):
        shipping.evaluate(run, against=write_run(tmp_path / "lone"))
    with pytest.raises(UserError, match="`thresholds`"):
        _ = shipping.evaluate(run).threshold


def test_the_same_words_in_another_context_are_another_item(tmp_path, caplog):
    def replies(start, seed, noise=0.8):
        own = predictions(100, seed, noise, context=["post"])
        posts = [f"post {start + row}" for row in range(100)]
        return own.with_columns(text=["me too"] * 100, post=posts)

    val, test, worse = replies(0, 1), replies(100, 2), replies(100, 2, noise=3)
    old = RunFolder(write_run(tmp_path / "old", val, worse))
    History.of(test.table[:30].with_columns(split=pl.lit("train")), ["post"]).save(old.history)
    np.testing.assert_equal(
        load_rivals(old, test)[""].scores, np.r_[[np.nan] * 30, worse.scores[30:]]
    )
    by_text = worse.table.select("text", "post", "score").reverse()
    found = shipping.evaluate(write_run(tmp_path / "new", val, test), against=by_text).summary
    assert found["against"]["pr_auc"]["theirs"] == compute_metrics(worse)["pr_auc"]
    assert (found["test"]["n_units"], "validation items too" in caplog.text) == (100, False)
    assert found["mistakes"]["false_positives"][0]["context"].startswith("post")
    with pytest.raises(UserError, match="reads the context 'post'"):
        load_rivals(old, predictions())


def test_outside_scores_for_grades_and_several_questions(tmp_path):
    labels = simulate(n_items=300, questions=3).questions
    rude, severity = labels.votes["rude"], labels.votes["severity"]
    shares = 0.8 * severity.class_shares() + 0.2 / severity.n_classes
    percents = {f"severity.p_{name}": 100 * shares[:, k] for k, name in enumerate(severity.classes)}
    scores = rude.items.select("item", rude=pl.Series(4 * rude.positive_share() + 1)).join(
        severity.items.select("item").hstack(pl.DataFrame(percents)), "item", "full", coalesce=True
    )
    found = shipping.evaluate(labels, scores=scores, out=tmp_path).summary
    assert list(found["questions"]) == ["rude", "severity"]
    assert "'target' was left out" in " ".join(found["verdict"]["cautions"])
    assert found["questions"]["rude"]["test"]["pr_auc"] == pytest.approx(1)
    assert 2.8 < found["questions"]["rude"]["threshold"]["original"] <= 3.5
    parts = [found["questions"]["severity"][split] for split in ("validation", "test")]
    grades = range(severity.n_classes)
    pairs = zip(severity.class_shares(), shares, strict=True)
    assert sum(part["wasserstein"] * part["n_items"] for part in parts) == pytest.approx(
        sum(wasserstein_distance(grades, grades, *pair) for pair in pairs)
    )
    with pytest.raises(UserError, match="needs the columns 'p_"):
        shipping.evaluate(severity, scores=scores["item", "rude"], out=tmp_path)


def test_experts_judge_the_questions_that_they_answered(cli, tmp_path):
    halves = (
        Predictions(TEST.table[rows], TEST.metadata) for rows in (slice(150), slice(150, 300))
    )
    write_run(tmp_path, *halves)
    truth = np.arange(100, 300) % 3
    gold = TEST.table[100:].select("item", topic=pl.Series(TOPIC.classes).gather(truth))
    gold.write_csv(tmp_path / "gold.csv")
    assert "by the experts" in cli("evaluate", tmp_path, "--gold", tmp_path / "gold.csv").out
    found = json.loads((tmp_path / "evaluation/evaluation.json").read_text())["questions"]
    assert found["hate"]["gold"] is found["severity"]["gold"] is None
    topic, tested = found["topic"], TEST.table[150:]
    assert topic["gold"]["experts"]["accuracy"] == pytest.approx(
        accuracy_score(gold["topic"][50:], tested["topic.predicted"])
    )
    race = topic["views"]["is_race"]["gold"]
    assert (race["n_items"], race["n_left_out"]) == (150, 50)
    assert race["experts"]["pr_auc"] == pytest.approx(
        average_precision_score(truth[50:] == 1, tested["topic.p_race"])
    )


@pytest.mark.parametrize("labels_kept", [True, False])
def test_gold_finds_items_whose_ids_restart_in_each_split(tmp_path, labels_kept):
    items = predictions(300).table.with_columns(
        item=pl.int_range(300) % 100, split=np.repeat(["train", "val", "test"], 100)
    )
    votes = items.select("item", "split", "text", rater="raters", label="votes")
    votes.explode("rater", "label").write_csv(tmp_path / "labels.csv")
    gold = items[::5].select("item", "split", "label")
    gold.write_csv(tmp_path / "gold.csv")
    fields = {"path": str(tmp_path / "labels.csv"), "gold": str(tmp_path / "gold.csv")}
    source, run = Source(**fields), RunFolder(tmp_path)
    run.config.write_text(json.dumps({"data": {"source": fields}}))
    data = assign_splits(Questions.of(load(source)), source)
    for split in ("val", "test"):
        part = data.select_split(split)
        outputs = {"": {"row": np.arange(part.n_items), "score": part.only.positive_share()}}
        table = prediction_table(part.items, part, {"": Binary()}, outputs)
        fingerprint = data.fingerprint if labels_kept else "changed"
        Predictions(table, {"data_fingerprint": fingerprint}).save(run.predictions(split))
    renamed = gold.select("label", item=pl.format("{}/{}", "split", "item"))
    for given in (gold, renamed):
        found = shipping.evaluate(run, gold=given).summary["gold"]
        assert (found["n_items"], found["raters"]["accuracy"]) == (60, 1)


def test_a_model_with_questions_and_context_equals_its_bundle_and_its_checkpoint(tmp_path):
    from marginal_abuse.training import fit

    options = {"encoder": "scratch", "settings": {"trainer.max_steps": 2}, "context": "post"}
    data = "simulated:n_items=200,questions=2,context=1"
    run, bare = fit(data, "majority", out=tmp_path / "run", **options), tmp_path / "bare"
    shutil.copytree(run.path, bare)  # which has no predictions yet
    for other in (bare, shipping.export(run, tmp_path / "bundle")):
        found = view_evaluations(shipping.evaluate(run, against=other, unseen=True).summary)
        for view in found.values():
            assert view["against"]["n_items"] == view["test"]["n_items"]
            assert view["against"]["cross_entropy"]["difference"] == pytest.approx(0, abs=1e-5)
    assert len(found) == 4


def test_items_that_set_the_threshold_do_not_judge_it(tmp_path):
    run, test = RunFolder(write_run(tmp_path)), predictions(seed=2)
    texts = [f"text {row}" if row < 50 else f"other {row}" for row in range(600)]
    predictions(seed=1).with_columns(text=texts).save(run.predictions("val"))
    found = shipping.evaluate(run).summary
    assert found["test"]["n_items"] == 550
    assert found["test"]["pr_auc"] == compute_metrics(test.select(np.arange(600) >= 50))["pr_auc"]
    test.save(run.predictions("val"))
    with pytest.raises(UserError, match="Every test item is a validation item too"):
        shipping.evaluate(run)
