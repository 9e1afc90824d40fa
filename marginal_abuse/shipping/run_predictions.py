"""Read what a run is judged on: its predictions, as its bundle would make them, and its evaluation.

Torch is imported only if there are predictions to make, or to make again.
"""

import logging
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.annotations import SPLITS
from marginal_abuse.data.backgrounds import chosen_backgrounds, with_backgrounds
from marginal_abuse.data.gold import read_gold, with_gold
from marginal_abuse.data.history import labels_of_run
from marginal_abuse.data.source import as_list
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.evaluation import EvaluationResult, assess
from marginal_abuse.evaluation.breakdowns import HATECHECK_COLUMNS
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import sha256
from marginal_abuse.migrations import shipped_scores
from marginal_abuse.runs import PREDICTIONS, RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.runs import checked_sample, rescored, scored_pooling
from marginal_abuse.stats.thresholds import Target
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

_COMMANDS = {"val": "validate", "test": "test"}  # which writes each split's predictions
_TESTED = " tested as"  # a column of items: the id in the test predictions


@dataclass(frozen=True, eq=False)
class RunPredictions:
    """One model's predictions on its run's validation and test items, and perhaps on HateCheck."""

    run: RunFolder
    validation: Predictions
    test: Predictions
    hatecheck: Predictions | None

    @classmethod
    def load(cls, run: RunFolder, hatecheck: Path | None = None) -> "RunPredictions":
        """Return the stored predictions, once they are known to be one model's.

        `hatecheck` is a predictions file or its folder: by default RUN/predict, if it is HateCheck.
        """
        if missing := _missing(run):
            files = " and no ".join(f"{split}/{PREDICTIONS}" for split in missing)
            raise UserError(f"{run} has no {files}. {_advice(run, missing)}")
        validation, test = (load_split(run, split) for split in _COMMANDS)
        if difference := _difference(validation, test):
            advice = _advice(run, [*_COMMANDS], test.metadata.get("pooling"))
            raise UserError(
                f"The validation and test predictions in {run} come from different {difference}, "
                f"so a threshold from one says nothing of the other. {advice}"
            )
        _warn_of_shared_items(validation, test)
        cases = _load_hatecheck(hatecheck, test) if hatecheck else _find_hatecheck(run, test)
        return cls(run, validation, test, cases)

    def as_shipped(self, scorer: Scorer | None = None) -> "RunPredictions":
        """Return them with the scores that the bundle gives. `scorer` saves loading the run's."""
        validation, test = as_shipped(self.run, [self.validation, self.test], scorer)
        return replace(self, validation=validation, test=test)

    def assess(self, target: Target | None, **options: Any) -> EvaluationResult:
        """Return their evaluation, which records the files that it was made from."""
        result = assess(self.validation, self.test, target, hatecheck=self.hatecheck, **options)
        return replace(result, predictions_sha256=_digests(self.run))

    def with_gold(self, gold: Any) -> "RunPredictions":
        """Return them with gold labels on the test items. The other items shaped the model."""
        run, test = self.run, self.test
        labels = labels_of_run(run, test.metadata.get("data_fingerprint")) or self._as_votes()
        tested = pl.when(pl.col("split") == "test").then("item").alias(_TESTED)
        votes = {  # without the gold labels that `fit` was given
            name: replace(own, items=own.items.drop("gold", strict=False).with_columns(tested))
            for name, own in labels.votes.items()
        }
        labels, counts = counted_gold(Questions.of(votes), gold, _source(run))
        columns = {}
        for name, question in labels.votes.items():
            if question.has_gold:
                known = question.items.select("gold", item=_TESTED)
                joined = test.table.select("item").join(
                    known, "item", "left", maintain_order="left"
                )
                columns[dotted(name, "gold")] = joined["gold"]
        if not any(column.count() for column in columns.values()):
            raise UserError(
                f"None of the {max(counts.values()):,} gold items is in the test split of {run}, "
                "and its other items helped to make the model. Give `fit` the same --gold to hold "
                "them out."
            )
        test = Predictions(test.table.with_columns(**columns), test.metadata | {"n_gold": counts})
        return replace(self, test=test)

    def _as_votes(self) -> Questions:
        """Return the items that are known once the label file has changed, each with one vote."""
        votes = {}
        for name, task in self.test.tasks.items():
            parts = {"val": self.validation.question(name), "test": self.test.question(name)}
            items = pl.concat(p.table.select("item", split=pl.lit(n)) for n, p in parts.items())
            labels, rows = np.hstack([p.positions for p in parts.values()]), np.arange(len(items))
            raters = np.zeros_like(rows)
            votes[name] = Annotations.build(items, ["majority"], task.classes, rows, raters, labels)
        return Questions.of(votes)


def complete_predictions(run: RunFolder) -> None:
    """Run `validate` and `test` where they have not run, with the pooling of the one that has."""
    if not (missing := _missing(run)) or not run.best.is_file():
        return
    from marginal_abuse import training

    settings = {"model.pooling": pooling} if (pooling := scored_pooling(run)) else {}
    for number, split in enumerate(missing):
        logger.info("%s has no %s predictions. Running `%s`.", run, split, _COMMANDS[split])
        with silenced("marginal_abuse.data") if number else nullcontext():  # the same labels again
            getattr(training, _COMMANDS[split])(run, settings=settings)


