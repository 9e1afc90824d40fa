import resource
import shutil
import signal
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from filelock import FileLock

from marginal_abuse.models.checkpoint import DATA_SETTINGS, read_checkpoint


def refused(result, *words):
    assert result.status == 2, result.err
    for word in words:
        assert word in result.err.partition("error:")[2]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--data.source.path=absent.csv", "absent.csv"),
        ("--data.source.label=verdict", "verdict"),
        ("--data.min_rater_votes=2000", "2,000"),
        ("--data.batch_size=0", "batch_size"),
        ("--data.aggregator=no.such.Class", "no.such"),
        ("--model.encoder=/no/such/encoder", "/no/such/encoder"),
        ("--model.learning_rate=1e30", "non-finite"),
        ("--model.warmup=2", "warmup"),
        ("--model.colour=red", "colour"),
        ("--trainer.max_epochs=-1", "max_epochs"),
        ("--trainer.precision=7", "precision"),
        ("--trainer.precision=bf16-true", "bf16-mixed"),
        ("--trainer.strategy=ddp_spawn", "ddp_spawn"),
        ("--trainer.overfit_batches=1", "overfit_batches"),
        ("--trainer.max_epochs=0", "nothing is trained"),
        ("--trainer.val_check_interval=100", "val_check_interval"),
        (f"--trainer.default_root_dir={__file__}", "run folder"),
        ("--config=absent.yaml", "absent.yaml"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_checkpoint(cli, fit_args, tmp_path, option, cause):
    refused(cli(*fit_args(tmp_path, "majority", option)), cause)
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.mark.parametrize(("split", "name"), [("train", "training"), ("val", "validation")])
def test_a_split_without_positives(cli, fit_args, votes, tmp_path, split, name):
    path = tmp_path / "labels.csv"
    votes.with_columns(label=pl.col("label") * (pl.col("split") != split)).write_csv(path)
    result = cli(*fit_args(tmp_path, "majority", f"--data.source.path={path}"))
    refused(result, f"{name} split has no positive")


def test_labels_without_texts(cli, fit_args, votes, tmp_path):
    votes.drop("text").write_csv(path := tmp_path / "labels.csv")
    refused(cli(*fit_args(tmp_path, "majority", f"--data.source.path={path}")), "no texts")


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_evaluation_needs_a_real_checkpoint(cli, labels, command):
    refused(cli(command, "--data.source.path", labels), "--ckpt_path")
    refused(cli(command, "--ckpt_path", "best"), "no checkpoint file best")


def test_truncated_and_damaged_checkpoints(cli, trained):
    path = trained / "best.ckpt"
    whole = path.read_bytes()
    middle = len(whole) // 2
    for content in (b"", whole[:middle], whole[:middle] + b"x" * 999 + whole[middle + 999 :]):
        path.write_bytes(content)
        refused(cli("test", "--ckpt_path", path), "truncated, damaged", str(path))


def test_foreign_and_newer_checkpoints(cli, trained):
    path = trained / "best.ckpt"
    checkpoint = read_checkpoint(path)
    checkpoint["marginal_abuse"]["format_version"] = 99
    for content, cause in (
        (checkpoint, "format version 99"),
        ({"state_dict": {}}, "no format version"),
        ({"marginal_abuse": {"format_version": 1}}, "incomplete"),
        ({"path": Path("x")}, "Python objects"),
    ):
        torch.save(content, path)
        refused(cli("test", "--ckpt_path", path), cause)


@pytest.fixture
def bystander(tmp_path, monkeypatch):
    """An empty class, in a module that is no plug-in. The module must stay unimported."""
    (tmp_path / "bystander.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert sys.modules.pop("bystander", None) is None


@pytest.mark.parametrize(
    ("key", "name", "value"),
    [
        ("marginal_abuse", "class_path", "bystander.Thing"),
        (DATA_SETTINGS, "class_path", "bystander.Thing"),
        (DATA_SETTINGS, "aggregator", "bystander.Thing"),
        (DATA_SETTINGS, "aggregator", "{class_path: bystander.Thing}"),
        (DATA_SETTINGS, "aggregator.class_path", "bystander.Thing"),
        (DATA_SETTINGS, "aggregator={class_path: bystander.Thing} #", None),
        ("hyper_parameters", "aggregator", "bystander.Thing"),
        ("hyper_parameters", "help", "bystander.Thing"),
    ],
)
def test_a_checkpoint_cannot_import_what_is_no_plugin(cli, trained, bystander, key, name, value):
    checkpoint = read_checkpoint(path := trained / "last.ckpt")
    checkpoint["marginal_abuse"]["class_path"] = "marginal_abuse.models.LabelModelPooling"
    checkpoint[key][name] = value
    torch.save(checkpoint, path)
    refused(cli("test", "--ckpt_path", path), "bystander.Thing")
    refused(cli("fit", "--ckpt_path", path), "bystander.Thing")
    refused(cli("fit", "simulated", "--warm_start", path), "bystander.Thing")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="There is a GPU.")
def test_with_no_gpu_the_error_says_how_to_go_on(cli, fit_args, tmp_path):
    refused(cli(*fit_args(tmp_path), "--trainer.accelerator=gpu"), "--trainer.accelerator cpu")


def test_a_checkpoint_gives_the_trainer_only_its_schedule(cli, trained, bystander):
    checkpoint = read_checkpoint(path := trained / "last.ckpt")
    checkpoint["marginal_abuse"]["schedule"]["callbacks"] = "bystander.Thing"
    torch.save(checkpoint, path)
    assert cli("fit", "--ckpt_path", path).status == 0


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model.encoder=other", "encoder is scratch"),
        ("--model.readout=first", "model.readout"),
        ("--data.soft=true", "data.soft"),
        ("--trainer.limit_test_batches=0", "Nothing was scored"),
    ],
)
def test_overrides_that_make_no_sense_at_test_time(cli, trained, option, cause):
    refused(cli("test", "--ckpt_path", trained / "best.ckpt", option), cause)


