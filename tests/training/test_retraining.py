"""Leaving raters out, and going on from an earlier model."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from marginal_abuse import UserError, training
from marginal_abuse.data import Source, load, simulate
from marginal_abuse.files import read_json
from marginal_abuse.models import Baseline, Classifier
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import export
from marginal_abuse.training import RaterDataModule
from marginal_abuse.training.config import RunConfig
from marginal_abuse.training.parsing import resolve

BOTH = ["val", "test"]
QUIET = {"trainer.enable_progress_bar": False, "trainer.logger": False}
# A step so small that the new model shows what it started from.
STILL = QUIET | {"trainer.max_steps": 1, "model.head_learning_rate": 1e-12}
STILL |= {"model.learning_rate": 1e-12}


def votes_of(annotations):
    table = pl.from_pandas(annotations.to_crowdkit()).rename({"task": "item", "worker": "rater"})
    return table.join(annotations.items.select("item", "text"), "item")


@pytest.fixture(scope="module")
def labels():
    """Yesterday's votes, and today's: more items under other ids, a rater fewer and one more."""
    votes = votes_of(simulate(n_items=300, n_raters=6, prevalence=0.4).annotations)
    first, *_, last = sorted(set(votes["rater"]))
    old = votes.filter(pl.col("item").is_in(votes["item"].unique().sort()[:200].implode()))
    new = votes.filter(pl.col("rater") != last).with_columns(item="n" + pl.col("item"))
    return old.filter(pl.col("rater") != first), new


@pytest.fixture(scope="module")
def earlier(labels, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("earlier"), QUIET | {"trainer.max_epochs": 4}
    votes = labels[0].rename({"label": "hateful"})
    return training.fit(votes, out=out, encoder="scratch", settings=settings, score=BOTH)


def go_on(data, start, out, method=None, **more):
    settings = STILL | {"model.warm_start": str(start)} | more
    return training.fit(data, method, out=out, settings=settings, score=BOTH)


def texts(run, split):
    return set(pl.read_parquet(run.predictions(split))["text"])


def rater_logits(run):
    model = Classifier.load_from_checkpoint(run.best)
    weight, bias = model.linear_head()
    rows = np.column_stack([weight, bias]).reshape(model.n_heads, -1)
    return dict(zip(model.crowd.raters, rows, strict=True))


def test_known_raters_keep_their_terms_and_items_their_splits(cli, labels, earlier, tmp_path):
    run = go_on(labels[1], earlier, tmp_path / "next", **{"model.rater_learning_rate": 1e-12})
    before, after = rater_logits(earlier), rater_logits(run)
    assert len(after.keys() - before.keys()) == len(before.keys() - after.keys()) == 1
    for rater in before.keys() & after.keys():
        np.testing.assert_allclose(after[rater], before[rater], atol=1e-6)
    known, (new,) = np.array([*before.values()]), after.keys() - before.keys()
    assert np.ptp(known[:, -1]) > 0.01
    assert known[:, -1].min() < after[new][-1] < known[:, -1].max()

    old_texts = set(labels[0]["text"])
    for split in BOTH:
        assert texts(run, split) & old_texts == texts(earlier, split) & set(labels[1]["text"])
        assert texts(run, split) - old_texts
    tested = texts(run, "test")
    result = cli("test", "--ckpt_path", run.best, "--trainer.devices=1")
    later = pl.read_parquet(run.predictions("test")).filter("came_later")
    assert set(later["text"]) == tested - old_texts
    assert (texts(run, "test"), "not the labels" in result.err) == (tested, False)
    assert cli("evaluate", run, "--against", earlier).status == 0
    assert read_json(run.evaluation)["against"]["n_items"] == len(tested)


def test_a_run_from_before_the_stable_draw_keeps_its_splits(cli, labels, tmp_path):
    labels[0].write_csv(path := tmp_path / "labels.csv")
    options = {"encoder": "scratch", "settings": STILL, "score": BOTH, "draw": "stratified"}
    run = training.fit(path, out=tmp_path / "run", **options)
    tested = texts(run, "test")
    for file in (run.best, run.last):
        checkpoint = torch.load(file, weights_only=True)
        del checkpoint["datamodule_hyper_parameters"]["source"]["draw"]
        torch.save(checkpoint, file)
    run.config.write_text(re.sub(r" *draw: stratified\n", "", run.config.read_text()))
    assert Source.of(run.config).draw == "stratified"
    result = cli("test", run)
    assert (texts(run, "test"), "not the labels" in result.err) == (tested, False)
    result = cli(
        "fit",
        path,
        "--out",
        run,
        "--resume",
        *(f"--{k}={v}" for k, v in STILL.items()),
        "--encoder=scratch",
    )
    assert result.status == 0, result.err


def test_a_third_model_still_knows_what_trained_the_first(labels, earlier, tmp_path):
    old, both = labels
    only_new = both.filter(~pl.col("text").is_in(old["text"].implode()))
    second = go_on(only_new, earlier, tmp_path / "second")
    third = go_on(both, second, tmp_path / "third", **{"data.source.split_seed": 5})
    assert texts(third, "test") & set(old["text"]) <= texts(earlier, "test")


def test_a_bundle_gives_its_encoder_and_its_average_rater_but_no_history(labels, earlier, tmp_path):
    bundle = export(earlier, tmp_path / "bundle", onnx=False).path
    with pytest.raises(UserError, match=r"Give the run folder .* --unseen"):
        go_on(labels[1], bundle, tmp_path / "blind")
    assert not (tmp_path / "blind/best.ckpt").exists()
    run = go_on(labels[1], bundle, tmp_path / "next", "majority_soft", **{"data.unseen": True})
    table = pl.read_parquet(run.predictions("test"))
    before = Scorer.load(bundle).predict(table)["score"].to_numpy()
    assert np.abs(table["score"].to_numpy() - before).max() < np.ptp(before) / 10
    assert Scorer.load(bundle).subject == Scorer.load(run).subject == "hate"


def test_a_full_stop_on_each_text_brings_no_training_item_into_the_test(labels, earlier, tmp_path):
    edited = labels[1].with_columns(pl.col("text") + ".")  # under other ids, too
    run = go_on(edited, earlier, tmp_path / "next")
    tested = {text.removesuffix(".") for text in texts(run, "test")}
    assert tested & set(labels[0]["text"]) == texts(earlier, "test")


def test_an_old_bundle_knows_its_training_items_after_a_full_stop_was_added(tmp_path):
    """Release 0.1 put a history of exact texts in its bundles."""
    stored = Path(__file__).parents[1] / "compatibility/v3-runs"
    votes = votes_of(load("simulated:n_items=240,n_raters=5,prevalence=0.45"))
    edited = votes.with_columns(pl.col("text") + ".", item="n" + pl.col("item"))
    run = go_on(edited, stored / "warm_bundle", tmp_path / "next")
    before = pl.read_parquet(stored / "warm/test/predictions.parquet")["text"]
    assert texts(run, "test") == {f"{text}." for text in before}


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_warm_start_keeps_what_labels_mean_and_how_they_split(cli, labels, tmp_path, as_frame):
    words = pl.col("label").replace({"0": "red", "1": "blue"})
    votes = labels[1].with_columns(words, thread=pl.col("item").rank("dense") % 40)
    gone, left_out, *others = sorted(set(votes["rater"]))
    early = pl.col("item").rank("dense") <= 160
    old, new = votes.filter(early), votes.filter(~early, pl.col("rater") != gone)
    if not as_frame:
        old.write_csv(old := tmp_path / "old.csv")
        new.write_csv(new := tmp_path / "new.csv")
    reading = {"positive": "blue", "group": "thread", "exclude_raters": f"{gone},{left_out}"}
    first = training.fit(
        old, out=tmp_path / "first", encoder="scratch", settings=STILL, score=BOTH, **reading
    )
    run = training.fit(new, warm_start=first, out=tmp_path / "next", settings=STILL, score=BOTH)
    model = Classifier.load_from_checkpoint(run.best)
    assert (model.task.kind, model.crowd.raters) == ("binary", others)
    for split in BOTH:
        before, after = (pl.read_parquet(own.predictions(split))["thread"] for own in (first, run))
        assert set(before) == set(after)

    anew = {"model.warm_start": first, "data.source.negative": "blue", "data.exclude_raters": None}
    config = resolve([anew]).under("data.")
    assert (config["source.positive"], config["exclude_raters"]) == (None, None)
    assert config["source.group"] == "thread"


def test_a_warm_start_keeps_every_rater_filter(labels, tmp_path):
    filters = {"data.min_rater_votes": 2, "data.top_raters": 3}
    first = training.fit(labels[0], out=tmp_path / "a", encoder="scratch", settings=STILL | filters)
    run = go_on(labels[1], first, tmp_path / "b")
    assert filters.items() <= RunConfig.of(run.config).items()
    assert len(Classifier.load_from_checkpoint(run.best).crowd.raters) == 3
    assert resolve([{"model.warm_start": first, "data.top_raters": 4}])["data.top_raters"] == 4


def test_the_columns_of_an_old_runs_copy_of_a_frame_are_not_handed_on(earlier, tmp_path):
    """Release 0.1 saved a frame's votes under names of its own, and no read_as.json."""
    checkpoint = torch.load(earlier.best, weights_only=True)
    source = checkpoint["datamodule_hyper_parameters"]["source"]
    assert source["label"] == "vote_label"
    source |= {"path": str(tmp_path / "labels.parquet"), "split": "split", "group": "thread"}
    torch.save(checkpoint, tmp_path / "best.ckpt")
    kept = resolve([{"model.warm_start": tmp_path}]).under("data.source.")
    assert (kept["label"], kept["split"], kept["group"]) == (None, None, "thread")


