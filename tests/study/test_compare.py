"""`compare` through the command line, with the stand-in trainer."""

import re
from types import SimpleNamespace

import polars as pl
import pytest
from sklearn.metrics import average_precision_score

from marginal_abuse.study.store import StoredRun


def test_a_better_method_is_recommended_and_only_its_best_checkpoint_is_kept(lab):
    lab.configure({"worse": 0.3, "majority": 1.0, "better": 3.0}, seeds=3)
    result = lab.compare()
    assert result.status == 0, result.err
    assert "Switch to better" in result.out
    table = lab.results()
    assert table["status"].to_list() == ["finished"] * 9
    for run, reported in table.select("run", "test_pr_auc").iter_rows():
        stored = pl.read_parquet(lab.out / run / "test/predictions.parquet")
        assert reported == pytest.approx(average_precision_score(stored["label"], stored["score"]))
        assert "fake training" in (lab.out / run / "log.txt").read_text()
    best = table["run"][table["val_pr_auc"].arg_max()]
    assert lab.checkpoints() == [f"{best}/best.ckpt"]
    assert f"marginal-abuse export {lab.out / best}" in result.out
    rows = {row["method"]: row for row in lab.summary()["cells"][0]["methods"]}
    worse = table.filter(method="worse")["test_pr_auc"]
    assert rows["worse"]["test"]["pr_auc"] == pytest.approx(
        {"mean": worse.mean(), "sd": worse.std(), "n": 3}
    )
    assert rows["worse"]["versus_baseline"]["pr_auc"]["high"] < 0


def test_a_tiny_gain_keeps_majority_vote_and_both_checkpoints(lab):
    lab.configure({"majority": 1.0, "barely": 1.0001}, data="simulated:n_items=8000", seeds=3)
    assert "Keep majority vote: no other method is better by as much as" in lab.compare().out
    [found] = lab.summary()["data_sets"]
    assert found["best_run"]["method"] == "majority"
    assert found["verdict"]["sureness"] == "no difference that matters"
    best = [row["best_run"]["run"] for row in lab.summary()["cells"][0]["methods"]]
    assert lab.checkpoints() == sorted(f"{run}/best.ckpt" for run in best)


def test_an_unconfirmed_leader_is_recommended_and_its_checkpoint_kept(lab):
    lab.configure({"majority": 1.0, "a_little": 1.05})
    assert "more test items would settle the question" in lab.compare().out
    [found] = lab.summary()["data_sets"]
    verdict = found["verdict"]
    assert (verdict["decision"], verdict["recommended"]) == ("keep", "a_little")
    assert verdict["low"] < 0 < verdict["gain"] < verdict["high"]
    assert found["best_run"]["method"] == "a_little"
    assert lab.checkpoints() == [f"{found['best_run']['run']}/best.ckpt"]


def test_a_seed_that_diverges_counts_against_its_method(lab):
    lab.configure({"majority": 2.0, "unstable": 3.0}, seeds=3)
    (lab.folder / "diverge-3.0-2").touch()
    result = lab.compare()
    assert (result.status, "(1 diverged)" in result.out) == (1, True)
    [found], [cell] = lab.summary()["data_sets"], lab.summary()["cells"]
    nothing_learnt = found["test"]["n_positive"] / found["test"]["n_items"]
    finished = lab.results().filter(method="unstable")["test_pr_auc"].sum()
    mean = cell["methods"][1]["test"]["pr_auc"]["mean"]
    assert mean == pytest.approx((finished + nothing_learnt) / 3)
    assert found["verdict"]["recommended"] == "majority"


def test_an_error_that_only_says_diverged_does_not_count_against_its_method(lab):
    lab.configure({"majority": 2.0, "better": 3.0}, seeds=3)
    (lab.folder / "refuse-3.0-2").touch()
    assert lab.compare().status == 1
    row = lab.summary()["cells"][0]["methods"][1]
    assert (row["n_runs"], row["n_diverged"]) == (2, 0)
    mean = lab.results().filter(method="better")["test_pr_auc"].mean()
    assert row["test"]["pr_auc"]["mean"] == pytest.approx(mean)
    assert lab.summary()["data_sets"][0]["verdict"]["recommended"] == "better"


