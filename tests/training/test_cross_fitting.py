"""Every item trains, and is judged only by a model that did not learn from it."""

import numpy as np
import polars as pl
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from marginal_abuse.data import Source, load_questions, simulate
from marginal_abuse.data.splits import cross_fit_splits, out_of_fold_items
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.evaluation import Predictions
from marginal_abuse.models import Baseline
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.runs import rescored
from marginal_abuse.training import RaterDataModule, fit, frozen
from marginal_abuse.training.merging import average_folds

ALL = Source(test_fraction=0)


@given(
    seed=st.integers(0, 1000), group=st.sampled_from([None, "thread"]), n_folds=st.integers(2, 4)
)
def test_no_certifying_item_has_its_text_or_group_in_another_fold_or_was_picked(
    seed, group, n_folds
):
    random = np.random.default_rng(seed)
    table = pl.DataFrame(
        {
            "item": range(200),
            "text": [
                f"text {n}{'!' * (i % 2)}" for i, n in enumerate(random.integers(400, size=200))
            ],
            "thread": random.integers(100, size=200),
            "label": random.integers(2, size=200),
            "kind": ["new"] * 30 + [None] * 170,
            "priority": [0.5] * 30 + [None] * 170,
        }
    )
    source = Source(group=group, test_fraction=0)
    dealt = cross_fit_splits(load_questions(table, group=group), source, n_folds)
    assert dealt.items["split"].to_list() == ["train"] * 200
    certifying = out_of_fold_items(dealt, None).items
    assert len(certifying) > 90
    assert certifying["item"].cast(int).min() >= 30
    for key in [pl.col("text").str.strip_chars("!"), *filter(None, [group])]:
        folds = dealt.items.select("item", n=pl.n_unique(FOLD).over(key))
        assert (folds.join(certifying, "item")["n"] == 1).all()
    parts = [out_of_fold_items(dealt, [k, n_folds]).n_items for k in range(n_folds)]
    assert sum(parts) == len(certifying)


