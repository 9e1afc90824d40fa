"""What a model has seen: which texts are the same, and every stored form of a history."""

import hashlib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from marginal_abuse import UserError
from marginal_abuse.data import Source, assign_splits, load_questions
from marginal_abuse.data.history import TEST, TRAIN, UNKNOWN, VAL, History, require_history
from marginal_abuse.data.same_text import exact_text, near_text
from marginal_abuse.runs import RunFolder

ITEMS = pl.DataFrame(
    {
        "item": ["a", "b", "c"],
        "text": ["You fool!", "Have a nice day", "😀😀"],
        "parent": ["Hello", "Goodbye", ""],
        "thread": ["x", "y", None],
        "split": ["train", "val", "test"],
    }
)
STOPPED = ITEMS.with_columns(pl.col("text") + ".", item="new " + pl.col("item")).drop("split")
EACH = [TRAIN, VAL, TEST]


def old_hashes(*keys):
    """Hashes as version 0.1 made them."""
    digests = (hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<i8")


OLD_TEXTS = {row[-1]: old_hashes(row[1].lower()) for row in ITEMS.rows()}


@pytest.mark.parametrize(
    "copies",
    [
        ["you fool", "You  fool.", "@someone you, fool! https://t.co/x", "ｙｏｕ\u200b fool"],
        ["你这个笨蛋", "你这个，笨蛋。"],
        ["तुम मूर्ख हो", "तुम मूर्ख हो।"],
        ["straße", "STRASSE"],
        ["iyi", "İYİ"],
        ["❤", "❤\ufe0f.", " ❤ !"],
    ],
)
def test_near_copies_survive_trivial_edits(copies):
    assert near_text(pl.Series(copies)).n_unique() == 1
    assert exact_text(pl.Series(copies)).n_unique() > 1


def test_a_history_knows_a_disguised_copy():
    texts = ["уоu fооl", "y0u f001", "ʏᴏᴜ ꜰᴏᴏʟ", "y.o.u f o o l", "h4v3 4 n1c3 d4y", "you food"]
    found = History.of(ITEMS).split_of(pl.DataFrame({"item": texts, "text": texts}))
    assert found.tolist() == [TRAIN] * 4 + [VAL, UNKNOWN]


def test_texts_without_words_stay_apart():
    texts = pl.Series(["😀", "😡", "😀😀", "!!!", "???", "...", "@one", "@two", "कि", "की"])
    assert near_text(texts).n_unique() == len(texts)
    assert near_text(pl.Series(["", " ", None])).is_null().all()


def test_items_are_known_by_id_text_and_group(tmp_path):
    History.of(ITEMS, group="thread").save(tmp_path / "history")
    history = History.load(tmp_path / "history")
    assert list(history.split_of(STOPPED)) == EACH
    assert list(history.used(STOPPED)) == [True, True, False]
    assert list(history.held_out(STOPPED)) == [False, True, True]
    rewritten = ITEMS.with_columns(text="Something else " + pl.col("item"))
    assert list(history.split_of(rewritten)) == [UNKNOWN] * 3
    assert list(history.split_of_group(rewritten, None)) == EACH
    assert list(history.split_of_group(STOPPED, "thread")) == [TRAIN, VAL, UNKNOWN]


def test_an_item_keeps_its_own_split_though_its_text_was_trained_on():
    items = ITEMS.with_columns(text=pl.lit("the same"))
    history = History.of(items)
    assert list(history.split_of(items)) == EACH
    assert history.used(items).all()


def test_a_reply_is_another_item_after_another_context():
    elsewhere = STOPPED.with_columns(parent=pl.lit("Other words"))
    with_context, without = History.of(ITEMS, ["parent"]), History.of(ITEMS)
    assert list(with_context.split_of(STOPPED, ["parent"])) == EACH
    assert list(with_context.split_of(elsewhere, ["parent"])) == [UNKNOWN] * 3
    assert list(with_context.held_out(elsewhere, ["parent"])) == [False, True, True]
    assert list(with_context.split_of(STOPPED)) == EACH
    assert list(without.split_of(elsewhere, ["parent"])) == EACH


def test_a_full_stop_hides_nothing_from_an_old_bundle_or_checkpoint(tmp_path, caplog):
    safetensors.numpy.save_file(OLD_TEXTS, tmp_path / "history")
    replies = {split: hashes ^ 1 for split, hashes in OLD_TEXTS.items()}
    for history in (
        History.load(tmp_path / "history"),
        History.of_record({"texts": OLD_TEXTS}),
        History.of_record({"texts": replies}),
    ):
        assert list(history.split_of(STOPPED)) == EACH
        assert list(history.held_out(STOPPED)) == [False, True, True]
    require_history(history, "old")
    assert "old holds a history from version 0.1" in caplog.text

    by_id = {row[-1]: old_hashes(f"{row[0]}\0{row[1]}") for row in ITEMS.rows()}
    earliest = History.of_record({"items": by_id})
    assert not earliest.knows_texts
    assert list(earliest.split_of(STOPPED.with_columns(ITEMS["item"]))) == EACH


def test_the_stored_bundle_gives_a_history():
    file = Path(__file__).parents[1] / "compatibility/v3/bundle/history.safetensors"
    assert History.load(file).knows_texts


def test_an_old_run_is_known_by_its_used_texts(tmp_path):
    assert History.of_run(RunFolder(tmp_path)) is None
    keys = [OLD_TEXTS[split].tobytes() for split in ("train", "val")]
    pl.DataFrame({"key": keys}).write_parquet(tmp_path / "used.parquet")
    assert list(History.of_run(RunFolder(tmp_path)).used(STOPPED)) == [True, True, False]


def test_an_old_run_is_known_by_its_label_file(tmp_path):
    votes = pl.DataFrame({"item": range(40)}).with_columns(
        text=pl.format("text {}", "item"), rater=pl.lit("r"), label=pl.col("item") % 2
    )
    votes.write_csv(path := tmp_path / "labels.csv")
    (tmp_path / "config.yaml").write_text(f"data:\n  source:\n    path: {path}\n")
    labels = assign_splits(load_questions(path), Source(str(path)))
    history = History.of_run(RunFolder(tmp_path), {"fingerprint": labels.fingerprint})
    edited = labels.items.with_columns(pl.col("text") + ".")
    assert list(history.used(edited)) == list(edited["split"] != "test")
    assert not history.exact_only  # it has the texts themselves, and needs no warning


def test_no_history_stops_unless_the_items_are_unseen():
    with pytest.raises(UserError, match=r"bundle does not record .* run folder .* --unseen"):
        require_history(None, "bundle")
    assert not require_history(None, "bundle", unseen=True).used(ITEMS).any()
    assert require_history(History.of(ITEMS), "run", unseen=True).used(ITEMS).any()


def test_a_damaged_history_is_named(tmp_path):
    (tmp_path / "history.safetensors").write_text("no")
    with pytest.raises(UserError, match="Cannot read the history"):
        History.of_run(RunFolder(tmp_path))
