"""Whose votes a model follows: its answers against each group of raters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds, with_backgrounds
from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.evaluation.gap_words import describe
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.rater_groups import Comparison
from marginal_abuse.runs import RunFolder


def run_backgrounds(run: RunFolder, names: str | Sequence[str], file: Any) -> pl.DataFrame:
    """The named backgrounds of a run's raters. Its labels are read again for them."""
    source = Source.from_config(run.config) if run.config.is_file() else Source()
    source = Source.of(source, gold=None, **({} if file is None else {"backgrounds": file}))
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


def followed_groups(
    test: Predictions,
    evaluation: dict[str, Any],
    backgrounds: pl.DataFrame | None,
    confidence: float,
) -> dict[str, Any]:
    """What rater groups add to one question's evaluation, given the rest of it."""
    if backgrounds is None or backgrounds.width < 2 or not len(test):
        return {"rater_groups": {}, "rater_group_findings": []}
    groups = _comparison(test, evaluation, backgrounds, confidence).by(backgrounds)
    found = (describe(*column, "agreement", confidence) for column in groups.items())
    findings = [{"headline": headline, "detail": detail} for headline, detail in found]
    return {"rater_groups": groups, "rater_group_findings": findings}


def _comparison(
    test: Predictions, evaluation: dict[str, Any], backgrounds: pl.DataFrame, confidence: float
) -> Comparison:
    votes, task = _votes(test), test.tasks[""]
    if not backgrounds["rater"].is_in(votes.raters).any():
        raise UserError(
            "The backgrounds name none of the test items' raters, such as "
            f"{listed(votes.raters[:3])}. Give a file that does as --backgrounds."
        )
    answers = task.decide(test.probabilities)
    if votes.is_binary:
        threshold = evaluation["threshold"]["value"]
        calibrated = Calibrator.from_state(evaluation["calibrator"])(test.scores)
        answers = (calibrated >= (0.5 if threshold is None else threshold)).astype(np.int64)
    answers = answers[votes.items["row"].to_numpy()][votes.item_index]
    agrees = (answers == votes.label_index).astype(np.float64)
    means = {"agreement": agrees}
    if votes.is_binary:
        means["recall"] = np.where(votes.label_index == 1, answers, np.nan)
        means["false_positive_rate"] = np.where(votes.label_index == 0, answers, np.nan)
    elif votes.ordered:
        means["model_mean_grade"] = answers.astype(np.float64)
    return Comparison(votes, {None: agrees}, means, confidence)


def _votes(test: Predictions) -> Annotations:
    """The votes that predictions hold. Each item has its `row` among them."""
    if not (test.has("raters") and test.has("votes")):
        raise UserError("These predictions hold no raters' votes. Run `test` again.")
    table, task = test.table.select("item", "raters", "votes").with_row_index("row"), test.tasks[""]
    rows, raters, labels = table.drop("item").explode("raters", "votes").drop_nulls()
    names, index = np.unique(raters.cast(pl.String).to_numpy(), return_inverse=True)
    items = table.select("item", "row")
    votes = Annotations.build(
        items, [*names], task.classes, rows.to_numpy(), index, labels.to_numpy()
    )
    return replace(votes, ordered=task.ordered)
