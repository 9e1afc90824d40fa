"""Folds, and items that are held out because experts labelled them."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.data import Source, assign_splits, load, simulate
from marginal_abuse.data.splits import unit_names

VOTES = simulate(n_items=120, n_raters=5, prevalence=0.3).annotations
FRAME = VOTES.items.select("item", "text", thread=pl.int_range(120) // 4)[
    VOTES.item_index
].with_columns(rater=VOTES.rater_index, label=VOTES.label_index)
THREADS = load(FRAME, group="thread")


def splits(frame, fold=None, **fields):
    return assign_splits(load(frame, **fields), Source(**fields), fold).items


@given(st.integers(2, 6), st.integers(0, 99))
def test_folds_test_each_item_once_in_whole_groups_whatever_its_labels(n_folds, seed):
    fields, tested = {"group": "thread", "split_seed": seed}, []
    for fold in range(n_folds):
        items = assign_splits(THREADS, Source(**fields), (fold, n_folds)).items
        assert items.select("thread", "split").n_unique() == 30
        assert set(items["split"]) == {"train", "val", "test"}
        tested.append(items.filter(split="test")["item"])
    assert sorted(pl.concat(tested)) == sorted(VOTES.items["item"])
    assert max(map(len, tested)) - min(map(len, tested)) <= 8
    inside = pl.col("item").is_in(tested[-1].implode())
    flipped = FRAME.with_columns(label=pl.col("label").xor(inside.cast(pl.Int32))).reverse()
    assert splits(flipped, (n_folds - 1, n_folds), **fields).equals(items)


def test_units_join_groups_and_equal_texts():
    items = pl.DataFrame(
        {"item": [*"abcde"], "text": ["x", "y", " Y", "z", "w"], "thread": [*"11223"]}
    )
    assert unit_names(items, Source()).to_list() == [*"abbde"]
    assert unit_names(items, Source(group="thread")).to_list() == [*"aaaae"]


def test_one_much_repeated_text_is_pointed_out(cli, tmp_path):
    early = pl.col("thread") < 9
    FRAME.with_columns(text=pl.when(early).then(pl.lit("[deleted]")).otherwise("text")).write_csv(
        path := tmp_path / "labels.csv"
    )
    result = cli("fit", "--data.source.path", path, "--model.encoder=/absent")
    assert "36 of 120 items share the text '[deleted]'" in result.err


@pytest.mark.parametrize("fold", [None, (0, 3), (1, 3)])
def test_gold_items_and_their_groups_are_tested(tmp_path, fold):
    chosen = VOTES.items["item"][[0, 50, 99]]
    pl.DataFrame({"item": chosen, "label": [1, 0, 1]}).write_csv(gold := tmp_path / "gold.csv")
    items = splits(FRAME.with_columns(gold=pl.lit("x")), fold, group="thread", gold=gold)
    assert dict(items.drop_nulls("gold")["item", "gold"].rows()) == dict(
        zip(chosen, [1, 0, 1], strict=True)
    )
    assert set(items.filter(pl.col("thread").is_in(["0", "12", "24"]))["split"]) == {"test"}
    assert set(items["split"]) == {"train", "val", "test"}
    assert set(items["gold_original"]) == {"x"}


def test_gold_for_every_item_leaves_the_usual_splits(tmp_path):
    VOTES.items.select("item", label=1).write_csv(gold := tmp_path / "gold.csv")
    assert splits(FRAME, gold=gold).drop("gold").equals(splits(FRAME))
