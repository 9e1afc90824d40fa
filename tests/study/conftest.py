import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest
import yaml

from marginal_abuse.data import simulate
from marginal_abuse.study.launch import Fitter

HERE = Path(__file__).parent


class Lab:
    """A label file, a study config and a study folder, with the stand-in trainer."""

    def __init__(self, folder, cli):
        self.folder, self.out, self._cli = folder, folder / "out", cli
        self.labels, self.config = folder / "labels.csv", folder / "study.yaml"
        self.processes = []
        votes = simulate(n_items=800, n_raters=8, votes_per_item=3).annotations
        self.votes = (
            votes.items.select("item", "text", topic="topic")[votes.item_index]
            .with_columns(rater=pl.Series(votes.raters).gather(votes.rater_index))
            .with_columns(label=pl.Series(votes.label_index))
        )
        self.votes.write_csv(self.labels)
        self.configure()

    def configure(self, skills=None, **keys):
        skills = skills or {"majority": 1.0, "better": 3.0}
        methods = [{"name": name, "settings": {"model.skill": s}} for name, s in skills.items()]
        study = {"data": str(self.labels), "methods": methods, "folds": 0, "seeds": 2} | keys
        study = {key: value for key, value in study.items() if value is not None}
        self.config.write_text(yaml.safe_dump(study, sort_keys=False))

    def compare(self, *args):
        return self._cli("compare", "--config", self.config, "--out", self.out, *args)

    def start(self, *args):
        """The same command in a process of its own."""
        command = [sys.executable, HERE / "fake_trainer.py", "compare", "--config", self.config]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([*command, "--out", self.out, *args], **pipes))
        return self.processes[-1]

    def trained(self):
        log = self.folder / "trained.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def results(self, name="results.csv"):
        return pl.read_csv(self.out / name)

    def checkpoints(self):
        return sorted(str(path.relative_to(self.out)) for path in self.out.rglob("*.ckpt"))

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)


@pytest.fixture
def lab(tmp_path, cli, monkeypatch, request):
    monkeypatch.setattr("os.fsync", lambda file: None)  # no test here cuts the power
    if "open_page" not in request.fixturenames:  # plots are still laid out, but nobody sees them
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_TRAINER", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the stand-in's encoders are on no hub
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    trainer = importlib.import_module("fake_trainer").FakeTrainer
    monkeypatch.setattr("marginal_abuse.study.launch.Fitter", trainer)
    # A process has one fork server. Without torch in it, each later real run would import torch.
    monkeypatch.setattr(trainer, "preload", (*trainer.preload, *Fitter.preload))
    lab = Lab(tmp_path, cli)
    yield lab
    for hold in tmp_path.glob("hold-*"):
        hold.unlink()
    for process in lab.processes:
        process.kill()
        process.communicate()
