"""What a checkpoint remembers of its data, so that later evaluation stays honest."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from marginal_abuse.data import Questions, Source
from marginal_abuse.data.annotations import SPLITS
from marginal_abuse.data.columns import named_column
from marginal_abuse.data.labels import label_key
from marginal_abuse.data.marks import NEW
from marginal_abuse.data.placing import marked, settled
from marginal_abuse.data.splits import split_units, with_unique_ids
from marginal_abuse.evaluation.history import UNKNOWN, History, Keys, first_split
from marginal_abuse.training.split import Split

logger = logging.getLogger(__name__)

Record = dict[str, Any]


def remember(
    questions: Questions, training: Split, earlier: Sequence[Record] = (), group: str | None = None
) -> Record:
    """The data's fingerprint and sizes, and hashes (no texts) of the items in each split.

    What the `earlier` models met counts too, since this one learns from them.
    """
    hashes = _item_hashes(questions, questions.items["item"])
    split = questions.items["split"].to_numpy()
    items = {name: hashes[split == name] for name in SPLITS}
    kin = np.stack([_kin_hashes(questions.items, column) for column in {None, group}])
    kins = {name: np.unique(kin[:, split == name]) for name in SPLITS}
    tables = {name: questions.items.filter(split == name) for name in SPLITS}
    history = History.of_items(tables, training.context)
    if training.taught is not None:  # it holds unlabelled texts as well
        history |= History.of_items(tables | {"train": training.items}, training.context)
    for record in earlier:
        items["train"] = np.union1d(items["train"], _stored(record, "items")["train"])
        history |= history_of(record)
        kins = {name: np.union1d(kins[name], own) for name, own in _stored(record, "kin").items()}
    return {
        "fingerprint": questions.fingerprint,
        "simulated": questions.first.report.simulated,
        "items": {name: torch.from_numpy(own) for name, own in items.items()},
        "kin": {name: torch.from_numpy(own) for name, own in kins.items()},
        **texts_record(history),
        "sides": label_sides(questions),
        "inherited": bool(earlier),
        "training": {
            name: getattr(training.questions, name) for name in ("n_items", "n_votes", "n_raters")
        },
    }


def label_sides(questions: Questions) -> dict[str, dict[str, str]]:
    """For each yes/no question, the answer that each label was read as."""
    return {
        name: {label_key(label): side for label, side in votes.report.mapping.items()}
        for name, votes in questions.votes.items()
        if votes.is_binary
    }


def texts_record(history: History | None) -> Record:
    keys = history.keys if history else dict.fromkeys(SPLITS, np.zeros(0, dtype=np.int64))
    return {"texts": {name: torch.from_numpy(own.copy()) for name, own in keys.items()}}


def history_of(record: Record) -> History:
    return History(_stored(record, "texts"))


def _stored(record: Record, kind: str) -> dict[str, Keys]:
    """Each split's hashes of `items`, `texts` or `kin`. A bundle or older checkpoint lacks some."""
    if kind not in record:
        return dict.fromkeys(SPLITS, np.zeros(0, dtype=np.int64))
    return {name: keys.numpy() for name, keys in record[kind].items()}


def inherit_splits(
    questions: Questions, earlier: Sequence[Record], source: Source, drawn: bool
) -> Questions:
    """Move items so that no item which an earlier model learnt from is used to judge the next.

    If the splits were `drawn` by chance, every known item goes back to its earlier split, with the
    new items of its text or group. So does one that is known only by its id or its group. Splits
    that the user chose change no more than they must.
    """
    items = questions.items
    was = np.minimum.reduce([_remembered(questions, record) for record in earlier])
    now = items["split"].replace_strict(SPLITS, range(len(SPLITS))).to_numpy()
    if drawn:
        was = np.where(was == UNKNOWN, _splits_of_kin(items, earlier, source.group), was)
        units = split_units(items, source)
        first = np.full(len(items), UNKNOWN)
        np.minimum.at(first, units, was)
        was = first[units]
    splits = np.where(drawn & (was != UNKNOWN), was, np.minimum(now, was))
    if not (moved := int(np.sum(splits != now))):
        return questions
    if drawn:
        sizes = ", ".join(f"{np.sum(splits == k):,} {name}" for k, name in enumerate(SPLITS))
        logger.info(f"Items that the earlier model knew keep their split, which gives {sizes}.")
    else:
        logger.warning(
            f"{moved:,} validation or test items trained the earlier model or chose its "
            "checkpoint, so they cannot judge this one. They go back to their earlier split."
        )
    items = with_unique_ids(items).with_columns(split=pl.Series(SPLITS).gather(splits))
    if (tied := marked(items) & (splits != now)).any():  # `suggest` chose their side
        logger.warning(
            f"{tied.sum():,} suggested items are left out, because the earlier model met their "
            "text or their group in another split."
        )
    return settled(questions.select_items(~tied).with_items(items.filter(~tied)))


