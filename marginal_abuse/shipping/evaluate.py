"""The `evaluate` command as a function: is the model fit to ship, and at which threshold?"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds, with_backgrounds
from marginal_abuse.data.tables import input_files
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import summary
from marginal_abuse.evaluation.experts import add_gold
from marginal_abuse.evaluation.following import run_backgrounds
from marginal_abuse.evaluation.outside import ScoredLabels
from marginal_abuse.evaluation.run import digests, load_run
from marginal_abuse.evaluation.score_files import ScoreTable
from marginal_abuse.evaluation.target import Target
from marginal_abuse.files import refuse_overwriting, replacing_files, write_json
from marginal_abuse.reports.evaluation import CHANGED, REPORT, summary_lines, write_evaluation_page
from marginal_abuse.runs import EVALUATION, RunFolder
from marginal_abuse.shipping.predictions import complete_predictions, complete_shipped
from marginal_abuse.shipping.rivals import load_rivals
from marginal_abuse.tables import write_table
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
SCORES_FOLDER = Path("runs/evaluation")


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` found. `summary` is the content of evaluation.json, which is in `folder`."""

    summary: dict[str, Any]
    folder: Path

    @property
    def status(self) -> str:
        """`fit`, `unproven`, `unfit` or `no_target`. Of several decisions, the worst."""
        return self.summary["verdict"]["status"]

    @property
    def threshold(self) -> float | None:
        """The least calibrated score to flag, or None if the data supports no threshold."""
        if "" not in self.thresholds:
            raise UserError(f"This model has `thresholds` for {listed(self.thresholds)}.")
        return self.thresholds[""]

    @property
    def thresholds(self) -> dict[str, float | None]:
        """Each yes/no decision's threshold, by names such as `severity.at_least_high`."""
        views = summary.view_evaluations(self.summary)
        return {dotted(*key): view["threshold"]["value"] for key, view in views.items()}

    def __repr__(self) -> str:
        return "\n".join([*summary_lines(self.summary), f"Report: {self.folder / REPORT}"])


def evaluate(
    run: Any,
    *,
    target_precision: float | None = None,
    target_recall: float | None = None,
    confidence: float = 0.95,
    prevalence: float | None = None,
    slices: Sequence[str] | None = None,
    groups: Sequence[str] = (),
    rater_groups: str | Sequence[str] = (),
    hatecheck: PathLike | None = None,
    against: Any = None,
    gold: Any = None,
    scores: Any = None,
    out: PathLike | None = None,
    **source_fields: Any,
) -> Evaluation:
    """Choose a threshold on validation, measure it on test, and write the results.

    Each grade, class and question gets a threshold of its own, for the same target.

    Args:
        run: A run folder. With `scores`, the labels instead: a path, a `Source` or a frame.
        target_precision: The least precision to accept.
        target_recall: The least recall to accept. With neither target, the best F1 is sought.
        confidence: The level of every bound and interval.
        prevalence: The share of positives in deployment.
        slices: Columns to break the figures down by; by default, those with few values.
        groups: Columns that name the groups an item is about, for fairness.
        rater_groups: Raters' backgrounds, such as age, by which to ask whom the model follows.
        hatecheck: The run's HateCheck predictions, if they are not in RUN/predict.
        against: A scorer to compare with: a run, a bundle, or a file or frame of `item,score`.
        gold: Experts' labels, as a file or frame of `item,label`.
        scores: A file or frame of `item,score`, to evaluate in place of a run.
        out: The folder to write to; by default RUN/evaluation, or runs/evaluation for `scores`.
        **source_fields: With `scores`, the fields of `Source` that say how to read the labels.
            A run takes only `backgrounds`.
    """
    target = Target(target_precision, target_recall, confidence, prevalence)
    options: dict[str, Any] = {"target": target, "slices": slices, "groups": groups}
    if scores is None:
        file, run = source_fields.pop("backgrounds", None), RunFolder.of(run)
        _refuse_source_fields(source_fields)
        folder = Path(out or run.evaluation.parent)
        _keep_inputs(folder, Source(), file, gold, against)
        if (rater_groups or file is not None) and run.path.is_dir():
            options["backgrounds"] = run_backgrounds(run, rater_groups, file)
        found = _of_run(run, Path(hatecheck) if hatecheck else None, against, gold, options)
        name, checkpoint = run.path.resolve().name, run.best if run.best.is_file() else None
        if (
            checkpoint
            and target != Target()
            and folder.resolve() != run.evaluation.parent.resolve()
        ):
            logger.warning(
                "`export` will not use this threshold. For that, evaluate without --out."
            )
        return _write(found, folder, name, checkpoint)
    if hatecheck:
        raise UserError("--hatecheck is for a run's predictions, and cannot go with --scores.")
    source, folder = Source.of(run, **source_fields), Path(out or SCORES_FOLDER)
    _keep_inputs(folder, source, scores, gold, against)
    if isinstance(run, Annotations | Questions):
        labels = with_backgrounds(Questions.of(run), source)
    else:
        labels = load_questions(source) if source.path else load_questions(run, **source_fields)
    options["backgrounds"] = chosen_backgrounds(labels, source, rater_groups)
    table = ScoreTable.read(scores, labels.first.context)
    found = _of_scores(ScoredLabels.of(table, labels, source, gold), table.name, against, options)
    return _write(found, folder, table.name, None)


