"""The answers to `suggest` come back in many shapes, and must all be split alike."""

import json

import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import Source, assign_splits, load, load_questions, load_texts, storable
from marginal_abuse.data.splits import holds_gold_out
from marginal_abuse.errors import UserError
from marginal_abuse.tables import write_table

NEW, TEST = [f"n{k}" for k in range(12)], [f"t{k}" for k in range(6)]


def old_votes(n_items=80):
    rng = np.random.default_rng(0)
    rows = [
        (str(k), rater, str(rng.integers(2)), f"@someone wrote text {k}", f"topic {k % 20}")
        for k in range(n_items)
        for rater in ("ann", "bob", "cy")[: 1 + k % 3]
    ]
    return pl.DataFrame(rows, ["item", "rater", "label", "text", "topic"], orient="row")


def splits(data, fold=None, **fields):
    votes = assign_splits(load(data, **fields), Source.of(**fields), fold)
    return votes, dict(votes.items["item", "split"].rows())


OLD = old_votes()
BEFORE = splits(OLD)[1]
AGAIN = [item for item, split in BEFORE.items() if split == "train"][:20]
ASKED = pl.DataFrame(
    [(item, "new", 0.9, f"- a picked text {item}") for item in NEW]
    + [(item, "test", 0.5, f"a random text {item}") for item in TEST]
    + [(item, "again", 0.25, f"@someone wrote text {item}") for item in AGAIN],
    ["item", "kind", "priority", "text"],
    orient="row",
)
ANSWERS = pl.concat(ASKED.with_columns(rater=pl.lit(r), label=pl.lit("1")) for r in ("dee", "eve"))


def task(number, data, rows):
    def annotation(row):
        result = {"from_name": "label", "value": {"choices": [row["label"]]}}
        return {"completed_by": row["rater"], "result": [result]}

    return {"id": number, "data": data, "annotations": [*map(annotation, rows)]}


def as_folder(path):
    write_table(ANSWERS, path / "second.csv")  # with apostrophes before @ and -
    OLD.write_csv(path / "first.csv")
    return path, {}


def as_one_file_with_other_names(path):
    old = OLD.rename({"item": "post_no", "text": "words"})
    pl.concat([ANSWERS, old], how="diagonal").sample(fraction=1, shuffle=True, seed=0).write_csv(
        path / "all.csv"
    )
    return path / "all.csv", {"item": "post_no", "text": "words"}


def as_frame_without_priority(path):
    return pl.concat([OLD, ANSWERS.drop("priority")], how="diagonal"), {}


def beside_a_kind_of_ones_own(path):
    old = OLD.with_columns(kind=pl.Series(["new", "old"]).gather(OLD["item"].cast(int) % 2))
    return pl.concat([old, ANSWERS], how="diagonal"), {}


def as_label_studio(path):
    tasks = [
        task(int(item), rows["text", "topic"].row(0, named=True), rows.to_dicts())
        for (item,), rows in OLD.group_by("item")
    ] + [
        task(500 + k, data, ANSWERS.filter(item=data["item"]).to_dicts())
        for k, data in enumerate(ASKED.to_dicts())
    ]
    (path / "export.json").write_text(json.dumps(tasks))
    return path / "export.json", {}


def as_label_studio_csv(path):
    numbers = pl.col("item").rank("dense")  # a new project's ids start again
    answers = ANSWERS.rename({"rater": "annotator", "label": "sentiment"})
    answers = answers.with_columns(id=numbers, annotation_id=pl.row_index(), lead_time=2.5)
    answers.write_csv(path / "second.csv")
    OLD.write_csv(path / "first.csv")
    return path, {}


def after_one_column_a_rater(path):
    OLD.pivot("rater", values="label").write_csv(path / "first.csv")
    ANSWERS.write_csv(path / "second.csv")
    return path, {"raters": "ann,bob,cy"}


def with_texts_apart(path):
    OLD.drop("text", "topic").write_csv(path / "first.csv")
    OLD["item", "text", "topic"].unique().write_csv(path / "texts.csv")
    ANSWERS.write_csv(path / "second.csv")
    return path, {"texts": path / "texts.csv"}