def select_remembered(questions: Questions, split: str, record: Record) -> Questions:
    """One split of changed data: all but the items that training had in its other splits.

    Drawing the splits again would move training items into the test split, and would use only a
    part of a file that is meant for evaluation as a whole.
    """
    was = _remembered(questions, record)
    known = was == SPLITS.index(split)
    keep = (known | (was == UNKNOWN)) & ~marked(questions.items, NEW)  # those are no fair sample
    if split == "val" and known.any():
        keep = known  # new items go to the test split alone, so the two never overlap
    logger.warning(
        "These are not the labels that the model was trained with. Evaluating %s items, and "
        "leaving out %s that were not in the %s split when it was trained.",
        f"{keep.sum():,}",
        f"{(~keep).sum():,}",
        split,
    )
    selected = questions.select_items(keep)
    return selected.with_items(selected.items.with_columns(split=pl.lit(split)))


def warn_of_change(questions: Questions, record: Record) -> None:
    seen = np.sum(_remembered(questions, record) == SPLITS.index("train"))
    logger.warning(
        "These are not the labels that the model was trained with. It trained on %s of the %s "
        "items to evaluate.",
        f"{seen:,}",
        f"{questions.n_items:,}",
    )


def _remembered(questions: Questions, record: Record) -> NDArray[np.int64]:
    """The position in `SPLITS` where the model met each item or, failing that, its text.

    Ids that restart in each split may gain or lose its name.
    """
    ids, split = questions.items["item"], questions.items["split"].fill_null("")
    forms = ids, split + "/" + ids, ids.str.replace(f"^({'|'.join(SPLITS)})/", "")
    hashes = np.stack([_item_hashes(questions, form) for form in forms])
    by_id = first_split(hashes, _stored(record, "items"))
    by_text = history_of(record).splits_of(questions.items, questions.first.context)
    return np.where(by_id == UNKNOWN, by_text, by_id)


def _item_hashes(questions: Questions, ids: pl.Series) -> NDArray[np.int64]:
    inputs = zip(ids, Split.of(questions).inputs(), strict=True)
    return _hashes([item, *parts] for item, parts in inputs)


def _splits_of_kin(
    items: pl.DataFrame, earlier: Sequence[Record], group: str | None
) -> NDArray[np.int64]:
    """Where the earlier models met each item's group or, without groups, its id.

    The text may have been edited since. If a new export has only reused the id or the group's name,
    no harm is done: the item takes one random split in place of another.
    """
    hashes = _kin_hashes(items, group)[None]
    found = np.minimum.reduce([first_split(hashes, _stored(record, "kin")) for record in earlier])
    return found if group else np.where(marked(items), UNKNOWN, found)  # those are surely new


def _kin_hashes(items: pl.DataFrame, group: str | None) -> NDArray[np.int64]:
    """A hash of each item's group, or of its id if it has none."""
    names = "item " + items["item"]
    if group:
        groups = items[named_column(items.columns, "group", group)].cast(pl.String)
        names = ("group " + groups).fill_null(names)
    return _hashes([name] for name in names)


def _hashes(rows: Iterable[Sequence[str]]) -> NDArray[np.int64]:
    digests = b"".join(
        hashlib.blake2b("\0".join(row).encode(), digest_size=8).digest() for row in rows
    )
    return np.frombuffer(digests, dtype="<i8").copy()
