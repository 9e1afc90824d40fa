"""Every stored format's version, and the steps that turn what an older release stored into today's.

To change a format, add a step to its row of `FORMATS`, which raises its version, and store a
sample in tests/compatibility/. The steps work on plain values, so the rest of the package sees
only today's formats.
"""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from marginal_abuse.errors import UserError
from marginal_abuse.files import sha256

if TYPE_CHECKING:
    import polars as pl

logger = logging.getLogger(__name__)

Stored = dict[str, Any]  # the content of a file, or a part of it, as plain values

# Version 1 of every format knew one yes/no question, and no context.
_YES_NO = {"kind": "binary", "classes": ["0", "1"]}


def _checkpoint_1_to_2(ours: Stored) -> Stored:
    """Return this package's part of a checkpoint, as that of one unnamed yes/no question.

    Its `crowd`, the facts about the training votes, moves to `crowds[""]`. There the
    `positive_rate` becomes each class's share, in `shares`.
    """
    if "crowd" not in ours:
        return ours  # it is incomplete, which `read_checkpoint` reports
    crowd = dict(ours["crowd"])
    rate = crowd.pop("positive_rate")
    crowd |= {"shares": [1 - rate, rate], "task": _YES_NO}
    if pooling := ours.get("pooling"):
        ours = ours | {"pooling": pooling | {"task": _YES_NO}}
    return ours | {"crowds": {"": crowd}, "context": []}


def _predictions_1_to_2(metadata: Stored) -> Stored:
    """Return a predictions file's metadata, with `unit` and `gold` listed under `foreign`.

    A foreign column came from the user's label file. Version 1 wrote neither of these itself.
    """
    return {"foreign": ["unit", "gold"]} | metadata


def _evaluation_1_to_2(content: Stored) -> Stored:
    """Return the evaluation with a yes/no `task`, and with `judged`.

    That is true if its test split has at least five items of each class.
    """
    n_items, n_positive = content["test"]["n_items"], content["test"]["n_positive"]
    return {"task": _YES_NO, "judged": min(n_positive, n_items - n_positive) >= 5} | content


def with_later_keys(evaluation: Stored) -> Stored:
    """Return an evaluation with defaults for the keys that its format gained without a new version.

    The parts under `questions` and `views` get all of them too. Each part's reader takes those that
    it knows.
    """
    inner = {
        level: {name: with_later_keys(part) for name, part in evaluation[level].items()}
        for level in evaluation.keys() & {"questions", "views"}
    }
    return {
        "frozen": False,
        "out_of_fold": False,
        "as_shipped": False,
        "private_groups": [],
        "rater_groups": {},
        "rater_group_findings": [],
        "prevalence": evaluation["target"]["prevalence"],
        **dict.fromkeys(("gold", "new_items", "against", "mistakes", "survey_equivalence")),
        **evaluation,
        **inner,
    }


def _bundle_1_to_2(manifest: Stored) -> Stored:
    """Return a bundle's manifest as that of a yes/no question with no context."""
    return manifest | {
        "context": [],
        "tokenizer": manifest["tokenizer"] | {"separator": []},
        "pooling": manifest["pooling"] | {"task": _YES_NO},
    }


def _bundle_2_to_3(manifest: Stored) -> Stored:
    """Return the manifest, with no thresholds for int8 and the encoder's files as `renamed`.

    In version 2 those files had other names, and int8 had no thresholds of its own.
    """
    renamed = {"config.json": "encoder.json", "model.safetensors": "encoder.safetensors"}
    return manifest | {"on_int8": None, "renamed": renamed}


def _bundle_6_to_7(manifest: Stored) -> Stored:
    """Return the manifest with its `target` and its `unfit` decisions, as far as it tells them.

    Only actions recorded a target, and gave its confidence and prevalence in words. Without
    actions, only a lone decision had its verdict recorded.
    """

    def with_unfit(part: Stored) -> Stored:
        """Return one backend's part of the manifest, with `actions` and `unfit`."""
        actions = part.get("actions", [])
        statuses = {"": manifest.get("verdict")}
        statuses |= {each["decision"]: each["verdict"]["status"] for each in actions[::-1]}
        return part | {"actions": actions, "unfit": [n for n in statuses if statuses[n] == "unfit"]}

    manifest = with_unfit(manifest)
    keys = {"name", "decision", "precision", "recall"}
    entries = [{key: each[key] for key in keys & each.keys()} for each in manifest["actions"]]
    words = r"(?:with|precision at) ([\d.]+)% (confidence|prevalence)"
    target = {key: float(f"{n}e-2") for n, key in re.findall(words, str(manifest["actions"]))}
    int8 = manifest["on_int8"]
    return manifest | {
        "on_int8": int8 and with_unfit(int8),
        "target": target | {"actions": entries},
    }


# Each format's steps, from version 1 up. A step that is `dict` changes nothing: its version keeps
# older releases from misreading a new key, such as `harmless`, `actions` or `normalising`.
# Audits and budgets are written, but never read.
FORMATS: dict[str, list[Callable[[Stored], Stored]]] = {
    "audit": [dict],
    "budget": [],
    "bundle": [_bundle_1_to_2, _bundle_2_to_3, dict, dict, dict, _bundle_6_to_7],
    "build": [],
    "calibrator": [],
    "checkpoint": [_checkpoint_1_to_2, dict, dict],
    "evaluation": [_evaluation_1_to_2, dict],
    "history": [],
    "label model": [],
    "monitor": [],
    "predictions": [_predictions_1_to_2],
    "study": [],
}