def load_split(run: RunFolder, split: str) -> Predictions:
    """Return a run's stored predictions for `val` or `test`."""
    path = run.predictions(split)
    predictions = Predictions.load(path, group=_source(run).group)
    if (scores := shipped_scores(path)) is not None:
        predictions = rescored(predictions, lambda *_: scores)
    if (found := predictions.metadata.get("split", split)) != split:
        raise UserError(f"{path} holds the split {found!r}. {_advice(run, [split])}")
    labelled = all(dotted(name, "label") in predictions.table for name in predictions.tasks)
    if not len(predictions) or not labelled:
        raise UserError(f"{path} holds no labelled items. {_advice(run, [split])}")
    return predictions


def as_shipped(
    run: RunFolder, splits: list[Predictions], scorer: Scorer | None = None
) -> list[Predictions]:
    """Return the predictions with any that were cut or in half precision scored again.

    A threshold holds only for the scores that it was chosen on. If the checkpoint cannot give
    them, the predictions stay as they are, and their evaluation carries a caution.
    """
    count = sum(len(split.rows_to_rescore()) for split in splits)
    if not count or not run.best.is_file():
        return splits
    logger.info("Scoring %s texts again as a bundle does: whole, and in float32.", f"{count:,}")
    try:
        if scorer is None:
            scorer = Scorer.load(run, device="auto")
            checked_sample(splits[0], scorer.bundle, scorer.predict)
    except UserError as error:
        logger.warning("The checkpoint's own scores are used. %s", error)
        return splits
    return [scorer.rescore(split) for split in splits]


def current_evaluation(run: RunFolder, loaded: RunPredictions | None = None) -> EvaluationResult:
    """Return the run's stored evaluation if it is current, or else a new one for the same target.

    `loaded` saves reading its predictions again. Nothing is written.
    """
    target, groups = None, []
    if run.evaluation.is_file():
        stored = EvaluationResult.read(run.evaluation)
        if _digests(run).items() <= (stored.predictions_sha256 or {}).items():
            return stored
        target, groups = stored.target, list(stored.public_groups)
        logger.warning(
            "%s is older than the predictions. Evaluating again for %s.", run.evaluation, target
        )
    return (loaded or RunPredictions.load(run).as_shipped()).assess(target, groups=groups)


def run_backgrounds(run: RunFolder, names: str | Sequence[str], file: Any) -> pl.DataFrame:
    """Return the named backgrounds of a run's raters. Its labels are read again for them."""
    source = replace(_source(run), gold=None)
    if file is not None:
        source = replace(source, backgrounds=file)
    labels: Questions | None
    try:
        with silenced("marginal_abuse.data"):  # `fit` said how these labels are read
            labels = load_questions(replace(source, backgrounds=None))
        if source.backgrounds is not None:
            labels = with_backgrounds(labels, source)
    except UserError as error:
        if source.backgrounds is None:
            raise UserError(
                f"Backgrounds come from the labels, and those of {run} cannot be read again. "
                f"{error} Give a file with a row for each rater as --backgrounds."
            ) from error
        labels = None
    return chosen_backgrounds(labels, source, names)


def counted_gold(labels: Questions, gold: Any, source: Source) -> tuple[Questions, dict[str, int]]:
    """Return the votes with gold labels, and how many items `gold` labels for each question."""
    label = next(iter(as_list(source.label)), "")
    tables = read_gold(gold, labels.votes, label)
    items = _original_ids(labels.items, pl.concat(tables.values())["item"])
    counts = {name: table.drop("label").n_unique() for name, table in tables.items()}
    return with_gold(labels.with_items(items), gold, label), counts


def _original_ids(items: pl.DataFrame, gold_ids: pl.Series) -> pl.DataFrame:
    """Return the items with the kind of id that the gold labels use.

    Ids that restart in each split became `split/id` if a run moved items between splits.
    """
    parts = items["item"].str.splitn("/", 2).struct.rename_fields(["split", "item"]).struct.unnest()
    renamed = (
        _TESTED in items and parts["split"].is_in(SPLITS).all() and not parts["item"].has_nulls()
    )
    if renamed and not gold_ids.is_in(items["item"].implode()).any():
        return items.with_columns(parts)
    return items


def _source(run: RunFolder) -> Source:
    return Source.of(run.config) if run.config.is_file() else Source()


def _missing(run: RunFolder) -> list[str]:
    return [split for split in _COMMANDS if not run.predictions(split).is_file()]


def _digests(run: RunFolder) -> dict[str, str]:
    return {name: sha256(run.predictions(name)) for name in _COMMANDS if name not in _missing(run)}


def _difference(one: Predictions, other: Predictions) -> str | None:
    """Return what shows that two sets of predictions are not one model's, if anything does."""
    keys = ("weights", "pooling")
    return next((key for key in keys if one.metadata.get(key) != other.metadata.get(key)), None)


def _advice(run: RunFolder, splits: list[str], pooling: str | None = None) -> str:
    """Return the commands that make these splits' predictions again."""
    if not run.best.is_file():
        return f"New predictions cannot be made, because the folder has no {run.best.name}."
    arguments = shlex.quote(str(run)) + (f" --model.pooling {pooling}" if pooling else "")
    return "Run:" + "".join(f"\n  marginal-abuse {_COMMANDS[name]} {arguments}" for name in splits)


def _warn_of_shared_items(validation: Predictions, test: Predictions) -> None:
    if "text" in validation.table and "text" in test.table:
        ours, used = (each.inputs().with_columns(each.table["item"]) for each in (test, validation))
        if shared := len(ours.join(used, ours.columns, "semi", nulls_equal=True)):
            logger.warning(
                f"{shared:,} of the {len(test):,} test items are validation items too. The "
                "threshold and calibration were fitted on them, so the test figures are optimistic."
            )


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
        logger.warning("Not using %s. %s", path, error)
        return None
