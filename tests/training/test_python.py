"""The typed functions, and the short help."""

import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
import yaml

from marginal_abuse import UserError, training
from marginal_abuse.aggregation import Snorkel
from marginal_abuse.evaluation import Predictions
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.training.settings import resolve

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
    settings = QUIET | {"model.frozen": True} | settings
    return training.fit(
        path, "majority", out=out, encoder="scratch", configs=configs, settings=settings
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
        {"model.warmup": 0.3, "data.batch_size": 4}, {"model.warmup": "2e-1"}, aggregator
    )
    assert (found["model"]["init_args"]["warmup"], found["data"]["batch_size"]) == (0.2, 4)
    assert found["data"]["aggregator"]["init_args"] == {"prior": 0.2, "n_iter": 7}
    with pytest.raises(UserError, match="colour"):
        training.fit("simulated", settings={"model.colour": "red"})


def test_fit_reads_a_data_config_as_the_other_commands_do(cli, tmp_path):
    (config := tmp_path / "data.yaml").write_text(
        "data: {source: {path: a.csv, label: 1, positive: [no, 010], split_seed: 7}}"
    )
    printed = cli("fit", "--config", config, "--data.source.split_seed=0", "--print_config").out
    source = yaml.safe_load(printed)["data"]["source"]
    assert (source["label"], source["positive"], source["split_seed"]) == ("1", ["no", "010"], 0)


@pytest.mark.parametrize("command", ["fit", "predict"])
def test_the_short_help_needs_no_torch_and_tells_the_truth(cli, command):
    code = "import sys; from marginal_abuse.cli import main; main(sys.argv[1:]); "
    code += "sys.exit('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, command, "-h"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert len(done.stdout.splitlines()) < 120
    assert ("--model.encoder" in done.stdout) == (command == "fit")
    everything, defaults = cli(command, "--help_all").out, resolve()
    defaults["model"] = defaults["model"]["init_args"]
    for option, text in re.findall(r"^  --(\S+)(.*(?:\n {9}.*)*)", done.stdout, re.MULTILINE):
        part, _, name = option.partition(".")
        known = name in defaults["model"] if part == "model" else f"--{option}" in everything
        assert known or option in ("help_all", "gold")
        if stated := re.search(r"\(default: (.*)\)", text):
            assert str(defaults[part][name] if name else defaults[part]) == stated[1]