def test_cells_with_other_labels_get_a_verdict_of_their_own(lab):
    lab.configure(axes={"data.source.positive": ["1", "0"]})
    assert lab.compare().status == 0
    names = [found["name"] for found in lab.summary()["data_sets"]]
    assert names == ["labels, data.source.positive=1", "labels, data.source.positive=0"]
    assert len(lab.checkpoints()) == 2


def test_rater_heads_are_not_told_to_train_on_soft_targets(lab):
    heads = {"name": "heads", "settings": {"model.heads": True, "model.skill": 6.0}}
    lab.configure(methods=[{"name": "majority"}, heads], axes={"data.soft": [False, True]})
    lab.compare()
    assert lab.summary()["data_sets"][0]["verdict"]["recommended"] == "heads"
    assert "soft targets" not in lab.summary()["verdict"]


def test_gold_labels_give_credit_to_the_method_that_is_nearer_the_truth(lab):
    shares = lab.votes.group_by("item", maintain_order=True).agg(pl.col("label").mean())[:200]
    truth = (shares["label"] > 0.5) ^ (pl.int_range(200, eager=True) % 4 == 0)
    shares.with_columns(label=truth.cast(int)).write_csv(gold := lab.folder / "gold.csv")
    wise = {"name": "wise", "settings": {"model.encoder": "knows-truth", "model.skill": 3.0}}
    lab.configure(methods=[{"name": "majority", "settings": {"model.skill": 3.0}}, wise])
    for folds in (0, 3):
        result = lab.compare("--gold", gold, "--folds", folds)
        assert "against gold labels" in result.out, result.err
        verdict = lab.summary()["data_sets"][0]["verdict"]
        assert (verdict["judged_on"], verdict["decision"]) == ("gold", "switch")
        assert verdict["by_vote"]["recommended"] == "majority"
        figures = []
        for run in lab.results().filter(method="wise")["run"]:
            stored = pl.read_parquet(lab.out / run / "test/predictions.parquet")
            known = stored.select("item", "score").join(
                pl.read_csv(gold, infer_schema=False), "item"
            )
            assert len(known) == 200
            figures.append(average_precision_score(known["label"] == "1", known["score"]))
        reported = lab.summary()["cells"][0]["methods"][1]["gold"]["test"]["pr_auc"]["mean"]
        assert reported == pytest.approx(sum(figures) / len(figures))


def test_a_frozen_study_is_called_a_preview_and_needs_one_seed(lab):
    lab.configure(seeds=None)
    result = lab.compare("--frozen")
    assert len(lab.trained()) == 2
    assert lab.summary()["verdict"].startswith("Preview only. Switch to better")
    assert lab.results()["frozen_preview"].all()
    files = [(lab.out / name).read_text() for name in ("report.html", "tables.md", "tables.tex")]
    assert all("preview" in text for text in (result.out, result.err, *files))


def test_the_encoder_and_the_smallest_gain_come_before_training(lab):
    before = lab.compare("--seeds", 1).err.partition("Training 2 runs")[0]
    for words in ("Encoder: fake.", "cannot be told from luck"):
        assert words in before
    assert "time" not in before.lower().replace(str(lab.out).lower(), "")  # nothing is timed first


def test_a_report_holds_only_this_studys_figures_and_leaves_fairness_to_evaluate(lab):
    lab.compare("--seeds", 1)
    page = re.sub(r"data:image[^\"]*", "", (lab.out / "report.html").read_text())
    for text in (page, (lab.out / "tables.md").read_text(), str(lab.summary()["cells"])):
        assert not re.search("(?i)paper|fairness", text)
    assert lab.compare("--groups", "topic").status == 2


