"""`evaluate MODEL LABELS`: a run or a bundle, judged on labels that it does not hold."""

import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_score, recall_score

from benchmarks.thresholds import Scenario, status_shares
from marginal_abuse import UserError
from marginal_abuse.data import Source, load_questions, simulate
from marginal_abuse.evaluation import Assessment, EvaluationResult, Predictions, Target
from marginal_abuse.evaluation.verdict import achieved
from marginal_abuse.files import read_json, write_json
from marginal_abuse.serving import Scorer, score
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.shipping.external_scores import as_asked_by, load_rivals
from marginal_abuse.shipping.score_files import Origin
from marginal_abuse.stats.bounds import bounded_metrics
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tables import write_table
from marginal_abuse.tasks import Binary, Classes

STORED = Path(__file__).parents[1] / "compatibility"


def votes_of(**settings):
    votes = simulate(n_raters=8, prevalence=0.4, **settings).annotations
    table = pl.from_pandas(votes.to_crowdkit()).rename({"task": "item", "worker": "rater"})
    return table.join(votes.items.select("item", "text"), "item")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_bundle_is_evaluated_as_its_file_of_scores_is(cli, bundle, tmp_path):
    (votes := votes_of(n_items=120, seed=7)).write_csv(labels := tmp_path / "labels.csv")
    before, out = snapshot(bundle), tmp_path / "out"
    assert "holds no labels" in cli("evaluate", bundle).err
    assert "--unseen" in cli("evaluate", bundle, labels, "--out", out).err
    assert "would change" in cli("evaluate", bundle, labels, "--unseen", "--out", bundle).err
    votes.with_columns(text=None).write_csv(lost := tmp_path / "lost.csv")
    assert "have no text" in cli("evaluate", bundle, lost, "--unseen", "--out", out).err
    assert "not both" in cli("evaluate", bundle, labels, "--scores", labels).err
    result = cli("evaluate", bundle, labels, "--unseen", "--target_recall=0.5", "--out", out)
    assert "chosen afresh on these labels" in " ".join(result.out.split())
    assert snapshot(bundle) == before

    items = votes.unique("item").sort("item")
    scores = items.select("item", Scorer.load(bundle).table(items["text"])["score"])
    wanted = evaluate(labels, scores=scores, target_recall=0.5, out=tmp_path / "file").summary
    found = read_json(out / "evaluation.json")
    assert found["threshold"]["value"] == pytest.approx(wanted["threshold"]["value"], abs=1e-4)
    for figure in ("n_items", "pr_auc", "cross_entropy"):
        assert found["test"][figure] == pytest.approx(wanted["test"][figure], abs=1e-4)


def test_a_run_is_not_judged_on_near_copies_of_what_it_used(run, stored, tmp_path):
    new = votes_of(n_items=100, seed=7).with_columns(item="new" + pl.col("item"))
    old = votes_of(n_items=200).with_columns(pl.col("text") + ".")
    before, n_tested = snapshot(run), len(stored(run))
    found = evaluate(run, pl.concat([old, new]), out=tmp_path / "out").summary
    assert found["test"]["n_items"] == 100 + n_tested
    assert f"{200 - n_tested} of the 300 labelled" in " ".join(found["verdict"]["cautions"])
    with pytest.raises(UserError, match="would change"):
        evaluate(run, new, out=run / "evaluation")
    with pytest.raises(UserError, match="validated on all"):
        evaluate(run, old.filter(~pl.col("item").is_in(stored(run)["item"].implode())))
    assert snapshot(run) == before


def test_a_bundle_is_a_rival_only_with_a_history_or_the_users_word(cli, run, bundle, tmp_path):
    refused = cli("evaluate", run, "--against", bundle)
    assert (refused.status, "--unseen" in refused.err) == (2, True)
    assert not (run / "evaluation").exists()
    assert cli("evaluate", run, "--against", bundle, "--unseen").status == 0
    released = STORED / "v3-runs"
    old = shutil.copytree(released / "warm", tmp_path / "old")
    assert cli("evaluate", old, "--against", released / "warm_bundle").status == 0


