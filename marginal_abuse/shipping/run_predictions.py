"""Read what a run is judged on: its predictions, as its bundle would make them, and its evaluation.

Torch is imported only if there are predictions to make, or to make again.
"""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse import training
from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds
from marginal_abuse.data.gold import read_gold, with_gold
from marginal_abuse.data.history import labels_of_run
from marginal_abuse.data.suggested_rows import CAME_LATER
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Assessment, EvaluationResult, Predictions, Target
from marginal_abuse.evaluation.breakdowns import holds_hatecheck
from marginal_abuse.runs import PREDICTIONS, RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.runs import (
    checked_sample,
    is_current,
    load_predictions,
    rescored,
    run_source,
    stored_evaluation,
)
from marginal_abuse.shipping.probing import probing_run
from marginal_abuse.tasks import dotted
from marginal_abuse.training.config import Place

logger = logging.getLogger(__name__)

_COMMANDS = {"val": "validate", "test": "test"}  # which writes each split's predictions
_TESTED = " tested as"  # a column of items: the id in the test predictions
_SPLIT_AND_ID = "(?s)^(?<split>train|val|test)/(?<item>.*)"


def complete_predictions(run: RunFolder) -> None:
    """Run `validate` and `test` where they have not run, with the pooling of the one that has."""
    for split, command in _COMMANDS.items():
        if run.best.is_file() and not run.predictions(split).is_file():
            logger.info(f"{run} has no {split} predictions. Running `{command}`.")
            getattr(training, command)(run, out=run.path / split)


def run_assessment(run: RunFolder, hatecheck: Place | None = None, gold: Any = None) -> Assessment:
    """Return a run's validation and test predictions, once they are known to be one model's.

    `hatecheck` is a predictions file or its folder: by default, what the run has of HateCheck.
    `gold` has experts' labels for the test items, in place of those that `evaluate` was last given.
    """
    validation, test = (load_split(run, split) for split in _COMMANDS)
    if difference := _difference(validation, test):
        advice = _advice(run, *_COMMANDS, pooling=test.metadata.get("pooling"))
        raise UserError(
            f"The validation and test predictions in {run} come from different {difference}, so a "
            f"threshold from one says nothing of the other. {advice}"
        )
    if "text" in validation.table and "text" in test.table and not test.is_out_of_fold:
        test = _without_validation_items(test, validation)
    cases = _load_hatecheck(Path(hatecheck), test) if hatecheck else _find_hatecheck(run, test)
    validation, test = as_shipped(run, validation, test)
    if run.marked.is_file():
        test = _with_marks(test, Predictions.load(run.marked))
    splits = Assessment(validation, test, hatecheck=cases)
    return splits if gold is None else _with_gold_tested(run, splits, run_source(run, gold=gold))


def _with_marks(test: Predictions, marked: Predictions) -> Predictions:
    """Return the test predictions with the gold labels and the `CAME_LATER` of `marked`.

    An item must have the same id and text there, since `test` may have run on other labels since.
    The others get nulls.
    """
    keys = ["item", "text"] if "text" in marked.table else ["item"]
    marks = test.table[keys].join(marked.table, keys, "left", maintain_order="left")
    gold = [dotted(name, "gold") for name, _ in test.tasks.items() & marked.tasks.items()]
    return test.with_columns(
        **{
            cells.name: cells
            for cells in marks
            if cells.name in (CAME_LATER, *gold) and cells.count()
        }
    )


def _without_validation_items(test: Predictions, validation: Predictions) -> Predictions:
    """Return the test items but for those that set the threshold, which may not judge it too."""
    tested, used = (split.inputs().hstack(split.table[["item"]]) for split in (test, validation))
    shared = tested.hash_rows().is_in(used.hash_rows().implode()).to_numpy()
    if shared.all():
        raise UserError(
            "Every test item is a validation item too, so none is left to judge the threshold by. "
            "Run `validate` and `test` on different items, or on a file with a `split` column."
        )
    if shared.any():
        logger.warning(f"Leaving out {shared.sum():,} test items that are validation items too.")
    return test.select(~shared)


def load_split(run: RunFolder, split: str) -> Predictions:
    """Return a run's stored predictions for `val` or `test`, or say how to make usable ones."""
    path = run.predictions(split)
    advice = _advice(run, split)
    if not path.is_file():
        raise UserError(f"{run} has no {split}/{PREDICTIONS}. {advice}")
    predictions = load_predictions(run, split)
    if (held := predictions.metadata.get("split", split)) != split:
        raise UserError(f"{path} holds the split {held!r}. {advice}")
    labelled = all(dotted(name, "label") in predictions.table for name in predictions.tasks)
    if not len(predictions) or not labelled:
        raise UserError(f"{path} holds no labelled items. {advice}")
    return predictions


def as_shipped(run: RunFolder, *splits: Predictions) -> tuple[Predictions, ...]:
    """Return the predictions with any that were cut or in half precision scored again.

    A threshold holds only for the scores that it was chosen on. If the checkpoint cannot give
    them, the predictions stay as they are, and their evaluation carries a caution.
    """
    count = sum(len(split.rows_to_rescore()) for split in splits)
    if not count or not run.best.is_file():
        return splits
    logger.info(f"Scoring {count:,} texts again as a bundle does: whole, and in float32.")
    try:
        scorer = Scorer.load(run.best, device="auto")
        checked_sample(splits[0], scorer.bundle, scorer.predict)
    except UserError as error:
        logger.warning(f"The checkpoint's own scores are used. {error}")
        return splits
    return tuple(rescored(split, scorer.predict) for split in splits)


