"""The typed functions, and the short help."""

import pickle
import re
import subprocess
import sys
from dataclasses import asdict, fields

import numpy as np
import polars as pl
import pytest
import torch
import yaml

from marginal_abuse import UserError, training
from marginal_abuse.aggregation import Snorkel
from marginal_abuse.data import Source
from marginal_abuse.evaluation import Predictions
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.presets import preset
from marginal_abuse.training.config import RunConfig, diff
from marginal_abuse.training.parsing import resolve

QUIET = {"trainer.enable_progress_bar": False, "trainer.accelerator": "cpu"}


def test_a_frame_trains_the_commands_model_and_can_be_tested_later(trained, votes, tmp_path):
    settings = QUIET | {"data.batch_size": 16, "trainer.max_epochs": 2}
    frame = votes.rename({"label": "rude"}).to_pandas()
    options = {"out": tmp_path / "run", "encoder": "scratch", "settings": settings}
    (config := tmp_path / "data.yaml").write_text("data: {source: {path: a.csv, label: rude}}")
    run = training.fit(frame, "multi_label", **options, configs=[config], score=["val"])
    weights = [read_checkpoint(path)["state_dict"] for path in (run.best, trained / "best.ckpt")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    at_once = Predictions.load(run.predictions("val"))
    np.testing.assert_array_equal(at_once.scores, training.validate(run).predictions.scores)
    tested = training.test(run, settings={"model.pooling": "vote"}, out=tmp_path / "vote")
    assert (tested.metrics["n_items"], tested.predictions.metadata["pooling"]) == (37, "vote")
    texts = tested.predictions.table.select(id="item", body="text")
    scored = training.predict(run, texts, text="body", settings={"model.pooling": "vote"})
    np.testing.assert_allclose(scored.predictions.scores, tested.predictions.scores)
    assert len(repr(run)) + len(repr(tested)) < 800


@pytest.fixture
def restarting(votes):
    """The same votes, with item ids that start again in each split."""
    return votes.with_columns(pl.col("item").rank("dense").over("split"))


def preview(path, out, configs=(), **settings):
    settings = QUIET | settings
    return training.fit(
        path,
        "majority",
        out=out,
        encoder="scratch",
        frozen=True,
        configs=configs,
        settings=settings,
    )


def test_gold_given_after_training_never_tests_a_training_item(restarting, tmp_path):
    restarting.write_csv(path := tmp_path / "labels.csv")
    run = preview(path, tmp_path / "run")
    gold = restarting.filter(pl.col("item") <= 10).select("item", "split", label=pl.col("item") % 2)
    gold.write_csv(tmp_path / "gold.csv")
    metrics = training.test(run, gold=tmp_path / "gold.csv", settings=QUIET).metrics
    assert (metrics["n_items"], metrics["gold_n_items"]) == (37, 10)


def test_a_changed_vote_brings_no_training_item_into_a_fold(restarting, tmp_path):
    restarting.write_csv(path := tmp_path / "labels.csv")
    run = preview(path, tmp_path / "run", **{"data.fold": [0, 3]})
    before = training.test(run, settings=QUIET).predictions.table["item"]
    restarting[1:].write_csv(path)
    assert training.test(run, settings=QUIET).predictions.table["item"].equals(before)


def test_a_config_says_how_to_read_a_path(labels, tmp_path):
    (config := tmp_path / "data.yaml").write_text("data: {source: {positive: [0]}}")
    run = preview(labels, tmp_path / "run", [config])
    assert yaml.safe_load(run.config.read_text())["data"]["source"]["positive"] == ["0"]


def test_later_settings_win_and_are_checked():
    aggregator = {"data.aggregator.n_iter": "7", "data.aggregator": Snorkel(prior=0.2)}
    found = resolve(
        [{"model.warmup": 0.3, "data.batch_size": 4}, {"model.warmup": "2e-1"}, aggregator]
    ).to_dict()
    assert (found["model"]["init_args"]["warmup"], found["data"]["batch_size"]) == (0.2, 4)
    assert found["data"]["aggregator"]["init_args"] == {"prior": 0.2, "n_iter": 7}
    with pytest.raises(UserError, match="colour"):
        training.fit("simulated", settings={"model.colour": "red"})


def test_one_parse_leaves_nothing_behind_for_the_next():
    before = resolve([])
    changes = {"trainer.callbacks+": "ModelSummary", "data.source.positive": ["a"]}
    resolve([preset("method", "snorkel"), changes, {"model.warmup": 0.3}])
    with pytest.raises(UserError, match="colour"):
        resolve([{"model": "MultiTask", "model.colour": "red"}])
    assert resolve([]) == before


def test_fit_reads_a_data_config_as_the_other_commands_do(cli, tmp_path):
    (config := tmp_path / "data.yaml").write_text(
        "data: {source: {path: a.csv, label: 1, positive: [no, 010], split_seed: 7}}"
    )
    printed = cli("fit", "--config", config, "--data.source.split_seed=0", "--print_config").out
    source = yaml.safe_load(printed)["data"]["source"]
    assert (source["label"], source["positive"], source["split_seed"]) == ("1", ["no", "010"], 0)


def without_torch(*command):
    code = "import sys; from marginal_abuse.cli import main\ntry: print(main(sys.argv[1:]))\n"
    code += "finally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("command", ["fit", "predict"])
def test_the_short_help_needs_no_torch_and_tells_the_truth(cli, command):
    printed = without_torch(command, "-h").stdout
    assert ("--encoder" in printed, "--positive" in printed) == (command == "fit", True)
    settings = resolve([])
    assert set(re.findall(r"--(\w+\.\w+)", printed)) <= settings.keys()
    assert (settings["model.encoder"] in printed) == (command == "fit")
    assert "--data.top_raters" in cli(command, "--help_all").out


@pytest.mark.parametrize("command", ["fit", "test"])
def test_a_wrong_flag_is_refused_before_torch_is_imported(command):
    done = without_torch(command, "labels.csv", "--positiv", "toxic", "--model.warmup=0")
    assert (done.stdout, "--positiv" in done.stderr) == ("2\n", True)


@pytest.mark.parametrize("layout", ["rater", "raters", "items", "counts"])  # one at a time
def test_fit_takes_every_flag_of_a_source(cli, layout):
    flags = {field.name: f"my_{field.name}" for field in fields(Source)}
    flags |= {"encoding": "cp1250", "rater_scope": "file", "repeats": "last", "split_seed": "3"}
    flags |= {"val_fraction": "0.2", "test_fraction": "0.3", "questions": "{rude: {label: a}}"}
    flags |= {"draw": "stratified", "gold_sample": "random", "doubts": "ignore"}
    for name in {"path", "rater", "raters", "items", "counts"} - {layout}:
        del flags[name]
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    result = cli("fit", "labels.csv", *words, "--print_config")
    assert result.status == 0, result.err
    assert yaml.safe_load(result.out)["data"]["source"] == asdict(Source("labels.csv", **flags))


def test_plain_flags_train_the_same_model_as_dotted_ones(cli, trained, votes, tmp_path):
    words = pl.col("label").replace_strict({0: "fine", 1: "bad, toxic"})
    votes.select("item", "text", "split", who="rater", verdict=words).write_csv(tmp_path / "a.csv")
    reading = ["--rater", "who", "--label", "verdict", "--positive", "bad, toxic"]
    options = ["--method", "multi_label", "--encoder", "scratch", "--epochs", 2, "--seed", 0]
    options += ["--data.batch_size", 16, "--trainer.accelerator", "cpu", "--out", tmp_path / "run"]
    result = cli("fit", tmp_path / "a.csv", *reading, *options)
    assert result.out == f"{tmp_path / 'run/best.ckpt'}\n", result.err
    weights = [read_checkpoint(r / "best.ckpt")["state_dict"] for r in (tmp_path / "run", trained)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    assert cli("test", trained, tmp_path / "a.csv", *reading).status == 0
    assert len(Predictions.load(trained / "test/predictions.parquet")) == 37
    (tmp_path / "new.csv").write_text("note,body\nx,hello there\n")
    assert cli("predict", tmp_path / "run", tmp_path / "new.csv", "--text", "body").status == 0


def test_a_config_survives_its_nested_form_and_tells_its_differences():
    config = resolve([preset("method", "snorkel"), {"trainer.callbacks": ["DeviceStatsMonitor"]}])
    assert RunConfig.of(config.to_dict()).items() <= config.items()
    assert pickle.loads(pickle.dumps(config)) == config == resolve([config])
    changed = config | {"data": {"aggregator": {"init_args": {"prior": 0.2}}}, "unknown": 1}
    assert diff(config, changed) == {"data.aggregator.prior": (None, 0.2)}


def test_a_config_may_name_files_beside_it_and_append_to_a_list(tmp_path):
    (tmp_path / "model.yaml").write_text("class_path: MultiTask\ninit_args: {warmup: 2e-1}")
    (tmp_path / "all.yaml").write_text("model: model.yaml\ntrainer: {callbacks+: ModelSummary}")
    config = resolve([{"trainer.callbacks": ["LearningRateMonitor"]}, tmp_path / "all.yaml"])
    assert (config["model"].split(".")[-1], config["model.warmup"]) == ("MultiTask", 0.2)
    assert len(config["trainer.callbacks"]) == 2
