"""Whole builds, on simulated data and tiny encoders, and what the other commands make of them."""

import io
import json
import shutil
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, precision_score, recall_score

from marginal_abuse.building import build, plan
from marginal_abuse.cli import main
from marginal_abuse.data import simulate
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Predictions
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import export
from marginal_abuse.study import launch
from marginal_abuse.tasks.kinds import Grades
from marginal_abuse.tasks.pooling import Pooling
from marginal_abuse.tasks.windows import PART, WHOLE
from marginal_abuse.training.merging import _sharpen


def summary_of(folder):
    return json.loads((folder / "build.json").read_text())


def table_of(votes, label="label"):
    return votes.items.drop("topic", "group", "day")[votes.item_index].with_columns(
        votes.voters(), pl.Series(label, votes.classes).gather(votes.label_index)
    )


@pytest.fixture(scope="module", autouse=True)
def _no_charts():
    with patch("matplotlib.figure.Figure.savefig"):  # no test here looks at one, and they are slow
        yield


@pytest.fixture
def in_process(monkeypatch):
    """Train a build's runs in this process, which is quicker. The demo has real workers."""

    def run_here(_, jobs):
        for job in jobs:
            job()
            yield job

    monkeypatch.setattr(launch, "run_locally", run_here)
    monkeypatch.setattr(launch, "_send_output_to", lambda _: None)
    monkeypatch.setattr("marginal_abuse.building.api.worker_process", nullcontext)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's build, and all that a terminal would show of it."""
    folder = tmp_path_factory.mktemp("demo") / "model"
    to_onnx = patch.dict(export.__globals__, _LEAST_WIDTH=1)  # as for a real encoder
    # After one epoch, the fine-tuned model still gains from a blend.
    brief = patch.multiple(plan, enough_epochs=lambda *_: 1, _LEAST_STEPS=50)
    patient = patch.object(plan, "_RUN_SECONDS", 60)  # so that a busy machine cuts nothing short
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed), to_onnx, brief, patient:
        assert main(["demo", "--out", str(folder)]) == 0
    return folder, printed.getvalue()


@pytest.fixture(scope="module")
def unseen():
    return simulate(n_items=1500, n_raters=12, seed=7).annotations


def test_the_demo_ships_a_blend_that_keeps_its_promises_on_new_items(demo, unseen, cli, tmp_path):
    folder, printed = demo
    summary = summary_of(folder)
    assert "simulated" in printed
    assert str(folder / "report.html") in printed
    assert (summary["kind"], summary["verdict"]["status"]) == ("blend", "fit")
    assert summary["speed"]["backend"] == "int8"
    kinds = {candidate["kind"]: candidate for candidate in summary["candidates"]}
    assert kinds.keys() == {"frozen", "fine-tuned", "blend", "majority vote", "n-grams"}
    assert kinds["blend"]["pr_auc"] > max(kinds[k]["pr_auc"] for k in ("frozen", "fine-tuned"))
    assert summary["gain_from_doubling"] > 0.005
    assert "A cheap baseline wins" not in printed
    assert summary["cautions"] == []
    for line in (summary["verdict"]["headline"], *summary["verdict"]["cautions"]):
        assert printed.count(line) == 1
    assert [line[2:] for line in printed.splitlines() if line[:2] == "! "] == summary["serious"]
    assert "| look-alikes | 60 | " in (folder / "bundle/README.md").read_text()

    unseen.items.select("item", "text").write_csv(tmp_path / "new.csv")
    scored = cli("score", folder, tmp_path / "new.csv")
    assert "int8" in scored.err
    actions = pl.read_csv(scored.out.encode())["action"]
    assert precision_score(unseen.majority(), actions == "remove") > 0.85
    assert recall_score(unseen.majority(), actions != "allow") > 0.9


