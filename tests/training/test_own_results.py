"""A run is a model only once it has finished, and looking at it changes nothing that it ships."""

import re
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest

from marginal_abuse import UserError, training
from marginal_abuse.cli import main
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.serving import Scorer, serve
from marginal_abuse.shipping.run_predictions import run_assessment
from marginal_abuse.training.trainer import SeedEachBatch
from tests.evaluation.synthetic import hatecheck

RELEASED = Path(__file__).parent.parent / "compatibility/v3-runs/warm"


class Killed(BaseException):
    """Nothing catches it, so nothing is saved or tidied."""


def kill(args, step):
    seed = SeedEachBatch.on_train_batch_start

    def start(self, trainer, *rest):
        if trainer.global_step == step:
            raise Killed
        seed(self, trainer, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SeedEachBatch, "on_train_batch_start", start)
        with pytest.raises(Killed):
            main(args)


def advice(result):
    assert result.status == 2
    return shlex.split(re.search("marginal-abuse (fit .* --resume)", result.err)[1])


def own_files(run):
    files = [*run.glob("val/*"), *run.glob("test/*"), run / "best.ckpt", run / "config.yaml"]
    return {path: path.read_bytes() for path in files if path.exists()}


@pytest.fixture(scope="module")
def killed(fit_args, tmp_path_factory):
    """A run that was killed at step 9 of 14, after its first best.ckpt."""
    run = tmp_path_factory.mktemp("killed") / "a run"
    kill(fit_args(run, "multi_label"), 9)
    assert (run / "best.ckpt").is_file()
    return run


@pytest.fixture(scope="module")
def _tested(_trained, tmp_path_factory):
    run = shutil.copytree(_trained, tmp_path_factory.mktemp("tested") / "run")
    assert training.test(run).folder == run / "test"
    return run


@pytest.fixture
def tested(_tested, tmp_path):
    return shutil.copytree(_tested, tmp_path / "run")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate {run}",
        "evaluate {run} {labels} --out {out}",
        "evaluate {other} --against {run} --out {out}",
        "export {run} --out {out}",
        "score {run} {labels}",
        "score {run}/last.ckpt {labels}",
        "distil {run} --encoder scratch --out {out}",
        "suggest {labels} --run {run} --n 5 --out {out}.csv",
        "fit {labels} --warm_start {run}/best.ckpt --out {out}",
        "fit {labels} --method multi_label_two_step --model.first_step {run}/best.ckpt --out {out}",
        "validate {run}",
        "test --ckpt_path {run}/best.ckpt",
        "predict {run} {labels}",
    ],
)
def test_a_killed_run_is_no_model(cli, killed, labels, tested, tmp_path, command):
    paths = {"run": killed, "labels": labels, "other": tested, "out": tmp_path / "out"}
    assert str(killed) in advice(cli(*(word.format(**paths) for word in command.split())))


@pytest.mark.parametrize("function", [Scorer.load, serve])
def test_nor_is_it_in_python(killed, function):
    with pytest.raises(UserError, match="--resume"):
        function(killed)


@pytest.mark.parametrize("lost", [[], ["last.ckpt"]])
def test_the_advice_finishes_it(cli, killed, trained, tmp_path, lost):
    run = shutil.copytree(killed, tmp_path / "a copy")
    for name in lost:
        (run / name).unlink()
    assert cli(*advice(cli("evaluate", run))).status == 0
    assert read_checkpoint(run / "last.ckpt")["global_step"] == 14
    (run / "last.ckpt").unlink()
    (run / "history.safetensors").unlink()
    assert Scorer.load(run).fingerprint == Scorer.load(trained).fingerprint


def test_a_finished_run_that_is_killed_while_it_is_extended_is_unfinished(cli, fit_args, tested):
    kill(fit_args(tested, "multi_label", "--resume", "--trainer.max_epochs=4"), 22)
    assert cli(*advice(cli("export", tested, "--out", tested.parent / "bundle"))).status == 0
    assert read_checkpoint(tested / "last.ckpt")["global_step"] == 28
    assert not (tested / "test/predictions.parquet").exists()  # those of the earlier weights


def test_a_run_that_stopped_early_by_its_own_rule_is_finished(cli, fit_args, tmp_path):
    stop = {"monitor": "val_pr_auc", "mode": "max", "stopping_threshold": 0}
    early = f"--trainer.callbacks+={{class_path: EarlyStopping, init_args: {stop}}}"
    assert cli(*fit_args(tmp_path, "majority", early)).status == 0
    assert read_checkpoint(tmp_path / "last.ckpt")["global_step"] == 7
    assert Scorer.load(tmp_path).threshold is not None