def from_a_tool_that_keeps_only_the_text(path):
    OLD.write_csv(path / "first.csv")
    answers = ANSWERS.select("rater", "label", "text", id=pl.col("item").rank("dense") + 900)
    write_table(answers, path / "second.csv")
    write_table(ASKED, path / "asked.csv")
    return path, {"suggestions": path / "asked.csv"}


@pytest.mark.parametrize(
    "saved",
    [
        as_folder,
        as_one_file_with_other_names,
        as_frame_without_priority,
        beside_a_kind_of_ones_own,
        as_label_studio,
        as_label_studio_csv,
        after_one_column_a_rater,
        with_texts_apart,
        from_a_tool_that_keeps_only_the_text,
    ],
)
def test_answers_join_the_labels_and_move_no_earlier_item(saved, tmp_path):
    data, fields = saved(tmp_path)
    votes, after = splits(data, **fields)
    assert after == BEFORE | dict.fromkeys(NEW, "train") | dict.fromkeys(TEST, "test")
    assert votes.n_votes == len(OLD) + len(ANSWERS)
    items = {row["item"]: row for row in votes.items.to_dicts()}
    assert items[AGAIN[0]]["text"] == f"@someone wrote text {AGAIN[0]}"
    assert items[AGAIN[0]]["topic"] == f"topic {int(AGAIN[0]) % 20}"
    assert items["n0"]["text"] == "- a picked text n0"
    assert set(load_texts(data, **fields)["item"]) == set(after)


def test_a_tool_that_keeps_only_the_id(tmp_path):
    write_table(ASKED, tmp_path / "asked.jsonl")
    data = pl.concat([OLD, ANSWERS["item", "rater", "label"]], how="diagonal")
    votes, after = splits(data, suggestions=tmp_path / "asked.jsonl")
    assert [after[item] for item in (*NEW, *TEST)] == ["train"] * 12 + ["test"] * 6
    assert votes.n_votes == len(data)
    assert votes.items.filter(item="t0")["text"].item() == "a random text t0"
    OLD.write_csv(tmp_path / "other.csv")
    with pytest.raises(UserError, match=r"other\.csv.*lacks the column 'kind'"):
        load(data, suggestions=tmp_path / "other.csv")


def test_folds_never_judge_by_what_a_model_picked(tmp_path):
    data = pl.concat([OLD, ANSWERS], how="diagonal")
    stored = storable(data, tmp_path)  # as `compare` saves a frame
    for fold in range(3):
        earlier, before = splits(OLD, (fold, 3))
        votes = assign_splits(load(stored), stored, (fold, 3))
        after = dict(votes.items["item", "split"].rows())
        assert after == before | dict.fromkeys(NEW, "train") | dict.fromkeys(TEST, "test")
        counts, had = (
            dict(zip(v.items["item"], v.votes_per_item(), strict=True)) for v in (votes, earlier)
        )
        assert {before[item] for item in AGAIN} >= {"train", "test"}
        for item in AGAIN:
            assert counts[item] == had[item] + 2 * (before[item] == "train")


def test_own_splits_whose_ids_restart():
    parts = [
        old_votes(30).with_columns(pl.col("text") + f" in {name}", split=pl.lit(name))
        for name in ("train", "dev", "test")
    ]
    answers = ANSWERS.filter((pl.col("kind") != "again") | (pl.col("item") == AGAIN[0]))
    answers = answers.with_columns(pl.col("text").str.replace(r"(wrote.*)", "$1 in train"))
    votes = assign_splits(load(pl.concat([*parts, answers], how="diagonal")), Source())
    sizes = [votes.select_split(name) for name in ("train", "val", "test")]
    assert [part.n_items for part in sizes] == [30 + len(NEW), 30, 30 + len(TEST)]
    assert [part.n_votes - len(parts[0]) for part in sizes] == [2 * len(NEW) + 2, 0, 2 * len(TEST)]