def test_a_blend_gives_the_weighted_mean_of_its_members(demo, unseen):
    folder, _ = demo
    [chosen] = (each for each in summary_of(folder)["candidates"] if each["chosen"])
    items = unseen.items[:40]
    items = items.with_columns(pl.col("text").str.replace_all("[.!?]", ""))  # one window each
    members = [Scorer.load(folder / run).predict(items)["score"] for run in chosen["runs"]]
    blended = Scorer.load(folder, backend="onnx").predict(items)["score"]
    weights = np.linalg.lstsq(np.transpose(members), blended)[0]
    assert weights.min() > 0.06
    assert weights.sum() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(weights @ np.array(members), blended, atol=1e-4)
    stored = [Predictions.load(folder / run / "val/predictions.parquet") for run in chosen["runs"]]
    certified = Predictions.load(folder / "val/predictions.parquet")
    windows = [Predictions(part.table.sort("item")).windows("") for part in stored]
    means = (16 * weights).round() / 16 @ [part.probabilities[:, 1] for part in windows]
    odds = means / (1 - means) * np.where(windows[0].kinds == PART, 0.75, 1)
    highest = pl.DataFrame({"item": windows[0].owners, "odds": odds}).group_by("item").max()
    assert len(odds) > 2 * len(highest)
    expected = 1 / (1 + 1 / highest.sort("item")["odds"].to_numpy())
    np.testing.assert_allclose(certified.scores, expected)
    assert chosen["pr_auc"] == pytest.approx(average_precision_score(certified.labels, expected))


def test_a_blend_of_timid_grades_is_sharpened_to_the_truth():
    random = np.random.default_rng(0)
    usual = np.array([0.5, 0.3, 0.2])
    clues = usual * np.exp(0.4 * random.normal(size=(5000, 3)))
    truth = clues**1.6 / usual**0.6
    timid, truth = (each / each.sum(1, keepdims=True) for each in (clues, truth))
    task = Grades(("a", "b", "c"))
    shares = {f"share_{name}": truth[:, k] for k, name in enumerate(task.classes)}
    windows = np.c_[np.full(len(timid), WHOLE), timid].tolist()
    table = pl.DataFrame({"label": truth.argmax(1), "windows": windows, **shares})
    table = table.with_columns(**task.columns(timid))
    mean = Predictions(table.with_row_index("item"), {"questions": {"": task.state()}})
    sharp, sharpenings = _sharpen(mean)
    assert sharpenings[""][0] == pytest.approx(1.6, abs=0.051)
    np.testing.assert_allclose(sharp.probabilities, truth, atol=0.02)
    stored = json.dumps(Pooling(task=task, sharpening=sharpenings[""]).state())
    logits = np.array([task.logits(row) for row in timid])
    np.testing.assert_allclose(Pooling.from_state(json.loads(stored))(logits), sharp.probabilities)


def test_the_page_opens_with_counts_that_follow_the_slider(demo, open_page):
    folder, _ = demo
    page = open_page(folder / "report.html")
    headings = page.locator("h2").all_inner_texts()
    assert headings == ["What would help most", "How it compares", "Your labels"]
    assert page.locator("#posts").bounding_box()["y"] < 200
    assert "worth" not in page.locator("main").inner_text()
    removed = page.locator("#posts b").first
    assert 100 < int(removed.inner_text()) < 300
    page.get_by_label("Threshold of remove").fill("0")
    assert removed.inner_text() == "1,000"
    for link in page.locator("a").all():
        assert (folder / link.get_attribute("href")).is_file()


def test_evaluate_prints_the_verdict_on_what_is_served(demo, cli, tmp_path):
    folder = shutil.copytree(demo[0], tmp_path / "model")
    summary = summary_of(folder)
    summary["verdict"]["headline"] = "What int8 gives."
    (folder / "build.json").write_text(json.dumps(summary))
    printed = cli("evaluate", folder).out
    assert printed.startswith("What int8 gives.")
    assert summary["float32_verdict"]["headline"] not in printed


def test_only_a_new_target_or_verdict_changes_what_a_build_serves(demo, cli, tmp_path):
    folder = shutil.copytree(demo[0], tmp_path / "model")
    before = (folder / "bundle/bundle.json").read_bytes()
    assert cli("evaluate", folder).status == 0
    assert (folder / "bundle/bundle.json").read_bytes() == before
    refused = cli("validate", folder)
    assert refused.status == 2
    assert "learnt from all of these items" in refused.err
    with patch("marginal_abuse.shipping.export.export", side_effect=KeyboardInterrupt):
        assert cli("evaluate", folder, "--target_recall=0.7").status == 130
    again = cli("evaluate", folder, "--target_recall=0.7")
    assert again.status == 0
    assert summary_of(folder)["verdict"]["headline"] not in again.err  # it is among the results
    assert [action["name"] for action in Scorer.load(folder).bundle.actions] == ["review"]
    assert "70% recall" in summary_of(folder)["verdict"]["headline"]
    assert "70% recall. In cross-validation" in (folder / "report.html").read_text()
    tested = Predictions.load(folder / "test/predictions.parquet").table
    tested.select("item", label=1 - pl.col("label")).write_csv(tmp_path / "gold.csv")
    assert cli("evaluate", folder, "--gold", tmp_path / "gold.csv").status == 0
    assert summary_of(folder)["verdict"]["status"] != "fit"