# Checkpoints and label models name their classes by module, so a class that moves needs a row.
MOVED_CLASSES = {
    "marginal_abuse.aggregation.triplet.FlyingSquid": "marginal_abuse.aggregation.FlyingSquid",
}


def version_of(kind: str) -> dict[str, int]:
    """Return `{"format_version": n}`, with the version that this release writes of a format.

    `kind` is a key of `FORMATS`.
    """
    return {"format_version": len(FORMATS[kind]) + 1}


def upgraded(kind: str, content: Any, name: object = None) -> Stored:
    """Return stored `content` in today's format. Refuse it if its version is absent or too new.

    `kind` is a key of `FORMATS`. `name` is what an error calls the content, such as its path.
    """
    name, steps = name or f"The {kind}", FORMATS[kind]
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise UserError(f"{name} has no format version: marginal_abuse did not write it.")
    if version > len(steps) + 1:
        raise UserError(
            f"{name} has format version {version}, and this release reads up to {len(steps) + 1}. "
            "Upgrade marginal-abuse."
        )
    for step in steps[version - 1 :]:
        content = step(content)
    return content | version_of(kind)


def with_moved_classes(settings: Any) -> Any:
    """Return stored settings in which each `class_path` names the class where it is today."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: MOVED_CLASSES.get(str(value), value)
        if key == "class_path"
        else with_moved_classes(value)
        for key, value in settings.items()
    }


def with_earlier_draw(source: Stored) -> Stored:
    """Return the fields of a `Source`, with `draw` set if they were stored before it existed.

    Every split was stratified then. A run stores all fields, unlike a config that a user writes.
    """
    was_stored = source.keys() >= {"format", "raters", "time", "split_seed"}
    return {"draw": "stratified"} | source if was_stored else source


def source_to_hand_on(source: Stored) -> Stored:
    """Return the fields of a run's stored `Source`, fit for reading other labels in the same way.

    Release 0.1 saved a frame as a file with a `vote_label` column, and recorded only how to read
    that copy. For such a run, `label`, `split`, `grades` and `questions` become None.
    """
    if "vote_label" not in str(source["label"] or source.get("questions")):
        return source
    return source | dict.fromkeys(("label", "split", "grades", "questions"))


def is_unfinished_unmarked(config: Path) -> bool:
    """Return whether a config.yaml is of a run that release 0.1 began and did not finish.

    That release is known by two of its settings. It left no mark while it trained, but wrote
    used.parquet as it ended. A folder with neither logs nor last.ckpt is a copy of the result.
    """
    text = config.read_bytes() if config.is_file() else b""
    used, *begun = (config.with_name(n).exists() for n in ("used.parquet", "logs", "last.ckpt"))
    return b"backgrounds:" in text and b"harmless:" not in text and any(begun) and not used


def history_from_hash_sets(record: Mapping[str, Any]) -> Stored:
    """Return what `History.from_state` takes, from the hashes that release 0.1 stored.

    `record` may have `items`, `kin` (groups) and `texts`. Each maps a split's name to its hashes.
    """
    state: Stored = {"format_version": [1], "exact_only": ["items" in record or "texts" in record]}
    for old, kind in (("items", "item"), ("kin", "group"), ("texts", "exact")):
        state |= {f"{kind}/{split}": hashes for split, hashes in record.get(old, {}).items()}
    # Replies were among the texts, with the last bit of their hashes flipped.
    replies = record.get("texts", {}).items()
    return state | {f"exact_reply/{split}": np.asarray(hashes) ^ 1 for split, hashes in replies}


def history_from_used_file(run: Path) -> Stored | None:
    """Return what `History.from_state` takes, from the used.parquet of a run of release 0.1.

    Return None if the file is absent or damaged. It does not tell validation texts from training
    texts, so all count as training.
    """
    if (path := run / "used.parquet").is_file():
        import polars as pl  # `Calibrator` imports this module, and needs NumPy alone

        try:
            used = np.frombuffer(b"".join(pl.read_parquet(path, glob=False)["key"]), dtype="<i8")
            return history_from_hash_sets({"texts": {"train": used}})
        except pl.exceptions.PolarsError as error:
            logger.warning("Cannot read %s: %s", path, error)
    return None


def shipped_scores(predictions: Path) -> "pl.DataFrame | None":
    """Return the scores in the shipped.parquet that release 0.1 kept beside a predictions file.

    They are the bundle's scores, with a row for each long text. The table has the file's score
    columns, then `truncated` (false) and `n_windows` (1). Return None if the file is absent,
    damaged, or was made from other predictions.
    """
    if (path := predictions.with_name("shipped.parquet")).is_file():
        import polars as pl

        try:
            content = path.read_bytes()
            if pl.read_parquet_metadata(content).get("predictions_sha256") == sha256(predictions):
                scores = pl.read_parquet(content).drop("row")
                return scores.with_columns(truncated=False, n_windows=1)
        except pl.exceptions.PolarsError as error:
            logger.warning("Not using %s, which is damaged: %s", path, error)
    return None