def test_another_runs_checkpoint_cannot_be_resumed_over_this_run(cli, trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    options = ["--ckpt_path", other / "last.ckpt", "--trainer.default_root_dir", trained]
    refused(cli("fit", *options, "--resume"), "already holds")


def test_a_file_with_no_texts_to_score(cli, trained, tmp_path):
    (path := tmp_path / "empty.csv").write_text("id,text\n")
    refused(
        cli("predict", "--ckpt_path", trained / "best.ckpt", "--data.source.path", path),
        "empty.csv",
    )


def test_a_new_run_never_overwrites_an_old_one(cli, fit_args, trained):
    before = {path: path.read_bytes() for path in trained.glob("*.*")}
    refused(cli(*fit_args(trained)), "best.ckpt", "--resume")
    assert {path: path.read_bytes() for path in before} == before


def test_a_leftover_slurm_checkpoint_is_not_resumed_unasked(cli, fit_args, tmp_path):
    (tmp_path / "hpc_ckpt_1.ckpt").touch()
    refused(cli(*fit_args(tmp_path, "majority", "--resume")), "hpc_ckpt_1.ckpt")


def test_two_runs_cannot_share_a_folder(cli, fit_args, tmp_path):
    with FileLock(tmp_path / ".lock"):
        refused(cli(*fit_args(tmp_path)), "Another process")


def test_resuming_something_else_is_refused(cli, fit_args, trained, votes, tmp_path):
    def resume(*options):
        return cli(*fit_args(trained, "multi_label", "--resume", *options))

    votes.with_columns(pl.col("text") + "!").write_csv(tmp_path / "texts.csv")
    votes.with_columns(pl.col("rater") + "x").write_csv(tmp_path / "raters.csv")
    refused(resume(f"--data.source.path={tmp_path / 'texts.csv'}"), "has changed")
    refused(resume(f"--data.source.path={tmp_path / 'raters.csv'}"), "raters")
    refused(resume("--model.learning_rate=0.5"), "model.learning_rate", "0.5")
    refused(resume("--seed_everything=3"), "seed")
    refused(cli("fit", "--ckpt_path", trained / "best.ckpt"), "last.ckpt")


def test_a_failed_write_leaves_the_previous_checkpoint_whole(cli, fit_args, trained):
    """A file size limit fails a write half-way, as a full disk does."""
    before = (trained / "last.ckpt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) * 2 // 3, limits[1]))
    try:
        result = cli(*fit_args(trained, "multi_label", "--resume", "--trainer.max_epochs=3"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    refused(result, "last.ckpt", "previous file is unchanged")
    assert (trained / "last.ckpt").read_bytes() == before
    assert not list(trained.glob(".*.partial"))
