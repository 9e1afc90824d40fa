"""Take a trained model's scores as the targets, on labelled and unlabelled texts alike."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data import Questions, stream_texts
from marginal_abuse.data.history import History, require_history
from marginal_abuse.data.same_text import text_hashes
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import Task
from marginal_abuse.training.splits import Split

logger = logging.getLogger(__name__)


class Teacher:
    """A run or a bundle to learn from. It reads only the start of a long text, as a student does.

    Attributes:
        history: The items that it has seen.
    """

    def __init__(self, path: str, unseen: bool, device: str) -> None:
        self._path = path
        self._scorer = Scorer.load(path, backend="torch", device=device, long_texts="truncate")
        self.history = require_history(self._scorer.history, path, unseen)

    def teach(self, training: Questions, history: History, unlabelled: str | None) -> Split:
        """Return the training texts and the unlabelled ones, with the teacher's scores as targets.

        A near copy of any validation or test text in the `history` is left out.
        """
        scorer, context = self._scorer, training.first.context
        tasks = {name: Task.of(votes) for name, votes in training.votes.items()}
        if (scorer.tasks, bool(scorer.context)) != (tasks, bool(context)):
            raise UserError(
                f"The teacher {self._path} was trained for other questions, classes or context "
                "than these labels have."
            )
        if (copies := history.held_out(training.items, context)).any():
            logger.info(
                f"{copies.sum():,} training items are left out, because a validation or test item "
                "has the same text, or nearly."
            )
        split = Split.of(training.select_items(~copies))
        if unlabelled:
            more = _new_texts(unlabelled, split, history)
            split = replace(split, items=pl.concat([split.items, more], how="diagonal_relaxed"))

        def compute() -> Arrays:
            logger.info(f"The teacher scores {len(split.items):,} texts, once.")
            scores = scorer.distributions(_as_inputs(split.items["text", *context], scorer.context))
            return {f"of {name}": task.compact(scores[name]) for name, task in tasks.items()}

        key = [scorer.fingerprint, split.inputs()]
        arrays, _ = cached_arrays("scores", [f"of {name}" for name in tasks], key, compute)
        return replace(split, targets={n: arrays[f"of {n}"] for n in tasks}, distilled=True)


def read_unlabelled(texts: object, context: Sequence[str], **reading: Any) -> pl.DataFrame:
    """Return the `text` and the context columns of a file or a frame."""
    batches = stream_texts(texts, lines=True, context=list(context), **reading)
    parts = [batch.drop("item") for batch in batches]
    if not any(part["text"].str.contains(r"\S").any() for part in parts):
        raise UserError("There are no unlabelled texts in the file that was given.")
    return _as_inputs(pl.concat(parts), context)


def _as_inputs(table: pl.DataFrame, context: Sequence[str]) -> pl.DataFrame:
    """Return a table of a text and its context, with these names for the context's columns."""
    if table.width != 1 + len(context):
        raise UserError(f"The teacher reads {len(context)} context columns, not {table.width - 1}.")
    return table.rename(dict(zip(table.columns, ["text", *context], strict=True)))


def _new_texts(path: str, labelled: Split, history: History) -> pl.DataFrame:
    """Return a file's texts, less those that are held out, labelled, repeated or empty."""
    context = labelled.context
    with silenced("marginal_abuse.data"):  # `distil` named the columns as it made this copy
        table = read_unlabelled(path, context)
    keys, known = text_hashes(table, context), text_hashes(labelled.items, context).implode()
    empty = table["text"].str.strip_chars() == ""
    held = pl.Series(history.held_out(table, context)) & ~empty
    repeated = (keys.is_in(known) | ~keys.is_first_distinct()) & ~held & ~empty
    reasons = {
        "validation or test texts": held,
        "training texts or repeats": repeated,
        "empty texts": empty,
    }
    kept = table.filter(~(held | repeated | empty))
    logger.info(f"Adding {len(kept):,} unlabelled texts.")
    if left := [f"{why} ({rows.sum():,})" for why, rows in reasons.items() if rows.any()]:
        logger.info(f"Leaving out {', '.join(left)}.")
    return kept[text_hashes(kept, context).arg_sort()]  # so that the file's order changes nothing
