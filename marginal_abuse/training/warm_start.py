"""Go on from the model in a run or a bundle, with new items and new raters."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from marginal_abuse.data.history import History, require_history
from marginal_abuse.data.loading import READ_AS
from marginal_abuse.data.source import DEFAULTS, MAPPING
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import read_json
from marginal_abuse.models import Classifier
from marginal_abuse.models.base import mean_head, transfer_head
from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, TrainingSpec, read_checkpoint
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.backends import load_encoder
from marginal_abuse.serving.bundle import MANIFEST, Bundle
from marginal_abuse.training.config import SOURCE, RunConfig, given

logger = logging.getLogger(__name__)

# What a run hands on unless it is given anew. The columns of ids and texts are not among these,
# since they belong to one file.
_OF_THE_ENCODER = ("encoder", "readout", "max_length", "frozen")
_RATER_FILTERS = ("exclude_raters", "min_rater_votes", "top_raters")
_MEANING = (*MAPPING, "questions")
_SPLIT_BY = ("split", "time")
_READING = ("label", "skip", "rater_scope", "context", "group", *_MEANING, *_SPLIT_BY, *DEFAULTS)


def kept_settings(start: str, chosen: RunConfig) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return two layers for a warm start: the earlier method, and the other settings that it keeps.

    `chosen` has the user's settings. A bundle does not say how it was trained, so it has no method.
    """
    if _is_bundle(start):
        record = Bundle.read(Path(start)).record
        settings = given({name: record.get(name) for name in _OF_THE_ENCODER})
        if settings.get("frozen") and settings["readout"] == "middle_and_last":
            settings["readout"] = "mean"  # which a frozen model reads as both
        return None, {"model": settings}
    checkpoint = read_checkpoint(_checkpoint_in(start))
    model, data = checkpoint["hyper_parameters"], checkpoint[DATA_SETTINGS]
    for name in ("first_step", "warm_start", "compile"):
        model.pop(name, None)
    method = {
        "model": {"class_path": checkpoint[KEY]["class_path"], **model},
        "data": {"aggregator": data["aggregator"], "soft": data["soft"]},
    }
    filters = given({name: data.get(name) for name in _RATER_FILTERS})
    source = kept_source(data["source"], chosen.under(SOURCE))
    kept = (source | filters).items()
    if shown := [f"{k} {v}" for k, v in kept if v != DEFAULTS.get(k) and f"data.{k}" not in chosen]:
        logger.info(f"Kept from {start}: {', '.join(shown)}.")
    encoder = {name: model[name] for name in _OF_THE_ENCODER if name in model}
    return method, {"model": encoder, "data": filters | {"source": source}}


