"""The settings that a checkpoint brings, and how far the user's may override them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marginal_abuse.aggregation import MajorityVote, get_aggregator
from marginal_abuse.data.source import MAPPING, SIDE_FILES, label_values, question_list
from marginal_abuse.errors import UserError, listed
from marginal_abuse.models import Classifier
from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, plain_values
from marginal_abuse.plugins import class_path, import_stored_class
from marginal_abuse.presets import locate

if TYPE_CHECKING:
    from marginal_abuse.training.datamodule import RaterDataModule

_LABEL_LISTS = [f"--data.source.{name}" for name in (*MAPPING, "skip", "context")]
_LABEL_LISTS.append("--data.exclude_raters")
_OF_ONE_FILE = ("encoding", *SIDE_FILES)
_FIXED_BY_TRAINING = [
    ("model", "readout"),
    ("model", "frozen"),
    ("model", "aggregator"),
    ("data", "aggregator"),
    ("data", "soft"),
]


def as_typed(options: Sequence[str]) -> list[str]:
    """Find shipped configs and aggregators by name. Quote labels, since YAML reads `[010]` as 8."""
    prepared: list[str] = []
    for option in map(str, options):
        name, equals, value = option.partition("=")
        if name == "--gold":  # as in the other commands
            prepared.append(f"--data.source.gold{equals}{value}")
        elif option.startswith("--") and equals:
            prepared.append(f"{name}={_value(name, value)}")
        else:
            prepared.append(_value(prepared[-1], option) if prepared else option)
    return prepared


def _value(name: str, value: str) -> str:
    if name in ("-c", "--config") and value.startswith("configs"):
        return str(locate(value))
    if name in _LABEL_LISTS and value != "null" and not value.startswith("--"):
        return value if _is_quoted(value) else json.dumps(label_values(value), ensure_ascii=False)
    is_name = re.fullmatch("[a-z_]+", value) and value != "null"
    if name == "--data.aggregator" and is_name and not Path(value).is_file():
        return json.dumps(plain_values(get_aggregator(value)))
    if name == "--data.source.questions" and value != "null" and not value.startswith("--"):
        return json.dumps(question_list(value), ensure_ascii=False)
    return value


def _is_quoted(value: str) -> bool:
    try:
        values = json.loads(value)
    except ValueError:
        return False
    return isinstance(values, list) and all(isinstance(entry, str) for entry in values)


def stored_settings(checkpoint: dict[str, Any], training: bool) -> dict[str, Any]:
    """The checkpoint's settings. Scoring leaves its precision behind, since bundles use float32."""
    stored = checkpoint[KEY]
    import_stored_class(stored["class_path"], Classifier)
    settings = {
        "model": {"class_path": stored["class_path"], "init_args": checkpoint["hyper_parameters"]},
        "data": checkpoint[DATA_SETTINGS],
        "seed_everything": stored.get("plan", {}).get("seed_everything", 0),
    }
    trainer = {"precision": stored["precision"], **stored.get("schedule", {})}
    return settings | ({"trainer": trainer} if training else {})


def of_other_labels(checkpoint: dict[str, Any], path: str | None) -> dict[str, None]:
    """The stored settings to drop if `path` is not the file that they belong to."""
    stored = checkpoint[DATA_SETTINGS]["source"]
    if not (path and stored["path"]) or Path(path).resolve() == Path(stored["path"]).resolve():
        return {}
    named = [f"data.source.{name}" for name in _OF_ONE_FILE if stored.get(name)]
    return dict.fromkeys(named + ["data.fold"] * bool(checkpoint[DATA_SETTINGS].get("fold")))


def check_same_meaning(
    model: Classifier, data: "RaterDataModule", checkpoint: dict[str, Any]
) -> None:
    """At evaluation time, refuse overrides that would misread the weights or misname the method."""
    given = {"model": plain_values(model.hparams), "data": data.settings()}
    stored = {"model": checkpoint["hyper_parameters"], "data": checkpoint[DATA_SETTINGS]}
    for part, name in _FIXED_BY_TRAINING:
        before, now = (settings[part].get(name) for settings in (stored, given))
        if part == "data" and name == "aggregator":  # None stands for majority vote
            before, now = (value or plain_values(MajorityVote()) for value in (before, now))
        if (before or None) != (now or None):  # an older checkpoint may lack the setting
            raise UserError(f"The model was trained with {part}.{name} = {before}, not {now}.")
    if bool(before := checkpoint[KEY]["context"]) != bool(data.source.context):
        needs = f"the context columns {listed(before)}" if before else "no context"
        raise UserError(
            f"The model was trained to read {needs}. Set --data.source.context to match."
        )


def check_same_model(model: Classifier, checkpoint: dict[str, Any]) -> None:
    """Overrides that the stored weights would silently ignore are refused."""
    pairs = [("method", checkpoint[KEY]["class_path"], class_path(type(model)))]
    if not model.hparams.get("first_step"):
        pairs.append(
            ("encoder", checkpoint["hyper_parameters"]["encoder"], model.hparams["encoder"])
        )
    for name, stored, given in pairs:
        if stored != given:
            raise UserError(f"The checkpoint's {name} is {stored}, and cannot become {given}.")
