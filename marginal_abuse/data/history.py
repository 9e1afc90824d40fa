"""Which items a model has seen, and in which split, so that none that shaped it may judge it.

A history holds hashes, and no text. They still let anyone confirm that a known text was in the
data, so a history stays in its run's folder and does not go into a bundle.

Throughout, `items` is a table like `Annotations.items`. `context` names its columns that a model
reads beside the text, and `group` its column of groups, if any. `same_text.py` says what exact and
near copies are. A checkpoint's data record is the dict in which it describes its training data.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors.numpy

from marginal_abuse.data.annotations import (
    SPLITS,
    Ints,
    Mask,
    Questions,
    joined_context,
    with_unique_ids,
)
from marginal_abuse.data.columns import named_column
from marginal_abuse.data.loading import load_questions
from marginal_abuse.data.same_text import exact_keys, hashed, near_keys, skeleton_keys
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import assign_splits
from marginal_abuse.data.suggested_rows import apply_holdout_rules
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.files import replacing
from marginal_abuse.migrations import (
    history_from_hash_sets,
    history_from_used_file,
    upgraded,
    version_of,
)
from marginal_abuse.runs import RunFolder

logger = logging.getLogger(__name__)

# Pairs of a kind of hash, as in `History.hashes`, and that hash of every item.
Lookup = list[tuple[str, Ints]]
TRAIN, VAL, TEST, UNKNOWN = range(4)  # where an item was seen

_KEYS: dict[str, Callable[..., pl.Series]] = {
    "exact": exact_keys,
    "near": near_keys,
    "skeleton": skeleton_keys,
}
_NO_HASHES = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class History:
    """The items that a model has seen, with those of the models that it learnt from.

    Attributes:
        hashes: By `<kind>/<split>`. The kinds are `item` (an id with its text and context),
            `group` (a group's name, or an id), `exact`, `near` and `skeleton` (a text with its
            context), and those three with `_reply` (a text that had a context, without it).
        exact_only: Whether some of it was stored by version 0.1, which hashed no near copies.
    """

    hashes: Mapping[str, Ints] = field(default_factory=dict)
    exact_only: bool = False

    @classmethod
    def of(
        cls, items: pl.DataFrame, context: Sequence[str] = (), group: str | None = None
    ) -> "History":
        """Return the history of items that have a `text`, a `split`, and perhaps an `item` id."""
        keys = []
        for kind, keys_of in _KEYS.items():
            keys.append((kind, _hashes(keys_of(items, context))))
            if context:  # a later model that reads no context can only ask about the bare text
                keys.append((f"{kind}_reply", _hashes(keys_of(items))))
        if "item" in items:
            keys.append(_id_keys(items, context)[0])
            keys += [("group", _group_keys(items, column)) for column in {None, group}]
        history = cls()
        for (kind, hashes), split in product(keys, SPLITS):
            history |= cls({f"{kind}/{split}": hashes[items["split"].eq_missing(split)]})
        return history

    def __or__(self, other: "History") -> "History":
        """Return the history of a model that has seen the items of both."""
        merged = dict(self.hashes)
        for name, hashes in other.hashes.items():
            merged[name] = np.union1d(merged.get(name, _NO_HASHES), hashes)
        return History(merged, self.exact_only or other.exact_only)

    @property
    def knows_texts(self) -> bool:
        """Whether it knows texts under any id. The earliest checkpoints, by themselves, do not."""
        return "exact/train" in self.hashes

    def split_of(self, items: pl.DataFrame, context: Sequence[str] = ()) -> Ints:
        """Return where each item was seen: `TRAIN`, `VAL`, `TEST` or `UNKNOWN`.

        An item is looked for under its id and text or, failing that, by its text alone.
        """
        by_id = _id_keys(items, context)
        by_old_id = [_id_keys(table, context) for table in self._unedited(items, context)]
        return self._look_up(items, [by_id, *self._by_text(items, context), *by_old_id])

    def split_of_group(self, items: pl.DataFrame, group: str | None) -> Ints:
        """Return the first of `TRAIN`, `VAL` and `TEST` that held each item's group, or `UNKNOWN`.

        An item with no group is looked for by its id. Texts are not compared: one may have been
        rewritten since, or a new export may only have reused the name.
        """
        return self._look_up(items, [[("group", _group_keys(items, group))]])

    def used(self, items: pl.DataFrame, context: Sequence[str] = ()) -> Mask:
        """Return which items' texts trained the model, stopped it or set its threshold."""
        return self._look_up(items, self._by_text(items, context)) < TEST

    def held_out(self, items: pl.DataFrame, context: Sequence[str] = ()) -> Mask:
        """Return which items nearly copy a validation or test text, after whatever context."""
        lookups = self._by_text(items, context) + self._by_text(items, ())
        return self._look_up(items, lookups, among=(VAL, TEST)) != UNKNOWN

    def state(self) -> dict[str, Ints]:
        """Return the arrays that a file holds, or a checkpoint's data record under `history`.

        They are the `hashes` by name, and `format_version` and `exact_only` with one number each.
        """
        header = version_of("history") | {"exact_only": self.exact_only}
        return {name: np.array([n], np.int64) for name, n in header.items()} | dict(self.hashes)

    def save(self, path: Path) -> None:
        """Write the file that `load` reads."""
        with replacing(path) as scratch:
            scratch.write_bytes(safetensors.numpy.save(self.state()))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "History":
        """Return the history whose `state` this is. The arrays may have become tensors."""
        arrays = {name: np.asarray(values) for name, values in state.items()}
        upgraded("history", {"format_version": int(arrays.pop("format_version")[0])})
        exact_only = bool(arrays.pop("exact_only")[0])
        return cls(arrays, exact_only)

    @classmethod
    def load(cls, path: Path) -> "History":
        """Return the history in a file of a run, or of a bundle of format version 3."""
        try:
            state = safetensors.numpy.load(path.read_bytes())
            if "format_version" not in state:
                state = history_from_hash_sets({"texts": state})
            return cls.from_state(state)
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read the history in {path}: {error}") from error

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "History":
        """Return the history in a checkpoint's data record."""
        return cls.from_state(record.get("history") or history_from_hash_sets(record))

    @classmethod
    def of_run(cls, run: RunFolder, record: Mapping[str, Any] | None = None) -> "History | None":
        """Return a run's history, or None if nothing tells it.

        Older runs need their checkpoint's data `record`, or at least the `fingerprint` in that.
        """
        record = record or {}
        stored = cls.of_record(record)  # the earliest checkpoints know their items only by id
        if stored.knows_texts:
            return stored
        if run.history.is_file():
            return cls.load(run.history)
        if used := history_from_used_file(run.path):
            return stored | cls.from_state(used)
        if labels := labels_of_run(run, record.get("fingerprint")):
            return stored | cls.of(labels.items, labels.first.context)
        return stored if stored.hashes else None

    def _look_up(
        self, items: pl.DataFrame, lookups: list[Lookup], among: Sequence[int] = (TRAIN, VAL, TEST)
    ) -> Ints:
        """Return the first split of `among` that holds each item, or `UNKNOWN`.

        The `lookups` are tried in order, and the first that finds an item decides.
        """
        splits = np.full(len(items), UNKNOWN)
        for lookup in lookups:
            for split, (kind, hashes) in product(among, lookup):
                is_held = np.isin(hashes, self.hashes.get(f"{kind}/{SPLITS[split]}", _NO_HASHES))
                splits[is_held & (splits == UNKNOWN)] = split
        return splits

    def _by_text(self, items: pl.DataFrame, context: Sequence[str]) -> list[Lookup]:
        """Return the lookups of the items' exact copies, then of near and of disguised ones."""
        near = _text_keys("near", items, context)
        for edited in self._unedited(items, context):
            near += _text_keys("exact", edited, context)
        return [_text_keys("exact", items, context), near, _text_keys("skeleton", items, context)]

    def _unedited(self, items: pl.DataFrame, context: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield the items as they may have been before the commonest edits of punctuation.

        These guesses stand in for the hashes of near copies, in a history that lacks those.
        """
        if not self.exact_only:
            return
        for columns in {("text",), ("text", *context)}:
            texts = pl.col(columns).cast(pl.String).str.strip_chars()
            for pattern in (r"\p{P}$", r"[\p{P}\s]+$", r"\p{P}"):
                yield items.with_columns(texts.str.replace_all(pattern, ""))
            yield items.with_columns(texts + ".")


def require_history(history: History | None, name: object, unseen: bool = False) -> History:
    """Return the history of the model called `name`, or stop if it has none.

    `unseen` is the user's word that the model never saw the items, so an empty history will do.
    """
    if history is None and not unseen:
        raise UserError(
            f"{name} does not record its training items, so it may have learnt from some of "
            "these. Give the run folder that `fit` wrote, or add --unseen (in Python, "
            "unseen=True) if the model never saw these items."
        )
    if history and history.exact_only and not unseen:
        logger.warning(
            f"{name} holds a history from version 0.1, which knows a text only if little more "
            "than its case, spacing or last punctuation has changed. If texts were edited further "
            "since, it may be judged on some that it learnt from."
        )
    return history or History()


def labels_of_run(run: RunFolder, fingerprint: str | None) -> Questions | None:
    """Return the labels that a run was trained on, read again and split as they were.

    `fingerprint` is the `Questions.fingerprint` that the run stored. Return None if the labels no
    longer match it, or cannot be read.
    """
    try:
        source = Source.of(run.config, doubts="ignore")  # the fingerprint settles any doubt
        with silenced("marginal_abuse.data"):  # `fit` said how these labels are read
            labels = assign_splits(load_questions(source), source)
            if labels.fingerprint != fingerprint:  # a warm start's splits cannot be drawn again
                labels = _split_as_scored(run, labels)
    except (UserError, OSError, pl.exceptions.PolarsError):
        return None
    return labels if labels.fingerprint == fingerprint else None


def _split_as_scored(run: RunFolder, labels: Questions) -> Questions:
    """Return the labels split as the run's predictions are. All other items train."""
    scored: dict[str, str] = {}
    for name in ("val", "test"):
        ids = pl.read_parquet(run.predictions(name), columns=["item"], glob=False)["item"]
        scored |= dict.fromkeys(ids, name)
    split = pl.col("item").replace_strict(scored, default="train")
    items = with_unique_ids(labels.items).with_columns(split=split)
    return apply_holdout_rules(labels.with_items(items))


def _text_keys(kind: str, items: pl.DataFrame, context: Sequence[str]) -> Lookup:
    """Return the lookup of the items' copies, of a `kind` in `_KEYS`.

    It has the bare texts, and a second entry in case only one of two models reads context: the
    texts with their `context` or, if there is none, the bare texts as `<kind>_reply`.
    """
    bare = _hashes(_KEYS[kind](items))
    other = (kind, _hashes(_KEYS[kind](items, context))) if context else (f"{kind}_reply", bare)
    return [(kind, bare), other]


def _id_keys(items: pl.DataFrame, context: Sequence[str]) -> Lookup:
    """Return the lookup of the items by their ids, each joined to its text and context.

    The first entry has the ids as written. The others have them without and with the prefix
    `split/`, which ids that restart in each split may gain or lose.
    """
    ids = items["item"]
    words = "\0" + items["text"].fill_null("")
    if (before := joined_context(items, context)) is not None:
        words += "\0" + before
    forms = [ids, ids.str.replace("^(train|val|test)/", "")]
    if "split" in items:
        forms.append(items["split"] + "/" + ids)
    return [("item", _hashes(form + words)) for form in forms]


def _group_keys(items: pl.DataFrame, group: str | None) -> Ints:
    """Return the hash of `group <name>` for each item or, if it has no group, of `item <id>`."""
    names = "item " + items["item"]
    if group:
        groups = items[named_column(items.columns, "group", group)].cast(pl.String)
        names = ("group " + groups).fill_null(names)
    return _hashes(names)


def _hashes(keys: pl.Series) -> Ints:
    """Return the strings' hashes as the integers that a history stores."""
    return np.frombuffer(b"".join(hashed(keys.fill_null(""))), dtype="<i8")