def test_a_users_own_test_split_loses_only_what_was_used(labels, earlier, tmp_path):
    old, both = labels
    marked = pl.col("item").str.tail(1).is_in(list("01234"))
    both = both.with_columns(split=pl.when(marked).then(pl.lit("test")).otherwise(pl.lit("train")))
    run = go_on(both, earlier, tmp_path / "next")
    used = set(old["text"]) - texts(earlier, "test")
    assert texts(run, "test") == set(both.filter(marked)["text"]) - used


@pytest.mark.parametrize("method", ["multi_task", "multi_label_double_loss"])
def test_other_heads_are_carried_over_too(labels, tmp_path, method):
    old, new = labels
    if method == "multi_task":  # as grades
        grade = pl.col("label").cast(int) * (1 + pl.col("text").str.len_chars() % 2)
        old, new = (part.with_columns(label=grade) for part in labels)
    source = {"data.source.grades": [0, 1, 2]} if method == "multi_task" else {}
    settings = QUIET | {"trainer.max_steps": 5, "model.head_learning_rate": 0.05} | source
    for name, part in (("old", old), ("new", new)):
        part.write_csv(tmp_path / f"{name}.csv")
    first = training.fit(
        tmp_path / "old.csv", method, out=tmp_path / "first", encoder="scratch", settings=settings
    )
    before = rater_logits(first)
    after = rater_logits(go_on(tmp_path / "new.csv", first, tmp_path / "next", **source))
    for rater in before.keys() & after.keys():
        np.testing.assert_allclose(after[rater], before[rater], atol=0.02)  # cut-points move
    assert np.ptp([*before.values()], axis=0).max() > 0.1