def test_several_questions_are_read_with_the_models_context(fit, tmp_path):
    data = "simulated:n_items=200,questions=3,context=1"
    run = fit(tmp_path / "run", f"--data.source.path={data}", "--data.source.context=post")
    bundle = export(run, tmp_path / "bundle")
    found = evaluate(bundle, f"{data},seed=7", unseen=True, out=tmp_path / "out")
    assert [decision.name for decision in found.decisions] == list(bundle.thresholds)
    for result in (found, bundle):
        with pytest.raises(UserError, match="`thresholds`"):
            _ = result.threshold


def test_a_bundle_is_tested_as_it_ships_on_every_item(cli, tmp_path):
    bundle = shutil.copytree(STORED / "v7/bundle", tmp_path / "bundle")
    manifest = read_json(bundle / "bundle.json")
    manifest["actions"][0]["threshold"] = manifest["threshold"] = 0.8479  # amid the positives
    write_json(bundle / "bundle.json", manifest)
    votes = votes_of(n_items=300, seed=7)
    split = pl.col("item").cast(int) % 3  # with ids that restart in each
    votes.with_columns(
        split=split.replace_strict(range(3), ["train", "val", "test"]),
        item=pl.col("item").cast(int) // 3,
    ).write_csv(labels := tmp_path / "labels.csv")
    before, out = snapshot(bundle), tmp_path / "out"
    result = cli("evaluate", bundle, labels, "--unseen", "--out", out)
    assert result.status == 0, result.err
    assert snapshot(bundle) == before

    found = read_json(out / "evaluation.json")
    items = votes.group_by("item", "text").agg(pl.col("label").cast(int).mean() >= 0.5)
    actions = score(bundle, items)["action"]
    remove, review = found["actions"]
    assert remove["test"]["precision"] == precision_score(items["label"], actions == "remove")
    assert review["test"]["recall"] == recall_score(items["label"], actions != "allow")
    assert [remove["verdict"]["status"], review["verdict"]["status"]] == ["unfit", "fit"]
    assert (found["verdict"]["status"], found["test"]["n_items"]) == ("unfit", 300)
    assert (found["target"]["confidence"], found["target"]["prevalence"]) == (0.9, 0.05)
    assert found["calibrator"] == manifest["calibrator"]
    assert found["model_id"] == Scorer.load(bundle).model_id
    for shown in (result.out, (out / "report.html").read_text()):
        assert not re.search(r"(?i)validation|test\ssplit", shown)


@pytest.mark.parametrize(
    ("n_caught", "status"), [(70, "fit"), (69, "unproven"), (64, "unproven"), (63, "unfit")]
)
def test_a_promise_is_fit_if_reached_and_unfit_only_if_clearly_missed(n_caught, status):
    is_clear = binomtest(n_caught, 100, 0.7, alternative="less").pvalue < 0.1
    assert is_clear == (status == "unfit")
    scores = [0.9] * n_caught + [0.4] * (100 - n_caught) + [0.1] * 100
    table = pl.DataFrame({"label": [1] * 100 + [0] * 100, "score": scores}).with_row_index("item")
    test = Predictions(table.cast({"item": pl.String}))
    shipped = {"thresholds": {"": 0.5}, "calibrators": {"": Calibrator()}}
    target = Target(recall=0.7, confidence=0.9)
    assert (
        Assessment(test.select(test.labels < 0), test, target, **shipped).result().status == status
    )


def test_few_labels_seldom_call_a_model_unfit_that_just_meets_its_target():
    few = Scenario(Target(recall=0.8), 60, 0.3, 2.5, group=5, shared=0.95)
    assert status_shares(few, 0, 60)["unfit"] <= 0.05 < 0.5 < status_shares(few, 0.6, 10)["unfit"]