def kept_source(stored: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a stored `Source` that say what labels mean and how items split."""
    path, names = stored["path"], set(_READING) - chosen.keys()
    if path and (read_as := Path(path).parent / READ_AS).is_file():
        stored = read_json(read_as)  # the votes of a frame were saved with their labels mapped
    elif str(stored["label"] or stored.get("questions")).count("vote_label"):  # MIGRATION
        names -= {"label", "split", *_MEANING}  # those of release 0.1's copy of a frame
    elif path and chosen.get("path") and Path(chosen["path"]).resolve() == Path(path):
        names |= {"gold"} - chosen.keys()  # whose ids are that file's
    # Part of an earlier answer could contradict a new one, as `negative` could `positive`.
    for together in (_MEANING, _SPLIT_BY):
        if given(chosen).keys() & together:
            names -= set(together)
    if chosen.get("questions"):
        names -= {"label"}
    return given({name: value for name, value in stored.items() if name in names})


class WarmStart:
    """The model to go on from.

    Attributes:
        encoder: Its trained encoder.
        tokenizer: Texts to token ids.
        history: The items that it has seen.
    """

    def __init__(self, path: str, new: Classifier, unseen: bool) -> None:
        """Load a run or a bundle, and refuse a `new` model that cannot take its encoder."""
        self._path, self._old = path, None
        if _is_bundle(path):
            bundle = Bundle.read(Path(path))
            history = bundle.history()
            name, self.tokenizer = bundle.record["encoder"], bundle.tokenizer
            self.encoder = load_encoder(bundle)
            self._tasks = {question: head.task for question, head in bundle.heads.items()}
            self._mean_heads = {
                question: mean_head((head.weight, head.bias), head.pooling)
                for question, head in bundle.heads.items()
            }
        else:
            old = self._old = Classifier.load_from_checkpoint(checkpoint := _checkpoint_in(path))
            history = History.of_run(RunFolder(checkpoint.parent), old.spec.data_record)
            name, self.tokenizer = old.hparams["encoder"], old.tokenizer
            self.encoder, self._tasks = old.encoder, old.spec.tasks
            self._mean_heads = {}
        if new.encoder_was_given and new.hparams["encoder"] != name:
            raise UserError(
                f"A warm start keeps the encoder of {path}, which is {name}. Leave --encoder out, "
                "or use `distil` to move a model to another encoder."
            )
        if (new.readout == "native") != (self.encoder.readout == "native"):
            raise UserError(
                f"{path} has the readout {self.encoder.readout!r}, and a warm start cannot change "
                f"it to {new.readout!r}. `distil` makes a model with the native one."
            )
        new.hparams["encoder"] = name
        self.history = require_history(history, path, unseen)

    def build(self, model: Classifier, spec: TrainingSpec) -> None:
        """Build `model` on this encoder, with as much of the heads as fits it."""
        old, frozen = self._old, model.hparams["frozen"]
        alike = model.readout == self.encoder.readout  # then the heads read the same features
        shared = [name for name, task in spec.tasks.items() if self._tasks.get(name) == task]
        members, starts = {}, {}
        if old and alike and old.hparams["frozen"] == frozen:
            members = {member.question: member for member in old.members}
            for name, member in members.items():
                self._mean_heads[name] = mean_head(member.linear_head(old.width), member.pool())
        if alike and not frozen:
            starts = {name: head for name, head in self._mean_heads.items() if name in shared}
        encoder = self.encoder if alike else Encoder(self.encoder.model, model.readout)
        model.build(spec, encoder.train(), starts)

        logger.info(f"Going on from {self._path}, with its encoder ({model.hparams['encoder']}).")
        for new in model.members:
            name = new.question
            head = f"The head for {name!r}" if name else "The head"
            if name not in self._tasks:
                logger.warning(f"{head} starts afresh: the earlier model has no such question.")
            elif name not in shared:
                was, now = (
                    f"{listed(t.classes)} ({t.kind})" for t in (self._tasks[name], new.task)
                )
                logger.warning(
                    f"{head} starts afresh: the earlier model's answers are {was}, and these "
                    f"labels' are {now}. If the question is the same, say which labels are "
                    "--positive, or which are the --grades."
                )
            elif name in members and transfer_head(members[name], new):
                _report_raters(head, members[name], new)
            elif name not in starts:
                logger.info(f"{head} starts afresh, since it is frozen or reads other features.")
            elif new.n_heads > 1:
                why = "It was trained by another method" if old else "A bundle names no raters"
                logger.info(f"{head} starts as the earlier average. {why}, so raters start alike.")
        if old and any(member.is_warm for member in model.members):
            for member in model.members:  # frozen heads read the features as they were standardised
                member.scaler.load_state_dict(old.scaler.state_dict())
        if old:
            self._warn_of_changed_sides(old.spec.data_record.get("sides", {}), spec.data_record)

    def _warn_of_changed_sides(self, before: dict[str, Any], record: dict[str, Any]) -> None:
        """Warn of labels that the earlier run read as yes and this one as no, or the reverse."""
        for name, now in record["sides"].items():
            was = before.get(name, {})
            if changed := [label for label, side in now.items() if was.get(label, side) != side]:
                about = f"{name}: " if name else ""
                logger.warning(
                    f"{about}These labels have changed sides between positive and negative since "
                    f"{self._path} was trained: {listed(changed)}. Unless you have changed what to "
                    "flag, leave out the settings that say so: a warm start keeps the earlier ones."
                )


def _report_raters(head: str, old: Classifier, new: Classifier) -> None:
    if new.n_heads > 1:
        known = np.isin(new.crowd.raters, old.crowd.raters).sum()
        message = f"{head} keeps what it learnt about {known:,} known raters."
        if added := new.n_heads - known:
            message += f" Each new rater ({added:,} in all) starts as the average rater."
        logger.info(message)


def _is_bundle(path: str) -> bool:
    return Path(path, MANIFEST).is_file()


def _checkpoint_in(path: str) -> Path:
    """Return the checkpoint that a run folder or a file stands for."""
    found = RunFolder(Path(path)).best if Path(path).is_dir() else Path(path)
    if not found.is_file():
        raise UserError(f"A warm start needs a run or a bundle, and there is no {found}.")
    return found
