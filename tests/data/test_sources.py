"""Data configs, and frames that are saved for later."""

import polars as pl
import pytest

from marginal_abuse.data import (
    Source,
    assign_splits,
    load,
    load_questions,
    load_texts,
    simulate,
    storable,
    stream_texts,
)
from marginal_abuse.errors import UserError


def test_a_config_keeps_labels_as_typed_and_gives_way_to_a_default_value(tmp_path):
    (config := tmp_path / "data.yaml").write_text(
        "data:\n  source: {path: a.csv, positive: [no, 010], text: 'null', item: null,\n"
        "    split_seed: 7, val_fraction: 1e-1}\n"
    )
    expected = Source("a.csv", text="null", positive=["no", "010"], val_fraction=0.1, split_seed=7)
    assert Source.of(config) == expected
    assert Source.of(config, split_seed="0").split_seed == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: {}", "no `data.source`"),
        ("data: {source: {colour: red}}", "no setting 'colour'"),
        ("data: {source: {split_seed: many}}", "must be a number"),
        ("data: [", "Cannot read"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, cause):
    (config := tmp_path / "data.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        Source.of(config)


@pytest.mark.parametrize(
    "setting", ["positive", "negative", "skip", "grades", "options", "context"]
)
def test_an_empty_value_is_the_empty_list(setting):
    assert Source(**{setting: ""}) == Source(**{setting: []}) == Source()


def test_a_saved_frame_has_the_same_votes_and_splits(tmp_path):
    votes = simulate(n_items=90, n_raters=5).annotations
    frame = votes.items.select("item", "text", thread=pl.int_range(90) // 3)[votes.item_index]
    frame = frame.with_columns(
        who=votes.rater_index, verdict=pl.Series(["fine", "rude"]).gather(votes.label_index)
    )
    fields = {"rater": "who", "label": "verdict", "positive": "rude", "group": "thread"}
    saved = storable(frame.to_pandas(), tmp_path, **fields, split_seed=3)
    direct = assign_splits(load(frame, **fields), Source(**fields, split_seed=3))
    assert assign_splits(load(saved), saved).fingerprint == direct.fingerprint
    assert storable("labels.csv", tmp_path, text="body") == Source("labels.csv", text="body")


def test_a_saved_frame_keeps_its_gold_labels(tmp_path):
    frame = pl.DataFrame({"item": [*"abc"], "rater": [*"xxx"], "label": ["rude", "mean", "fine"]})
    gold = pl.DataFrame({"item": [*"ac"], "label": ["fine", "mean"]})
    saved = storable(frame, tmp_path, positive=["rude", "mean"], gold=gold)
    assert load(saved).items["gold"].to_list() == [0, None, 1]


def test_settings_that_are_not_given_are_none_and_split_as_their_defaults():
    assert Source().test_fraction is None
    assert Source.of(test_fraction="0.15").test_fraction == 0.15
    stored = Source(repeats="merge", val_fraction=0.15, test_fraction=0.15, split_seed=0)
    assert Source().with_defaults() == stored
    votes = simulate(200).annotations
    assert assign_splits(votes, Source()).fingerprint == assign_splits(votes, stored).fingerprint
    with pytest.raises(TypeError):
        Source("labels.csv", "csv")


def _answers(*labels, **columns):
    return [
        {"item": str(n), "rater": "r", "label": label, "text": f"text {n}", **columns}
        for n, label in enumerate(labels)
    ]


@pytest.mark.parametrize(
    ("labels", "positive", "expected"),
    [
        (["rude", "mean", "fine"], "rude,mean", [1, 1, 0]),
        (["rude", "mean", "fine"], "[rude, mean]", [1, 1, 0]),
        (["rude, but fair", "rude", "rude"], "Rude, but fair", [1, 0, 0]),
        (["rude, but fair", "mean", "fine"], 'mean,"rude, but fair"', [1, 1, 0]),
        (["spam|rude, but fair", "rude", "fine"], "rude, but fair", [1, 0, 0]),
        (["0", "1", "2"], "1,2", [0, 1, 1]),
        (["0", "1", "2"], "2,0", [1, 0, 1]),
        (["0", "0.5", "5"], "0,5", [0, 1, 0]),
        (["0", "1"], "1,0", [0, 1]),
    ],
)
def test_a_list_needs_no_brackets_and_a_label_with_a_comma_stays_whole(labels, positive, expected):
    assert load(_answers(*labels), positive=positive).label_index.tolist() == expected


def test_columns_are_listed_without_brackets_and_one_with_a_comma_stays_whole():
    rows = _answers("0", "1", **{"a": "1", "b": "0", "a, b or c?": "1", "c": "0"})
    assert list(load_questions(rows, label="a,b").votes) == ["a", "b"]
    assert load(rows, label="a, b or c?").label_index.tolist() == [1, 1]
    assert load(rows, context="a,b").context == ("a", "b")
    assert load(rows, context="a, b or c?").context == ("a, b or c?",)
    assert load(rows, item="item,a").items["item"].to_list() == ["0 | 1", "1 | 1"]
    assert load(rows, grades="1,0").classes == ("1", "0")
    for raters in ("b,c", "[b,c]", ["b", "c"]):
        assert load(rows, raters=raters).raters == ("b", "c")


def test_texts_borrow_only_the_column_names_that_they_have(tmp_path):
    def write(content):
        (path := tmp_path / "texts.csv").write_text(content)
        return path

    labels = Source(item="key", text="said", rater="who")
    for read in (load_texts, lambda *a, **k: pl.concat(stream_texts(*a, **k))):
        same = read(write("key,said,text\nk,good day,other words\n"), like=labels)
        assert same.select("item", "text").rows() == [("k", "good day")]
        assert read(write("id,said\nk,good day\n"), like=labels).rows() == [("k", "good day")]
        assert read(write("text\ngood day\n"), like=labels).rows() == [("1", "good day")]