def test_labels_of_one_class_say_nothing_of_precision_at_a_prevalence():
    figures = bounded_metrics(np.zeros(2000, int), np.arange(2000) < 30, 0.95, 0.5)
    assert achieved(figures, "precision", 0.5) == (None, 1)


def test_two_models_are_compared_as_shipped_on_what_neither_has_seen(exported, stored, tmp_path):
    run, bundle = exported
    votes = votes_of(n_items=200)
    new = votes_of(n_items=60, seed=7).with_columns(item="new" + pl.col("item"))
    found = evaluate(bundle, pl.concat([votes, new]), against=run, unseen=True, out=tmp_path)
    assert "on int8" in found.method
    assert found.threshold == Scorer.load(bundle).threshold != Scorer.load(run).threshold
    assert (found.test["n_items"], found.against["n_items"]) == (260, 60 + len(stored(run)))
    texts = pl.concat([stored(run)["text"], new.unique("item")["text"]])
    assert found.against["decisions"]["ours"]["n_flagged"] == Scorer.load(bundle).flags(texts).sum()


def test_a_rival_builds_stored_scores_and_thresholds_are_not_mixed_with_its_int8(
    run, bundle, stored
):
    evaluate(run)
    bundle.rename(run / "bundle")
    write_json(run / "build.json", {})
    assert Scorer.load(run).backend == "int8"
    test = Predictions.load(run / "test/predictions.parquet")
    texts = "new " + stored(run)["text"]
    (rival,) = load_rivals(run, test.with_columns(text=texts)).values()
    wanted = Scorer.load(run / "best.ckpt").table(texts)
    assert rival.scores == pytest.approx(wanted["score"].to_numpy(), abs=1e-6)
    assert rival.flagged.tolist() == wanted["flagged"].to_list()


def test_items_that_a_model_picked_do_not_judge(cli, tmp_path):
    votes = votes_of(n_items=100, seed=7)
    picked = votes.filter(pl.col("item").cast(int) <= 40).unique("item").drop("rater")
    (folder := tmp_path / "labels").mkdir()
    picked.with_columns(kind=pl.lit("new"), priority=0.3).write_csv(folder / "to_label.csv")
    command = ["evaluate", STORED / "v7/bundle", "--unseen", "--out", tmp_path / "out"]
    for target in ([], ["--target_recall=0.5"]):
        refused = cli(*command, folder / "to_label.csv", *target)
        assert (refused.status, "`monitor --labels` uses them" in refused.err) == (2, True)
    votes.join(picked, "item", "anti").drop("rater").write_csv(folder / "random.csv")
    result = cli(*command, folder, "--rater=none")
    assert "40 items were left out, because a model picked them" in " ".join(result.out.split())
    assert read_json(tmp_path / "out/evaluation.json")["test"]["n_items"] == 60


@pytest.fixture(scope="module")
def answers():
    """Votes on the three questions that the stored bundles ask."""
    crowd = simulate(n_items=80, n_raters=5, votes_per_item=3, questions=3, context=1, seed=9)
    tables = [
        votes.items["item", "text", "post"][votes.item_index].with_columns(
            votes.voters(), pl.Series(name, votes.classes).gather(votes.label_index)
        )
        for name, votes in crowd.votes.items()
    ]
    return pl.concat(tables, how="align")


