"""Take a trained model's scores as the targets, on labelled and unlabelled texts alike."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import SPLITS, Input
from marginal_abuse.data.loading import stream_unlabelled
from marginal_abuse.encoding.encoder import weights_hash
from marginal_abuse.encoding.features import TextFeatures
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.evaluation.exposure import text_keys
from marginal_abuse.evaluation.history import History
from marginal_abuse.evaluation.run import scored_pooling
from marginal_abuse.models import Classifier
from marginal_abuse.runs import RunFolder
from marginal_abuse.tasks import Task
from marginal_abuse.training.provenance import Record, history_of
from marginal_abuse.training.split import Split
from marginal_abuse.training.warm_start import checkpoint_in, record_of

logger = logging.getLogger(__name__)

_CHUNK = 2048  # texts whose features are held at a time


class Teacher:
    """The model of a run, with the pooling that it would ship. It is loaded when first needed."""

    def __init__(self, run: str) -> None:
        self.checkpoint = checkpoint_in(run, "A teacher must be a trained run")

    @cached_property
    def model(self) -> Classifier:
        run = RunFolder(self.checkpoint.parent)
        pooling = scored_pooling(run) if self.checkpoint == run.best else None
        settings = {"pooling": pooling} if pooling else {}
        return Classifier.load_from_checkpoint(self.checkpoint, **settings).eval()

    @property
    def record(self) -> Record:
        return record_of(self.checkpoint, self.model.spec.data_record)

    def teach(self, training: Questions, held_out: pl.DataFrame, unlabelled: str | None) -> Split:
        """The training texts and the unlabelled ones, less any that are held out, with scores."""
        spec, context = self.model.spec, list(training.first.context)
        tasks = {name: Task.of(votes) for name, votes in training.votes.items()}
        if (spec.tasks, bool(spec.context)) != (tasks, bool(context)):
            raise UserError(
                f"The teacher {self.checkpoint} was trained for other questions, classes or "
                "context than these labels have."
            )
        barred = text_keys(held_out, context).implode()
        repeats = text_keys(training.items, context).is_in(barred).to_numpy()
        if repeats.any():
            logger.info(
                f"{repeats.sum():,} training items are left out, because a validation or test "
                "item has the same text."
            )
        split = Split.of(training.select_items(~repeats))
        if unlabelled:
            # The teacher's own held-out items count too, though they may have left the label file.
            splits = {name: held_out.filter(split=name) for name in SPLITS}
            history = History.of_items(splits, context) | history_of(self.record)
            more = _unlabelled(unlabelled, context, history, text_keys(split.items, context))
            split = replace(split, items=pl.concat([split.items, more], how="diagonal_relaxed"))
        scores = self._scores(split.inputs())
        del self.model  # it may be large
        return replace(split, taught=dict(zip(spec.tasks, scores, strict=True)))

    def _scores(self, inputs: list[Input]) -> list[NDArray[np.float64]]:
        """Each question's probabilities, as `Task.compact` gives them."""
        model, names = self.model, [str(place) for place in range(len(self.model.members))]

        def compute() -> Arrays:
            logger.info(f"The teacher scores {len(inputs):,} texts, once.")
            model.to("cuda" if torch.cuda.is_available() else "cpu")
            reader = TextFeatures(model.encoder, model.tokenizer, model.max_length)
            parts = [
                model.scores_from(reader.computed(inputs[start : start + _CHUNK]))
                for start in range(0, len(inputs), _CHUNK)
            ]
            return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

        poolings = [member.pool().state() for member in model.members]
        key = [weights_hash(model), poolings, model.max_length, inputs]
        arrays, _ = cached_arrays("scores", names, key, compute)
        return [arrays[name] for name in names]


def read_unlabelled(given: object, context: list[str], **fields: Any) -> pl.DataFrame:
    """The texts and the context columns of a file or a frame."""
    batches = stream_unlabelled(given, context=context or None, **fields)
    parts = [batch.drop("item") for batch in batches]
    if not any(part["text"].str.contains(r"\S").any() for part in parts):
        raise UserError("There are no unlabelled texts in the file that was given.")
    table = pl.concat(parts)
    return table.rename(dict(zip(table.columns, ["text", *context], strict=True)))


def _unlabelled(path: str, context: list[str], history: History, known: pl.Series) -> pl.DataFrame:
    with silenced("marginal_abuse.data.reading"):  # `distil` named the columns as it made this copy
        table = read_unlabelled(path, context)
    keys = text_keys(table, context)
    held, empty = pl.Series(history.held_out(table, context)), table["text"].str.strip_chars() == ""
    repeated = (keys.is_in(known.implode()) | ~keys.is_first_distinct()) & ~held
    reasons = {
        "validation or test texts": held & ~empty,
        "training texts or repeats": repeated & ~empty,
        "empty texts": empty,
    }
    kept = table.filter(~(held | repeated | empty))
    left = ", ".join(f"{why} ({rows.sum():,})" for why, rows in reasons.items() if rows.any())
    logger.info(f"Adding {len(kept):,} unlabelled texts." + f" Leaving out {left}." * bool(left))
    return kept[text_keys(kept, context).arg_sort()]  # so that the file's order changes nothing
