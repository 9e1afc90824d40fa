"""The simulator, splits, rater filters and subsamples."""

import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import Source, assign_splits, filter_raters, load, simulate, subsample
from marginal_abuse.data.splits import time_ranks
from marginal_abuse.errors import UserError

CROWD = simulate(n_items=400, n_raters=6, votes_per_item=6).annotations


def votes(annotations):
    return pl.from_pandas(annotations.to_crowdkit())


def test_simulated_votes_follow_the_stated_quality():
    crowd = simulate(n_items=30_000, n_raters=12, n_spammers=2, skew=0.3)
    found = crowd.annotations
    truth = crowd.truth[found.item_index]
    for value, column in ((1, "sensitivity"), (0, "specificity")):
        raters, right = (
            found.rater_index[truth == value],
            found.label_index[truth == value] == value,
        )
        measured = np.bincount(raters, right) / np.bincount(raters)
        assert measured == pytest.approx(crowd.raters[column].to_numpy(), abs=0.035)
    assert found.report.simulated
    assert not votes(found).select("task", "worker").is_duplicated().any()


@pytest.mark.parametrize("seed", range(4))
def test_row_order_and_rater_names_change_nothing(seed):
    table = votes(CROWD)
    names = dict(
        zip(
            CROWD.raters,
            np.random.default_rng(seed).permutation(list("abcdef")).tolist(),
            strict=True,
        )
    )
    other = table.with_columns(pl.col("worker").replace(names)).sample(
        fraction=1, shuffle=True, seed=seed
    )
    for step in (
        lambda crowd: assign_splits(crowd, Source()),
        lambda crowd: filter_raters(crowd, top_k=3),  # all six tie
        lambda crowd: subsample(crowd, 0.5, votes_per_item=2),
    ):
        one, two = step(load(table)), step(load(other))
        assert one.items.equals(two.items)
        assert (one.class_counts() == two.class_counts()).all()


def test_splits_are_stratified_and_keep_texts_groups_and_times():
    split = assign_splits(CROWD, Source(draw="stratified"))
    for name, share in (("train", 0.7), ("val", 0.15), ("test", 0.15)):
        positives = (split.select_split(name).positive_share() >= 0.5).sum()
        assert positives == pytest.approx(share * (CROWD.positive_share() >= 0.5).sum(), abs=1.5)
    twins = CROWD.with_items(CROWD.items.with_columns(text=pl.col("item").str.tail(2)))
    for crowd, column, source in (
        (twins, "text", Source()),
        (CROWD, "topic", Source(group="topic")),
    ):
        items = assign_splits(crowd, source).items
        assert items.n_unique([column, "split"]) == items.n_unique(column)
        assert items.n_unique("split") == 3
    timed = assign_splits(CROWD, Source(time="day"))
    train, val, test = (timed.select_split(name).items["day"] for name in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()


@pytest.mark.parametrize(
    ("settings", "fold", "released"),
    [
        ({}, None, "3ea16772563d"),
        ({"group": "group"}, None, "d675a93e935c"),
        ({"time": "day"}, None, "e82af83e7a30"),
        ({"time": "day", "group": "topic"}, None, "b80e4c5491a5"),
        ({}, (1, 4), "3516c26c7fe5"),
    ],
)
def test_the_draws_are_those_that_stored_runs_were_made_with(settings, fold, released):
    questions = simulate(300, questions=3, context=1).questions
    assert questions.fingerprint.startswith("c042ead69275")
    assert subsample(questions.first, 0.5, 2).fingerprint.startswith("3b39d58e0a79")
    for source in (Source(draw="stratified", **settings), Source("simulated", **settings)):
        assert assign_splits(questions, source, fold).fingerprint.startswith(released)


def test_a_missing_split_comes_out_of_train():
    own = pl.Series(["train"] * 300 + ["test"] * 100)
    items = assign_splits(CROWD.with_items(CROWD.items.with_columns(split=own)), Source()).items
    assert items.filter(split="test")["item"].equals(CROWD.items["item"][300:])
    assert len(items.filter(split="val")) == pytest.approx(45, abs=1)


def test_dates_are_read_or_called_ambiguous():
    assert time_ranks(pl.Series(["13/01/2024", "02/02/2024"])).tolist() == [1, 2]
    assert time_ranks(
        pl.Series(["2024-01-01T10:00:00Z", "2024-01-01T11:00:00+02:00"])
    ).tolist() == [2, 1]
    with pytest.raises(UserError, match="day or the month first"):
        time_ranks(pl.Series(["01/02/2024", "02/01/2024"]))


def test_subsamples_nest_and_nonsense_is_refused():
    small, large = (set(votes(subsample(CROWD, *size)).rows()) for size in ((0.25, 2), (0.5, 3)))
    assert (len(small), len(large)) == (200, 600)
    assert small < large
    for fraction in (0, 1.5, 1e-9, float("nan")):
        with pytest.raises(UserError, match="fraction"):
            subsample(CROWD, fraction)
    with pytest.raises(UserError, match="leaves no rater"):
        filter_raters(CROWD, min_votes=2000)


def test_a_split_that_a_repeated_text_unbalances_gets_a_warning(caplog):
    def warnings(n_copies):
        rows = [(f"text {k}", k < 200) for k in range(1000)] + [("again", True)] * n_copies
        table = pl.DataFrame(rows, ["text", "label"], orient="row").with_row_index("item")
        caplog.clear()
        votes = assign_splits(load(table.with_columns(rater=pl.lit("a"))), Source(split_seed=4))
        shares = [votes.select_split(name).majority().mean() for name in ("val", "test")]
        return [r.message for r in caplog.records if r.levelname == "WARNING"], shares

    assert warnings(0)[0] == []
    [message], shares = warnings(90)
    assert "up to 90 at a time" in message
    assert any(message.startswith(f"{share:.0%} of the ") for share in shares)


def test_training_has_every_class_however_rare():
    labels = ["threat", "spam", "spam", *["abuse"] * 27, *["fine"] * 50]
    rows = pl.DataFrame({"item": range(80), "rater": "a", "label": labels})
    votes = load(rows.with_columns(text=pl.format("text {}", "item")))
    for seed in range(20):
        training = assign_splits(votes, Source(split_seed=seed)).select_split("train")
        assert len(set(training.majority())) == 4