def test_a_build_is_compared_and_goes_on_by_items_that_it_did_not_learn(
    demo, unseen, cli, tmp_path
):
    folder, _ = demo
    old = table_of(simulate(n_items=1600, n_raters=12).annotations)
    new = table_of(unseen).filter(pl.col("item").cast(int) < 300)
    pl.concat([old, new.with_columns(item="n" + pl.col("item"))]).write_csv(tmp_path / "all.csv")
    run = tmp_path / "run"
    fitted = cli(
        "fit", tmp_path / "all.csv", "--warm_start", folder, "--out", run, "--trainer.max_steps=2"
    )
    assert fitted.status == 0, fitted.err
    assert read_checkpoint(run / "best.ckpt")["marginal_abuse"]["class_path"].endswith(
        "SharedRater"
    )
    validation = Predictions.load(run / "val/predictions.parquet")
    assert validation.table["item"].str.starts_with("n").all()
    assert average_precision_score(validation.labels, validation.scores) > 0.7

    assert cli("evaluate", run, "--against", folder).status == 0
    retest = ["evaluate", folder, tmp_path / "all.csv", "--against", folder, "--out"]
    assert "would change a model" in cli(*retest, folder).err
    assert cli(*retest, tmp_path / "new").status == 0
    found = json.loads((tmp_path / "new/evaluation.json").read_text())
    assert found["model_id"] == Scorer.load(folder).model_id
    assert 280 < found["against"]["n_items"] == found["test"]["n_items"] < 300
    assert found["against"]["changed"] == []
    assert "newer ones as --labels" in cli("distil", folder).err

    [member] = next(c["runs"] for c in summary_of(folder)["candidates"] if c["kind"] == "frozen")
    assert (
        cli("evaluate", folder, "--against", folder / member, "--out", tmp_path / "no").status == 2
    )
    assert cli("evaluate", folder, "--against", folder, "--out", tmp_path / "self").status == 0
    against = json.loads((tmp_path / "self/evaluation.json").read_text())["against"]
    assert against["n_items"] > 1590
    assert against["pr_auc"]["difference"] == 0


