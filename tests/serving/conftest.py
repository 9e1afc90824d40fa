import shutil
import sys
from unittest.mock import patch

import pytest

from marginal_abuse.cli import main
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.presets import preset

PLUGINS = """
from torch import nn
from marginal_abuse.models import Baseline

class Deep(Baseline):
    def make_head(self, width):
        return nn.Sequential(nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 1))

class Squared(Baseline):
    def describe(self, logits, batch):
        return {"score": self.pool()(logits) ** 2}

class Shifted(Baseline):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask) + 1

class Stacked(Baseline):
    def make_head(self, width):
        return nn.Sequential(nn.Dropout(0.5), nn.Linear(width, 4), nn.Linear(4, 1))
"""


def _fit(folder, *options, method="majority_soft", steps=4, encoder="scratch"):
    settings = [
        f"--config={preset('method', method)}",
        "--data.source.path=simulated:n_items=200,n_raters=8,prevalence=0.4",
        f"--trainer.default_root_dir={folder}",
        f"--trainer.max_steps={steps}",
        "--trainer.max_epochs=-1",
        "--trainer.devices=1",
        "--trainer.accelerator=cpu",
        "--trainer.logger=false",
        "--trainer.enable_progress_bar=false",
    ]
    model = [f"--model.encoder={encoder}", "--model.max_length=16"]
    model += [f"--data.aggregator.encoder={encoder}"] * (method == "with_text")
    assert main(["fit", *settings, *map(str, options), *model]) == 0
    return folder


@pytest.fixture(scope="module", autouse=True)
def _no_charts():
    with patch("matplotlib.figure.Figure.savefig"):  # no test here looks at one, and they are slow
        yield


@pytest.fixture(scope="session")
def fit():
    """Train a tiny model for a few steps: `fit(folder, *options, method=...)`."""
    return _fit


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A run of rater heads, and its bundle with every backend."""
    root = tmp_path_factory.mktemp("exported")
    run, bundle = _fit(root / "run", method="multi_label", steps=20), root / "bundle"
    assert main(["export", str(run), f"--out={bundle}", "--int8", "--int8_tolerance=1"]) == 0
    return run, bundle


@pytest.fixture
def run(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "run")


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported[1], tmp_path / "copy")


@pytest.fixture(scope="session")
def stored():
    """The checkpoint's own predictions on a run's test split."""
    return lambda run: Predictions.load(run / "test" / "predictions.parquet").table


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """The name of an importable module that holds the methods in `PLUGINS`."""
    (tmp_path / "serving_plugins.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "serving_plugins", raising=False)
    return "serving_plugins"