def current_evaluation(run: RunFolder, loaded: Assessment | None = None) -> EvaluationResult:
    """Return the run's stored evaluation if it is current, or else a new one for the same target.

    With its `loaded` predictions, a new one is in full: its model is probed too. It is not stored.
    """
    target = Target()
    groups = []
    if stored := stored_evaluation(run):
        if is_current(stored, run):
            return stored
        target = stored.target
        groups = stored.public_groups
        logger.warning(
            f"{run.evaluation} is older than the predictions. Evaluating again for {target}."
        )
    splits = probing_run(loaded, run) if loaded else run_assessment(run)
    return replace(splits, target=target, groups=groups).result()


def run_backgrounds(run: RunFolder, source: Source, names: Any) -> pl.DataFrame:
    """Return the named backgrounds of a run's raters, from its source's labels and file of them."""
    labels = None
    try:
        labels = load_questions(source, gold=None, doubts="ignore")
    except UserError as error:
        if source.backgrounds is None:
            raise UserError(
                f"Backgrounds come from the labels, and those of {run} cannot be read again. "
                f"{error} Give a file with a row for each rater as --backgrounds."
            ) from error
    return chosen_backgrounds(labels, source, names)


def _with_gold_tested(run: RunFolder, splits: Assessment, source: Source) -> Assessment:
    """Return the splits with the source's gold labels on test. Other items shaped the model."""
    test = splits.test
    labels = labels_of_run(run, test.metadata.get("data_fingerprint")) or _known_items(splits)
    items = labels.items.with_columns(pl.when(split="test").then("item").alias(_TESTED))
    # Ids that restart in each split became `split/id` if the run moved items between splits.
    parts = items["item"].str.extract_groups(_SPLIT_AND_ID).struct.unnest()
    given = pl.concat(read_gold(source, labels.votes).values())
    if not parts["item"].has_nulls() and set(given["item"]).isdisjoint(items["item"]):
        items = items.with_columns(parts)
    labels = with_gold(labels.with_items(items), source)
    counts = gold_counts(labels, source)
    columns = {}
    for name in counts:
        known = dict(labels.votes[name].items[_TESTED, "gold"].rows())
        columns[dotted(name, "gold")] = pl.Series(
            map(known.get, test.table["item"]), dtype=pl.Int64
        )
    if not any(column.count() for column in columns.values()):
        raise UserError(
            f"None of the {max(counts.values()):,} gold items is in the test split of {run}, and "
            "its other items helped to make the model. Give `fit` the same --gold to hold them out."
        )
    return replace(splits, test=test.with_columns(**columns), n_gold=counts)


def gold_counts(labels: Questions, source: Source) -> dict[str, int]:
    """Return how many items the source's gold labels cover, for each question that has any."""
    tables = read_gold(source, labels.votes)
    return {name: table.drop("label").n_unique() for name, table in tables.items()}


def _known_items(splits: Assessment) -> Questions:
    """Return the items that are still known once the label file has changed, with no votes."""
    parts = {"val": splits.validation, "test": splits.test}
    if splits.test.is_out_of_fold:
        del parts["val"]
    items = pl.concat(part.table.select("item", split=pl.lit(name)) for name, part in parts.items())
    none = np.zeros(0, dtype=np.int32)
    return Questions.of(
        {
            name: Annotations.build(items, [], task.classes, none, none, none)
            for name, task in splits.test.tasks.items()
        }
    )


def _difference(one: Predictions, other: Predictions) -> str:
    """Return what shows that two sets of predictions are not one model's, if anything does."""
    keys = ("weights", "pooling")
    return " and ".join(key for key in keys if one.metadata.get(key) != other.metadata.get(key))


def _advice(run: RunFolder, *splits: str, pooling: str | None = None) -> str:
    """Return the commands that make these splits' predictions again."""
    if not run.best.is_file():
        return "New predictions cannot be made, because the folder has no best.ckpt."
    arguments = shlex.quote(str(run)) + (f" --model.pooling {pooling}" if pooling else "")
    return "Run:" + "".join(
        f"\n  marginal-abuse {_COMMANDS[name]} {arguments} "
        f"--out {shlex.quote(str(run.path / name))}"
        for name in splits
    )


def _load_hatecheck(path: Path, test: Predictions) -> Predictions:
    """Return the predictions in a file or a folder, unless they are another model's."""
    cases = Predictions.load(path / PREDICTIONS if path.is_dir() else path)
    if difference := _difference(cases, test):
        raise UserError(
            f"The HateCheck predictions in {path} and the test predictions come from different "
            f"{difference}. Run `predict RUN hatecheck` again."
        )
    return cases


def _find_hatecheck(run: RunFolder, test: Predictions) -> Predictions | None:
    """Return this model's predictions on HateCheck: the last that `predict` made, or those kept."""
    for path in filter(holds_hatecheck, (run.predictions("predict"), run.hatecheck)):
        try:
            return _load_hatecheck(path, test)
        except UserError as error:
            logger.warning(f"Not using {path}. {error}")
    return None
