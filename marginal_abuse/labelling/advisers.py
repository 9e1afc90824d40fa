"""The model whose doubts `suggest` follows: the quick head, a run, or a bundle."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import Input, text_inputs
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.history import History
from marginal_abuse.labelling.head import Features, Floats, Whitening, cross_fit
from marginal_abuse.runs import RunFolder
from marginal_abuse.tasks import Task, dotted

Answers = dict[str, Floats]  # each question's probabilities, as [texts, classes]


@dataclass(frozen=True, eq=False)
class Adviser:
    """A model's questions, the context that it reads, and its answers.

    Attributes:
        answer: Takes a table with `text` and the context's columns.
        out_of_fold: For the training items, where it can answer without having seen their votes.
        history: The texts that a trained model has met, if it records them.
    """

    tasks: dict[str, Task]
    context: tuple[str, ...]
    answer: Callable[[pl.DataFrame], Answers]
    out_of_fold: Answers | None = None
    history: History | None = None

    def on_training(self, training: Questions) -> Answers:
        if self.out_of_fold is not None:
            return self.out_of_fold
        answers = self.answer(training.items)
        return {name: answers[name][training.rows[name]] for name in self.tasks}

    def check_fits(self, labels: Questions) -> None:
        for name, task in self.tasks.items():
            if name not in labels.votes or Task.of(labels.votes[name]) != task:
                theirs = {name: Task.of(votes) for name, votes in labels.votes.items()}
                raise UserError(
                    f"The model answers {_described(self.tasks)}, but the labels hold "
                    f"{_described(theirs)}. Read them with the settings that trained the model, "
                    "such as --label, --positive or --grades."
                )


def frozen_features(
    labels: Questions, encoder: str
) -> tuple[Features, Callable[[list[Input]], Features]]:
    """The labelled items' features, from the cache if possible, and a way to compute others."""
    from marginal_abuse.encoding.features import TextFeatures

    inputs = text_inputs(labels.items, labels.first.context)
    reader = TextFeatures.load(encoder, texts=[part for each in inputs for part in each])
    return reader.cached(inputs), reader.computed


def quick_adviser(
    training: Questions,
    features: Features,
    units: NDArray[np.int64],
    encode: Callable[[list[Input]], Features],
) -> Adviser:
    """A head for each question. `features` and `units` have a row for each training item."""
    whitening, context = Whitening.of(features), training.first.context
    whitened, fits = whitening(features), {}
    for name, votes in training.votes.items():
        if len(rows := training.rows[name]):
            fits[name] = cross_fit(
                Task.of(votes), whitened[rows], votes.class_shares(), units[rows]
            )

    def answer(texts: pl.DataFrame) -> Answers:
        encoded = whitening(encode(text_inputs(texts, context)))
        return {name: fit.head(encoded) for name, fit in fits.items()}

    tasks = {name: fit.head.task for name, fit in fits.items()}
    return Adviser(tasks, context, answer, {name: fit.out_of_fold for name, fit in fits.items()})


def trained_adviser(given: str | os.PathLike[str]) -> Adviser:
    """The model in a run's folder or a bundle."""
    from marginal_abuse.serving.bundle import MANIFEST

    if (run := RunFolder.of(given)).best.is_file():
        return _of_run(run)
    if (run.path / MANIFEST).is_file():
        return _of_bundle(run)
    raise UserError(
        f"{given} is neither a run nor a bundle. --run takes a folder that `fit` or `export` wrote."
    )


def _of_run(run: RunFolder) -> Adviser:
    import torch

    from marginal_abuse.encoding.features import TextFeatures
    from marginal_abuse.models import Classifier

    model = Classifier.load_from_checkpoint(run.best).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    reader = TextFeatures(model.encoder, model.tokenizer, model.max_length)

    def answer(texts: pl.DataFrame) -> Answers:
        scores = model.scores_from(reader.computed(text_inputs(texts, model.spec.context)))
        each = zip(model.members, scores, strict=True)
        return {member.question: member.task.expand(own) for member, own in each}

    history = History.of_run(run, model.spec.data_record)
    return Adviser(dict(model.spec.tasks), tuple(model.spec.context), answer, history=history)


def _of_bundle(folder: RunFolder) -> Adviser:
    from marginal_abuse.serving import Scorer
    from marginal_abuse.serving.bundle import Bundle

    scorer = Scorer.load(folder, long_texts="truncate")  # as training will read them
    history = Bundle.read(folder.path).history()

    def answer(texts: pl.DataFrame) -> Answers:
        table = scorer.table(texts["text"], texts if scorer.context else None)
        return {name: _probabilities(table, name, task) for name, task in scorer.tasks.items()}

    return Adviser(scorer.tasks, tuple(scorer.context), answer, history=history)


def _probabilities(table: pl.DataFrame, question: str, task: Task) -> Floats:
    names = [dotted(question, f"p_{name}") for name in task.classes]
    if names[0] in table.columns:
        return table[names].to_numpy()
    return task.expand(table[dotted(question, "score")].to_numpy())


def _described(tasks: dict[str, Task]) -> str:
    return "; ".join(
        f"{name or 'one question'} ({task.kind}: {listed(task.classes)})"
        for name, task in tasks.items()
    )