def test_a_killed_run_of_the_release_is_known_by_its_files(cli, tmp_path):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    shutil.copy(run / "best.ckpt", run / "last.ckpt")
    assert Scorer.load(run).tasks
    (run / "used.parquet").unlink()
    assert advice(cli("evaluate", run))
    (run / "last.ckpt").unlink()
    assert Scorer.load(run).tasks  # a copy of the result
    (run / "logs").mkdir()  # killed between its first best.ckpt and its first last.ckpt
    assert advice(cli("evaluate", run))
    config = run / "config.yaml"  # as before used.parquet was written
    config.write_text(config.read_text().replace("    backgrounds: null\n", ""))
    assert Scorer.load(run).tasks


@pytest.mark.parametrize(
    "command",
    [
        "test {run} {new}",
        "validate {run} {new}",
        "test {run} --positive 0",
        "test {run} --gold {gold}",
        "test {run}/last.ckpt",
        "test {run} --model.pooling vote",
        "validate {run} --model.pooling vote",
        "test {run} --model.max_length 8",
        "validate {run} --trainer.limit_val_batches 1",
    ],
)
def test_other_results_go_beside_the_runs_own(cli, tested, votes, tmp_path, command):
    paths = {"run": tested, "new": tmp_path / "new.csv", "gold": tmp_path / "gold.csv"}
    votes.with_columns(label=1 - pl.col("label")).write_csv(paths["new"])
    votes.filter(split="test").unique("item")["item", "label"].write_csv(paths["gold"])
    before = own_files(tested)
    result = cli(*(word.format(**paths) for word in command.split()))
    assert result.status == 0, result.err
    assert own_files(tested) == before
    [written] = tested.glob("*-*/metrics.json")
    assert str(written.parent) in result.err


def test_a_pooling_is_shipped_by_validate_and_test_and_stays_so(tested):
    for command in (training.validate, training.test):
        command(tested, settings={"model.pooling": "vote"})
    (tested / "val/predictions.parquet").write_text("damaged")
    again = training.validate(tested)
    assert (again.folder, again.predictions.metadata["pooling"]) == (tested / "val", "vote")


def test_the_runs_own_labels_are_known_wherever_they_lie(tested, labels, tmp_path):
    assert training.test(tested, shutil.copy(labels, tmp_path)).folder == tested / "test"


def test_fit_keeps_a_finished_runs_results(cli, fit_args, tested):
    for path in tested.glob("*.ckpt"):
        path.unlink()
    before = own_files(tested)
    result = cli(*fit_args(tested))
    assert (result.status, "already holds 'val', 'test'" in result.err) == (2, True)
    assert own_files(tested) == before


def test_resume_never_replaces_a_finished_preview_by_one_of_other_labels(cli, votes, tmp_path):
    votes.write_csv(path := tmp_path / "labels.csv")
    fit = ["fit", path, "--encoder=scratch", "--frozen", "--resume", "--out", tmp_path / "run"]
    assert cli(*fit).status == 0
    before = own_files(tmp_path / "run")
    votes.with_columns(label=1 - pl.col("label")).write_csv(path)
    assert cli(*fit).status == 2
    assert own_files(tmp_path / "run") == before


def test_a_later_predict_does_not_lose_hatecheck(tested, tmp_path):
    cases = hatecheck().table.drop("score").with_columns(text="case " + pl.col("item"))
    cases.write_csv(tmp_path / "cases.csv")
    scores = training.predict(tested, tmp_path / "cases.csv").predictions.scores
    assert len(training.predict(tested, pl.DataFrame({"text": ["hi"]})).predictions) == 1
    assert list(run_assessment(training.RunFolder(tested)).hatecheck.scores) == list(scores)


def test_a_new_run_in_an_emptied_folder_is_not_judged_by_the_old_ones_gold(cli, fit_args, tested):
    run = training.RunFolder(tested)
    run.marked.parent.mkdir(exist_ok=True)
    shutil.move(run.predictions("test"), run.marked)
    for path in [*tested.glob("*.ckpt"), *tested.glob("val/*")]:
        path.unlink()
    assert cli(*fit_args(tested, "majority", "--trainer.max_steps=1")).status == 0
    assert not run.marked.exists()


@pytest.mark.parametrize(("n_answers", "marks"), [(1, {"kind": pl.lit("new")}), (30, {})])
def test_answers_that_lost_their_texts_are_not_trained_on(
    cli, fit_args, votes, tmp_path, n_answers, marks
):
    (folder := tmp_path / "labels").mkdir()
    votes.drop("split").write_csv(folder / "old.csv")
    asked = pl.DataFrame({"item": [f"new{k}" for k in range(n_answers)]})
    asked.with_columns(kind=pl.lit("new"), text="item").write_csv(tmp_path / "next.csv")
    asked.with_columns(rater=pl.lit("a"), label=1, **marks).write_csv(folder / "answers.csv")
    command = fit_args(tmp_path / "run", "majority", f"--data.source.path={folder}")
    result = cli(*command)
    assert result.status == 2
    assert "no text, such as 'new0'" in result.err
    if marks:
        advised = ["--suggestions", tmp_path / "next.csv", "--trainer.max_steps=1"]
        assert cli(*command, *advised).status == 0
