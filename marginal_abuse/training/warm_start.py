"""Go on from the model in a run or a bundle, with new items and new raters."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from marginal_abuse.data import Questions
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.history import History
from marginal_abuse.files import read_json
from marginal_abuse.models import Classifier
from marginal_abuse.models.base import DEFAULT_ENCODER
from marginal_abuse.models.carrying import carry_over, mean_head
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.models.network import Line
from marginal_abuse.models.spec import TrainingSpec
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.backends import load_encoder
from marginal_abuse.serving.bundle import MANIFEST, Bundle
from marginal_abuse.tasks import Task
from marginal_abuse.training.overrides import stored_settings
from marginal_abuse.training.provenance import Record, label_sides, texts_record

logger = logging.getLogger(__name__)

_OF_THE_ENCODER = ("encoder", "readout", "max_length", "frozen")
_RATER_FILTERS = ("exclude_raters", "min_rater_votes", "top_raters")


def checkpoint_in(given: str | os.PathLike[str], purpose: str) -> Path:
    """The checkpoint that a run folder or a file stands for."""
    path = Path(given)
    if not (found := RunFolder(path).best if path.is_dir() else path).is_file():
        raise UserError(f"{purpose}, and there is no {found}. Give the folder that `fit` wrote.")
    return found


def record_of(checkpoint: Path, record: Record) -> Record:
    """A checkpoint's data record, with the texts that an older one lacks if they can be found."""
    return record | texts_record(History.of_run(RunFolder(checkpoint.parent), record))


def earlier_settings(given: str) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """What a warm start keeps unless it is told otherwise: the method, and the encoder's settings.

    A bundle does not say how it was trained, so it has no method.
    """
    if _is_bundle(given):
        bundle, manifest = Bundle.read(Path(given)), read_json(Path(given, MANIFEST))
        frozen = bool(manifest.get("frozen"))
        readout = "mean" if frozen and bundle.readout == "middle_and_last" else bundle.readout
        values = manifest["encoder"], readout, bundle.max_length, frozen
        return None, {f"model.{n}": v for n, v in zip(_OF_THE_ENCODER, values, strict=True)}
    stored = stored_settings(read_checkpoint(_checkpoint(given)), training=False)
    arguments = stored["model"]["init_args"]
    for name in ("first_step", "warm_start", "compile"):
        arguments.pop(name, None)
    method = {f"data.{name}": stored["data"][name] for name in ("aggregator", "soft")}
    of_encoder = {f"model.{name}": arguments[name] for name in _OF_THE_ENCODER if name in arguments}
    return method | {"model": stored["model"]}, of_encoder