def test_a_frozen_head_stays_near_the_earlier_one(labels, tmp_path):
    old, both = labels
    options = {"encoder": "scratch", "settings": {"model.frozen": True}}
    first = training.fit(old, "majority_soft", out=tmp_path / "first", **options)
    noise = both.filter(~pl.col("text").is_in(old["text"].implode()))
    noise = noise.with_columns(pl.col("label").shuffle(0))
    run = go_on(noise, first, tmp_path / "next")
    before, after = (Classifier.load_from_checkpoint(own.best) for own in (first, run))
    assert after.hparams["frozen"]
    assert torch.equal(before.scaler.mean, after.scaler.mean)
    assert torch.cosine_similarity(before.head.weight, after.head.weight) > 0.8


def test_a_warm_start_resumes_and_refuses_another_encoder(cli, labels, earlier, tmp_path):
    labels[1].write_csv(path := tmp_path / "labels.csv")
    command = ["fit", "--data.source.path", path, "--model.warm_start", earlier.path]
    command += ["--trainer.devices=1", "--trainer.default_root_dir", tmp_path / "run", "--resume"]
    for encoder in ("other", "FacebookAI/roberta-base"):  # which is also the default
        assert "keeps the encoder" in cli(*command, "--encoder", encoder).err
    assert "4 known raters. Each new rater (1 in" in cli(*command, "--trainer.max_epochs=1").err
    result = cli(*command, "--trainer.max_epochs=2")
    assert result.status == 0, result.err
    assert Scorer.load(tmp_path / "run").subject == "hate"
    assert "There is no" in cli(*command, "--model.warm_start", tmp_path / "none").err