@pytest.mark.parametrize(
    ("frozen", "first_run", "minutes_left"),
    [("false", 60, ["3", "2", "1"]), ("true", 600, ["", "2", "1"])],
)
def test_the_time_left_ignores_the_run_that_encodes_a_previews_texts(
    lab, monkeypatch, frozen, first_run, minutes_left
):
    readings = iter([0, *range(first_run, 1000, 60)])  # every later run takes a minute
    clock = SimpleNamespace(monotonic=lambda: next(readings))
    monkeypatch.setattr("marginal_abuse.study.running.time", clock)
    lab.configure({"majority": 1.0, "a": 2.0, "b": 3.0, "c": 4.0}, seeds=1)
    said = lab.compare("--model.frozen", frozen).err
    assert re.findall(r"\[\d/4(?:, about (\d+) minutes? left)?\]", said) == [*minutes_left, ""]


def test_finished_runs_are_reused_whatever_their_names_and_paths(lab):
    lab.compare("--keep_checkpoints")
    before = lab.results()
    assert len(lab.checkpoints()) == 4
    assert lab.compare().status == 0
    assert lab.results().equals(before)

    moved = lab.folder / "moved.tsv"
    lab.votes.sample(fraction=1, shuffle=True, seed=0).write_csv(moved, separator="\t")
    lab.configure({"majority": 1.0, "renamed": 3.0})
    result = lab.compare(moved, "--trainer.enable_progress_bar", "false")
    assert result.status == 0, result.err
    assert len(lab.trained()) == 4
    assert len(lab.checkpoints()) == 4
    assert lab.results()["run"].equals(before["run"])
    assert {path.name for path in (lab.out / "studies").iterdir()} == {"study", "study-moved"}


def test_a_changed_setting_config_or_vote_is_never_mixed_with_old_results(lab):
    method = lab.folder / "mine.yaml"
    method.write_text("model: {skill: 2.0}")
    lab.configure(methods=[{"name": "majority"}, "mine.yaml"], seeds=1)
    seen = set()

    def new_runs(*args):
        assert lab.compare(*args).status == 0
        found = set(lab.results()["run"]) - seen
        seen.update(found)
        return len(found)

    assert new_runs() == 2
    assert new_runs("--trainer.max_epochs=2") == 0  # the default, spelled out
    assert new_runs("--trainer.max_epochs=3") == 2
    assert new_runs("--epochs=3") == 0
    method.write_text("model: {skill: 2.5}")
    assert new_runs() == 1
    lab.votes[1:].write_csv(lab.labels)
    assert new_runs() == 2


def test_an_axis_that_a_method_ignores_costs_it_no_runs(lab):
    methods = [{"name": "majority"}, {"name": "heads", "settings": {"model.heads": True}}]
    lab.configure(methods=methods, axes={"data.soft": [False, True]})
    assert "6 runs to train" in lab.compare("--dry-run").out
    assert not lab.out.exists()
    assert lab.compare().status == 0
    assert (len(lab.trained()), len(lab.results())) == (6, 8)
    summary = lab.summary()
    [effect] = summary["axis_effects"]
    assert (effect["method"], effect["against"]) == ("majority", "false")
    assert effect["low"] > 0
    assert summary["data_sets"][0]["cell"] == "labels, data.soft=true"
    assert summary["verdict"].endswith("Train it on soft targets.")
    assert len(lab.checkpoints()) == 1
    assert "0 runs to train" in lab.compare("--dry-run").out


def test_a_cell_that_cannot_decide_loses_its_checkpoints_while_the_study_goes_on(lab, monkeypatch):
    most = []
    prune = StoredRun.prune

    def counting(self, keep_best):
        prune(self, keep_best)
        most.append(len(list(lab.out.glob("runs/*/best.ckpt"))))

    monkeypatch.setattr(StoredRun, "prune", counting)
    lab.configure(axes={"data.train_fraction": [0.4, 1.0, 0.6, 0.8]}, seeds=1)
    assert lab.compare("--workers", 1).status == 0
    # The best cell's choice and its rival, and the two methods of the cell in training.
    assert max(most) <= 4
    assert lab.summary()["data_sets"][0]["cell"] == "labels, data.train_fraction=1.0"
    assert lab.summary()["data_sets"][0]["best_run"]["has_checkpoint"]


