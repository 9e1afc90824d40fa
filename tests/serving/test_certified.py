"""The figures that `evaluate` and the model card report are those of the scorer that ships."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

from marginal_abuse.evaluation import Predictions
from marginal_abuse.evaluation.disguises import DISGUISES
from marginal_abuse.files import read_json, write_json
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.stats.calibration import Calibrator


def test_every_backend_is_calibrated_on_its_own_scores(exported):
    run, bundle = exported
    validation = Predictions.load(run / "val/predictions.parquet")
    thresholds = {}
    for backend in ("torch", "onnx", "int8"):
        scorer = Scorer.load(bundle, backend=backend)
        table = scorer.table(validation.table["text"])
        scores = table["score"].to_numpy()
        own = Calibrator.fit(validation.labels, scores)(scores)
        np.testing.assert_allclose(table["probability"], own, atol=2e-5)
        thresholds[backend] = scorer.threshold
    assert thresholds["torch"] == thresholds["onnx"] != thresholds["int8"]


def test_the_card_gives_the_default_backends_figures(exported, stored):
    table = stored(exported[0])
    flags = Scorer.load(exported[1]).flags(table["text"])
    card = (exported[1] / "README.md").read_text()
    (row,) = (line for line in card.splitlines() if line.startswith("| Precision at"))
    assert row.split(" | ")[2].startswith(f"{table['label'].filter(flags).mean():.1%} (at least")
    assert "the int8 model's own" in card


@pytest.fixture
def old_run(tmp_path):
    """A run of version 0.1, which kept its scores for whole texts apart from its predictions."""
    return shutil.copytree(
        Path(__file__).parents[1] / "compatibility/v3-runs/warm", tmp_path / "old"
    )


def test_half_precision_predictions_are_made_again(cli, run, exported):
    wanted = evaluate(run).summary["calibrator"]
    for command in ("validate", "test"):
        cli(command, "--ckpt_path", run / "best.ckpt", "--trainer.precision", "bf16-mixed")
    assert evaluate(run).summary["calibrator"] == pytest.approx(wanted, rel=1e-3)


def test_an_old_runs_cut_texts_are_scored_whole_or_get_a_caution(old_run):
    stored = read_json(old_run / "evaluation/evaluation.json")["test"]["pr_auc"]
    checkpoint = (old_run / "best.ckpt").rename(old_run / "away")
    found = evaluate(old_run).summary
    assert (found["as_shipped"], found["test"]["pr_auc"]) == (True, stored)
    (old_run / "test/shipped.parquet").unlink()
    found = evaluate(old_run).summary
    assert not found["as_shipped"]
    assert "not scored as a bundle scores them" in found["verdict"]["cautions"][-1]
    checkpoint.rename(old_run / "best.ckpt")
    found = evaluate(old_run).summary
    assert (found["as_shipped"], found["test"]["pr_auc"]) == (True, pytest.approx(stored))
    assert not (old_run / "test/shipped.parquet").exists()


def test_an_evaluation_of_cut_texts_no_longer_certifies(old_run, tmp_path):
    older = read_json(path := old_run / "evaluation/evaluation.json") | {"as_shipped": False}
    older["verdict"] |= {"status": "fit", "headline": "Fit to ship."}
    write_json(path, older)
    bundle = export(old_run, tmp_path / "bundle")
    assert (bundle.status, bundle.threshold) == ("unproven", older["threshold"]["value"])
    assert "Run \\`evaluate\\` again" in (bundle.path / "README.md").read_text()


def test_a_stored_fit_that_catches_too_few_is_not_shipped_as_fit(run, tmp_path):
    evaluate(run, target_recall=0.05)
    older = read_json(path := run / "evaluation/evaluation.json")
    older["verdict"] |= {"status": "fit", "headline": "Fit to ship."}
    older["threshold"]["test"]["recall"] = 0.055
    write_json(path, older)
    assert export(run, tmp_path / "bundle").status == "unproven"


def test_a_run_equals_its_own_bundle_on_long_texts(old_run, tmp_path):
    bundle = export(old_run, tmp_path / "bundle").path
    other = shutil.copytree(old_run, tmp_path / "other")
    (other / "test/shipped.parquet").unlink()
    for rival in (bundle, other):
        found = evaluate(old_run, against=rival, unseen=True)
        assert found.summary["against"]["changed"] == []


def test_transformers_cannot_mistake_a_bundle_for_a_classifier(exported):
    with pytest.raises((OSError, ValueError)):
        pipeline("text-classification", str(exported[1]))
    assert {"model.onnx", "encoder.safetensors"} <= {
        *read_json(exported[1] / "bundle.json")["files"]
    }


def test_disguises_are_scored_once_and_outlast_the_checkpoint(cli, run):
    (run / "probes.parquet").write_bytes(b"damaged")
    first = cli("evaluate", run)
    assert "Disguised test items" in first.out
    assert "weak spots" in first.err
    rows = read_json(run / "evaluation/evaluation.json")["disguises"]
    (run / "best.ckpt").unlink()
    assert "weak spots" not in cli("evaluate", run).err
    assert read_json(run / "evaluation/evaluation.json")["disguises"] == rows
    lower = evaluate(run, target_recall=0.7)  # which flags items that were never disguised
    assert all(row["n_flagged"] <= rows[0]["n_flagged"] for row in lower.disguises)


def test_the_cards_disguises_are_those_of_the_default_backend(exported, stored):
    table = stored(exported[0])
    scorer = Scorer.load(exported[1])
    caught = table["text"].filter(scorer.flags(table["text"]) & (table["label"] == 1).to_numpy())
    card = (exported[1] / "README.md").read_text()
    for name in ("bold", "harmless end"):
        kept = scorer.flags(map(DISGUISES[name], caught)).mean()
        assert f"| {name} | {len(caught)} | {kept:.1%} (" in card
