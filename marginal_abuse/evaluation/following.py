# SHIM: shipping takes this over
"""Whose votes a model follows: its answers against each group of raters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from marginal_abuse.data import Questions, Source, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds, with_backgrounds
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.runs import RunFolder


def run_backgrounds(run: RunFolder, names: str | Sequence[str], file: Any) -> pl.DataFrame:
    """The named backgrounds of a run's raters. Its labels are read again for them."""
    source = Source.from_config(run.config) if run.config.is_file() else Source()
    source = Source.of(source, gold=None, **({} if file is None else {"backgrounds": file}))
    labels: Questions | None
    try:
        with silenced("marginal_abuse.data"):  # `fit` said how these labels are read
            labels = load_questions(replace(source, backgrounds=None))
        if source.backgrounds is not None:
            labels = with_backgrounds(labels, source)
    except UserError as error:
        if source.backgrounds is None:
            raise UserError(
                f"Backgrounds come from the labels, and those of {run} cannot be read again. "
                f"{error} Give a file with a row for each rater as --backgrounds."
            ) from error
        labels = None
    return chosen_backgrounds(labels, source, names)
