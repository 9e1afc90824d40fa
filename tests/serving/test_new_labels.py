"""`evaluate MODEL LABELS`: a run or a bundle, judged on labels that it does not hold."""

import shutil
from pathlib import Path

import polars as pl
import pytest

from marginal_abuse import UserError
from marginal_abuse.data import simulate
from marginal_abuse.files import read_json
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import evaluate, export


def votes_of(**settings):
    votes = simulate(n_raters=8, prevalence=0.4, **settings).annotations
    table = pl.from_pandas(votes.to_crowdkit()).rename({"task": "item", "worker": "rater"})
    return table.join(votes.items.select("item", "text"), "item")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_bundle_is_evaluated_as_its_file_of_scores_is(cli, bundle, tmp_path):
    (votes := votes_of(n_items=120, seed=7)).write_csv(labels := tmp_path / "labels.csv")
    before, out = snapshot(bundle), tmp_path / "out"
    assert "holds no labels" in cli("evaluate", bundle).err
    assert "--unseen" in cli("evaluate", bundle, labels, "--out", out).err
    assert "would change" in cli("evaluate", bundle, labels, "--unseen", "--out", bundle).err
    assert "not both" in cli("evaluate", bundle, labels, "--scores", labels).err
    result = cli("evaluate", bundle, labels, "--unseen", "--target_recall=0.5", "--out", out)
    assert "chosen afresh on these labels" in " ".join(result.out.split())
    assert snapshot(bundle) == before

    items = votes.unique("item").sort("item")
    scores = items.select("item", Scorer.load(bundle).table(items["text"])["score"])
    wanted = evaluate(labels, scores=scores, target_recall=0.5, out=tmp_path / "file").summary
    found = read_json(out / "evaluation.json")
    assert found["threshold"]["value"] == pytest.approx(wanted["threshold"]["value"], abs=1e-4)
    for figure in ("n_items", "pr_auc", "cross_entropy"):
        assert found["test"][figure] == pytest.approx(wanted["test"][figure], abs=1e-4)


def test_a_run_is_not_judged_on_near_copies_of_what_it_used(run, stored, tmp_path):
    new = votes_of(n_items=100, seed=7).with_columns(item="new" + pl.col("item"))
    old = votes_of(n_items=200).with_columns(pl.col("text") + ".")
    before, n_tested = snapshot(run), len(stored(run))
    found = evaluate(run, pl.concat([old, new]), out=tmp_path / "out").summary
    assert found["validation"]["n_items"] + found["test"]["n_items"] == 100 + n_tested
    assert f"{200 - n_tested} of the 300 labelled" in " ".join(found["verdict"]["cautions"])
    with pytest.raises(UserError, match="would change"):
        evaluate(run, new, out=run / "evaluation")
    with pytest.raises(UserError, match="validated on all"):
        evaluate(run, old.filter(~pl.col("item").is_in(stored(run)["item"].implode())))
    assert snapshot(run) == before


def test_a_bundle_is_a_rival_only_with_a_history_or_the_users_word(cli, run, bundle, tmp_path):
    refused = cli("evaluate", run, "--against", bundle)
    assert (refused.status, "--unseen" in refused.err) == (2, True)
    assert not (run / "evaluation").exists()
    assert cli("evaluate", run, "--against", bundle, "--unseen").status == 0
    released = Path(__file__).parents[1] / "compatibility/v3-runs"
    old = shutil.copytree(released / "warm", tmp_path / "old")
    assert cli("evaluate", old, "--against", released / "warm_bundle").status == 0


def test_several_questions_are_read_with_the_models_context(fit, tmp_path):
    data = "simulated:n_items=200,questions=3,context=1"
    run = fit(tmp_path / "run", f"--data.source.path={data}", "--data.source.context=post")
    bundle = export(run, tmp_path / "bundle")
    found = evaluate(bundle, f"{data},seed=7", unseen=True, out=tmp_path / "out")
    assert [decision.name for decision in found.decisions] == list(bundle.thresholds)
    for result in (found, bundle):
        with pytest.raises(UserError, match="`thresholds`"):
            _ = result.threshold
