"""Take a trained model's scores as the targets, on labelled and unlabelled texts alike.

That model is called the teacher. A context is the columns that a model reads before each text.
"""

import logging
from collections.abc import Sequence
from typing import Any

import polars as pl

from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data import Questions, stream_texts
from marginal_abuse.data.annotations import has_text, text_inputs
from marginal_abuse.data.history import History
from marginal_abuse.data.same_text import text_hashes
from marginal_abuse.encoding.features import TextFeatures, cached_tokens
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.backends import load_encoder
from marginal_abuse.tasks.kinds import tasks_of
from marginal_abuse.tasks.windows import WindowScores
from marginal_abuse.training.batches import Split

logger = logging.getLogger(__name__)


def teach(
    teacher: Scorer, training: Questions, history: History, unlabelled: str | None, shared: bool
) -> Split:
    """Return the training texts and the unlabelled ones, with the teacher's scores as targets.

    Each question's targets are [items] of P(yes), or [items, classes] for classes and grades.

    Args:
        teacher: The model that scores the texts.
        training: The training items and their votes.
        history: The items of every split. A near copy of a validation or test text is left out.
        unlabelled: The path of a file of further texts, if any. They come after the training items.
        shared: Whether other teachers have the same frozen encoder, and so can share its features.
    """
    context = training.first.context
    tasks = tasks_of(training)
    if (teacher.tasks, len(teacher.context)) != (tasks, len(context)):
        raise UserError(
            f"The teacher {teacher.bundle.path} was trained for other questions, classes or "
            f"context than these labels have. It reads {len(teacher.context)} context columns. "
            "Read the labels with its settings, such as --positive, --grades or --harmless."
        )
    if (copies := history.held_out(training.items, context)).any():
        logger.info(
            f"{copies.sum():,} training items are left out, because a validation or test item has "
            "the same text, or nearly."
        )
    training = training.select_items(~copies)
    items = training.items
    if unlabelled:
        new_texts = _new_texts(unlabelled, items, context, history)
        items = pl.concat([items, new_texts], how="diagonal_relaxed")
    inputs = _named(items["text", *context], teacher.context)

    def compute() -> Arrays:
        """Return each question's targets, under the key `of <name>`."""
        logger.info(f"The teacher scores {len(items):,} texts, once.")
        bundle = teacher.bundle
        if shared:
            encoder = load_encoder(bundle).to(teacher.device)
            reader = TextFeatures(encoder, bundle.tokenizer, bundle.max_length, True, False)
            features = reader.cached(texts := text_inputs(items, context))
            tokens = cached_tokens(bundle.tokenizer, texts, bundle.max_length, truncate=False)
            scores = {
                name: WindowScores(
                    head.task, head.probabilities(features), tokens.owners, tokens.kinds
                ).distribution
                for name, head in bundle.heads.items()
            }
        else:
            scores = teacher.distributions(inputs)
        return {f"of {name}": task.compact(scores[name]) for name, task in tasks.items()}

    key = [teacher.fingerprint, inputs.write_json()]
    arrays, _ = cached_arrays("scores", [f"of {name}" for name in tasks], key, compute)
    targets = {name: arrays[f"of {name}"] for name in tasks}
    return Split(items, context, training, targets, distilled=True)


def read_unlabelled(texts: object, context: Sequence[str], **reading: Any) -> pl.DataFrame:
    """Return a table with `text` and the `context` columns, and a row for each row of `texts`.

    `texts` is a file or a frame. `reading` holds fields of `Source`, such as `text` or `encoding`.
    """
    batches = stream_texts(texts, lines=True, context=list(context), **reading)
    parts = [batch.drop("item") for batch in batches]
    if not any(has_text(part).any() for part in parts):
        raise UserError("There are no unlabelled texts in the file that was given.")
    return _named(pl.concat(parts), context)


def _named(table: pl.DataFrame, context: Sequence[str]) -> pl.DataFrame:
    """Return the table with its first column renamed `text`, and the rest as in `context`."""
    return table.rename(dict(zip(table.columns, ["text", *context], strict=True)))


def _new_texts(
    path: str, labelled: pl.DataFrame, context: Sequence[str], history: History
) -> pl.DataFrame:
    """Return a table of a file's `text` and `context` columns, with only the texts that are new.

    It leaves out repeats, empty texts, those of the `labelled` items, and the validation and test
    texts in `history`.
    """
    with silenced("marginal_abuse.data"):  # `distil` named the columns as it made this copy
        table = read_unlabelled(path, context)
    keys = text_hashes(table, context)
    known = text_hashes(labelled, context).implode()
    empty = ~has_text(table)
    held = history.held_out(table, context) & ~empty
    kept = (keys.is_first_distinct() & ~keys.is_in(known)).to_numpy() & ~(held | empty)
    logger.info(
        f"Adding {kept.sum():,} unlabelled texts. The file has {len(table):,}, less validation or "
        f"test texts ({held.sum():,}), empty texts ({empty.sum():,}), training texts and repeats."
    )
    return table.filter(kept)[keys.filter(kept).arg_sort()]  # the file's order changes nothing
