"""Evaluate a run folder from the predictions stored in it."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.shipped import load_shipped
from marginal_abuse.evaluation.slices import HATECHECK_COLUMNS
from marginal_abuse.evaluation.summary import evaluate, read_evaluation, view_evaluations
from marginal_abuse.evaluation.target import Target
from marginal_abuse.evaluation.verdict import public_groups
from marginal_abuse.files import sha256
from marginal_abuse.runs import PREDICTIONS, RunFolder
from marginal_abuse.tasks import dotted

log = logging.getLogger(__name__)

SPLIT_COMMANDS = {"val": "validate", "test": "test"}


def evaluate_run(
    run: Path | RunFolder,
    target: Target | None = None,
    *,
    slices: Sequence[str] | None = None,
    groups: Sequence[str] = (),
    hatecheck: Path | None = None,
) -> dict[str, Any]:
    """`evaluate` on RUN/val and RUN/test. Nothing is written.

    `hatecheck` is a predictions file or its folder; by default RUN/predict, if that is HateCheck.
    """
    run = RunFolder.of(run)
    validation, test, cases = load_run(run, hatecheck)
    evaluation = evaluate(validation, test, target, slices=slices, groups=groups, hatecheck=cases)
    return evaluation | {"predictions_sha256": digests(run)}


def load_run(
    run: RunFolder, hatecheck: Path | None
) -> tuple[Predictions, Predictions, Predictions | None]:
    """A run's validation, test and HateCheck predictions, once they are known to be one model's."""
    validation, test = load_pair(run)
    _warn_of_shared_items(validation, test)
    cases = _load_hatecheck(hatecheck, test) if hatecheck else _find_hatecheck(run, test)
    return validation, test, cases


def scored_pooling(run: RunFolder) -> str | None:
    """How the raters' heads were pooled for a run's predictions, if it has such heads."""
    stored = [path for path in map(run.predictions, SPLIT_COMMANDS) if path.is_file()]
    return Predictions.load(stored[0]).metadata.get("pooling") if stored else None


def get_evaluation(run: Path | RunFolder, weights: str | None = None) -> dict[str, Any]:
    """The run's stored evaluation if it is current, or else a fresh one for the same target.

    Nothing is written. Given a checkpoint's `weights` hash, refuse to describe any other model.
    """
    run = RunFolder.of(run)
    path = run.evaluation
    if not path.is_file():
        evaluation = evaluate_run(run)
    else:
        try:
            evaluation = read_evaluation(path)
            first, *_ = view_evaluations(evaluation).values()
            target, groups = Target(**evaluation["target"]), list(public_groups(first))
            current = digests(run).items() <= evaluation["predictions_sha256"].items()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Run `evaluate` again.") from error
        if not current:
            log.warning("%s is older than the predictions. Evaluating again for %s.", path, target)
            evaluation = evaluate_run(run, target, groups=groups)
    if weights is not None and evaluation["weights"] != weights:
        raise UserError(
            f"The predictions in {run} come from other weights than the checkpoint's. "
            + _advice(run, list(SPLIT_COMMANDS))
        )
    return evaluation


def load_pair(run: RunFolder) -> tuple[Predictions, Predictions]:
    if not run.path.is_dir():
        raise UserError(
            f"{run} is not a folder. Give the run folder that `fit` wrote, "
            "or add --scores FILE if these are labels."
        )
    if missing := [split for split in SPLIT_COMMANDS if not run.predictions(split).is_file()]:
        files = " and no ".join(f"{split}/{PREDICTIONS}" for split in missing)
        raise UserError(f"{run} has no {files}. {_advice(run, missing)}")
    validation, test = (_load_split(run, split) for split in SPLIT_COMMANDS)
    if difference := _difference(validation, test):
        raise UserError(
            f"The validation and test predictions in {run} come from different {difference}, "
            "so a threshold from one says nothing of the other. "
            + _advice(run, list(SPLIT_COMMANDS))
        )
    return validation, test


def _warn_of_shared_items(validation: Predictions, test: Predictions) -> None:
    if "text" in validation.table.columns and "text" in test.table.columns:
        ours, used = (own.inputs().with_columns(own.table["item"]) for own in (test, validation))
        shared = len(ours.join(used, ours.columns, "semi", nulls_equal=True))
        if shared:
            log.warning(
                "%s of the %s test items are validation items too. The threshold and calibration "
                "were fitted on them, so the test figures are optimistic.",
                f"{shared:,}",
                f"{len(test):,}",
            )


def _load_split(run: RunFolder, split: str) -> Predictions:
    path = run.predictions(split)
    predictions = load_shipped(run, split)
    if (found := predictions.metadata.get("split", split)) != split:
        raise UserError(f"{path} holds the split {found!r}. {_advice(run, [split])}")
    labelled = all(predictions.has(dotted(name, "label")) for name in predictions.tasks)
    if not len(predictions) or not labelled:
        raise UserError(f"{path} holds no labelled items. {_advice(run, [split])}")
    return predictions


def _load_hatecheck(path: Path, test: Predictions) -> Predictions:
    cases = Predictions.load(path / PREDICTIONS if path.is_dir() else path)
    if difference := _difference(cases, test):
        raise UserError(
            f"The HateCheck predictions in {path} and the test predictions come from different "
            f"{difference}. Run `predict` with --data.source.path hatecheck again."
        )
    return cases


def _find_hatecheck(run: RunFolder, test: Predictions) -> Predictions | None:
    path = run.predictions("predict")
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:  # the columns first: it may hold millions of other texts
            if not set(HATECHECK_COLUMNS) <= set(pl.read_parquet_schema(file)):
                return None
        return _load_hatecheck(path, test)
    except (UserError, OSError, pl.exceptions.PolarsError) as error:
        log.warning("Not using %s. %s", path, error)
        return None


def _difference(one: Predictions, other: Predictions) -> str | None:
    keys = ("weights", "pooling")
    return next((key for key in keys if one.metadata.get(key) != other.metadata.get(key)), None)


def digests(run: RunFolder) -> dict[str, str]:
    """Tells which predictions an evaluation was made from."""
    paths = {split: run.predictions(split) for split in SPLIT_COMMANDS}
    return {split: sha256(path) for split, path in paths.items() if path.is_file()}


def _advice(run: RunFolder, splits: list[str]) -> str:
    if not run.best.is_file():
        return f"New predictions cannot be made, because the folder has no {run.best.name}."
    checkpoint = shlex.quote(str(run.best))
    return "Run:" + "".join(
        f"\n  marginal-abuse {SPLIT_COMMANDS[split]} --ckpt_path {checkpoint}" for split in splits
    )
