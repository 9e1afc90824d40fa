import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
import torch
import yaml
from sklearn.metrics import average_precision_score, roc_auc_score

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.migrations import MOVED_CLASSES
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.presets import CONFIGS
from marginal_abuse.serving import Scorer
from marginal_abuse.training.parsing import resolve

METHODS = sorted(path.stem for path in (CONFIGS / "method").glob("*.yaml"))


def predictions(run, split="test"):
    return Predictions.load(run / split / "predictions.parquet")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_and_is_evaluated_from_its_checkpoint(cli, fit_args, tmp_path, method):
    fitted = cli(*fit_args(tmp_path, method, "--trainer.max_epochs=3"))
    assert (fitted.status, fitted.out.strip()) == (0, str(tmp_path / "best.ckpt")), fitted.err
    at_once = predictions(tmp_path, "val").table
    assert cli("validate", tmp_path).status == 0

    table = predictions(tmp_path, "val").table
    metrics = json.loads((tmp_path / "val/metrics.json").read_text())
    logged = pl.read_csv(tmp_path / "logs/csv/version_0/metrics.csv").drop_nulls("val_pr_auc")
    best = logged.sort("val_pr_auc", descending=True, maintain_order=True).row(0, named=True)
    assert metrics["n_items"] == 31
    assert table.equals(at_once)
    for name, reference in (("pr_auc", average_precision_score), ("roc_auc", roc_auc_score)):
        expected = reference(table["label"], table["score"])
        assert metrics[name] == pytest.approx(expected, abs=1e-12)
        assert best[f"val_{name}"] == pytest.approx(expected, abs=1e-6)
    assert list((tmp_path / "logs/tensorboard").rglob("events.*"))


@pytest.mark.parametrize(
    ("data", "method", "n_items"),
    [
        ("md_agreement", "multi_task", 3057),
        ("convabuse", "multi_label", 840),
        *(
            ("hs_brexit", name, 168)
            for name in ("majority", "dawid_skene", "snorkel", "flyingsquid")
        ),
    ],
)
def test_the_papers_methods_run_on_real_data(cli, real_data, tmp_path, data, method, n_items):
    configs = [f"--config=configs/data/{data}.yaml", f"--config=configs/method/{method}.yaml"]
    options = ["--model.encoder=scratch", "--trainer.max_steps=5", "--score=[]"]
    assert cli("fit", *configs, *options, f"--trainer.default_root_dir={tmp_path}").status == 0
    assert cli("test", "--ckpt_path", tmp_path / "best.ckpt").status == 0
    assert len(predictions(tmp_path)) == n_items


def test_a_tiny_model_learns_and_logs_its_progress_in_lines(cli, tmp_path):
    result = cli("fit", "simulated", "--encoder=scratch", "--epochs=1", "--out", tmp_path)
    assert json.loads((tmp_path / "val/metrics.json").read_text())["pr_auc"] > 0.8
    assert "validation PR AUC is" in result.err
    assert "\r" not in result.out + result.err


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_bars_are_drawn_on_a_terminal_only(cli, encoder_folder, tmp_path, terminal):
    encoder = encoder_folder("bert")
    with patch.object(sys.stderr, "isatty", return_value=terminal):
        result = cli(
            *("fit", "--data.source.path=simulated:n_items=200", "--model.encoder", encoder),
            *("--trainer.max_steps=2", "--trainer.default_root_dir", tmp_path / "run"),
        )
    assert result.status == 0
    for drawn in ("\r", "Loading weights", "Epoch 0"):
        assert (drawn in result.err) == terminal
    assert ("After 2 steps, validation PR AUC is" in result.err) != terminal


