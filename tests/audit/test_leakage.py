import polars as pl
import pytest

from marginal_abuse.audit import audit
from marginal_abuse.audit.items import find_leaks
from marginal_abuse.data import Source, assign_splits, load
from marginal_abuse.data.same_text import exact_text

PAIR = {"split": "test", "earlier": "train"}


@pytest.mark.parametrize(
    ("train", "test", "n_exact", "n_leaked"),
    [
        ("go away", "go away", 1, 1),
        ("Go  away ", "go away", 1, 1),
        ("@ann Go away!! https://t.co/x", "<user> go  away 😡 <url>", 0, 1),
        ("ｇｏ away", "go away", 0, 1),
        ("go away", "go away now", 0, 0),
        ("走开", "你好", 0, 0),
        ("कम", "काम", 0, 0),
        ("☺️", "☹️", 0, 0),
        ("@ann", "@bo", 0, 0),
        ("😡", "😡", 1, 1),
        ("", " ", 0, 0),
        (None, None, 0, 0),
    ],
)
def test_what_counts_as_the_same_text(train, test, n_exact, n_leaked):
    texts = pl.Series([train, test], dtype=pl.String)
    leaks, also_in = find_leaks(pl.DataFrame({"split": ["train", "test"], "text": texts}))
    assert leaks == [PAIR | {"n_items": 1, "n_exact": n_exact, "n_leaked": n_leaked}]
    assert also_in.to_list() == [None, "train" if n_leaked else None]


def test_the_public_sets_leak_as_known(real_data):
    tweets, turns = (find_leaks(load(name).items)[0][1] for name in ("md_agreement", "convabuse"))
    assert tweets == PAIR | {"n_items": 3057, "n_exact": 0, "n_leaked": 16}
    assert (turns["split"], turns["n_items"], turns["n_exact"]) == ("test", 840, 278)


def test_a_copy_has_the_same_context_and_copies_of_either_part_are_counted():
    rows = [
        ("train", "Nice cat", "you too"),
        ("train", None, "hello"),
        ("test", "Nice cat", "you too"),
        ("test", "nice cat!", "You too."),
        ("test", "", "hello"),
        ("test", "I hope you lose", "you too"),
        ("test", "Nice cat", "thanks"),
        ("test", "Nice", "cat you too"),
    ]
    items = pl.DataFrame(rows, ["split", "post", "text"], orient="row")
    leaks, also_in = find_leaks(items, ["post"])
    counts = {"n_items": 6, "n_exact": 2, "n_leaked": 3, "n_same_text": 4, "n_same_context": 3}
    assert leaks == [PAIR | counts]
    assert also_in.is_not_null().arg_true().to_list() == [2, 3, 4]


def test_a_named_set_is_checked_on_the_split_that_training_uses(real_data):
    leak = audit("convabuse_full", (), label="sexist").summary["leaks"][1]
    items = assign_splits(load("convabuse_full", label="sexist"), Source("convabuse_full")).items
    train, test = (exact_text(items.filter(split=split)["text"]) for split in ("train", "test"))
    assert (leak["n_items"], leak["n_exact"]) == (len(test), test.is_in(train.implode()).sum())