@dataclass(frozen=True, eq=False)
class Earlier:
    """The model to go on from.

    Attributes:
        path: Its run or bundle.
        name: The name of the encoder that it began with.
        encoder: Its trained encoder.
        tokenizer: Texts to token ids.
        record: The items that it has met, or None if a bundle does not say.
        model: The whole model, if it comes from a run.
        lines: From a bundle, each question's kind and the mean of its heads.
    """

    path: str
    name: str
    encoder: Encoder
    tokenizer: Tokenizer
    record: Record | None
    model: Classifier | None = None
    lines: dict[str, tuple[Task, Line]] = field(default_factory=dict)

    @classmethod
    def load(cls, given: str) -> "Earlier":
        if not _is_bundle(given):
            model = Classifier.load_from_checkpoint(path := _checkpoint(given))
            record = record_of(path, model.spec.data_record)
            return cls(
                given, model.hparams["encoder"], model.encoder, model.tokenizer, record, model
            )
        bundle, known = Bundle.read(Path(given)), None
        if history := bundle.history():
            known = texts_record(history)
        lines = {
            question: (head.task, mean_head((head.weight, head.bias), head.pooling))
            for question, head in bundle.heads.items()
        }
        name = read_json(bundle.folder / MANIFEST)["encoder"]
        return cls(given, name, load_encoder(bundle), bundle.tokenizer, known, lines=lines)

    def check_settings(self, model: Classifier) -> None:
        if model.hparams["encoder"] not in (self.name, DEFAULT_ENCODER):
            raise UserError(
                f"A warm start keeps the encoder of {self.path}, which is {self.name}. Leave "
                "--model.encoder out, or use `distil` to move a model to another encoder."
            )
        if (model.readout == "native") != (self.encoder.readout == "native"):
            raise UserError(
                f"{self.path} has the readout {self.encoder.readout!r}, and a warm start cannot "
                f"change it to {model.readout!r}. `distil` makes a model with the native one."
            )
        model.hparams["encoder"] = self.name

    def check_filters(self, settings: dict[str, Any]) -> None:
        """Warn if this run lacks the earlier one's groups or rater filters."""
        before = self.model.spec.data_settings if self.model else {}
        if (group := before.get("source", {}).get("group")) and not settings["source"]["group"]:
            logger.warning(
                f"{self.path} was split with --data.source.group {group}, and a warm start does "
                "not keep that. Give it again, or a group may be both trained on and tested."
            )
        for name in _RATER_FILTERS:
            if before.get(name) and not settings[name]:
                logger.warning(
                    f"{self.path} was trained with --data.{name}, and a warm start does not keep "
                    "that. Give it again, or the raters whom it left out are trained on."
                )

    def check_labels(self, questions: Questions) -> None:
        """Warn of labels that the earlier run read as yes and this one as no, or the reverse."""
        before = (self.record or {}).get("sides", {})  # a bundle or an older checkpoint lacks them
        for name, now in label_sides(questions).items():
            was = before.get(name, {})
            if changed := [label for label, side in now.items() if was.get(label, side) != side]:
                about = f"{name}: " if name else ""
                logger.warning(
                    f"{about}These labels have changed sides between positive and negative since "
                    f"{self.path} was trained: {listed(changed)}. Unless you have changed what to "
                    "flag, give the settings for reading labels as you did then."
                )

    def build(self, model: Classifier, spec: TrainingSpec) -> None:
        """Build `model` on this encoder, with as much of the heads as fits it."""
        alike = model.readout == self.encoder.readout  # then the heads read the same features
        frozen, old = model.hparams["frozen"], self.model
        members = {
            member.question: member
            for member in (old.members if old and alike and old.hparams["frozen"] == frozen else ())
            if member.task == spec.tasks.get(member.question)
        }
        lines = {
            name: line for name, (task, line) in self.lines.items() if task == spec.tasks.get(name)
        }
        for name, member in members.items():
            lines[name] = mean_head(member.linear_head(self.encoder.width), member.pool())
        lines = lines if alike and not frozen else {}
        encoder = self.encoder if alike else Encoder(self.encoder.model, model.readout)
        model.build(spec, encoder.train(), lines)
        whole = [
            own.question
            for own in model.members
            if own.question in members and carry_over(members[own.question], own)
        ]
        if old and whole and frozen:  # those heads read the features as they were standardised
            for own in model.members:
                own.scaler.load_state_dict(old.scaler.state_dict())
        logger.info(f"Going on from {self.path}, with its encoder ({self.name}).")
        for own in model.members:
            self._report(
                own, members.get(own.question), own.question in whole, own.question in lines
            )

    def _report(self, new: Classifier, old: Classifier | None, whole: bool, mean: bool) -> None:
        head = f"The head for {listed([new.question])}" if new.question else "The head"
        if whole and old and new.n_heads > 1:
            known = int(np.isin(new.crowd.raters, old.crowd.raters).sum())
            added = new.n_heads - known
            rest = f" Each new rater ({added:,} in all) starts as the average rater." * (added > 0)
            logger.info(f"{head} keeps what it learnt about {known:,} known raters.{rest}")
        elif mean and not whole and new.n_heads > 1:
            why = "It was trained by another method" if old else "A bundle names no raters"
            logger.info(f"{head} starts as the earlier average. {why}, so raters start alike.")
        elif not (mean or whole):
            tasks = (
                self.model.spec.tasks if self.model else {n: t for n, (t, _) in self.lines.items()}
            )
            if (task := tasks.get(new.question)) == new.task:
                logger.info(f"{head} starts afresh, since it is frozen or reads other features.")
            elif task is None:
                logger.warning(f"{head} starts afresh: the earlier model has no such question.")
            else:
                logger.warning(
                    f"{head} starts afresh: the earlier model's answers are {_answers(task)}, and "
                    f"these labels' are {_answers(new.task)}. If the question is the same, give "
                    "--data.source.positive or --data.source.grades as before."
                )


def _answers(task: Task) -> str:
    return f"{listed(task.classes)} ({task.kind})"


def _is_bundle(given: str) -> bool:
    return Path(given, MANIFEST).is_file()


def _checkpoint(given: str) -> Path:
    return checkpoint_in(given, "A warm start needs a run or a bundle")