def test_each_data_set_gets_its_own_verdict_and_checkpoint(lab):
    lab.configure(data=[str(lab.labels), {"name": "made_up", "path": "simulated:n_items=900"}])
    result = lab.compare()
    assert lab.summary()["verdict"] == "Use better on labels and made_up (confirmed)."
    assert "made_up (simulated data)" in result.out
    assert len(lab.checkpoints()) == 2


def test_a_failed_run_is_shown_while_the_rest_go_on_and_is_tried_again(lab):
    lab.configure({"majority": 1.0, "raises": 2.0, "dies": 2.5, "better": 3.0})
    switches = [lab.folder / "raise-2.0", lab.folder / "die-2.5"]
    for switch in switches:
        switch.touch()
    result = lab.compare()
    assert result.status == 1
    assert "Switch to better" in result.out
    errors = dict(lab.results().filter(status="failed").select("method", "error").iter_rows())
    assert errors["raises"] == "RuntimeError: the loss is <b>NaN</b>"
    assert "was killed" in errors["dies"]
    status = lab.compare("--status").out
    assert "4 of 8 runs finished" in status
    assert "Failed: raises, seed 2" in status

    for switch in switches:
        switch.unlink()
    assert lab.compare().status == 0
    assert len(lab.trained()) == 12
    assert lab.summary()["failures"] == []


def test_a_study_whose_runs_all_fail_says_why(lab):
    for skill in (1.0, 3.0):
        (lab.folder / f"raise-{skill}").touch()
    result = lab.compare("--seeds", 1)
    assert result.status == 2
    assert "Every run failed. The first said: RuntimeError" in result.err


def test_a_run_whose_checkpoint_is_gone_comes_with_the_command_to_train_it(lab):
    lab.compare()
    kept = lab.checkpoints()
    lab.configure({"majority": 1.0, "worse": -1.0})
    assert "marginal-abuse fit --config" in lab.compare().out
    assert lab.checkpoints() == kept  # the first report still points to it


def test_the_search_is_fair_blind_to_the_test_split_and_ends_on_fresh_seeds(lab):
    space = {"model.learning_rate": {"low": "1e-6", "high": "1e-2", "log": True}}
    lab.configure(trials=5, space=space, seeds=[0, 1])
    assert lab.compare().status == 0
    trials, results = lab.results("trials.csv"), lab.results()
    assert trials["method"].to_list() == ["majority"] * 5 + ["better"] * 5
    assert not any((lab.out / run / "test").exists() for run in trials["run"])
    assert {(run["seed"], run["test"]) for run in lab.trained()} == {
        (2, False),
        (0, True),
        (1, True),
    }
    for row in lab.summary()["cells"][0]["methods"]:
        own = trials.filter(method=row["method"])
        best = own.row(own["val_pr_auc"].arg_max(), named=True)
        final = results.filter(method=row["method"])
        assert set(final["model.learning_rate"]) == {best["model.learning_rate"]}
        gap = final["test_pr_auc"].mean() - best["val_pr_auc"]
        assert row["search"]["gap"] == pytest.approx(gap)
        assert f"| {best['val_pr_auc']:.3f} | {gap:+z.3f} |" in (lab.out / "tables.md").read_text()
    assert len(lab.checkpoints()) == 1


def test_a_search_with_no_space_tries_the_default_settings_that_are_not_fixed(lab):
    assert lab.compare("--trials", 1, "--seeds", 1, "--epochs", 1).status == 0
    chosen = lab.summary()["cells"][0]["methods"][0]["search"]["settings"]
    assert list(chosen) == ["model.learning_rate", "data.batch_size", "data.soft"]


