"""`score`: stream every row of a file or a frame through a `Scorer`."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data.loading import stream_texts
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import StrPath, refuse_overwriting
from marginal_abuse.serving.scorer import Scorer
from marginal_abuse.tables import write_tables
from marginal_abuse.tasks import Task, dotted

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096


def score(
    bundle: StrPath | Scorer,
    data: Any = "-",
    *,
    out: str | Path | None = None,
    explain: bool = False,
    item: Any = None,
    text: str | None = None,
    context: Any = None,
    format: str | None = None,
    encoding: str | None = None,
    **scoring: Any,
) -> pl.DataFrame | None:
    """Score each row of a file, in order.

    The columns are item, score (the model's own), flagged, truncated, probability (the score,
    calibrated) and n_windows. Classes and grades add predicted and p_CLASS, and each of several
    questions has its own columns. Classes have a score only if `fit` was given --harmless. A
    model that was given a target or --actions ends with the column action.

    Args:
        bundle: The folder that `export` or `fit` wrote. In Python, a loaded `Scorer` too.
        data: CSV, TSV, JSON, Parquet or a workbook; - is standard input. In Python, a frame or a
            list of dicts too.
        out: A .csv, .tsv, .jsonl or .parquet file, or - for CSV on standard output, which is the
            command's default. Rows are written as they are scored.
        explain: Add the column reason, the words that each flag rests on, and reason_spans, their
            positions in the text. Each flagged text costs up to 50 more scorings.
        item: The id column, or a list of columns. Without one, rows are numbered from 1.
        text: The text column, if its name is not a usual one.
        context: The context columns, in order, if they are not named as they were in training.
        format: The file's type, if it is not plain to see; `txt` is one text a line.
        encoding: The file's text encoding. Detected unless given.
        **scoring: Arguments of `Scorer.load`, such as `threshold`, `device` or `long_texts`.

    Returns:
        `item` and the columns of `Scorer.table` or `Scorer.explain`, or None if they went to `out`.
    """
    target = None if out in (None, "-") else Path(str(out))
    refuse_overwriting(input_files(Source.of(data)), [target])
    scorer = ready_scorer(bundle, scoring)
    if scorer.unfit:
        logger.warning(
            f"{listed(filter(None, scorer.unfit), 30) or 'The model'} was found unfit to ship, so "
            "do not act on its flags. `evaluate` and a bundle's README.md say why."
        )
    columns = context_columns_for(scorer, context)
    given = {"item": item, "text": text, "context": columns, "format": format, "encoding": encoding}
    fields: dict[str, Any] = {name: value for name, value in given.items() if value}
    tables = _scored(scorer, stream_texts(data, **fields), explain)
    if out is None:
        return pl.concat(tables)
    write_tables(tables, target)
    return None


def context_columns_for(scorer: Scorer, given: Any) -> list[str]:
    """Return a file's columns for the model's context: those `given`, or else the model's own."""
    # With one column to name, a comma is part of the name.
    whole = [given] if isinstance(given, str) and len(scorer.context) == 1 else []
    columns = as_list(given, known=whole) or scorer.context
    if len(columns) != len(scorer.context):
        raise UserError(
            f"`context` names {listed(columns)}, but the model reads "
            f"{listed(scorer.context) or 'no context'}. Name one column for each that it reads."
        )
    if columns and not given:
        logger.info(
            f"The model reads a context before each text, so the input needs {listed(columns, 30)}."
            " --context names other columns."
        )
    return columns


def described(tasks: dict[str, Task]) -> str:
    """Return a model's or some labels' questions with their kinds and classes, for a message."""
    return "; ".join(
        f"{name or 'one question'} ({task.kind}: {listed(task.classes, 20)})"
        for name, task in tasks.items()
    )


def ready_scorer(bundle: StrPath | Scorer, scoring: dict[str, Any]) -> Scorer:
    """Return `bundle` if it is a `Scorer`, or else load it with the arguments in `scoring`.

    Warn if it lacks a threshold, and so cannot flag texts or take an action.
    """
    if isinstance(bundle, Scorer) and scoring:
        raise UserError(f"The scorer is loaded already. Give {', '.join(scoring)} to Scorer.load.")
    scorer = bundle if isinstance(bundle, Scorer) else Scorer.load(bundle, **scoring)
    if lack := scorer.missing_thresholds():
        logger.warning(f"{lack}, so `flagged` is empty. --threshold sets one.")
    scorer.warn_of_actions()
    return scorer


def _scored(
    scorer: Scorer, batches: Iterable[pl.DataFrame], explain: bool
) -> Iterator[pl.DataFrame]:
    """Yield tables of `item` and the scorer's columns, and log the totals at the end.

    Each of the `batches` has `item`, `text` and the model's context columns, in that order.
    """
    totals: Counter[str] = Counter()
    method = scorer.explain if explain else scorer.table
    for batch in batches:
        for rows in batch.iter_slices(_ROWS_AT_ONCE) if len(batch) else [batch]:
            items, texts, *cells = rows
            contexts = dict(zip(scorer.context, cells, strict=True)) or None
            table = method(texts, contexts).insert_column(0, items)
            totals.update({c.name: int(c.sum()) for c in table if c.dtype == pl.Boolean})
            totals.update(texts=len(table), windowed=int((table["n_windows"] > 1).sum()))
            yield table
    counts = [
        f"{totals[dotted(name, 'flagged')]:,} {name}".strip()
        for name, threshold in scorer.thresholds.items()
        if threshold is not None
    ]
    flagged = f" Flagged: {', '.join(counts)}." if counts else ""
    logger.info(f"Texts scored with {scorer.backend}: {totals['texts']:,}.{flagged}")
    if totals["windowed"]:
        logger.info(f"Past the length limit, and scored in windows: {totals['windowed']:,}.")
    if totals["truncated"]:
        logger.warning(f"Past the length limit, and truncated: {totals['truncated']:,}.")
    if cut := totals["context_truncated"]:
        logger.info(f"Texts whose context was shortened to fit the length limit: {cut:,}.")
