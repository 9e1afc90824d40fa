"""Studies and evaluations that a release stored open whole.

v1/study is the default study with two methods, on simulated data, less its checkpoints.
v3-runs/study is such a study with three folds.
v1/evaluated is what `validate`, `test` and `evaluate` wrote for v1/best.ckpt.
v1/keys/study.yaml is a study of plug-ins with settings of their own.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse.evaluation import EvaluationResult
from marginal_abuse.files import read_json
from marginal_abuse.study.config import Study
from marginal_abuse.study.launch import Fitter
from marginal_abuse.study.plan import Run, make_cells
from marginal_abuse.study.store import Store

V1 = Path(__file__).parent / "v1"
FOLDED = Path(__file__).parent / "v3-runs/study"


def assert_holds(now, then):
    """Every stored figure and sentence is still there."""
    if isinstance(then, dict):
        for key in then.keys() - {"run", "fairness"}:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == pytest.approx(then)


@pytest.mark.parametrize(("stored", "total"), [(V1 / "study", 4), (FOLDED, 7)])
def test_a_stored_study_shows_its_state(cli, tmp_path, stored, total):
    study = shutil.copytree(stored, tmp_path / "study")
    assert f"{total} of {total} runs finished" in cli("compare", "--out", study, "--status").out


def test_a_stored_studys_predictions_give_its_results_again(cli, tmp_path):
    """Its runs are copied to today's keys, so that nothing is trained."""
    out, then = shutil.copytree(FOLDED, tmp_path / "study"), read_json(FOLDED / "summary.json")
    [data] = then["data_sets"]
    path = data["source"]["path"]
    study = Study("default", {"methods": ["shared_rater"]}, {"path": path}, {})
    [cell] = make_cells(study, Store(out), Fitter().resolve)
    results = pl.read_csv(FOLDED / "results.csv")
    runs = [*cell.runs, Run(cell, data["best_run"]["method"], {}, seed=1)]
    for run, folder in zip(runs, [*results["run"], data["best_run"]["run"]], strict=True):
        shutil.copytree(FOLDED / folder, run.folder)

    result = cli("compare", path, "--methods", "shared_rater", "--out", out)
    assert (result.status, "Training" in result.err) == (0, False), result.err
    assert_frame_equal(pl.read_csv(out / "results.csv").drop("run"), results.drop("run"))
    now = read_json(out / "summary.json")
    for key in ("verdict", "data_sets", "cells", "seeds"):
        assert_holds(now[key], then[key])
    assert (out / data["best_run"]["run"] / "best.ckpt").is_file()


def test_a_stored_config_of_plug_ins_gives_each_method_its_own_key(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(V1 / "keys")
    study = Study(V1 / "keys/study.yaml", {"folds": 0}, {"path": "simulated:n_items=300"}, {})
    [cell] = make_cells(study, Store(tmp_path), Fitter().resolve)
    assert len({run.key for run in cell.runs}) == 5 * 3


def test_a_stored_evaluation_sets_the_bundles_threshold(cli, tmp_path):
    run = shutil.copytree(V1 / "evaluated", tmp_path / "run")
    shutil.copy(V1 / "best.ckpt", run)
    stored = read_json(run / "evaluation/evaluation.json")
    found = EvaluationResult.read(run / "evaluation/evaluation.json").to_json()
    assert_holds(found, stored | {"format_version": 3})
    result = cli("export", run, "--out", tmp_path / "bundle")
    assert result.status == 0, result.err
    threshold = read_json(tmp_path / "bundle/bundle.json")["threshold"]
    assert threshold == stored["threshold"]["value"]
