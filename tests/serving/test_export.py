import errno
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import average_precision_score

from marginal_abuse.evaluation import Predictions
from marginal_abuse.presets import preset
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import Bundle
from marginal_abuse.shipping import export

METHODS = sorted(path.stem for path in preset("method", "majority").parent.glob("*.yaml"))


def difference(bundle, table, backend="auto"):
    long_texts = "truncate" if table["truncated"].any() else "windows"
    scores = Scorer.load(bundle, backend=backend, long_texts=long_texts).table(table["text"])[
        "score"
    ]
    return (scores - table["score"]).abs().max()


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, []) for method in METHODS),
        ("shared_rater", ["--model.rank=2", "--model.pooling=vote", "--model.readout=first"]),
    ],
)
def test_every_method_exports_straight_after_fit(cli, fit, stored, tmp_path, method, options):
    run = fit(tmp_path / "run", *options, method=method)
    assert cli("export", run, "--out", tmp_path / "bundle").status == 0
    assert difference(tmp_path / "bundle", stored(run)) < 1e-5


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_float32_backends_give_the_checkpoints_scores(exported, stored, backend):
    table = stored(exported[0])
    assert table["long_text"].any()
    assert np.ptp(table["score"].to_numpy()) > 0.005
    assert difference(exported[1], table, backend) < 1e-5


def test_int8_is_close_and_ignores_the_rest_of_the_batch(exported, stored):
    table = stored(exported[0])
    assert 1e-6 < difference(exported[1], table) < np.ptp(table["score"].to_numpy()) / 10
    together, alone = (
        Scorer.load(exported[1], batch_size=n).table(table["text"])["score"].to_numpy()
        for n in (32, 1)
    )
    assert np.median(np.abs(together - alone)) < 1e-6


def test_int8_that_loses_too_much_is_left_out(cli, run, exported, tmp_path, monkeypatch):
    import onnx

    from marginal_abuse.serving import graphs

    def inverted(source, path):
        model = onnx.load(source)
        model.graph.node.append(onnx.helper.make_node("Neg", ["features"], ["inverted"]))
        model.graph.output[0].name = "inverted"
        onnx.save(model, path)

    converted = exported[1] / "model.onnx"
    monkeypatch.setattr(graphs, "write_graph", lambda _, path, *__: shutil.copy(converted, path))
    monkeypatch.setattr(graphs, "write_int8_graph", inverted)
    result = cli("export", run, "--out", out := tmp_path / "bundle", "--int8")
    assert (result.status, "int8 is left out" in result.err) == (0, True)
    assert Scorer.load(out).backend == "onnx"
    assert not (out / "model.int8.onnx").exists()
    assert "was left out" in (out / "README.md").read_text()


def test_flags_are_those_that_evaluate_reported(cli, run, stored, tmp_path):
    assert cli("evaluate", run, "--target_recall", 0.5).status == 0
    assert cli("export", run, "--out", tmp_path / "bundle").status == 0
    reported = json.loads((run / "evaluation" / "evaluation.json").read_text())["threshold"]
    scorer, table = Scorer.load(tmp_path / "bundle"), stored(run)
    assert table["long_text"].any()
    flagged = scorer.table(table["text"])["flagged"]
    assert scorer.threshold == reported["value"]
    assert 0 < flagged.sum() == reported["test"]["n_flagged"] < len(table)
    assert table.filter(flagged)["label"].sum() == reported["test"]["true_positives"]


def test_the_function_returns_what_a_scorer_loads(run, tmp_path):
    (left := tmp_path / "bundle" / "..0123abcd.partial").mkdir(parents=True)
    (left / "config.json").write_text("from a killed export")
    bundle = export(str(run / "best.ckpt"), str(tmp_path / "bundle"))
    scorer = Scorer.load(bundle)
    manifest = json.loads((bundle.path / "bundle.json").read_text())
    assert (bundle.threshold, bundle.status) == (scorer.threshold, manifest["verdict"])
    assert repr(scorer) == f"<Scorer of {bundle.path}: torch backend>"
    assert not left.exists()


def test_a_yes_no_bundle_keeps_the_keys_of_version_1(exported):
    def keys(folder):
        manifest = json.loads((folder / "bundle.json").read_text())
        inner = {(name, key) for name in ("tokenizer", "pooling") for key in manifest[name]}
        return {*manifest, *inner, *load_file(folder / "head.safetensors")}

    assert keys(exported[1]) > keys(Path(__file__).parent.parent / "compatibility/v1/bundle")


def test_the_card_calls_a_frozen_run_a_preview(fit, exported, tmp_path):
    bundle = export(fit(tmp_path / "run", "--model.frozen=true"), tmp_path / "b", onnx=False)
    assert "This model is a preview" in (bundle.path / "README.md").read_text()
    assert "preview" not in (exported[1] / "README.md").read_text().lower()