def test_a_suggested_item_never_joins_a_group_on_the_other_side(caplog):
    before = splits(OLD, group="topic")[1]
    topic = {split: f"topic {int(item) % 20}" for item, split in before.items()}
    topics = {"n0": topic["test"], "n1": topic["train"], "t0": topic["train"], "t1": topic["test"]}
    answers = ANSWERS.with_columns(topic=pl.col("item").replace_strict(topics, default=None))
    after = splits(pl.concat([OLD, answers], how="diagonal"), group="topic")[1]
    assert [after.get(item) for item in topics] == [None, "train", None, "test"]
    assert after.items() >= before.items()


@pytest.mark.parametrize(
    "own",
    [
        {"kind": ["new", "old"]},
        {"kind": ["new", "new"]},
        {"kind": ["new", "reply"], "priority": ["1", "2"]},
        {"kind": ["new", "test"], "priority": ["high", "low"]},
    ],
)
def test_a_kind_of_ones_own_changes_nothing(own):
    parity = OLD["item"].cast(int) % 2
    votes, after = splits(OLD.with_columns(**{n: pl.Series(v)[parity] for n, v in own.items()}))
    assert after == BEFORE
    assert set(votes.items["kind"]) == set(own["kind"])


def test_marks_can_be_switched_off():
    data = OLD.with_columns(kind=pl.Series(["new", "test"])[OLD["item"].cast(int) % 2])
    assert splits(data, suggestions="none")[1] == BEFORE != splits(data)[1]


def test_a_raters_later_answer_replaces_their_first(tmp_path):
    first = OLD.filter(item="0")
    flipped = first.with_columns(label=pl.col("label").replace({"0": "1", "1": "0"}))
    OLD.write_csv(tmp_path / "first.csv")
    flipped.with_columns(kind=pl.lit("again"), priority=1).write_csv(tmp_path / "second.csv")
    votes = load(tmp_path)
    assert (votes.n_votes, votes.label_index[0]) == (len(OLD), int(flipped["label"][0]))
    anonymous = load(tmp_path, rater="none")
    assert anonymous.n_votes == len(OLD) + 1
    assert anonymous.items["later_raters"][0] == "all (2)"


def test_the_answers_alone_can_be_split(caplog):
    votes, after = splits(ANSWERS)
    assert {item for item in after if after[item] == "test"} == set(TEST)
    assert votes.select_split("val").n_items > 0


def test_further_votes_without_the_earlier_ones_are_pointed_out(caplog):
    votes = load(ANSWERS.filter(kind="again"))
    assert set(votes.items["suggested_as"]) == {"new"}
    assert "their earlier votes are not in these labels" in caplog.text


def test_a_list_that_suggests_nothing_marks_nothing(tmp_path, caplog):
    ASKED.with_columns(kind=pl.lit("other")).write_csv(tmp_path / "asked.csv")
    assert splits(OLD, suggestions=tmp_path / "asked.csv")[1] == BEFORE
    assert "None of the texts in" in caplog.text


def test_several_questions_with_context():
    def asking(table):
        return table.with_columns(post=pl.lit("=a post"), rude="label").rename({"label": "hate"})

    fields = {"label": ["hate", "rude"], "context": "post"}
    before = assign_splits(load_questions(asking(OLD), **fields), Source())
    held_out = before.items.filter(pl.col("split") != "train")["item"].implode()
    answers = asking(ANSWERS.remove(pl.col("item").is_in(held_out)))
    data = pl.concat([asking(OLD), answers.with_columns(post=pl.lit("'=a post"))], how="diagonal")
    after = assign_splits(load_questions(data, **fields), Source())
    assert set(after.items["item", "split"].rows()) > set(before.items["item", "split"].rows())
    assert (after.n_votes, set(after.items["post"])) == (2 * len(data), {"=a post"})


def test_gold_is_held_out_by_what_it_ties_up_and_not_by_its_own_share(tmp_path):
    pl.DataFrame({"item": range(12), "label": 1}).write_csv(tmp_path / "gold.csv")
    for group, held in ((None, True), ("topic", False)):  # 12 items, or their 48 of 80
        source = Source(group=group, gold=tmp_path / "gold.csv")
        questions = load_questions(OLD, group=group, gold=source.gold)
        assert holds_gold_out(questions, source) is held
        tested = assign_splits(questions, source).select_split("test")
        assert (tested.gold_items().sum() == 12) == held
