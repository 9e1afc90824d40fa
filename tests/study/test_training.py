"""The shipped studies, and `compare` with the real trainer."""

import itertools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import yaml

from marginal_abuse.presets import CONFIGS
from marginal_abuse.study.config import Study, spell
from marginal_abuse.study.launch import Fitter
from marginal_abuse.study.plan import Run, make_cells
from marginal_abuse.study.store import Store

DOCS = Path(__file__).parents[2] / "docs"
PLUGIN = """
from marginal_abuse.aggregation import MajorityVote
from marginal_abuse.models.baseline import Baseline

class Vote(MajorityVote):
    pass

class Halved(Baseline):
    def loss(self, logits, batch):
        return super().loss(logits, batch) / 2
"""
STUDY = """
data: md_agreement
folds: 0
seeds: 1
methods:
  - majority
  - multi_label
  - name: mine
    config: majority
    settings: {model: plugin.Halved, data.aggregator: plugin.Vote}
settings: {model.pooling: vote}
"""


@pytest.mark.parametrize("config", sorted((CONFIGS / "study").glob("*.yaml")), ids=lambda p: p.stem)
def test_each_shipped_study_reads_with_the_users_file(config):
    study = Study(str(config), {}, {"path": "mine.csv", "positive": ["no"]}, {})
    assert [(s.path, s.positive) for s in study.data.values()] == [("mine.csv", ["no"])]
    assert next(iter(study.methods)) == "majority"
    if config.stem.startswith("public"):  # their results are published
        assert (study.folds, study.seeds) == (0, [1, 2, 3])
        assert "trainer.max_epochs" in study.settings | study.space


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("study/public*")), ids=lambda p: p.stem)
def test_each_public_study_has_the_runs_of_its_published_results(config):
    study, folder = Study(config, {}, {}, {}), DOCS / "results" / config.stem
    published = pl.read_csv(folder / "results.csv", infer_schema=False)
    axes = [map(spell, values) for values in study.axes.values()]
    planned = itertools.product(study.data, study.methods, *axes, map(str, study.seeds))
    assert sorted(planned) == sorted(published["data", "method", *study.axes, "seed"].rows())
    if study.trials:
        assert len(pl.read_csv(folder / "trials.csv")) == study.trials * len(study.methods)


def test_the_docs_count_each_shipped_studys_runs():
    page = (DOCS / "recipes.md").read_text()
    counts = re.findall(r"(?m)^\| `(\w+)` \|[^|]+\|[^|]+\| (\d+) \|$", page)
    assert len(counts) == 6
    for name, count in [*counts, ("default", 18), ("quick", 8)]:
        study = Study(name, {}, {"path": "simulated"}, {})
        repeats = len(study.seeds) if study.seeds else 3  # three seeds, or three folds
        assert study.folds == (0 if study.seeds else "auto")
        n_cells = math.prod(map(len, study.axes.values()))
        assert n_cells * len(study.methods) * (repeats + study.trials) == int(count)


def resolve(layers, known={}):  # noqa: B006 (these tests share most of their methods)
    if repr(layers) not in known:
        known[repr(layers)] = Fitter().resolve(layers)
    return known[repr(layers)]


def first_cell(folder, config, keys, data, settings):
    """The plan of a study, made in this process."""
    study = Study(config, keys, {"path": str(data)}, settings)
    return make_cells(study, Store(folder), resolve)[0]


def test_every_study_gets_folds_and_leaves_the_epochs_to_fit_however_it_is_spelt(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("extends: default")
    (tmp_path / "studies/default-simulated").mkdir(parents=True)
    (tmp_path / "studies/default-simulated/plan.json").write_text("{}")  # of an earlier study
    keys = set()
    for config in ("default", "configs/study/default.yaml", mine, "methods"):
        overrides, settings = {"methods": ["majority_soft"]}, {"model.encoder": "scratch"}
        runs = first_cell(tmp_path, config, overrides, "simulated:n_items=300", settings).runs
        assert [(run.fold, run.config["trainer.max_epochs"]) for run in runs[:3]] == [
            (0, None),
            (1, None),
            (2, None),
        ]
        keys.add(tuple(run.key for run in runs))
    assert len(keys) == 1


def test_fit_takes_the_shipped_axes_and_rater_heads_ignore_soft_targets(tmp_path):
    studies = [Study(p.stem, {}, {"path": "simulated"}, {}) for p in CONFIGS.glob("study/*")]
    axes = {name: values[-1] for study in studies for name, values in study.axes.items()}
    keys = {"trials": 1, "methods": ["multi_label"]}
    cell = first_cell(tmp_path, "pooling", keys, "simulated:n_items=200", axes)
    for method, n_keys in zip(cell.study.methods, (2, 1), strict=True):  # majority, multi_label
        runs = [Run(cell, method, {"data.soft": soft}, 0) for soft in (False, True)]
        assert len({run.key for run in runs}) == n_keys


def test_a_real_study_with_plug_ins_leaves_a_run_to_evaluate(tmp_path, cli):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "study.yaml").write_text(STUDY)
    command = [sys.executable, "-m", "marginal_abuse", "compare", "simulated:n_items=100"]
    options = ["--config", "study.yaml", "--model.encoder", "scratch"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    out = tmp_path / "runs/compare"
    for run, reported in pl.read_csv(out / "results.csv").select("run", "test_pr_auc").iter_rows():
        assert json.loads((out / run / "test/metrics.json").read_text())["pr_auc"] == reported
    [found] = json.loads((out / "summary.json").read_text())["data_sets"]
    best = out / found["best_run"]["run"]
    rival = pl.read_csv(out / "results.csv").filter(method=found["verdict"]["rival"])["run"].item()
    assert set(out.rglob("*.ckpt")) == {best / "best.ckpt", out / rival / "best.ckpt"}
    # So few items get the most epochs that `fit` gives, and not the usual two.
    assert yaml.safe_load((best / "config.yaml").read_text())["trainer"]["max_epochs"] == 10
    assert cli("evaluate", best).status == 0


def test_a_folds_test_labels_change_none_of_its_predictions(lab):
    def first_fold():
        overrides = {"folds": 3, "methods": ["dawid_skene"]}
        settings = {"model.encoder": "scratch", "trainer.max_epochs": 1}
        cell = first_cell(lab.out, "default", overrides, lab.labels, settings)
        run = Run(cell, "dawid_skene", {}, seed=1, fold=0)
        run.folder.prepare(run.config)
        Fitter().train(run.folder, ("test",))
        return pl.read_parquet(run.folder.predictions("test"))

    before = first_fold()
    label, tested = pl.col("label"), pl.col("item").is_in(before["item"].implode())
    lab.votes.with_columns(
        pl.when(tested).then(1 - label).otherwise(label).alias("label")
    ).write_csv(lab.labels)
    after = first_fold()
    assert (after["label"] != before["label"]).all()
    assert after["item", "score"].equals(before["item", "score"])
