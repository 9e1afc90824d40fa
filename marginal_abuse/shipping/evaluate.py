"""The `evaluate` command: is a model fit to ship, and at which threshold?"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from marginal_abuse.data import Source, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds
from marginal_abuse.data.readers.files import input_files, naming
from marginal_abuse.data.suggested_rows import CAME_LATER, refuse_answered
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import EvaluationResult, Predictions, Target
from marginal_abuse.evaluation.render import CHANGED, REPORT, print_evaluation, write_page
from marginal_abuse.evaluation.report import WORDS, summary_lines
from marginal_abuse.evaluation.summary import Verdict
from marginal_abuse.files import refuse_overwriting, replacing_files, write_json
from marginal_abuse.migrations import Stored
from marginal_abuse.runs import EVALUATION, RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import MANIFEST
from marginal_abuse.serving.runs import (
    is_current,
    prediction_digests,
    run_source,
    stored_evaluation,
)
from marginal_abuse.shipping import run_predictions
from marginal_abuse.shipping.export import ship_again
from marginal_abuse.shipping.external_scores import (
    as_asked_by,
    file_assessment,
    load_rivals,
    model_assessment,
)
from marginal_abuse.shipping.probing import probing_run
from marginal_abuse.shipping.score_files import Missing, Origin
from marginal_abuse.stats.thresholds import share
from marginal_abuse.tables import write_table
from marginal_abuse.tasks.actions import ALLOW, actions_for
from marginal_abuse.tasks.kinds import tasks_of
from marginal_abuse.training.config import Place, given

logger = logging.getLogger(__name__)

_ACTION_KEYS = {"name": str, "decision": str, "precision": float, "recall": float}


@dataclass(frozen=True)
class Evaluation(EvaluationResult):
    """What `evaluate` found, and the folder that it wrote.

    Attributes:
        build: The content of build.json, if this evaluation set a build's thresholds.
        asked_slices: The columns whose slices the user asked for.
    """

    folder: Path
    build: Stored | None = None
    asked_slices: Sequence[str] = ()

    @property
    def summary(self) -> dict[str, Any]:
        """The content of evaluation.json."""
        return self.to_json()

    def show(self) -> None:
        """Print the verdict and the main tables."""
        print_evaluation(self._with_bundles_verdict(), self.asked_slices)

    def __repr__(self) -> str:
        lines = summary_lines(self._with_bundles_verdict())
        return "\n".join([*lines, f"Report: {self.folder / REPORT}"])

    def _with_bundles_verdict(self) -> EvaluationResult:
        """Return the result with the verdict on what is served: int8 has its own thresholds."""
        if not self.build or self.build["speed"]["backend"] != "int8":
            return self
        verdict = Verdict(**self.build["verdict"])
        verdict = replace(verdict, grounds=[*verdict.grounds, WORDS["int8"]["terminal"]])
        return replace(self, verdict=verdict, serious=self.build["serious"])


def evaluate(
    model: Any,
    labels: Any = None,
    *,
    target_precision: float | None = None,
    target_recall: float | None = None,
    actions: Any = None,
    confidence: float | None = None,
    prevalence: float | None = None,
    slices: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    rater_groups: str | Sequence[str] = (),
    hatecheck: Place | None = None,
    against: Any = None,
    gold: Any = None,
    scores: Any = None,
    missing: Missing | None = None,
    unseen: bool = False,
    out: Place | None = None,
    **source: Any,
) -> Evaluation:
    """Choose a model's threshold on validation items, and measure it on test items.

    A run keeps its target or actions, their `prevalence`, `groups`, `gold` and `hatecheck` until
    you give new ones. With no target, the threshold is the one with the best F1. Each grade, class
    and question gets a threshold of its own. A new target also rewrites a build's bundle and page.

    With labels and no target, test the model's thresholds and actions on them, as it ships.

    Args:
        model: The folder that `build` or `fit` wrote or, with labels, a bundle too. With `scores`
            there is no model, and this is the labels.
        labels: New labels to test the model on, which never change it. With a target, thresholds
            are chosen afresh on half of them, and tested on the rest.
        target_precision: The least precision to accept, such as 0.9. Its action is `remove`.
        target_recall: The least recall to accept, such as 0.8. Its action is `review`.
        actions: In place of those, a YAML file that lists what to do, with a target for each, as in
            `- {name: remove, decision: hate, precision: 0.9}`. In Python, a list of dicts too.
        confidence: How sure every bound and interval must be. By default 0.95.
        prevalence: The share of your live content that is positive, such as 0.02. Precision is
            also shown at that share. A target precision that is given with it must hold at it.
        slices: Columns to break the figures down by. By default, those with few values.
        groups: Columns that say whom an item is about, to check for unfair flags.
        rater_groups: Show whose votes the model follows, by facts about the raters such as age or
            team. They are columns of the label file or of `backgrounds`.
        hatecheck: The folder of the run's HateCheck predictions, if it is not RUN/predict.
            Without any, a model of English texts is tested on a fifth of HateCheck.
        against: A scorer to compare with: another run, a bundle, or a table of `item,score`.
        gold: Experts' labels, as a table of `item,label`.
        scores: A table of `item,score`, to evaluate in place of a model.
        missing: What it means if a table of scores lacks some items: `unflagged` counts them as not
            flagged, and `skip` leaves them out.
        unseen: Your word that a model which does not record its training items, such as a bundle,
            never saw these items. A model that does is then asked about texts only, not groups.
        out: The folder to write to. By default RUN/evaluation or, with labels, runs/evaluation.
        **source: How to read the labels. A run alone takes only `backgrounds`.
    """
    asked = read_target(actions, target_precision, target_recall, confidence, prevalence)
    if scores is not None:
        if labels is not None:
            raise UserError("Give a model or --scores, not both. To compare them, use --against.")
        labels = model
    run = _run_alone(model, source) if labels is None else None
    if hatecheck and not run:
        raise UserError("--hatecheck is for a run's own predictions, and cannot go with labels.")
    stored = stored_evaluation(run) if run else None
    target = settled_target(asked, stored, confidence)
    if groups is None:
        groups = stored.public_groups if stored else ()
    folder = Path(out or (run.evaluation.parent if run else "runs/evaluation"))
    if gold is not None:
        source["gold"] = gold
    reading = run_source(run, **given(source)) if run else Source.of(labels, **source)
    _protect_files(folder, input_files(reading, scores, against))

    origin = Origin(reading.path if run else labels, reading)
    backgrounds = source.get("backgrounds")
    kept = {}  # by file name, the predictions on which the run's later verdicts rest too
    if run:
        if rater_groups or backgrounds is not None:
            backgrounds = run_predictions.run_backgrounds(run, reading, rater_groups)
        if target.actions and run.predictions("val").is_file():  # to refuse before any scoring
            actions_for(target.actions, Predictions.load(run.predictions("val")).tasks)
        run_predictions.complete_predictions(run)
        splits = run_predictions.run_assessment(run, hatecheck, gold)
        if stored and stored.target == target and stored.as_shipped and not asked.entries:
            splits.thresholds = stored.thresholds if is_current(stored, run) else {}
        if gold is not None:
            kept[run.marked.name] = splits.test
        if hatecheck and splits.hatecheck:
            kept[run.hatecheck.name] = splits.hatecheck
    else:
        _protect_models(folder)
        scorer = Scorer.load(model, device="auto") if scores is None else None
        if scorer and scorer.context and not reading.context:
            reading = replace(reading, context=[*scorer.context])
        votes = load_questions(labels, **vars(reading))
        if scorer:
            votes = as_asked_by(scorer.tasks, votes, origin.question)
        actions_for(target.actions, tasks_of(votes))  # to refuse before any scoring
        backgrounds = chosen_backgrounds(votes, reading, rater_groups)
        if scorer:
            retest = not asked.entries
            splits = model_assessment(RunFolder.of(model), scorer, votes, reading, unseen, retest)
            if retest:
                target = replace(splits.target, **given({"confidence": confidence}))
        else:
            splits = file_assessment(scores, votes, reading, missing, labels)
    if against is not None:
        splits.against = load_rivals(against, splits.test, reading.group, unseen, missing, origin)
        # If the other model knows only some of the test items, the rest came after it.
        new = next(iter(splits.against.values())).unknown
        if run and CAME_LATER not in splits.test.table and new is not None and 0 < new.mean() < 1:
            splits.test = kept[run.marked.name] = splits.test.with_columns(**{CAME_LATER: new})
    result = replace(
        probing_run(splits, run) if run else splits,
        target=target,
        prevalence=prevalence,
        slices=slices,
        groups=groups,
        backgrounds=backgrounds,
    ).result()

    name = splits.scale_name
    checkpoint = None
    if run:
        name = run.name
        result = replace(result, predictions_sha256=prediction_digests(run))
        checkpoint = run.best if run.best.is_file() else None
        if checkpoint and asked.entries and not _is_shipped_from(folder, run):
            logger.warning(
                "`export` will not use this threshold. For that, evaluate without --out."
            )
    with replacing_files(folder, outdated=[CHANGED]) as scratch:
        write_page(result, scratch / REPORT, name, checkpoint, bool(run and run.is_build))
        write_json(scratch / EVALUATION, result.to_json())
        for file_name, predictions in kept.items():
            predictions.save(scratch / file_name)
        if result.against:
            write_table(_changed_items(result), scratch / CHANGED)
        written = ", ".join(str(folder / path.name) for path in sorted(scratch.iterdir()))
    logger.info(f"Wrote {written}.")
    build = None
    if run and run.build.is_file() and _is_shipped_from(folder, run):
        build = ship_again(run, result)
    return Evaluation(folder, build, slices or (), **vars(result))


def read_target(
    actions: Any,
    precision: float | None,
    recall: float | None,
    confidence: float | None,
    prevalence: float | None,
) -> Target:
    """Return the checked `Target` for a command's options, each of which may be None.

    `actions` is the path of a YAML or JSON file, or the list of entries that it would hold.
    `actions_for` checks the decisions that they name.
    """
    target = Target(precision, recall, prevalence=prevalence, **given({"confidence": confidence}))
    if actions is None:
        return target
    if target.least:
        raise UserError(f"Give --actions or --target_{target.figure}, not both.")
    if isinstance(actions, str | Path):
        try:
            actions = yaml.safe_load(Path(actions).read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read the actions in {actions}: {error}") from error
    if not (actions and isinstance(actions, list) and all(isinstance(a, dict) for a in actions)):
        raise UserError(
            "The actions must be a list of one or more entries, each on a line such as "
            "`- {name: remove, precision: 0.9}`."
        )
    for number, entry in enumerate(actions, 1):
        with naming(f"Action {number}, {entry}"):
            for key, value in entry.items():
                if key not in _ACTION_KEYS:
                    raise UserError(f"There is no key {key!r}, only {listed(_ACTION_KEYS)}.")
                if not isinstance(value, _ACTION_KEYS[key]):
                    raise UserError(
                        f"`{key}` cannot be {value!r}. A precision or a recall is a number below "
                        "1, such as 0.8 for 80%. A name or a decision is text, so quote a number, "
                        "or a word such as no or off that YAML reads as a boolean."
                    )
            if not target.of(entry).least:
                raise UserError("It needs a `precision` or a `recall`.")
            if entry.get("name", "").lower() in ("", ALLOW):
                raise UserError(
                    f"It needs a `name` other than {ALLOW!r}, which is what a text gets if no "
                    "action applies."
                )
    return replace(target, actions=actions)


def _protect_files(folder: Path, inputs: Sequence[Path]) -> None:
    """Refuse to write over an input, or over a changed.csv to which people have added answers."""
    refuse_overwriting(inputs, [folder / EVALUATION, folder / CHANGED])
    if (folder / CHANGED).is_file():
        ours = pl.DataFrame()
        if (folder / EVALUATION).is_file():
            ours = _changed_items(EvaluationResult.read(folder / EVALUATION))
        refuse_answered(folder / CHANGED, [cells.name for cells in ours if cells.count()])


def settled_target(
    asked: Target, stored: EvaluationResult | None, confidence: float | None
) -> Target:
    """Return the target that sets the thresholds: a new one, or else that of a run's evaluation.

    `asked` has the user's settings, and `confidence` is None unless they gave that too. A new
    target keeps the old one's prevalence, which is a fact about the traffic.
    """
    kept = stored.target if stored else Target()
    if asked.entries:
        if asked.prevalence or not kept.prevalence:
            return asked
        logger.info(f"Keeping the run's prevalence of {share(kept.prevalence)}.")
        return replace(asked, prevalence=kept.prevalence)
    if not kept.entries:
        return replace(kept, confidence=asked.confidence)
    if confidence not in (None, kept.confidence):
        goal = "--actions FILE" if kept.actions else f"--target_{kept.figure} {kept.least:g}"
        flags = f"{goal} --confidence {confidence:g}"
        if kept.prevalence:
            flags += f" --prevalence {kept.prevalence:g}"
        raise UserError(
            f"The run's threshold is set for {kept}, with {share(kept.confidence)} confidence. "
            f"Another confidence would move it. To do that, give: {flags}"
        )
    logger.info(f"Keeping the run's thresholds for {kept}.")
    return kept


def _run_alone(path: Place, source: dict[str, Any]) -> RunFolder:
    """Return the run to evaluate on its own items, or raise an error that says what is needed.

    `source` holds the fields of `Source` that the user gave. Only `backgrounds` is allowed.
    """
    run = RunFolder.of(path)
    if (run.path / MANIFEST).is_file():
        raise UserError(
            f"{run} is a bundle, which holds no labels. Give some: `evaluate {run} LABELS`. Or "
            "evaluate the run that it was exported from."
        )
    if fields := source.keys() - {"backgrounds"}:
        hint = " For fairness by group, the option is --groups." if "group" in fields else ""
        raise UserError(
            f"{listed(sorted(fields))} can be set only with labels, as in `fit` or `evaluate MODEL "
            f"LABELS`: a run keeps the labels and the split that it was trained with.{hint}"
        )
    if not run.path.is_dir():
        raise UserError(
            f"{run} is not a folder. Give the run folder that `fit` wrote, "
            "or add --scores FILE if these are labels."
        )
    return run


def _protect_models(out: Path) -> None:
    """Refuse to write into a bundle, over a build's page, or over a run's own evaluation."""
    path = out.resolve()
    run = RunFolder(path.parent)
    if (
        any((folder / MANIFEST).is_file() for folder in (path, *path.parents))
        or RunFolder(path).is_build
        or (run.best.is_file() and _is_shipped_from(out, run))
    ):
        raise UserError(f"Writing to {out} would change a model. Choose another --out.")


def _is_shipped_from(folder: Path, run: RunFolder) -> bool:
    """Return whether `export` takes the run's threshold from this folder."""
    return folder.resolve() == run.evaluation.parent.resolve()


def _changed_items(result: EvaluationResult) -> pl.DataFrame:
    """Return the items that one of two scorers flags and the other does not.

    This is changed.csv. Its columns are `item`, `score`, `flagged`, `right`, `their_score`,
    `their_flag`, `probability`, `label`, `positive_votes`, `n_votes`, `gold`, `text` and any
    `context`, after `decision` if decisions have names. With no such items, it has only `item`.
    """
    rows = [
        {"decision": decision.name, **row} if decision.name else row
        for decision in result.decisions
        if decision.against
        for row in decision.against["changed"]
    ]
    return pl.DataFrame(rows or {"item": []}, infer_schema_length=None)
