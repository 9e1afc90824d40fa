"""Labels are added, with or without `suggest`, and no old item changes its split."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import Source, assign_splits, load
from marginal_abuse.labelling import suggest
from marginal_abuse.tables import write_table


def votes(ids, seed=0):
    rng = np.random.default_rng(seed)
    words = ["".join(row) for row in rng.choice([*"abcdefghijklmnop"], (len(ids), 24))]
    labels = rng.integers(2, size=len(ids)).astype(str)
    table = pl.DataFrame({"item": map(str, ids), "rater": "ann", "label": labels, "text": words})
    return table.with_columns(text="@you " + pl.col("text"))


def splits(data, fold=None, **fields):
    items = assign_splits(load(data, **fields), Source(**fields), fold).items
    return dict(items["item", "split"].rows())


OLD, POOL = votes(range(200)), votes(range(200, 400), seed=1)


@pytest.mark.parametrize("fold", [None, (1, 3)])
@pytest.mark.parametrize("group", [None, "thread"])
def test_plain_new_labels_and_overturned_majorities_move_no_item(fold, group):
    flipped = OLD.with_columns(pl.col("label").replace({"0": "1", "1": "0"}))
    more = [POOL, *(flipped.with_columns(rater=pl.lit(name)) for name in ("bob", "cy"))]
    thread = pl.col("item").cast(int) // 3
    before = splits(OLD.with_columns(thread=thread), fold, group=group)
    after = splits(pl.concat([OLD, *more]).with_columns(thread=thread).reverse(), fold, group=group)
    assert after.items() > before.items()
    assert len(after) == 400
    assert 30 < [*after.values()].count("val") < 90


def test_a_text_that_new_groups_repeat_moves_no_old_group():
    before = splits(OLD.with_columns(thread="item"), group="thread")
    both = pl.concat([OLD, POOL.with_columns(OLD["text"])]).with_columns(thread="item")
    after = splits(both, group="thread")
    assert all(after.get(item, split) == split for item, split in before.items())
    assert all(item in after for item in before if before[item] == "test")
    kept = both.with_columns(split=pl.col("item").replace_strict(after, default=None)).drop_nulls()
    assert kept.n_unique(["text", "split"]) == 200


@pytest.mark.parametrize("seed", range(6))
def test_three_positives_are_enough_for_three_splits(seed):
    found = splits(OLD.with_columns(label=pl.row_index() < 3), split_seed=seed)
    assert {found[item] for item in "012"} == {"train", "val", "test"}


def test_the_stable_draw_never_changes():
    """Stored runs find their splits by drawing them again."""
    found = [splits(OLD), splits(OLD.with_columns(g="item"), group="g"), splits(OLD, (0, 3))]
    assert ["".join(one[str(k)][1] for k in range(24)) for one in found] == [
        "raerrerrreeeerrrraerrrrr",
        "raerrerrerrrrerrrarrrrar",
        "rarerrrrrrrrrrreraerrree",
    ]


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    """A folder with `labels/`, whose texts are called `comment`, and the tasks in next.json."""
    folder = tmp_path_factory.mktemp("round")
    (folder / "labels").mkdir()
    OLD.rename({"text": "comment"}).write_csv(folder / "labels/round1.csv")
    new = POOL[:120]["item", "text"]
    table = suggest(
        folder / "labels", new, n=120, test_share=0.08, encoder="scratch", out=folder / "next.json"
    ).table
    assert set(table["kind"]) == {"new", "again", "test"}
    return folder, table


@pytest.fixture
def listed(asked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(asked[0], tmp_path / "round"))
    return asked[1].with_columns(rater=pl.lit("zoe"), label=pl.lit("1"))


def test_tasks_hold_the_text_under_the_name_that_was_guessed(listed):
    tasks = json.loads(Path("next.json").read_bytes())
    assert [task["data"]["comment"] for task in tasks] == listed["text"].to_list()


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("pasted", [True, False])
def test_answers_that_lost_their_kind_land_where_they_were_meant_to(listed, pasted, has_record):
    expected = splits("labels")
    answers = listed["item", "rater", "label", "text"]
    write_table(answers, Path("answers.csv"))  # with an apostrophe before each @
    if pasted:
        with Path("labels/round1.csv").open("a") as file:
            file.write(Path("answers.csv").read_text().partition("\n")[2])
    else:
        shutil.move("answers.csv", "labels")
    if not has_record:
        Path("labels/.suggested").unlink()
    expected |= {i: "test" if k == "test" else "train" for i, k in listed["item", "kind"].rows()}
    assert splits("labels", text="comment") == expected
    if has_record or not pasted:
        assert set(load("labels").items["text"]) == {*OLD["text"], *listed["text"]}
    if has_record:
        picked = listed.filter(kind="new")["item"]
        for fold in (0, 1):
            assert set(map(splits("labels", (fold, 2)).get, picked)) == {"train"}
        items = assign_splits(load("labels"), Source()).items
        assert set(items.filter("came_later")["item"]) == set(listed["item"]) - set(OLD["item"])


@pytest.mark.parametrize("priority", ["5e-04", "0,5", "50%", None])
def test_a_list_of_one_kind_keeps_its_marks_whatever_became_of_its_priority(tmp_path, priority):
    OLD.write_csv(tmp_path / "first.csv")
    answers = POOL.with_columns(kind=pl.lit("new"), priority=pl.lit(priority))
    answers.drop([] if priority else "priority").write_csv(tmp_path / "second.csv")
    assert splits(tmp_path) == splits(OLD) | dict.fromkeys(POOL["item"], "train")


def test_picked_items_alone_set_no_threshold(cli, listed):
    listed.filter(pl.col("kind") != "again").with_columns(label=pl.row_index() % 2).write_csv(
        "a.csv"
    )
    command = ["fit", "a.csv", "--encoder=scratch", "--frozen", "--out=run"]
    result = cli(*command)
    assert (result.status, "Put the earlier labels" in result.err) == (2, True)
    assert cli(*command, "--draw=stratified").status == 0


def test_a_users_own_apostrophes_stay(tmp_path):
    quoted = OLD.with_columns(text="'" + pl.col("text"))
    quoted.write_csv(tmp_path / "first.csv")
    assert set(load(tmp_path / "first.csv").items["text"]) == set(quoted["text"])
    mixed = pl.concat([quoted[:5], OLD[5:]])
    mixed.write_csv(tmp_path / "first.csv")
    write_table(quoted[:5].with_columns(rater=pl.lit("zoe")), tmp_path / "second.csv")
    assert set(load(tmp_path).items["text"]) == set(mixed["text"])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "json"])
def test_a_list_is_overwritten_only_until_it_holds_an_answer(cli, listed, suffix):
    out = Path(f"next.{suffix}")
    command = ["suggest", "labels", "--n=5", "--encoder=scratch", "--out", out]
    blank = listed.drop("rater").with_columns(label=pl.lit(None, pl.String))
    if suffix != "json":
        write_table(blank, out)
    assert cli(*command).status == 0
    if suffix == "json":
        *tasks, last = json.loads(out.read_bytes())
        out.write_text(json.dumps([*tasks, last | {"annotations": [{"result": []}]}]))
    else:
        write_table(blank.with_columns(blank["label"].scatter(119, "1")), out)
    answered = out.read_bytes()
    result = cli(*command)
    assert (result.status, "is filled in" in result.err, out.read_bytes()) == (2, True, answered)


@pytest.mark.parametrize("column", ["checked", "label"])
def test_audit_keeps_a_list_of_items_that_was_filled_in(cli, listed, column):
    command = ["audit", "labels", "--methods=majority", "--out=audit"]
    assert cli(*command).status == cli(*command).status == 0
    sheet = Path("audit/items.csv")
    pl.read_csv(sheet).with_columns(pl.lit("yes").alias(column)).write_csv(sheet)
    answered = sheet.read_bytes()
    assert (cli(*command).status, sheet.read_bytes()) == (2, answered)


@pytest.mark.parametrize("ids", ["", "tool-"])
def test_further_votes_that_lost_their_group_move_no_item(tmp_path, ids):
    OLD.with_columns(thread=pl.col("item").cast(int) // 3).write_csv(tmp_path / "old.csv")
    before = splits(tmp_path, group="thread")
    again = OLD[:60].with_columns(item=ids + pl.col("item"), rater=pl.lit("bob"))
    pl.concat([again, POOL]).write_csv(tmp_path / "next.csv")
    assert splits(tmp_path, group="thread").items() >= before.items()