def test_one_positive_gets_no_interval_even_from_an_older_evaluation(cli, run, tmp_path):
    test = Predictions.load(path := run / "test" / "predictions.parquet")
    first = test.table["label"].arg_max()
    rows = [i for i, label in enumerate(test.labels) if i == first or not label]
    replace(test, table=test.table[rows]).save(path)
    assert cli("evaluate", run).status == 0
    evaluation = json.loads((path := run / "evaluation" / "evaluation.json").read_text())
    del evaluation["test"]["n_units"]
    evaluation["test"]["roc_auc_interval"] = [0.751, 0.842]
    path.write_text(json.dumps(evaluation))
    card = (export(run, tmp_path / "bundle").path / "README.md").read_text()
    (row,) = (line for line in card.splitlines() if line.startswith("| ROC AUC"))
    assert row.endswith("(too few items) |")


def test_no_threshold_is_made_up(cli, run, tmp_path):
    cli("evaluate", run, "--target_precision", 0.999)
    out = tmp_path / "bundle"
    assert "no threshold" in cli("export", run, "--out", out).err
    (texts := tmp_path / "texts.csv").write_text("text\nhello\n")
    result = cli("score", out, texts)
    assert "no threshold" in result.err
    assert result.out.splitlines()[1].split(",")[2] == ""
    assert cli("score", out, texts, "--threshold", 0).out.splitlines()[1].split(",")[2] == "true"


def test_the_pooling_of_the_predictions_is_exported(cli, run, stored, tmp_path):
    cli("validate", run, "--model.pooling=vote", "--out", run / "val")
    assert "different pooling" in cli("export", run, "--out", tmp_path / "bundle").err
    shutil.rmtree(run / "test")
    assert cli("export", run, "--out", tmp_path / "bundle").status == 0
    assert Bundle.read(tmp_path / "bundle").heads[""].pooling.kind == "vote"
    assert difference(tmp_path / "bundle", stored(run)) < 1e-5


def test_predictions_of_other_settings_or_weights_are_refused(cli, fit, run, tmp_path):
    for command, split in (("validate", "val"), ("test", "test")):
        cli(command, run, "--model.max_length", 128, "--out", run / split)
    assert "stored validation scores" in cli("export", run, "--out", tmp_path / "bundle").err
    shutil.copy(fit(tmp_path / "other", method="multi_label") / "best.ckpt", run)
    assert "other weights" in cli("export", run, "--out", tmp_path / "bundle").err


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("Deep", "not linear"),
        ("Squared", "not a plain `Pooling`"),
        ("Shifted", "not its head's"),
        ("Stacked", None),
    ],
)
def test_a_plugin_exports_exactly_or_is_scored_by_its_own_code(
    cli, fit, stored, tmp_path, plugins, name, refusal
):
    run = fit(tmp_path / "run", f"--model={plugins}.{name}")
    for command in ("validate", "test") if refusal else ():
        assert cli(command, "--ckpt_path", run / "best.ckpt").status == 0
    result = cli("export", run, "--out", tmp_path / "out" / "bundle")
    if refusal:
        assert (result.status, refusal in result.err) == (2, True)
        assert not list(tmp_path.glob("out/*"))
        short = stored(run).filter(~pl.col("long_text"))
        scorer = pickle.loads(pickle.dumps(Scorer.load(run)))
        assert len(short)
        assert scorer.history is None
        assert scorer.bundle.plugin.model.spec.data_record == {}
        assert np.allclose(scorer.table(short["text"])["score"], short["score"], atol=1e-5)
    else:
        assert difference(tmp_path / "out" / "bundle", stored(run)) < 1e-5


def test_the_bundle_has_figures_and_no_texts_raters_or_paths(exported, stored):
    run, bundle = exported
    card, table = (bundle / "README.md").read_text(), stored(run)
    pr_auc = average_precision_score(
        table["label"], Scorer.load(bundle).table(table["text"])["score"]
    )
    assert all(s in card for s in (f"| {pr_auc:.3f} (", "simulated", "not a moderation decision"))
    private = [*table["text"], str(run.parent), "site-packages"]
    private += [f'"{rater}"' for raters in table["raters"] for rater in raters]
    content = b"".join(snapshot(bundle).values())
    assert not [text for text in private if text.encode() in content]
    assert Scorer.load(bundle).history is None
    assert not (bundle / "history.safetensors").exists()


def test_only_a_bundle_is_overwritten_and_only_on_request(cli, run, bundle):
    before = snapshot(bundle), snapshot(run)
    assert "--overwrite" in cli("export", run, "--out", bundle).err
    assert "not a bundle" in cli("export", run, "--out", run, "--overwrite").err
    assert "is a file" in cli("export", run, "--out", run / "best.ckpt", "--overwrite").err
    (notes := bundle / "notes.txt").write_text("mine")
    assert "'notes.txt'" in cli("export", run, "--out", bundle, "--overwrite").err
    notes.unlink()
    assert (snapshot(bundle), snapshot(run)) == before
    assert cli("export", run, "--out", bundle, "--overwrite").status == 0
    assert Scorer.load(bundle).backend == "torch"
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["copy", "run"]


def test_a_full_disk_leaves_the_previous_bundle(cli, run, bundle, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(bundle)
    monkeypatch.setattr("os.fsync", full)
    result = cli("export", run, "--out", bundle, "--overwrite")
    assert (result.status, "No space left" in result.err) == (2, True)
    assert snapshot(bundle) == before
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["copy", "run"]
