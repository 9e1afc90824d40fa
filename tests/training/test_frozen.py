"""Heads that are solved on cached features, and encoders that are frozen in part."""

import logging
import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from marginal_abuse import training
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.evaluation import Predictions
from marginal_abuse.models import Baseline, Classifier, MultiLabel
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.serving import Scorer
from marginal_abuse.training import RaterDataModule, frozen

METHODS = ["majority", "multi_task", "shared_rater", "multi_label_double_loss"]
METHODS += ["multi_label_two_step"]


def solved(model, data):
    torch.manual_seed(0)
    data.attach(model, training=True)
    data.cache_features()
    frozen.solve(model, data.batches("train"), data.batches("val"))
    features = torch.from_numpy(data.batches("train").features)
    with torch.no_grad():
        return model.scaler(features).numpy(), model.head_logits(features).sigmoid().numpy()


def test_the_baselines_head_is_scikit_learns_ridge_regression(votes, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("marginal_abuse"), "propagate", True)
    data = RaterDataModule.from_frame(votes, sentences=False)
    with caplog.at_level(logging.INFO, "marginal_abuse"):
        features, scores = solved(Baseline(encoder="scratch", frozen=True), data)
    strength = float(re.search(r"penalty of ([\d.e-]+),", caplog.text)[1])
    reference = LogisticRegression(C=1 / (strength * len(features)), tol=1e-8, max_iter=1000)
    expected = reference.fit(features, data.split("train").targets[""]).predict_proba(features)[
        :, 1
    ]
    assert expected.std() > 0.05
    np.testing.assert_allclose(scores[:, 0], expected, atol=0.01)


def test_solving_in_parts_changes_nothing(votes, monkeypatch):
    def scores():
        model = MultiLabel(encoder="scratch", frozen=True)
        return solved(model, RaterDataModule.from_frame(votes))[1]

    whole = scores()
    monkeypatch.setattr(frozen, "_CELLS", 200)
    np.testing.assert_allclose(scores(), whole, atol=5e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_frozen_run_tests_exports_and_scores(cli, labels, tmp_path, method):
    settings = {"model.frozen": True, "trainer.enable_progress_bar": False}
    options = {"out": tmp_path / "run", "encoder": "scratch", "settings": settings}
    run = training.fit(labels, method, **options, score=["val", "test"])
    cached = Predictions.load(run.predictions("test"))
    assert cached.metadata["frozen"]
    np.testing.assert_allclose(training.test(run).predictions.scores, cached.scores, atol=1e-4)
    assert cli("export", run.path, "--out", tmp_path / "bundle").status == 0
    scores = Scorer.load(tmp_path / "bundle").table(cached.table["text"])["score"]
    np.testing.assert_allclose(scores, cached.scores, atol=1e-4)


def test_features_are_computed_once_and_a_folds_test_labels_reach_no_prediction(
    votes, tmp_path, encoder_folder, monkeypatch
):
    encoder = str(encoder_folder("bert"))

    def tested(frame, name, fold):
        settings = {"model.frozen": True, "data.fold": [fold, 3]}
        options = {"out": tmp_path / name, "encoder": encoder, "settings": settings}
        run = training.fit(frame, "shared_rater", **options, score=["test"], long_texts="truncate")
        return Predictions.load(run.predictions("test")).table

    first = tested(votes, "first", 0)
    monkeypatch.setattr(Encoder, "forward", lambda *_: pytest.fail("encoded again"))
    inside = votes["item"].is_in(first["item"].implode())
    flipped = tested(votes.with_columns(label=votes["label"] * ~inside), "flipped", 0)
    assert flipped["label"].sum() == 0 < first["label"].sum()
    assert flipped["item", "score"].equals(first["item", "score"])
    assert not set(tested(votes, "second", 1)["item"]) & set(first["item"])


def test_frozen_layers_stay_as_they_were(cli, fit_args, tmp_path, encoder_folder):
    encoder = encoder_folder("bert")
    options = [f"--model.encoder={encoder}", "--model.frozen_layers=1"]
    assert cli(*fit_args(tmp_path / "run", "majority", *options)).status == 0
    model = Classifier.load_from_checkpoint(tmp_path / "run/last.ckpt")
    before = type(model.encoder.model).from_pretrained(encoder).state_dict()
    after = read_checkpoint(tmp_path / "run/last.ckpt")["state_dict"]
    moved = {
        name
        for name, value in before.items()
        if not torch.equal(value, after.get(f"encoder.model.{name}", value))
    }
    assert moved
    assert all(name.startswith("encoder.layer.1.") for name in moved)


def test_a_frozen_run_refuses_several_processes(cli, fit_args, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    result = cli(*fit_args(tmp_path, "majority", "--model.frozen=true"))
    assert result.status == 2
    assert "trains in one process" in result.err


def test_a_step_that_overflows_is_taken_back(votes):
    class Steep(Baseline):
        calls = 0

        def loss(self, logits, batch):
            self.calls += 1  # the first trial step meets a cliff, as a rater's scale can
            return super().loss(logits, batch) * (1e29 if self.calls == 2 else 1)

    steep, usual = (
        solved(method(encoder="scratch", frozen=True), RaterDataModule.from_frame(votes))[1]
        for method in (Steep, Baseline)
    )
    np.testing.assert_allclose(steep, usual, atol=0.01)