def _keep_inputs(folder: Path, source: Source, *others: Any) -> None:
    """Refuse to write over an input, such as a changed.csv to which experts added their labels."""
    refuse_overwriting(input_files(source, *others), [folder / n for n in (EVALUATION, CHANGED)])


def _refuse_source_fields(fields: dict[str, Any]) -> None:
    if fields:
        hint = " For fairness by group, the option is --groups." if "group" in fields else ""
        raise UserError(
            f"{listed(fields)} can be set only with --scores: a run keeps the labels and the "
            f"split that it was trained with.{hint}"
        )


def _of_run(
    run: RunFolder, hatecheck: Path | None, against: Any, gold: Any, options: dict[str, Any]
) -> dict[str, Any]:
    complete_predictions(run)
    complete_shipped(run)
    validation, test, cases = load_run(run, hatecheck)
    if gold is not None:
        test = add_gold(run, validation, test, gold)
    rival = None if against is None else load_rivals(against, validation, test)
    found = summary.evaluate(validation, test, hatecheck=cases, against=rival, **options)
    return found | {"predictions_sha256": digests(run)}


def _of_scores(
    scored: ScoredLabels, name: str, against: Any, options: dict[str, Any]
) -> dict[str, Any]:
    rivals = None if against is None else load_rivals(against, scored.validation, scored.test)
    found = summary.evaluate(scored.validation, scored.test, against=rivals, **options)
    for question in scored.original:
        view = summary.view_evaluations(found)[question, ""]
        least = view["threshold"]["original"] = scored.original_threshold(question, view)
        if least is not None:
            line = f"On the scale of {name}, that means scores of {least!r} or more."
            view["verdict"]["grounds"].insert(1, line)
    found["verdict"]["cautions"] += scored.notes
    return found


def _changed(found: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        ({"decision": dotted(*key)} if any(key) else {}) | row
        for key, view in summary.view_evaluations(found).items()
        if view["against"]
        for row in view["against"]["changed"]
    ]


def _write(found: dict[str, Any], folder: Path, name: str, checkpoint: Path | None) -> Evaluation:
    changed = found["against"] and _changed(found)
    with replacing_files(folder, outdated=[CHANGED]) as scratch:
        write_evaluation_page(found, scratch / REPORT, name, checkpoint)
        write_json(scratch / EVALUATION, found)
        if changed is not None:
            table = pl.DataFrame(changed or {"item": []}, infer_schema_length=None)
            write_table(table, scratch / CHANGED)
    names = [REPORT, EVALUATION, *([] if changed is None else [CHANGED])]
    logger.info("Wrote %s.", ", ".join(str(folder / each) for each in names))
    return Evaluation(found, folder)
