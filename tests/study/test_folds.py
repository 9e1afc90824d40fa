"""Testing every item, with the stand-in trainer."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score, log_loss


def test_every_item_is_tested_once_and_the_winner_is_trained_once_more(lab):
    lab.configure({"majority": 1.0, "better": 3.0, "worse": 0.3}, seeds=None)
    assert "13 runs to train" in lab.compare("--folds", 4, "--dry-run").out
    result = lab.compare("--folds", 4)
    assert result.status == 0, result.err
    *folded, final = lab.trained()
    assert (len(folded), final["fold"]) == (12, None)
    assert len({run["seed"] for run in folded}) == 4
    [found], [cell] = lab.summary()["data_sets"], lab.summary()["cells"]
    assert lab.checkpoints() == [f"runs/{final['key']}/best.ckpt"]
    assert (found["best_run"]["method"], found["best_run"]["run"]) == (
        "better",
        f"runs/{final['key']}",
    )

    areas = {}
    for row in cell["methods"]:
        runs = lab.results().filter(method=row["method"])["run"]
        folds = [pl.read_parquet(lab.out / run / "test/predictions.parquet") for run in runs]
        pooled = pl.concat(folds)
        assert sorted(pooled["item"]) == sorted(lab.votes["item"].unique())
        ranks = np.concatenate([(rankdata(fold["score"]) - 0.5) / len(fold) for fold in folds])
        areas[row["method"]] = average_precision_score(pooled["label"], ranks)
        assert row["test"]["pr_auc"]["mean"] == pytest.approx(areas[row["method"]])
        shares = pooled["soft_label"].to_numpy()
        loss = log_loss(
            np.repeat([1, 0], 800),
            np.tile(pooled["score"], 2),
            sample_weight=np.r_[shares, 1 - shares],
        )
        assert row["test"]["cross_entropy"]["mean"] == pytest.approx(loss)
    verdict = found["verdict"]
    assert verdict["gain"] == pytest.approx(areas["better"] - areas["majority"])
    assert (verdict["decision"], 0 < verdict["low"] < verdict["high"]) == ("switch", True)

    assert "13 of 13 runs finished" in lab.compare("--status").out
    assert lab.compare("--folds", 4, "--metric", "cross_entropy").status == 0
    assert lab.summary()["data_sets"][0]["verdict"]["gain"] > 0
    assert len(lab.trained()) == 13


def test_a_method_that_lacks_a_fold_is_not_judged_on_the_rest(lab):
    lab.configure({"majority": 1.0, "better": 2.0, "best": 3.0}, seeds=None)
    lab.compare("--folds", 2)
    lost = lab.results().filter(method="best")["run"][0]
    (lab.out / lost / "done.json").unlink()
    (lab.folder / "raise-3.0").touch()
    assert lab.compare("--folds", 2).status == 1
    assert lab.summary()["data_sets"][0]["best_run"]["method"] == "better"


def test_each_fold_is_searched_on_its_own_items(lab):
    lab.configure(trials=2, space={"data.soft": [False, True], "data.batch_size": [8, 16]}, seeds=1)
    assert lab.compare("--folds", 2).status == 0
    assert {tuple(run["fold"]) for run in lab.trained() if not run["test"]} == {(0, 2), (1, 2)}
    assert lab.summary()["data_sets"][0]["best_run"]["has_checkpoint"]


@pytest.mark.parametrize(
    ("column", "args", "plan"),
    [
        ("x", [], "7 runs"),
        ("x", ["--seeds", 2], "13 runs"),
        ("x", ["--folds", 0], "6 runs"),
        ("x", ["--time", "when"], "6 runs"),
        ("x", ["--test_fraction", 0.3], "6 runs"),
        ("x", ["--test_fraction", 0.15], "6 runs"),  # given, though it is the usual share
        ("split", [], "6 runs"),
        ("split", ["--split", "none"], "7 runs"),
        ("split", ["--folds", 2], "5 runs"),
    ],
)
def test_folds_are_the_default_only_without_a_split_of_the_datas_own(lab, column, args, plan):
    lab.configure(folds=None, seeds=None)
    when = pl.col("item").rank("dense")
    split = pl.when(when % 4 == 0).then(pl.lit("test")).otherwise(pl.lit("train"))
    lab.votes.with_columns(split.alias(column), when=when).write_csv(lab.labels)
    assert lab.compare("--dry-run", *args).out.startswith(plan)


def test_large_data_keeps_one_split(lab, monkeypatch):
    monkeypatch.setattr("marginal_abuse.study.plan.MOST_ITEMS_FOR_FOLDS", 799)
    lab.configure(folds=None, seeds=None)
    assert "one split" in lab.compare("--dry-run").out


@pytest.mark.parametrize(
    ("base", "own", "plan"),
    [
        ("", "", "7 runs"),
        ("folds: auto", "", "7 runs"),
        ("folds: 2", "", "5 runs"),
        ("folds: 0", "", "6 runs"),
        ("folds: 2\nseeds: 2", "", "9 runs"),
        ("folds: 2", "seeds: 2", "9 runs"),
        ("seeds: 2", "folds: 2", "9 runs"),
    ],
)
def test_folds_and_seeds_mean_the_same_in_whichever_file_they_are(lab, base, own, plan):
    lab.configure(folds=None, seeds=None)
    (lab.folder / "base.yaml").write_text(lab.config.read_text() + base)
    lab.config.write_text(f"extends: base.yaml\n{own}")
    assert lab.compare("--dry-run").out.startswith(plan)


@pytest.mark.parametrize(
    ("base", "own", "args", "plan"),
    [
        ("", "seeds: 2", [], "4 runs"),
        ("seeds: 2", "", [], "4 runs"),
        ("seeds: 2", "", ["--seeds", 4], "8 runs"),
        ("seeds: 2", "folds: auto", [], "13 runs"),
        ("seeds: 2", "", ["--folds", "auto"], "13 runs"),
        ("", "", ["--seeds", 2], "13 runs"),  # asking for more seeds never takes the folds away
    ],
)
def test_a_config_with_seeds_has_folds_only_if_they_are_asked_for(lab, base, own, args, plan):
    lab.configure(folds=None, seeds=None)
    (lab.folder / "base.yaml").write_text(lab.config.read_text() + base)
    lab.config.write_text(f"extends: base.yaml\n{own}")
    assert lab.compare("--dry-run", *args).out.startswith(plan)