def test_excluded_raters_train_nothing_and_still_judge(labels):
    votes = labels[1].with_columns(rater="0" + pl.col("rater").str.extract(r"(\d+)"))
    one, two, *rest = sorted(set(votes["rater"]))
    data = RaterDataModule.from_frame(votes, exclude_raters=f"[{one},{two}]")
    assert list(data.split("train").questions.first.raters) == rest
    assert one in data.split("test").questions.first.raters
    for given, message in (("nobody", "no rater has that id"), ([one, two, *rest], "all of them")):
        with pytest.raises(UserError, match=message):
            RaterDataModule.from_frame(votes, exclude_raters=given).split("train")


def test_flagged_raters_are_judged_on_training_votes_alone(cli, tmp_path):
    votes = votes_of(
        simulate(
            n_items=900, n_raters=6, votes_per_item=6, n_spammers=0, prevalence=0.4
        ).annotations
    )
    split = pl.when(pl.col("item").rank("dense") % 3 == 0).then(pl.lit("train"))
    votes = votes.with_columns(split=split.otherwise(pl.lit("test")))
    early, late, *_ = sorted(set(votes["rater"]))
    careless = pl.col("rater") == pl.when(pl.col("split") == "train").then(pl.lit(early)).otherwise(
        pl.lit(late)
    )
    coins = pl.Series(np.random.default_rng(0).choice(["0", "1"], len(votes)))
    votes = votes.with_columns(label=pl.when(careless).then(coins).otherwise("label"))
    votes.write_csv(path := tmp_path / "labels.csv")
    kept = (
        RaterDataModule(Source(str(path)), exclude_raters="flagged")
        .split("train")
        .questions.first.raters
    )
    assert (early in kept, late in kept) == (False, True)

    options = ["--model.encoder=scratch", "--model.frozen=true", "--trainer.default_root_dir"]
    result = cli(
        "fit",
        "--data.source.path",
        path,
        "--data.exclude_raters=flagged",
        *options,
        tmp_path / "run",
    )
    assert f"the audit flags 1 of the raters: {early!r}" in result.err
    assert Classifier.load_from_checkpoint(tmp_path / "run/best.ckpt").crowd.raters == list(kept)
    again = ["fit", "--data.source.path", path, "--model.warm_start", tmp_path / "run"]
    result = cli(*again, "--trainer.default_root_dir", tmp_path / "next")
    assert f"the audit flags 1 of the raters: {early!r}" in result.err


def test_gold_labels_judge_a_run_whose_splits_were_inherited(cli, labels, earlier, tmp_path):
    votes = labels[1].with_columns(pl.col("label").replace({"0": "fine", "1": "toxic"}))
    votes.write_csv(path := tmp_path / "labels.csv")
    votes.unique("item").select("item", "label").write_csv(gold := tmp_path / "gold.csv")
    settings = STILL | {"model.warm_start": str(earlier)}
    run = training.fit(path, positive="toxic", out=tmp_path / "next", settings=settings)
    result = cli("evaluate", run, "--gold", gold, "--against", earlier)
    assert result.status == 0, result.err
    assert "have no votes" not in result.err
    assert result.err.count("Columns taken") == 1
    found = read_json(run.evaluation)
    assert found["gold"]["n_items"] == found["test"]["n_items"] == 300 - found["gold"]["n_left_out"]