@pytest.mark.parametrize(
    "config",
    [p for p in CONFIGS.rglob("*.yaml") if p.parent.name != "study" and p.stem != "encoders"],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_every_config_parses_and_takes_effect(config):
    def leaves(tree, path=()):
        if not isinstance(tree, dict):
            return {path: tree}
        return {k: v for key in tree for k, v in leaves(tree[key], (*path, key)).items()}

    resolved = leaves(resolve([config]).to_dict())
    assert leaves(yaml.safe_load(config.read_text())).keys() <= resolved.keys()


def test_predictions_hold_each_raters_score_and_their_variance(cli, trained, votes):
    assert cli("test", "--ckpt_path", trained / "best.ckpt").status == 0
    result = predictions(trained)
    table, heads = result.table, result.table["rater_scores"].to_numpy()
    assert result.metadata["raters"] == ["007", "1000", "12e45", "1e3", "7", "null"]
    np.testing.assert_allclose(table["score"], heads.mean(1), atol=1e-6)
    np.testing.assert_allclose(table["rater_variance"], heads.var(1), atol=1e-6)
    cast = {(item, rater): label for item, rater, label in votes["item", "rater", "label"].rows()}
    for row in table.iter_rows(named=True):
        assert row["votes"] == [cast[row["item"], rater] for rater in row["raters"]]
        own = [row["rater_scores"][result.metadata["raters"].index(r)] for r in row["raters"]]
        assert row["vote_scores"] == pytest.approx(own, abs=1e-6)
        assert row["soft_label"] == pytest.approx(np.mean(row["votes"]))


def test_the_command_line_beats_the_checkpoint(cli, trained):
    options = ["--model.pooling=vote", "--model.max_length=6", "--out", trained / "other"]
    options.append("--long_texts=truncate")
    result = cli("test", "--ckpt_path", trained / "best.ckpt", *options)
    table = predictions(trained, "other").table
    np.testing.assert_allclose(table["score"], (table["rater_scores"].to_numpy() > 0.5).mean(1))
    assert f"{table['truncated'].sum()} of 37 test texts are longer" in result.err


def test_long_texts_are_scored_as_a_bundle_scores_them(cli, fit_args, tmp_path):
    result = cli(*fit_args(tmp_path, "multi_label", "--model.max_length=10"))
    assert result.status == 0, result.err
    table = predictions(tmp_path, "val").table
    metrics = json.loads((tmp_path / "val/metrics.json").read_text())
    assert metrics["n_truncated"] == table["long_text"].sum() > table["truncated"].sum() == 0
    np.testing.assert_allclose(
        table["score"], Scorer.load(tmp_path).predict(table)["score"], atol=1e-6
    )


def test_a_checkpoint_is_evaluated_elsewhere_with_no_config_encoder_or_network(
    cli, fit_args, labels, tmp_path, monkeypatch, encoder_folder
):
    encoder = encoder_folder("bert")
    monkeypatch.chdir(labels.parent)
    options = [f"--model.encoder={encoder}", "--data.source.path=labels.csv"]
    assert cli(*fit_args(tmp_path / "run", "majority", *options)).status == 0
    assert cli("test", "--ckpt_path", tmp_path / "run/best.ckpt").status == 0
    encoder.rename(tmp_path / "gone")
    (tmp_path / "alone").mkdir()
    (tmp_path / "run/best.ckpt").rename(tmp_path / "alone/best.ckpt")
    monkeypatch.chdir(tmp_path / "alone")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    monkeypatch.setenv("MARGINAL_ABUSE_CACHE", "new")
    assert cli("test", "--ckpt_path", "best.ckpt").status == 0
    np.testing.assert_allclose(
        predictions(tmp_path / "alone").scores, predictions(tmp_path / "run").scores, atol=1e-6
    )


def test_mixed_precision_trains_and_is_scored_in_float32_as_a_bundle_is(cli, fit_args, tmp_path):
    assert cli(*fit_args(tmp_path, "shared_rater", "--trainer.precision=bf16-mixed")).status == 0
    test = ["test", "--ckpt_path", tmp_path / "best.ckpt"]
    cli(*test)
    for precision in ("32-true", "bf16-mixed"):
        cli(*test, f"--trainer.precision={precision}", "--out", tmp_path / precision)
    half, exact = (predictions(tmp_path, name).scores for name in ("bf16-mixed", "32-true"))
    np.testing.assert_array_equal(predictions(tmp_path).scores, exact)
    assert 0 < np.abs(half - exact).max() < 0.02
    assert len(set(half)) == len(set(exact))
    assert cli("fit", "--ckpt_path", tmp_path / "last.ckpt").status == 0
    assert "precision: bf16-mixed" in (tmp_path / "config.yaml").read_text()


def test_predict_needs_no_labels_and_keeps_rows_and_columns(cli, fit_args, tmp_path):
    cli(*fit_args(tmp_path, "multi_label", "--data.source.text=text", "--data.source.item=item"))
    new = tmp_path / "new.csv"
    new.write_text("id,comment,score\n9,nice one,a\n007,,b\n3,NA,c\n")
    result = cli("predict", "--ckpt_path", tmp_path / "best.ckpt", "--data.source.path", new)
    assert result.status == 0, result.err
    table = predictions(tmp_path, "predict").table
    assert table["item"].to_list() == ["9", "007", "3"]
    assert table["data.score"].to_list() == ["a", "b", "c"]


def test_a_separate_test_file_is_evaluated_whole_but_for_training_items(
    cli, trained, votes, tmp_path
):
    renamed = votes.head(30).with_columns(item="copy" + pl.col("item"))  # ten training texts
    new = renamed.with_columns(
        item="new" + pl.col("item"), text="new " + pl.col("text"), label=pl.int_range(30) // 15
    )
    everything = pl.concat([votes, renamed, new], how="vertical_relaxed")
    everything.drop("split").write_csv(tmp_path / "new.csv")
    result = cli("test", trained, tmp_path / "new.csv", "--out", trained / "test")
    assert len(predictions(trained)) == 37 + 10
    assert "leaving out 144" in result.err
    cli("validate", trained, tmp_path / "new.csv", "--out", trained / "val")
    assert len(predictions(trained, "val")) == 31


def test_the_training_runs_file_of_texts_is_not_joined_to_a_new_file(
    cli, fit_args, votes, tmp_path
):
    votes.drop("text").write_csv(tmp_path / "votes.csv")
    votes.select("item", "text").unique().write_csv(tmp_path / "texts.csv")
    source = [
        f"--data.source.path={tmp_path}/votes.csv",
        f"--data.source.texts={tmp_path}/texts.csv",
    ]
    assert cli(*fit_args(tmp_path, "majority", *source)).status == 0
    (new := tmp_path / "new.csv").write_text(f"item,text\n{votes['item'][0]},brand new\n")
    cli("predict", "--ckpt_path", tmp_path / "best.ckpt", "--data.source.path", new)
    assert predictions(tmp_path, "predict").table["text"].to_list() == ["brand new"]


def test_a_trial_run_leaves_the_folder_free(cli, fit_args, tmp_path):
    assert cli(*fit_args(tmp_path, "majority", "--trainer.fast_dev_run=true")).status == 0
    assert not list(tmp_path.glob("*.ckpt"))


def test_a_limit_of_one_batch_is_one_batch_in_a_fresh_process(trained):
    options = [
        f"--ckpt_path={trained}/best.ckpt",
        "--trainer.limit_test_batches=1",
        "--data.batch_size=1",
    ]
    command = [sys.executable, "-m", "marginal_abuse", "test", *options]
    assert "1 of the 37 items" in subprocess.run(command, capture_output=True, text=True).stderr


def test_label_values_that_look_like_numbers_survive_the_checkpoint(cli, fit_args, votes, tmp_path):
    coded = votes.with_columns(pl.col("label").replace_strict({0: "010", 1: "12e45x"}))
    coded.write_csv(tmp_path / "coded.csv")
    options = [f"--data.source.path={tmp_path / 'coded.csv'}", "--data.source.positive=[010]"]
    assert cli(*fit_args(tmp_path, "majority", *options)).status == 0
    assert cli("test", "--ckpt_path", tmp_path / "best.ckpt").status == 0
    test = votes.filter(split="test")
    assert predictions(tmp_path).soft_labels.mean() == pytest.approx(1 - test["label"].mean())


def test_the_saved_config_repeats_the_run(cli, trained, tmp_path):
    again = tmp_path / "again"
    assert (
        cli("fit", "-c", trained / "config.yaml", "--trainer.default_root_dir", again).status == 0
    )
    weights = [read_checkpoint(run / "last.ckpt")["state_dict"] for run in (trained, again)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_row_order_rater_names_and_test_labels_do_not_change_the_model(
    cli, fit_args, trained, votes, tmp_path
):
    changed = votes.sample(fraction=1, shuffle=True, seed=1).with_columns(
        rater=pl.col("rater").str.reverse() + "x",
        label=pl.when(split="test").then(1 - pl.col("label")).otherwise("label"),
    )
    changed.write_csv(tmp_path / "changed.csv")
    run = tmp_path / "run"
    cli(*fit_args(run, "multi_label", f"--data.source.path={tmp_path / 'changed.csv'}"))
    for folder in (trained, run):
        cli("validate", "--ckpt_path", folder / "last.ckpt")
    scores = [predictions(folder, "val").scores for folder in (trained, run)]
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_two_step_training_leaves_the_frozen_weights_bit_for_bit(cli, fit_args, trained, tmp_path):
    run, first = tmp_path / "second", trained / "best.ckpt"
    result = cli(*fit_args(run, "multi_label_two_step", f"--model.first_step={first}"))
    assert result.status == 0, result.err
    before, after = read_checkpoint(first), read_checkpoint(run / "best.ckpt")
    torch.testing.assert_close(after["state_dict"], before["state_dict"], rtol=0, atol=0)
    first.unlink()
    assert cli("test", "--ckpt_path", run / "best.ckpt").status == 0
    layer, table = after["marginal_abuse"]["pooling"], predictions(run).table
    logits = torch.logit(torch.tensor(table["rater_scores"].to_numpy()).double())
    expected = (logits @ torch.tensor(layer["weights"]).double() + layer["bias"]).sigmoid()
    np.testing.assert_allclose(table["score"], expected, atol=1e-4)


def test_weights_and_biases_logs_by_config(cli, fit_args, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = cli(*fit_args(tmp_path, "majority", "--config=configs/trainer/wandb.yaml"))
    logged = dict(wandb.run.summary)
    wandb.finish()  # or its hook on standard error outlives it, and fails in later tests
    wandb.teardown()
    assert result.status == 0
    assert {"val_pr_auc", "train_loss"} <= logged.keys()
    assert (tmp_path / "logs/csv/version_0/metrics.csv").exists()


PLUGINS = """
import numpy as np
from marginal_abuse.aggregation import Aggregator, LabelModel
from marginal_abuse.models import Classifier

class AnyVoteModel(LabelModel):
    def predict_proba(self, annotations):
        flagged = annotations.positive_share() > 0
        return np.column_stack([~flagged, flagged]).astype(float)

class AnyVote(Aggregator):
    def fit(self, annotations):
        return AnyVoteModel()

class Brier(Classifier):
    def __init__(self, power: float = 2.0, **kwargs):
        super().__init__(**kwargs)

    def loss(self, logits, batch):
        errors = (logits[:, 0].sigmoid() - batch.target).abs()
        return batch.mean_over_items(errors ** self.hparams.power)
"""


def test_plugins_work_by_class_path(cli, fit_args, tmp_path, monkeypatch):
    (tmp_path / "my_methods.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)
    options = [
        "--model=my_methods.Brier",
        "--model.power=3",
        "--data.aggregator=my_methods.AnyVote",
    ]
    assert cli(*fit_args(tmp_path, "majority", *options)).status == 0
    del sys.modules["my_methods"]
    assert cli("test", "--ckpt_path", tmp_path / "best.ckpt").status == 0
    assert predictions(tmp_path).metadata["method"] == "Brier on hard AnyVote targets"
    assert read_checkpoint(tmp_path / "best.ckpt")["hyper_parameters"]["power"] == 3


def test_a_method_that_has_moved_is_found_by_its_row(cli, trained, monkeypatch):
    monkeypatch.setitem(MOVED_CLASSES, "former.MultiLabel", "marginal_abuse.models.MultiLabel")
    checkpoint = read_checkpoint(trained / "best.ckpt")
    checkpoint["marginal_abuse"]["class_path"] = "former.MultiLabel"
    torch.save(checkpoint, trained / "best.ckpt")
    before = predictions(trained, "val").table
    assert cli("validate", trained).status == 0
    assert predictions(trained, "val").table.equals(before)


def test_a_random_sample_of_gold_sets_a_runs_threshold(cli, fit_args, votes, tmp_path):
    items = votes["item"].unique(maintain_order=True)[:80]
    pl.DataFrame({"item": items, "label": [0, 1] * 40}).write_csv(tmp_path / "gold.csv")
    gold = ("--gold", tmp_path / "gold.csv", "--gold_sample", "random")
    assert cli(*fit_args(tmp_path / "run", "majority", *gold)).status == 0
    result = cli("evaluate", tmp_path / "run", "--target_recall", 0.5)
    assert "On test, by the experts' labels" in result.out
    validation = predictions(tmp_path / "run", "val").table.drop_nulls("gold")
    assert f"the experts' labels on {len(validation)} validation items" in result.out


def test_gold_items_leave_training_and_are_reported_beside_the_vote(cli, fit_args, votes, tmp_path):
    items = votes.filter(split="train")["item"].unique(maintain_order=True)[:20]
    gold = pl.DataFrame({"item": items, "label": [0, 1] * 10})
    gold.write_csv(tmp_path / "gold.csv")
    fitted = cli(*fit_args(tmp_path / "run", "majority", "--gold", tmp_path / "gold.csv"))
    assert "Training on 83 items" in fitted.err
    assert cli("test", "--ckpt_path", tmp_path / "run/best.ckpt").status == 0
    table = gold.join(predictions(tmp_path / "run").table, "item", suffix="_vote")
    metrics = json.loads((tmp_path / "run/test/metrics.json").read_text())
    assert (metrics["n_items"], metrics["gold_n_items"]) == (57, 20)
    assert metrics["gold_roc_auc"] == pytest.approx(roc_auc_score(table["label"], table["score"]))
    assert metrics["gold_vote_accuracy"] == (table["label"] == table["label_vote"]).mean()
