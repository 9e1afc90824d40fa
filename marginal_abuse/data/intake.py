"""From rows of answers to `Annotations`. Every layout and every command passes through here."""

import logging
import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import limits
from marginal_abuse.data.annotations import Annotations, ReadReport
from marginal_abuse.data.backgrounds import constant_columns
from marginal_abuse.data.columns import COLUMN, DROPPED, FILE, ITEM, LABEL, RATER, ROW
from marginal_abuse.data.items import context_columns, few_values, item_table
from marginal_abuse.data.labels import EMPTY, FORMULA_ERRORS, SKIPPED, as_scale, map_labels
from marginal_abuse.data.marks import is_later, with_later_raters
from marginal_abuse.data.raters import rater_ids, refuse_clashes, seats
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import trimmed
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_NO_RATER = "no rater id"
# The keys are the reasons that audit.json counts. Any other is a labelling tool's own status.
_WHY = {
    _NO_RATER: "with no rater id",
    "no item id": "with no item id",
    "no label": "with no label",
    "not rated": "that nobody rated",
    "in a totals row": "of totals",
    "skipped label": "with a label that --skip names",
    "repeated vote": "where a rater answered the same item again",
    "tied repeats": "where a rater gave one item different answers equally often",
    "replaced by the rater's later answer": "that the rater's later answer replaces",
}


def take_in(
    rows: pl.DataFrame, source: Source, taken: dict[str, tuple[str, str]], question: str
) -> Annotations:
    """Turn rows into votes: map the labels, settle repeated answers, and count what is skipped."""
    dropped: Counter[str] = Counter()
    if (nameless := _is_no_id(rows[ITEM])).any():
        dropped["no item id"] = int(nameless.sum())
        rows = rows.filter(~nameless)
    items, item_index = item_table(rows, source)
    given = trimmed(rows[RATER]) if RATER in rows.columns else None
    names = rater_ids(rows, given, source)

    keep = np.ones(len(rows), dtype=bool)
    if DROPPED in rows.columns:
        dropped.update(dict(rows[DROPPED].drop_nulls().value_counts().rows()))
        keep &= rows[DROPPED].is_null().to_numpy()

    def drop(reason: str, which: NDArray[np.bool_]) -> None:
        dropped[reason] += int((keep & which).sum())
        keep[which] = False
        if not keep.any():
            unknown = " If nobody knows who gave them, set `rater` to none."
            advice = unknown if dropped[_NO_RATER] else ""
            raise UserError(f"The data has no votes. {_skipped(dropped)}{advice}")

    drop(_NO_RATER, anonymous := _is_no_id(names if given is None else given).to_numpy())
    label_index, labels = few_values(rows[LABEL].fill_null(""))
    counts = np.bincount(label_index[keep], minlength=len(labels)).tolist()
    mapping = map_labels({label: n for label, n in zip(labels, counts, strict=True) if n}, source)
    codes = np.array([mapping.codes.get(label, EMPTY) for label in labels], np.int32)[label_index]
    drop("no label", codes == EMPTY)
    drop("skipped label", codes == SKIPPED)

    rater_index, raters = few_values(names)
    backgrounds = constant_columns(rows, raters, rater_index, ~anonymous)
    pairs = item_index.astype(np.int64) * len(raters) + rater_index
    repeats, later = None, is_later(rows)
    if later.any() and source.rater != "none":
        drop("replaced by the rater's later answer", np.isin(pairs, pairs[later & keep]) & ~later)
    if len(again := _repeated_rows(pairs, keep)):
        places = rows[[name for name in (ITEM, FILE, COLUMN, ROW) if name in rows.columns]][again]
        answers = places.with_columns(
            names[again].alias(RATER),
            row=again,
            pair=pairs[again],
            label=codes[again],
            later=later[again],
        )
        refuse_clashes(answers.filter(~pl.col("later")), source)
        if source.rater == "none" and source.repeats in (None, "merge"):
            names = names.clone().scatter(again, seats(answers))
            rater_index, raters = few_values(names)
        else:
            repeats = _consistency(answers)
            winners, tied = _settle(answers, source.repeats)
            drop("tied repeats", _mask(tied, len(rows)))
            drop("repeated vote", _mask(again, len(rows)) & ~_mask(winners, len(rows)))
    if len(raters) > limits.RATERS:
        raise UserError(f"There are {len(raters):,} raters, and the limit is {limits.RATERS:,}.")

    if later.any():
        items = with_later_raters(items, item_index, names, later)
    voted = np.bincount(item_index[keep], minlength=len(items)) > 0
    annotations = Annotations.build(
        items.filter(voted),
        raters,
        mapping.classes,
        (np.cumsum(voted, dtype=np.int32) - 1)[item_index[keep]],
        rater_index[keep],
        codes[keep],
        ReadReport(dict(sorted((+dropped).items())), mapping.summary, repeats, columns=taken),
    )
    annotations = replace(
        annotations,
        ordered=bool(source.grades),
        context=tuple(context_columns(items, source)),
        backgrounds=None if source.rater == "none" else backgrounds,
    )
    _log(annotations, _skipped(dropped), int((~voted).sum()), question)
    return annotations


