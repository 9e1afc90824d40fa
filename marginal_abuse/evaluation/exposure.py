"""Which texts a run has used, so that none of them is taken to judge it."""

import hashlib
import logging
from collections.abc import Sequence

import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits, load_questions
from marginal_abuse.data.annotations import joined_context
from marginal_abuse.data.placing import settled
from marginal_abuse.data.splits import with_unique_ids
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.runs import RunFolder
from marginal_abuse.tables import write_parquet

logger = logging.getLogger(__name__)


def joined_inputs(items: pl.DataFrame, context: Sequence[str] = ()) -> pl.Series:
    """Each text with its context, since the same words may mean something else in reply."""
    texts, before = items["text"].fill_null(""), joined_context(items, context)
    return texts if before is None else before + " \0 " + texts


def text_keys(items: pl.DataFrame, context: Sequence[str] = ()) -> pl.Series:
    """A hash of each input that ignores case and spacing. Ids can change between exports."""
    plain = (" ".join(text.lower().split()).encode() for text in joined_inputs(items, context))
    keys = [hashlib.blake2b(text, digest_size=8).digest() for text in plain]
    return pl.Series("key", keys, dtype=pl.Binary)


def save_used(
    run: RunFolder, items: pl.DataFrame, context: Sequence[str] = (), more: pl.Series | None = None
) -> None:
    """Record the training and validation texts, since the label file may be overwritten later.

    `more` has the keys of texts that shaped the model in other ways.
    """
    keys = _used(items, context)
    write_parquet(
        (keys if more is None else keys.append(more)).unique().sort().to_frame(), run.used
    )


def used_keys(run: RunFolder, fingerprint: str | None) -> pl.Series | None:
    """The `text_keys` of what trained a run, stopped it or set its threshold; None if unknown."""
    if run.used.is_file():
        try:
            return pl.read_parquet(run.used, glob=False)["key"]
        except pl.exceptions.PolarsError as error:
            logger.warning("Cannot read %s: %s", run.used, error)
    data = run_data(run, fingerprint)
    return None if data is None else _used(data.items, data.first.context)


def run_data(run: RunFolder, fingerprint: str | None) -> Questions | None:
    """The labels that a run was trained on, split as they were. None if they have changed."""
    try:
        source = Source.from_config(run.config)
        with silenced("marginal_abuse.data"):  # `fit` said how these labels are read
            data = assign_splits(load_questions(source), source)
            if data.fingerprint != fingerprint:
                data = _split_as_scored(run, data)
    except UserError:
        return None
    return data if data.fingerprint == fingerprint else None


def _split_as_scored(run: RunFolder, data: Questions) -> Questions:
    """The splits of a run's predictions. A warm start's cannot be drawn from its settings."""
    items, split = with_unique_ids(data.items), pl.lit("train")
    for name in ("val", "test"):
        if not run.predictions(name).is_file():
            return data
        scored = Predictions.of_run(run, name).table["item"].implode()
        split = pl.when(pl.col("item").is_in(scored)).then(pl.lit(name)).otherwise(split)
    return settled(data.with_items(items.with_columns(split=split)))


def _used(items: pl.DataFrame, context: Sequence[str]) -> pl.Series:
    return text_keys(items.filter(pl.col("split") != "test"), context).unique().sort()
