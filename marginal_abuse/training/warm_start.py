"""Go on from the model in a run or a bundle, with new items and new raters.

That is a warm start. A layer is a nested dict of settings, which the user's own override. A readout
is how an encoder makes one vector of a text's tokens, and a model's members are its instances that
answer one question each.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marginal_abuse.data.history import History, require_history
from marginal_abuse.data.loading import READ_AS
from marginal_abuse.data.source import DEFAULTS, MAPPING
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import read_json
from marginal_abuse.migrations import Stored, source_to_hand_on
from marginal_abuse.models.base import Classifier, Line
from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, TrainingSpec, read_checkpoint
from marginal_abuse.reports import titled
from marginal_abuse.runs import RunFolder, checkpoint_of
from marginal_abuse.serving.backends import load_encoder
from marginal_abuse.serving.bundle import MANIFEST, Bundle, Head
from marginal_abuse.training.config import SOURCE, RunConfig, given

logger = logging.getLogger(__name__)

# What a run hands on unless it is given anew. The columns of ids and texts are not among these,
# since they belong to one file.
_OF_THE_ENCODER = ("encoder", "readout", "max_length", "frozen")
_OF_THE_DATA = ("exclude_raters", "min_rater_votes", "top_raters", "normalise", "sentences")
_USUAL = DEFAULTS | {"normalise": True}
_MEANING = (*MAPPING, "questions")
_SPLIT_BY = ("split", "time")
_READING = ("label", "skip", "rater_scope", "context", "group", *_MEANING, *_SPLIT_BY, *DEFAULTS)


def kept_settings(start: str, chosen: RunConfig) -> tuple[Stored | None, Stored]:
    """Return two layers from the run or bundle at `start`: (its method, the other kept settings).

    The method has the class and arguments under `model`, and `aggregator` and `soft` under `data`.
    It is None for a blend, and for a bundle, which does not say how it was trained. The other layer
    has the encoder's settings under `model`, and, from a run, `_OF_THE_DATA` and the `source`
    under `data`. `chosen` has the user's settings.
    """
    if _is_bundle(start):
        settings = _picked(Bundle.read(Path(start)).record, _OF_THE_ENCODER)
        if settings.get("frozen") and settings["readout"] == "middle_and_last":
            settings["readout"] = "mean"  # which a frozen model reads as both
        return None, {"model": settings}
    checkpoint = read_checkpoint(checkpoint_of(start))
    model = checkpoint["hyper_parameters"]
    data = checkpoint[DATA_SETTINGS]
    for name in ("first_step", "warm_start", "compile"):
        model.pop(name, None)
    method = {
        "model": {"class_path": checkpoint[KEY]["class_path"], **model},
        "data": _picked(data, ("aggregator", "soft")),
    }
    filters = _picked(data, _OF_THE_DATA)
    source = kept_source(data["source"], chosen.under(SOURCE))
    kept = (source | filters).items()
    if shown := [f"{k} {v}" for k, v in kept if v != _USUAL.get(k) and f"data.{k}" not in chosen]:
        logger.info(f"Kept from {start}: {', '.join(shown)}.")
    others = {"model": _picked(model, _OF_THE_ENCODER), "data": filters | {"source": source}}
    is_blend = "head_weights" in model
    return None if is_blend else method, others


def kept_source(stored: Stored, chosen: Stored) -> Stored:
    """Return the fields of a `stored` `Source` that say what labels mean and how items split.

    All three dicts hold fields by name. Those that the user has `chosen` anew are left out, and so
    are those that could contradict them.
    """
    path = stored["path"]
    names = {*_READING, "harmless"}
    stored = source_to_hand_on(stored)
    if path and (read_as := Path(path).parent / READ_AS).is_file():
        stored = read_json(read_as)  # the votes of a frame were saved with their labels mapped
    elif chosen.get("path") and str(Path(chosen["path"]).resolve()) == path:
        names |= {"gold", "gold_sample"}  # whose ids are that file's
    # Part of an earlier answer could contradict a new one, as `negative` could `positive`.
    if given(chosen).keys() & _MEANING:
        names -= {*_MEANING, "harmless"}
    if given(chosen).keys() & _SPLIT_BY:
        names -= set(_SPLIT_BY)
    if stored.get("test_fraction") == 0:  # as in a build. The next model is tested on new items
        names -= {"test_fraction"}
    if chosen.get("questions"):
        names -= {"label"}
    return _picked(stored, sorted(names - chosen.keys()))


def _picked(settings: Mapping[str, Any], names: Iterable[str]) -> Stored:
    """Return those of the named settings that have a value."""
    return given({name: settings.get(name) for name in names})


class WarmStart:
    """The model to go on from.

    Attributes:
        encoder: Its trained encoder.
        tokenizer: Texts to token ids.
        history: The items that it has seen.
    """

    def __init__(self, path: str, new: Classifier, unseen: bool) -> None:
        """Load a run or a bundle, and refuse a `new` model that cannot take its encoder.

        `unseen` is the user's word that a model with no history never saw the new items.
        """
        self._path = path
        self._old = None
        if _is_bundle(path):
            bundle = Bundle.read(Path(path))
            name = bundle.record["encoder"]
            history = bundle.history()
            self._subject = bundle.record.get("subject")
            self._heads = bundle.heads
            self.encoder = load_encoder(bundle)
            self.tokenizer = bundle.tokenizer
        else:
            old = self._old = Classifier.load_from_checkpoint(checkpoint := checkpoint_of(path))
            history = History.of_run(RunFolder(checkpoint.parent), old.spec.data_record)
            self._subject = old.spec.data_record.get("subject")
            name = old.hparams.encoder
            self.encoder = old.encoder
            self.tokenizer = old.tokenizer
            self._heads = {m.question: Head(*m.linear_head(), m.pool()) for m in old.members}
        if not new.encoder_was_given:
            new.hparams.encoder = name
        elif new.hparams.encoder not in (name, name.rpartition("@")[0]):
            raise UserError(
                f"A warm start keeps the encoder of {path}, which is {name}. Leave --encoder out, "
                "or use `distil` to move a model to another encoder."
            )
        if (new.readout == "native") != (self.encoder.readout == "native"):
            raise UserError(
                f"{path} has the readout {self.encoder.readout!r}, and a warm start cannot change "
                f"it to {new.readout!r}. `distil` makes a model with the native one."
            )
        changes_layers = new.hparams.frozen_layers is not None or new.readout != "mean"
        if type(self.encoder) is not Encoder and (changes_layers or self.encoder.readout != "mean"):
            raise UserError(
                f"{path} is a blend or a model of character n-grams. Only a blend can go on, and "
                "only as a whole: with no --frozen, --model.frozen_layers or --model.readout."
            )
        self.history = require_history(history, path, unseen)

    def build(self, model: Classifier, spec: TrainingSpec) -> None:
        """Build `model` on this encoder, with as much of the heads as fits it."""
        old = self._old
        heads = self._heads
        frozen = model.hparams.frozen
        alike = model.readout == self.encoder.readout  # then the heads read the same features
        encoder = self.encoder if alike else Encoder(self.encoder.model, model.readout)
        if old and old.hparams.frozen != frozen:  # only one of the two standardises them
            alike = False
        shared = [name for name, head in heads.items() if spec.tasks.get(name) == head.task]
        if "" in shared:  # later labels may have a general name for the same question
            spec.data_record["subject"] = spec.data_record["subject"] or self._subject
        starts = {name: _mean_head(heads[name]) for name in shared if alike and not frozen}
        members = {member.question: member for member in old.members} if old and alike else {}
        model.build(spec, encoder.train(), starts)

        logger.info(f"Going on from {self._path}, with its encoder ({model.hparams['encoder']}).")
        for new in model.members:
            name = new.question
            head = f"The head for {name!r}" if name else "The head"
            if name not in heads:
                logger.warning(f"{head} starts afresh: the earlier model has no such question.")
            elif name not in shared:
                old_task = heads[name].task
                logger.warning(
                    f"{head} starts afresh: the earlier model's answers are "
                    f"{listed(old_task.classes)} ({old_task.kind}), and these labels' are "
                    f"{listed(new.task.classes)} ({new.task.kind}). If the question is the same, "
                    "say which labels are --positive, which are the --grades, or which is "
                    "--harmless, as for that model."
                )
            elif name in members and _transfer_head(members[name], new):
                if new.n_heads > 1:
                    known = np.isin(new.crowd.raters, members[name].crowd.raters).sum()
                    logger.info(
                        f"{head} keeps what it learnt about {known:,} known raters. Each new rater "
                        f"({new.n_heads - known:,} in all) starts as the average rater."
                    )
            elif name not in starts:
                logger.info(f"{head} starts afresh, since it is frozen or reads other features.")
            elif new.n_heads > 1:
                logger.info(f"{head} starts as the earlier average, so all raters start alike.")
        if not old:
            return
        if any(member.is_warm for member in model.members):
            for member in model.members:  # frozen heads read the features as they were standardised
                member.scaler.load_state_dict(old.scaler.state_dict())
        for name, sides in spec.data_record["sides"].items():
            before = old.spec.data_record.get("sides", {}).get(name, {})
            if changed := [
                label for label, side in sides.items() if before.get(label, side) != side
            ]:
                problem = (
                    "These labels have changed sides between positive and negative since "
                    f"{self._path} was trained: {listed(changed)}. Unless you have changed what to "
                    "flag, leave out the settings that say so: a warm start keeps the earlier ones."
                )
                logger.warning(titled(name, problem))


def _mean_head(head: Head) -> Line:
    """Return (weights [logits, width], biases [logits]) of the average of the raters' heads.

    Raters are weighed as the pooling weighs them, or alike under a dense pooling.
    """
    shares = None if head.pooling.kind == "dense" else head.pooling.weights
    weight, bias = (
        np.average(part.reshape(-1, head.task.n_logits, *part.shape[1:]), 0, shares)
        for part in (head.weight, head.bias)
    )
    return weight, bias


def _transfer_head(old: Classifier, new: Classifier) -> bool:
    """Give `new` the head of `old`, if they are of one method and shape. Return whether they are.

    A known rater keeps their terms, and a new one gets the mean of the earlier raters' terms.
    """
    carried = _head_state(old)
    wanted = _head_state(new)
    crowd = new.crowd
    if type(old) is not type(new) or carried.keys() != wanted.keys():
        return False
    with torch.random.fork_rng([]):  # the axes that grow with one more rater are the raters'
        wider = type(new)(**new.hparams)
        larger_crowd = replace(crowd, raters=[*crowd.raters, ""], n_votes=[*crowd.n_votes, 1])
        wider.build_head(new.question, larger_crowd, new.width)
    place = {rater: row for row, rater in enumerate(old.crowd.raters)}
    rows = [place.get(rater, -1) for rater in crowd.raters]
    shares = torch.tensor(old.crowd.n_votes) / sum(old.crowd.n_votes)
    for name, widened in _head_state(wider).items():
        for axis in np.flatnonzero(np.not_equal(wanted[name].shape, widened.shape)).tolist():
            by_rater = carried[name].movedim(axis, 0).unflatten(0, (len(place), -1))
            mean = torch.tensordot(shares, by_rater, dims=1)
            carried[name] = torch.cat([by_rater, mean[None]])[rows].flatten(0, 1).movedim(0, axis)
        if carried[name].shape != wanted[name].shape:
            return False
    new.load_state_dict(carried, strict=False)
    new.is_warm = True
    return True


def _head_state(member: Classifier) -> dict[str, torch.Tensor]:
    """Return one question's part of the `state_dict`: without the encoder or other questions."""
    state = member.state_dict().items()
    return {name: value for name, value in state if not name.startswith(("encoder.", "others."))}


def _is_bundle(path: str) -> bool:
    return Path(path, MANIFEST).is_file()
