"""Make one ranked list of texts to label, from labels that are split and a pool of new texts."""

import logging
from collections.abc import Iterable

import numpy as np
import polars as pl

from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import text_inputs
from marginal_abuse.data.marks import AGAIN, NEW, TEST
from marginal_abuse.errors import listed
from marginal_abuse.evaluation.exposure import text_keys
from marginal_abuse.labelling.advisers import Adviser
from marginal_abuse.labelling.head import Floats
from marginal_abuse.labelling.near_duplicates import Known
from marginal_abuse.labelling.pool import KEY, Pool
from marginal_abuse.labelling.priorities import Priorities

logger = logging.getLogger(__name__)

# A column of items: the id in the user's file, to which splitting may add a prefix.
GIVEN_ID = " id"


def choose(
    labels: Questions,
    adviser: Adviser,
    pool: Pool,
    n: int,
    *,
    test_share: float,
    group: str | None = None,
    sample: int | None = None,
) -> pl.DataFrame:
    """At most `n` rows of `item`, `kind`, `priority` and the pool's other columns, best first."""
    training, context = labels.select_split("train"), labels.first.context
    priorities = Priorities(training, adviser.tasks)
    known = Known(text_inputs(labels.items, context) if pool.n_texts else [])

    def taken(pages: Iterable[pl.DataFrame], most: int, kind: str) -> pl.DataFrame:
        parts = [pool.no_rows()]
        for page in pages:
            if (wanted := most - sum(map(len, parts))) == 0:
                break
            if len(page):
                parts.append(page[known.admit(text_inputs(page, context), wanted)])
        return pl.concat(parts).with_columns(kind=pl.lit(kind))

    # The test items come first, so that what the model picks cannot bar any of them.
    tested = taken(pool.at_random(), round(n * test_share), TEST)
    pool.rank(lambda page: priorities.of_new(adviser.answer(page)), sample, labels.n_votes)
    apart = ~pl.col(group).is_in(set(tested[group]) - {""}) if group else pl.lit(True)
    new = taken((page.filter(apart) for page in pool.best_first()), n - len(tested), NEW)
    again = _again(labels, training, priorities.of_labelled(adviser.on_training(training)))
    picked = pl.concat([new, again[new.columns]]).sort(
        "priority", descending=True, maintain_order=True
    )
    picked = picked.head(n - len(tested))
    if test_share and (short := n - len(tested) - len(picked)):  # all that is left is reserved
        tested = pl.concat([tested, taken(pool.at_random(reserved_only=True), short, TEST)])
    table = _with_free_ids(_interleaved(picked, tested), labels)
    return table.select("item", "kind", pl.col("priority").round(4), *pool.columns[1:])


def _again(labels: Questions, training: Questions, priorities: Floats) -> pl.DataFrame:
    """The training items that may be labelled again. Held-out items never are.

    Nor is a text that has copies: it has been labelled several times already, and its answers
    could not be told from theirs if a tool dropped the id.
    """
    context, keys = labels.first.context, text_keys(labels.items, labels.first.context)
    own = text_keys(training.items, context)
    items = training.items.with_columns(
        own.alias(KEY),
        item=training.items.get_column(GIVEN_ID, default=training.items["item"]),
        kind=pl.lit(AGAIN),
        priority=priorities,
    )
    has_text = pl.col("text").str.contains(r"\S")
    return items.filter(has_text & own.is_in(keys.filter(keys.is_unique()).implode()))


def _interleaved(picked: pl.DataFrame, tested: pl.DataFrame) -> pl.DataFrame:
    """Spread the test items evenly, so that a team that stops early still has its share of them.

    Each takes the priority of the row before, so that sorting by it keeps them in place.
    """
    places = np.concatenate(
        [(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in (picked, tested)]
    )
    table = pl.concat([picked, tested])[np.argsort(places, kind="stable")]
    return table.with_columns(pl.col("priority").forward_fill().backward_fill().fill_null(0))


def _with_free_ids(table: pl.DataFrame, labels: Questions) -> pl.DataFrame:
    """A new text needs an id that no labelled item has, or its votes would join that item."""
    used = labels.items.get_column(GIVEN_ID, default=labels.items["item"]).implode()
    item, code, is_new = pl.col("item"), pl.col(KEY).bin.encode("hex"), pl.col("kind") != AGAIN
    clashes = is_new & (item != "") & (item.is_in(used) | item.is_duplicated())
    if len(changed := table.filter(clashes)["item"]):
        logger.warning(
            f"{len(changed):,} new texts have an id that another text has, such as "
            f"{listed(changed[:3])}. A code is added to those ids, to keep the items apart."
        )
    return table.with_columns(
        pl.when(clashes)
        .then(item + "-" + code.str.head(8))
        .when(is_new & (item == ""))
        .then("text-" + code)
        .otherwise(item)
        .alias("item")
    )