def test_mixed_questions_with_context_gold_a_test_split_and_a_student_survive_a_stop(
    encoder_folder, in_process, tmp_path, monkeypatch
):
    crowd = simulate(n_items=260, n_raters=5, votes_per_item=3, questions=3, context=1)
    names = list(crowd.votes)
    tables = [table_of(votes, name) for name, votes in crowd.votes.items()]
    table = pl.concat(tables, how="align").with_columns(
        split=pl.when(pl.col("item").cast(int) % 5 == 0)
        .then(pl.lit("test"))
        .otherwise(pl.lit("train"))
    )
    gold = crowd.annotations.items.select("item", pl.Series(names[0], crowd.truth))[::13]
    gold.write_csv(tmp_path / "gold.csv")
    questions = [
        {"name": name, "label": name, "grades": list(votes.classes) if votes.ordered else None}
        for name, votes in crowd.votes.items()
    ]
    out = tmp_path / "model"
    options = {
        "out": out,
        "encoders": [str(encoder_folder("bert", num_hidden_layers=1)), str(tmp_path / "absent")],
        "unlabelled": simulate(n_items=60, context=1, seed=3).annotations.items[["text", "post"]],
        "questions": questions,
        "context": "post",
        "gold": str(tmp_path / "gold.csv"),
        "actions": [{"name": "review", "decision": name, "recall": 0.6} for name in names],
    }
    with pytest.raises(UserError, match="No class of 'target' is known to be harmless"):
        build(table, **options | {"actions": None, "target_recall": 0.6})
    trained = []
    run_locally = launch.run_locally

    def counting(slots, jobs):
        for job in run_locally(slots, jobs):
            trained.append(job.folder.path)
            if len(trained) == 10:  # four frozen runs, four teachers, and two of the students
                raise KeyboardInterrupt
            yield job

    monkeypatch.setattr(launch, "run_locally", counting)
    monkeypatch.setattr("marginal_abuse.building.plan.enough_epochs", lambda *_: 1)
    monkeypatch.setattr(
        "marginal_abuse.building.plan._LEAST_STEPS", 11
    )  # only the student has them
    fine_tuning = plan.Planner.fine_tuning

    def hurried(*arguments):
        if planned := fine_tuning(*arguments):
            planned.settings["trainer.max_time"] = {"microseconds": 1}
        return planned

    monkeypatch.setattr(plan.Planner, "fine_tuning", hurried)
    with pytest.raises(KeyboardInterrupt):
        build(table, **options)
    with pytest.raises(UserError, match="has not finished"):
        Scorer.load(out)
    summary = build(table, **options).summary
    assert len(trained) == len(set(trained)) == 12

    assert "student" in [candidate["kind"] for candidate in summary["candidates"]]
    assert [left["encoder"] for left in summary["skipped"]] == [str(tmp_path / "absent")]
    assert "absent (frozen) was skipped" in (out / "report.html").read_text()
    assert "(student) in 4 folds, before the end of its 1 epoch" in summary["cautions"][-1]
    assert "Time ran out for" in (out / "report.html").read_text()
    validation, test = (Predictions.load(out / f"{s}/predictions.parquet") for s in ("val", "test"))
    held = {str(item) for item in gold["item"]} | set(table.filter(split="test")["item"])
    assert set(test.table["item"]) >= held
    assert set(validation.table["item"]).isdisjoint(test.table["item"])
    assert (validation.is_out_of_fold, test.is_out_of_fold) == (True, False)
    scorer = Scorer.load(out)
    scores = scorer.predict(test.inputs())
    np.testing.assert_allclose(
        scores[f"{names[0]}.score"], test.table[f"{names[0]}.score"], atol=1e-4
    )
    assert not scorer.history.used(test.table, ["post"]).any()
    assert scorer.history.used(validation.table, ["post"]).all()


def test_one_label_an_item_and_no_time_give_one_frozen_model(cli, in_process, tmp_path):
    crowd = simulate(n_items=200, prevalence=0.4).annotations
    table = crowd.items.select("text", label=crowd.majority(), votes=pl.lit("12 upvotes"))
    table.rename({"label": "hate_speech"}).write_csv(path := tmp_path / "labels.csv")
    options = ["--encoders=[scratch]", "--minutes=0.01", "--out", out := tmp_path / "model"]
    result = cli("build", path, *options)
    assert result.status == 0, result.err
    assert "and so run over its time" in result.err
    summary = summary_of(out)
    assert [each["kind"] for each in summary["candidates"]] == ["frozen", "n-grams"]
    assert summary["encoder"] == "character TF-IDF"
    assert "A cheap baseline wins" in result.out
    assert summary["verdict"]["status"] == "no_target"
    assert Scorer.load(out).subject == "hate"

    pl.read_csv(path)[1:].write_csv(path)
    assert "holds a model of other labels" in cli("build", path, *options).err
    assert summary_of(out) == summary

    split = pl.when(pl.col("label") == 0, pl.row_index() < 40).then(pl.lit("test"))
    table.with_columns(split=split.otherwise(pl.lit("train"))).write_csv(path)
    assert "test split has no positive item" in cli("build", path, *options).err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--minutes=0"], "--minutes must be above 0"),
        (["--target_precision=80"], "target precision"),
        (["--actions=actions.yaml"], "no decision 'hate'"),
        (["--out=."], "is not empty"),
        (["--out=actions.yaml"], "is not empty"),
        (["--unlabelled=absent.csv"], "absent.csv"),
        ([], "Cannot load the encoder './absent'"),
    ],
)
def test_a_mistake_is_refused_before_any_training(
    cli, in_process, tmp_path, monkeypatch, options, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "actions.yaml").write_text("- {name: remove, decision: hate, precision: 0.9}")
    result = cli("build", "simulated:n_items=100", "--encoders=[./absent]", *options)
    assert result.status == 2
    assert cause in result.err
    assert not [*tmp_path.rglob("*.ckpt")]