def _is_no_id(ids: pl.Series) -> pl.Series:
    """Which ids are empty or a spreadsheet's error. Such an id would merge many items or raters."""
    is_error = ids.is_in(FORMULA_ERRORS) if ids.str.starts_with("#").any() else False
    return (ids == "") | is_error


def _skipped(dropped: Counter[str]) -> str:
    """A sentence for each reason why rows gave no vote."""
    return " ".join(
        f"Skipped {count:,} row{'s' * (count > 1)} {_WHY.get(reason, f'marked as {reason}')}."
        for reason, count in sorted((+dropped).items())
    )


def _mask(rows: NDArray[np.int64], size: int) -> NDArray[np.bool_]:
    return np.bincount(rows, minlength=size) > 0


def _repeated_rows(pairs: NDArray[np.int64], keep: NDArray[np.bool_]) -> NDArray[np.int64]:
    ordered = np.sort(pairs[keep])
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(twice):
        return twice
    return np.flatnonzero(keep & pl.Series(pairs).is_in(pl.Series(twice).implode()).to_numpy())


def _settle(answers: pl.DataFrame, rule: str | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows that stand for a rater's repeated answers, and the rows of those that tie."""
    if rule == "error":
        raise UserError(
            f"Rater {listed(answers[RATER][:1])} answered item {listed(answers[ITEM][:1])} more "
            "than once, which --repeats error forbids."
        )
    if rule == "last":
        last = answers.group_by("pair").agg(pl.col("row").max())["row"].to_numpy()
        return last, last[:0]
    tally = answers.group_by("pair", "label").agg(pl.col("row").min(), pl.len())
    best = tally.filter(pl.col("len") == pl.col("len").max().over("pair"))
    winners = best.filter(pl.col("pair").is_unique())
    return winners["row"].to_numpy(), answers.join(winners, on="pair", how="anti")["row"].to_numpy()


def _consistency(answers: pl.DataFrame) -> pl.DataFrame:
    pairs = answers.group_by("pair", rater=RATER).agg(same=pl.col("label").n_unique() == 1)
    counts = pairs.group_by("rater").agg(repeated=pl.len(), consistent=pl.col("same").sum())
    return counts.cast({"repeated": pl.Int64, "consistent": pl.Int64}).sort("rater")


def _log(annotations: Annotations, skipped: str, n_unvoted: int, question: str) -> None:
    about, mapping = f"{question}: " if question else "", annotations.report.mapping
    if annotations.is_binary:
        sides = [[value for value in mapping if mapping[value] == name] for name in "10"]
        positive, negative = (listed(side, 20) or "nothing" for side in sides)
        labels = f"{positive} read as positive; {negative} as negative"
    elif annotations.ordered:
        labels = f"the grades are {listed(annotations.classes, 20)}, lowest first"
    else:
        labels = f"the classes are {listed(annotations.classes, 20)}"
    lost = f" {n_unvoted:,} items have no vote and are left out." if n_unvoted else ""
    read = (
        f"Read {annotations.n_votes:,} votes by {annotations.n_raters:,} raters "
        f"on {annotations.n_items:,} items."
    )
    if question:  # one line each, and no warning, since a rater may skip one of several
        logger.info(f"{about}{read} Labels: {labels}. {skipped}".rstrip())
    else:
        logger.info(read)
        logger.info(f"Labels: {labels}.")
        if skipped:
            logger.warning(skipped + lost)
    if annotations.ordered:
        if unused := [name for name in annotations.classes if name not in mapping.values()]:
            logger.warning(f"{about}No vote has the grade {listed(unused)}.")
    elif scale := as_scale(annotations.classes):
        logger.warning(
            f"{about}These labels look like a scale, but are read as classes in no order. If they "
            f"are one, give them lowest first: --grades {shlex.quote('[' + ','.join(scale) + ']')}"
        )
    items = annotations.items
    one_each = annotations.n_votes == len(items) and annotations.n_raters > 1
    if one_each and "text" in items.columns and items["text"].n_unique() < 0.7 * len(items):
        logger.warning(
            "Every item has one vote, yet texts repeat. If the item column only numbers the "
            "rows, set `item` to none, so that rows with the same text become one item."
        )