def test_a_vote_that_a_model_asked_for_never_judges_after_a_warm_start(labels, earlier):
    votes = labels[1]
    again = votes.unique("item").with_columns(rater=pl.lit("extra"), kind=pl.lit("again"))
    both = pl.concat([votes, again.with_columns(priority=0.5)], how="diagonal")
    data = RaterDataModule.from_frame(both, Source(split_seed=1))
    drawn = set(data.split("test").items["item"])
    data.attach(Baseline(warm_start=str(earlier)), training=True)
    assert set(data.split("test").items["item"]) != drawn
    assert "extra" in data.split("train").questions.first.raters
    assert "extra" not in {
        *data.split("val").questions.first.raters,
        *data.split("test").questions.first.raters,
    }


def test_an_item_with_an_edited_text_keeps_its_split(labels, earlier, tmp_path):
    edited = labels[0].with_columns(pl.col("text") + " (edited)")
    run = go_on(edited, earlier, tmp_path / "next", **{"data.source.split_seed": 5})
    for split in BOTH:
        assert texts(run, split) == {f"{text} (edited)" for text in texts(earlier, split)}


def test_new_items_follow_their_group_without_the_old_labels(labels, tmp_path):
    place = pl.col("item").rank("dense")
    votes = labels[1].with_columns(thread=place % 50, day=place // 100 % 3)
    for day in range(2):
        votes.filter(day=day).write_csv(tmp_path / f"{day}.csv")
    grouped = {"data.source.group": "thread", "data.source.draw": "stratified"}
    first = training.fit(
        tmp_path / "0.csv",
        out=tmp_path / "0",
        encoder="scratch",
        settings=STILL | grouped,
        score=BOTH,
    )
    run = go_on(tmp_path / "1.csv", first, tmp_path / "1", **{"data.source.split_seed": 5})
    for split in BOTH:
        before, after = (pl.read_parquet(own.predictions(split))["thread"] for own in (first, run))
        assert set(before) == set(after)


def test_labels_that_are_read_as_another_kind_are_named(cli, labels, earlier, tmp_path):
    words = pl.col("label").replace({"0": "red", "1": "blue"})
    labels[1].with_columns(words).write_csv(path := tmp_path / "labels.csv")
    command = ["fit", "--data.source.path", path, "--model.warm_start", earlier.path]
    result = cli(*command, "--trainer.max_steps=1", "--trainer.default_root_dir", tmp_path / "run")
    assert "are '0', '1' (binary), and these labels' are 'blue', 'red' (classes)" in result.err


@pytest.mark.parametrize(("positive", "warned"), [("0", True), ("1", False)])
def test_a_reversed_positive_is_named(cli, labels, earlier, tmp_path, positive, warned):
    labels[1].write_csv(path := tmp_path / "labels.csv")
    command = ["fit", "--data.source.path", path, "--data.source.positive", positive]
    command += ["--model.warm_start", earlier.path, "--trainer.default_root_dir", tmp_path / "run"]
    result = cli(*command, "--trainer.max_steps=1")
    assert (result.status, "was trained: '0', '1'. Unless" in result.err) == (0, warned)


def test_each_question_is_held_to_how_its_own_labels_were_read(cli, labels, tmp_path):
    tone = pl.col("label").replace({"1": "-1", "0": "0"})
    threat = pl.col("label").replace({"1": "Yes", "0": "No"})
    votes = labels[0].with_columns(tone=tone, threat=threat).drop("label")
    votes.write_csv(path := tmp_path / "labels.csv")
    command = ["fit", "--data.source.path", path, "--trainer.max_steps=1"]
    shared = ["--data.source.label=[tone,threat]", "--data.source.positive=[-1]"]
    first = ["--model.encoder=scratch", "--trainer.default_root_dir", tmp_path / "first"]
    assert cli(*command, *shared, *first).status == 0

    command += ["--model.warm_start", tmp_path / "first", "--trainer.default_root_dir"]
    same = cli(*command, tmp_path / "same", *shared)
    assert (same.status, "changed sides" in same.err) == (0, False)
    own = "--data.source.questions={tone: {positive: -1}, threat: {positive: No}}"
    warnings = cli(*command, tmp_path / "reversed", own).err
    assert re.findall(r"(\w+): These labels have changed sides", warnings) == ["threat"]