def test_published_and_latest_test_items_stay_out_of_the_folds(votes):
    labels = load_questions(votes.with_columns(thread=pl.col("item").cast(int) // 2))
    for group in (None, "thread"):
        dealt = cross_fit_splits(labels, Source(test_fraction=0, group=group), 4)
        assert dict(dealt.items["split"].value_counts().rows()) == {"train": 134, "test": 37}
    by_day = cross_fit_splits(simulate(n_items=300).questions, Source(time="day"), 4)
    train, test = (by_day.select_split(split).items["day"] for split in ("train", "test"))
    assert train.max() < test.min()
    assert out_of_fold_items(by_day, None).items["day"].max() == train.max()


def test_a_gold_items_group_follows_it_into_a_published_test_split(votes, tmp_path):
    item = pl.col("item").cast(int)
    votes.filter(split="train").select("item", "label")[:1].write_csv(gold := tmp_path / "gold.csv")
    thread = pl.read_csv(gold)["item"][0] // 4
    labels = load_questions(votes.with_columns(thread=item // 4), gold=str(gold))
    dealt = cross_fit_splits(labels, Source(test_fraction=0, group="thread"), 4).items
    assert dealt.filter(item // 4 == thread)["split"].to_list() == ["test"] * 3
    assert 37 < (dealt["split"] == "test").sum() <= 41


def test_a_language_models_rows_train_and_never_judge(votes, tmp_path):
    people = votes.select("item", "rater", "text", "label").filter(pl.col("item").cast(int) < 100)
    known = pl.col("item").is_in(people["item"].implode())
    simulated = votes.unique("item", keep="first").select(
        "item",
        "text",
        rater=pl.lit("model"),
        label=1,
        kind=pl.when(known).then(pl.lit("again")).otherwise(pl.lit("new")),
    )
    (folder := tmp_path / "mixed").mkdir()
    people.write_csv(folder / "labels.csv")
    simulated.write_csv(folder / "llm.csv")
    dealt = cross_fit_splits(load_questions(folder), Source(test_fraction=0), 4)
    assert dealt.select_split("train").n_votes == len(people) + len(simulated)
    judges, alone = out_of_fold_items(dealt, None).first, load_questions(people).first
    assert judges.items["item"].equals(alone.items["item"])
    np.testing.assert_array_equal(judges.class_counts(), alone.class_counts())


def test_frozen_folds_are_scikit_learns_cross_validation(votes, monkeypatch):
    monkeypatch.setattr(frozen, "_STRENGTHS", np.array([0.3]))
    torch.manual_seed(0)
    model = Baseline(encoder="scratch", frozen=True)
    data = RaterDataModule.from_frame(votes, ALL, cross_fit=4, sentences=False)
    data.attach(model, training=True)
    data.cache_features()
    train = data.batches("train")
    frozen.solve(model, train, data.batches("val"), cross_fit=True)
    features = model.scaler(torch.from_numpy(train.features)).numpy()
    labels = train.split.targets[""]
    folds = train.split.items[FOLD].to_numpy()
    expected = np.zeros(len(labels))
    mean = 0
    for fold in range(4):
        kept = folds != fold
        reference = LogisticRegression(C=1 / (0.3 * kept.sum()), tol=1e-8)
        logits = reference.fit(features[kept], labels[kept]).decision_function(features)
        expected[~kept] = logits[~kept]
        mean += logits / 4
    assert np.abs(expected - mean).max() > 0.3  # or the two could not be told apart
    np.testing.assert_allclose(model.out_of_fold[:, 0], expected, atol=0.05)
    shipped = model.head_logits(torch.from_numpy(train.features)).detach()
    np.testing.assert_allclose(shipped[:, 0], mean, atol=0.05)


def test_a_fold_does_not_learn_from_its_own_labels_and_the_folds_are_averaged(votes, tmp_path):
    def trained(labels, fold, name):
        settings = {"data.cross_fit": 2, "data.fold": [fold, 2], "trainer.max_steps": 4}
        return fit(labels, "majority", encoder="scratch", out=tmp_path / name, settings=settings)

    runs = [trained(votes, fold, str(fold)) for fold in range(2)]
    first = Predictions.load(runs[0].predictions("val"))
    # Moving labels among the fold's items keeps the share of positives, at which the head starts.
    held = votes.filter(pl.col("item").is_in(first.table["item"].implode()))
    moved = pl.concat(
        [votes.join(held, "item", "anti"), held.with_columns(pl.col("label").reverse())]
    )
    again = Predictions.load(trained(moved, 0, "moved").predictions("val"))
    assert (again.labels != first.labels).sum() > 10
    np.testing.assert_array_equal(again.scores, first.scores)

    average_folds(runs, mean := RunFolder(tmp_path / "mean"))
    a, b, averaged = (read_checkpoint(run.best)["state_dict"] for run in (*runs, mean))
    assert not torch.equal(a["head.weight"], b["head.weight"])
    torch.testing.assert_close(averaged, {name: (a[name] + b[name]) / 2 for name in a})
    assert Predictions.load(mean.predictions("val")).table["item"].n_unique() == 134


def test_out_of_fold_scores_move_as_the_models_own_do_and_are_never_replaced():
    random = np.random.default_rng(0)
    scores = random.uniform(0.05, 0.95, 2000)
    table = pl.DataFrame({"item": range(2000), "score": scores, "truncated": np.arange(2000) < 5})
    stored = Predictions(table.with_columns(text=pl.col("item").cast(str)), {"out_of_fold": True})
    memorised = logit(scores) + random.normal(size=2000)
    asked = []

    def model(shift_if_whole, shrink=0):
        def predict(items, truncate):
            rows = items["text"].cast(int).to_numpy()
            asked.append(len(rows))
            logits = (
                memorised[rows] + shift_if_whole * (not truncate) - shrink * logit(scores[rows])
            )
            return pl.DataFrame({"score": expit(logits)})

        return predict

    whole = rescored(stored, model(1.0))
    np.testing.assert_allclose(logit(whole.scores) - logit(scores), np.arange(2000) < 5, atol=1e-9)
    rounded = rescored(stored, model(0, shrink=0.2), model(0))
    np.testing.assert_allclose(logit(rounded.scores), 0.8 * logit(scores), atol=0.1)
    assert max(asked) <= 300