@pytest.mark.parametrize(
    ("keys", "args", "message"),
    [
        ({"method": []}, [], "no key 'method'"),
        ({"methods": ["dawid", "majority"]}, [], "no method config 'dawid'"),
        ({"methods": [{"name": "a"}, {"name": "b"}]}, [], "baseline 'majority'"),
        ({"methods": [{"name": "majority"}] * 2}, [], "different names"),
        ({"data": None}, [], "compare PATH"),
        ({"data": {"path": "simulated", "lable": "x"}}, [], "no setting 'lable'"),
        ({"data": "simulated:n_items=5"}, [], "both classes in every split"),
        ({"seeds": [1, 1]}, [], "different seeds"),
        ({"axes": {"data.soft": True}}, [], "needs a list"),
        ({"axes": {"seed_everything": [1, 2]}}, [], "cannot be set"),
        ({"settings": {"model": {"skill": 1}}}, [], "with dots"),
        ({"trials": 2, "space": {"data.batch_size": {"low": 9, "high": 1}}}, [], "`low` < `high`"),
        ({"extends": "study.yaml"}, [], "extends itself"),
        ({"folds": 1}, [], "from 2 to 20"),
        ({}, ["--data.fold", "[0,3]"], "cannot be set"),
        ({"metric": "f1"}, [], "'pr_auc', 'roc_auc'"),
        ({}, ["--model.encodr", "x"], "has the setting 'model.encodr'"),
        ({}, ["--data.sfot", "true"], "no setting data.sfot"),
        ({}, ["--model.encoder"], "needs a value"),
        ({}, ["--trainer.devices", "2"], "one device"),
        ({"groups": ["topic"]}, [], "no key 'groups'"),
        ({"trials": "many"}, [], "a whole number"),
        ({"space": {"data.soft": [False, True]}}, [], "how many `trials`"),
        ({"trials": 1, "space": {"data.soft": [True]}}, ["--data.soft=true"], "nothing to try"),
        ({}, ["--slurm", "--workers", "2"], "for this machine"),
        ({}, ["--gpus", "[0]"], "no GPU 0"),
        ({}, ["--workers", "0"], "1 or more"),
        ({}, ["--sbatch.time", "5"], "need --slurm"),
        ({}, ["--slurm", "--sbatch.time", "4h"], "HH:MM:SS"),
    ],
)
def test_a_mistake_is_named_before_anything_is_trained(lab, keys, args, message):
    lab.configure(**keys)
    result = lab.compare(*args)
    assert result.status == 2
    assert message in result.err
    assert not lab.out.exists()


def test_a_folder_from_a_later_release_is_refused(lab):
    lab.out.mkdir()
    (lab.out / "study.json").write_text('{"format_version": 99}')
    assert "Upgrade marginal-abuse" in lab.compare().err


@pytest.mark.parametrize(
    "name", ["test/predictions.parquet", "done.json", "failed.json", "settings.json", "best.ckpt"]
)
def test_a_damaged_run_is_trained_again(lab, name):
    lab.compare("--seeds", 1)
    before = lab.results()
    file = lab.out / lab.summary()["data_sets"][0]["best_run"]["run"] / name
    file.write_bytes(file.read_bytes()[:-9] if file.exists() else b'{"err')
    assert "1 of 2 runs finished" in lab.compare("--status").out
    result = lab.compare("--seeds", 1)
    assert result.status == 0, result.err
    assert f"warning: {file} is damaged" in result.err
    assert [run["resumed"] for run in lab.trained()] == [False] * 3
    assert lab.results().equals(before)


def test_results_are_replaced_whole_or_not_at_all(lab, monkeypatch):
    def published():
        files = [*lab.out.glob("*.*"), *lab.out.glob("studies/*/*")]
        return {file: file.read_bytes() for file in files if file.name != "plan.json"}

    def interrupt(*args, **context):
        raise KeyboardInterrupt

    lab.compare("--seeds", 1)
    before = published()
    monkeypatch.setattr("marginal_abuse.reports.render_page", interrupt)
    assert lab.compare().status == 130
    assert published() == before


def test_a_flag_at_its_default_overrides_the_config(lab):
    data = lab.folder / "data.yaml"
    data.write_text(f"data: {{source: {{path: {lab.labels}, split_seed: 7}}}}")
    lab.configure(data=str(data), seeds=1)
    for args, seed in (([], 7), (["--split_seed", 0], 0), ([data, "--split_seed", 0], 0)):
        assert lab.compare(*args).status == 0
        assert lab.summary()["data_sets"][0]["source"]["split_seed"] == seed