def test_labels_may_answer_some_of_the_questions(cli, answers, tmp_path):
    bundle = STORED / "v5/bundle"
    shipped = Scorer.load(bundle)
    answers.filter(pl.col("target") != "together").write_csv(labels := tmp_path / "labels.csv")
    command = ["evaluate", bundle, labels, "--unseen", "--out", tmp_path]
    for asked, rest in (("rude", "'severity', 'target'"), ("rude,target", "'severity'")):
        result = cli(*command, "--label", asked)
        assert f"! The verdict leaves out {rest}, which" in " ".join(result.out.split()), result.err
        assert not re.search("(?i)validation", result.out + (tmp_path / "report.html").read_text())
        found = EvaluationResult.read(tmp_path / "evaluation.json")
        assert found.thresholds.items() <= shipped.thresholds.items()
        wanted = [a for a in shipped.action_thresholds if a["decision"].split(".")[0] in asked]
        assert [a["threshold"] for a in found.actions] == [a["threshold"] for a in wanted]
    refused = cli(*command, "--label=severity", "--positive=2,3")
    assert (refused.status, "severity (grades: '0', '1', '2', '3')" in refused.err) == (2, True)

    gold = answers.unique("item").sort("item")[:30].select("item", label="rude")
    found = evaluate(bundle, answers, label="rude", gold=gold, unseen=True, out=tmp_path)
    assert found.decisions[0].gold["n_items"] == 30


@pytest.mark.parametrize(
    ("suffix", "reading"),
    [
        ("csv", {"label": "rude"}),
        ("jsonl", {"label": "severity", "grades": [0, 1, 2, 3]}),
        ("parquet", {"questions": {"rude": {}, "target": {}}}),
    ],
)
def test_what_score_wrote_ranks_as_its_model_does(answers, suffix, reading, tmp_path):
    labels = answers.with_columns(item="@" + pl.col("item"))  # which a CSV file escapes
    scorer = Scorer.load(STORED / "v5/bundle")
    items = labels.unique("item").sort("item")
    table = pl.concat(
        [score(scorer, items[:5], explain=True), score(scorer, items[5:])], how="diagonal"
    )
    write_table(table, scores := tmp_path / f"scores.{suffix}")
    found = evaluate(labels, scores=scores, against=scores, out=tmp_path, **reading)
    assert len(found.decisions) == {"csv": 1, "jsonl": 3, "parquet": 4}[suffix]
    options = {"against": scores, "out": tmp_path, "unseen": True}
    for decision in evaluate(scorer.bundle.path, labels, **options, **reading).decisions:
        assert decision.against["roc_auc"]["difference"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("ids", [[], ["item", "rater"]])
def test_what_score_wrote_for_the_labels_own_rows_is_matched_to_them(cli, tmp_path, ids):
    votes = votes_of(n_items=80, seed=7)
    table = (votes if ids else votes.unique("text")).select(*ids, "text", "label")
    table.write_csv(labels := tmp_path / "labels.csv")
    scores = score(STORED / "v7/bundle", labels)
    by_text = evaluate(
        labels, scores=table.select("text", scores["score"]).unique("text"), out=tmp_path
    )
    rounding = pl.row_index() * 1e-15  # as between two batches
    scores.with_columns(pl.col("score") + rounding).write_csv(tmp_path / "scores.csv")
    command = ["evaluate", labels, "--scores", tmp_path / "scores.csv", "--out", tmp_path]
    assert cli(*command).status == 0
    found = read_json(tmp_path / "evaluation.json")["test"]
    assert found["cross_entropy"] == pytest.approx(by_text.test["cross_entropy"])
    table[1:].write_csv(labels)
    assert ("different scores" if ids else "a score for none") in cli(*command).err


def test_a_lone_option_answers_the_models_question_of_its_own_name():
    frame = pl.DataFrame({"item": range(3), "kinds": ["insult, threat", "threat", "insult"]})
    reading = {"label": "kinds", "options": "insult"}
    question = Origin(frame, Source(**reading)).question
    tasks = {"insult": Binary(), "threat": Binary()}
    labels = as_asked_by(tasks, load_questions(frame, **reading), question)
    assert labels.votes["insult"].majority().tolist() == [1, 0, 1]


def test_classes_are_the_models_however_they_are_spelt():
    labels = load_questions(pl.DataFrame({"item": range(3), "label": ["Spam", "Hate", "Scam"]}))
    task = Classes(("fine", "spam", "scam", "hate"), "fine")
    votes = as_asked_by({"": task}, labels, "").only
    assert (Classes.of(votes), votes.majority().tolist()) == (task, [1, 3, 2])
