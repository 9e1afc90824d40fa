"""The queue of items that are most worth another label, and the texts that leak across splits."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
import polars as pl
from scipy.special import betainc

from marginal_abuse.data.annotations import SPLITS, Annotations, has_text, joined_context
from marginal_abuse.data.same_text import exact_keys, skeleton, skeleton_keys
from marginal_abuse.stats.metrics import Figures

_PRIOR_VOTES = 2.0  # the weight of the crowd's overall class shares on each item


def item_doubts(annotations: Annotations, raters: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each item: its majority `label`, and how much it needs another vote.

    The other columns are `n_votes`, `n_agreeing` (with the label), `n_flagged` (votes by flagged
    raters), `doubt` and `priority`. The rows are in the order of `annotations.items`. `raters` is
    from `rater_table`. Its `skill` is about 1 for a typical rater, and `flagged` marks the poor.

    A vote weighs its rater's skill, up to the typical rater's; a flagged rater's weighs nothing.
    The share of all possible raters who would pick an item's label over its strongest rival has a
    Beta(a, b) posterior, and `doubt` is the chance that this share is under a half. One more vote
    moves that chance in proportion to 1/√(a + b), so `priority` is doubt / √(a + b): a tie of two
    votes comes before a tie of two thousand.

    On a scale, each step between two grades is such a contest, and `priority` adds them up. So a
    tie between the ends of the scale comes before a tie between neighbours.
    """
    items = annotations.item_index
    labels = annotations.majority()
    chosen = np.arange(annotations.n_classes) == labels[:, None]
    flagged = raters["flagged"].to_numpy()[annotations.rater_index]
    worth = raters["skill"].to_numpy().clip(0, 1)[annotations.rater_index] * ~flagged
    weights = np.zeros((annotations.n_items, annotations.n_classes))
    np.add.at(weights, (items, annotations.label_index), worth)
    shares = weights.sum(axis=0) + 1
    weights += _PRIOR_VOTES * shares / shares.sum()
    if annotations.ordered:
        total = weights.sum(axis=1, keepdims=True)
        below = weights.cumsum(axis=1)[:, :-1]
        steps = np.arange(below.shape[1]) + 0.5 - labels[:, None]  # negative: under the label
        a = np.where(steps < 0, total - below, below)
        crossed = betainc(a, total - a, 0.5)
        doubt = (crossed * (abs(steps) < 1)).sum(axis=1).clip(0, 1)
        priority = crossed.sum(axis=1) / np.sqrt(total[:, 0])
    else:
        a = weights[chosen]
        b = np.where(chosen, 0, weights).max(axis=1).clip(1e-12)  # one class has no rival
        doubt = betainc(a, b, 0.5)
        priority = doubt / np.sqrt(a + b)
    return pl.DataFrame(
        {
            "label": pl.Series(annotations.classes).gather(labels),
            "n_votes": annotations.votes_per_item(),
            "n_agreeing": annotations.class_counts()[chosen],
            "n_flagged": np.bincount(items, flagged).astype(int),
            # Rounded, so that the order of a floating-point sum cannot decide a rank.
            "doubt": doubt.round(6),
            "priority": priority.round(6),
        }
    )


def item_queue(
    items: pl.DataFrame,
    doubts: pl.DataFrame,
    also_in: pl.Series | None,
    context: Sequence[str],
    after: Iterable[pl.Series] = (),
) -> pl.DataFrame:
    """Return the table of items.csv: a row for each item, the most urgent first.

    The columns are `rank` (from 1), `item`, `split`, those of `doubts`, `also_in`, `context`,
    `text` and those of `after`. One that does not apply is left out. `doubts` has `doubt` and
    `priority`, in the order of `items`. `also_in` is from `find_leaks`, and `context` names the
    columns that are read beside the text.
    """
    table = items.select(
        "item", "^split$", *doubts, also_in=also_in, context=joined_context(items, context)
    )
    # A column that was given as None does not apply to these items.
    table = table.select(pl.exclude(pl.Null), *items.select("^text$"), *after)
    table = table.sort("priority", "doubt", descending=True, maintain_order=True)
    return table.with_row_index("rank", offset=1)


def find_leaks(
    items: pl.DataFrame, context: Sequence[str] = ()
) -> tuple[list[Figures], pl.Series | None]:
    """Return counts of the texts that splits share, and where each item's text came before.

    The first has an entry for each pair of `split` and `earlier` split. Of the split's `n_items`,
    `n_exact` have an exact copy in the earlier one, and `n_leaked` a near copy. With `context`
    columns a copy has the same context too, and `n_same_text` and `n_same_context` count the near
    copies of either part.

    The second is, for each item, the first earlier split that has a near copy of it, or null. Items
    without splits or texts give no entries and None.
    """
    if "split" not in items or "text" not in items:
        return [], None
    keys = {"n_exact": exact_keys(items, context), "n_leaked": skeleton_keys(items, context)}
    empty = pl.Series(~has_text(items))
    keys = {name: key.set(empty, None) for name, key in keys.items()}
    if (before := joined_context(items, context)) is not None:
        keys |= {"n_same_text": skeleton(items["text"]), "n_same_context": skeleton(before)}

    leaks = []
    also_in = pl.Series([None] * len(items), dtype=pl.String)
    in_split = {split: items["split"] == split for split in SPLITS if split in items["split"]}
    for (earlier, seen), (split, inside) in combinations(in_split.items(), 2):
        copies = {
            name: inside & key.is_in(key.filter(seen).implode()).fill_null(False)
            for name, key in keys.items()
        }
        counts = {name: copied.sum() for name, copied in copies.items()}
        leaks.append({"split": split, "earlier": earlier, "n_items": inside.sum(), **counts})
        also_in = also_in.set(copies["n_leaked"] & also_in.is_null(), earlier)
    return leaks, also_in
