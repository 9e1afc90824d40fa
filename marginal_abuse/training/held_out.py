"""The items that a checkpoint scores, when the data may not be what it was trained on."""

from dataclasses import fields, replace
from typing import Any

import polars as pl

from marginal_abuse.data import Questions, Source, load_texts
from marginal_abuse.data.items import context_columns
from marginal_abuse.errors import UserError
from marginal_abuse.training import provenance
from marginal_abuse.training.split import Split


def held_out(
    name: str, split: Questions, own_splits: bool, record: dict[str, Any] | None
) -> Questions:
    """The validation or test items of labels that are `split` by the present settings."""
    if not record or split.fingerprint == record["fingerprint"]:
        return split.select_split(name)
    if not own_splits:
        return provenance.select_remembered(split, name, record)
    chosen = split.select_split(name)
    if split.gold_items().any():  # which moves items, and perhaps some that trained the model
        return provenance.select_remembered(chosen, name, record)
    provenance.warn_of_change(chosen, record)
    return chosen


def texts_to_score(source: Source, trained: dict[str, Any]) -> Split:
    """Every text of a source. `trained` is the source that the model was trained on."""
    items = _texts(source, trained)
    return Split(items, context=tuple(context_columns(items, source)))


def _texts(source: Source, trained: dict[str, Any]) -> pl.DataFrame:
    """A new file need not have the columns that the training file had, apart from the context."""
    try:
        return load_texts(source)
    except UserError:
        inherited: dict[str, Any] = {
            field.name: field.default
            for field in fields(source)[1:]
            if getattr(source, field.name) == trained.get(field.name) != field.default
            and field.name != "context"
        }
        if not inherited or source.path == trained["path"]:
            raise
    return load_texts(replace(source, **inherited))
