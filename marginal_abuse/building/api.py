"""The `build` command: from labels to the best model that they and the time allow."""

import logging
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from marginal_abuse import training
from marginal_abuse.audit import audit
from marginal_abuse.data import Questions, load_questions, storable
from marginal_abuse.data.source import as_list
from marginal_abuse.data.splits import out_of_fold_items
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.evaluation import EvaluationResult, Predictions, Target
from marginal_abuse.files import read_json
from marginal_abuse.reports import print_parts
from marginal_abuse.runs import RunFolder
from marginal_abuse.shipping import evaluate
from marginal_abuse.shipping.evaluate import read_target, settled_target
from marginal_abuse.shipping.export import ship
from marginal_abuse.study.launch import Fitter, worker_process
from marginal_abuse.study.store import Store
from marginal_abuse.tasks.actions import actions_for, unclear_classes
from marginal_abuse.tasks.kinds import tasks_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    """What `build` wrote. It can be given wherever a path can.

    Attributes:
        path: The folder.
        summary: The content of build.json.
    """

    path: Path
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"{self.path}: {self.summary['encoder']}. {self.summary['verdict']['headline']}"

    def show(self) -> None:
        """Print the model, its verdict, and what to do next."""
        verdict = self.summary["verdict"]
        serious = self.summary["serious"]
        cautions = self.summary["cautions"] + verdict["cautions"]
        folder = shlex.quote(str(self.path))
        step = f"Then: marginal-abuse serve {folder}"
        if verdict["status"] in ("unfit", "unproven"):
            target = Target(**self.summary["target"])
            flag = "--actions FILE" if target.actions else f"--target_{target.figure} SHARE"
            step = f"Another target needs no training: marginal-abuse evaluate {folder} {flag}"
        print_parts(
            f"The model: {self.summary['encoder']} ({self.summary['kind']}).",
            verdict["headline"],
            *(f"! {caution}" for caution in serious),
            *(f"- {caution}" for caution in cautions if caution not in serious),
            f"Read {RunFolder(self.path).report} in a browser.",
            step,
        )

    def __fspath__(self) -> str:
        return str(self.path)


def build(
    data: Any,
    *,
    out: str | os.PathLike[str] = "runs/build",
    minutes: float = 20,
    target_precision: float | None = None,
    target_recall: float | None = None,
    actions: Any = None,
    confidence: float | None = None,
    prevalence: float | None = None,
    encoders: str | Sequence[str] | None = None,
    unlabelled: Any = None,
    **source: Any,
) -> Built:
    """Build the best model that your labels and your time allow, ready to serve.

    It tries several encoders, fine-tunes the most promising, sets thresholds that hold, and writes
    a bundle and a report. If it is stopped, the same command goes on where it was.

    Args:
        data: The labels: a file, a folder of files, the name of a public data set, or a YAML config
            that describes them. In Python, also a frame.
        out: A new folder, or that of an earlier build from the same labels.
        minutes: How long it may take. It ends sooner if there is nothing more to try.
        target_precision: Remove a text only where this share of removals is right, such as 0.9.
        target_recall: Send enough texts to review to catch this share of the abuse, such as 0.8.
        actions: In place of those, a YAML file that lists what to do, with a target for each, as in
            `- {name: remove, decision: hate, precision: 0.9}`. In Python, a list of dicts too.
        confidence: How sure it must be that a target is met. By default 0.95.
        prevalence: The share of your live content that is positive, such as 0.02. A target
            precision must then hold at that share.
        encoders: The language models to try, as Hugging Face names or folders. By default, those
            of configs/encoders.yaml that suit the texts' language and the machine.
        unlabelled: A file of further texts, on which a small model may learn from a larger one.
        **source: Fields of `Source`, such as `positive="toxic"`.

    Returns:
        The folder, and the content of its build.json.
    """
    started = time.monotonic()
    run = RunFolder(Path(out))
    if not 0 < minutes < float("inf"):
        raise UserError(f"--minutes must be above 0, not {minutes:g}.")
    is_used = run.path.is_file() or any(path.name[0] != "." for path in run.path.glob("*"))
    if is_used and not run.is_build:
        raise UserError(f"{run} is not empty, and `build` did not write it. Choose another --out.")
    reading = storable(data, run.candidates, **source)
    labels = load_questions(reading)
    target = read_target(actions, target_precision, target_recall, confidence, prevalence)
    actions_for(target.actions, tasks_of(labels))
    for warning in unclear_classes(target.entries, tasks_of(labels)):
        raise UserError(warning)
    if run.evaluation.is_file():  # so that a clash with its target is refused before any training
        with silenced(settled_target.__module__):
            settled_target(target, EvaluationResult.read(run.evaluation), confidence)
    if not reading.time:  # every label trains, unless the user or the data sets some aside
        reading = replace(reading, test_fraction=reading.test_fraction or 0)

    # These load torch, which is slow, so they come after the checks.
    from marginal_abuse.building.plan import FOLDS
    from marginal_abuse.building.search import Search
    from marginal_abuse.training.distillation import read_unlabelled
    from marginal_abuse.training.merging import blend
    from marginal_abuse.training.preparation import require_two_classes, split_labels

    questions = split_labels(labels, reading, None, None, FOLDS)
    fair = out_of_fold_items(questions, None)
    require_two_classes(fair, "sample that can set thresholds")
    if "test" in questions.items["split"]:
        require_two_classes(questions.select_split("test"), "test split")
    if n_unfair := questions.select_split("train").n_votes - fair.n_votes:
        logger.info(
            f"{n_unfair:,} votes train, but set no threshold. Those are votes whose `kind` is "
            "`new` or `again`, and votes on a text that appears in more than one fold."
        )
    if run.build.is_file() and read_json(run.build)["fingerprint"] != questions.fingerprint:
        raise UserError(f"{run} holds a model of other labels. Choose another --out.")
    texts = None if unlabelled is None else read_unlabelled(unlabelled, labels.first.context)
    store = Store(run.candidates)
    with store.locked(), worker_process(Fitter()):  # so that workers start with torch loaded
        findings = audit(labels, ["majority"], out=run.path / "audit").summary["findings"]
        search = Search(store, reading, questions, 60 * minutes, started)
        chosen = search.run(as_list(encoders), texts)
        run.build.unlink(missing_ok=True)
        blend(chosen.runs, chosen.predictions, run)
        _complete_predictions(run, questions)
        facts = search.facts(chosen, run) | {"minutes": minutes, "findings": findings}
        evaluation = evaluate(
            run,
            target_precision=target_precision,
            target_recall=target_recall,
            actions=target.actions or None,
            confidence=confidence,
            prevalence=prevalence,
        )
        return Built(run.path, ship(run, evaluation, facts))


def _complete_predictions(run: RunFolder, questions: Questions) -> None:
    """Give a run the predictions of its test items or, if it has none, its out-of-fold ones."""
    if "test" in questions.items["split"]:
        training.test(run, out=run.path / "test", settings={"trainer.enable_progress_bar": False})
    else:
        predictions = Predictions.load(run.predictions("val"))
        tested = Predictions(predictions.table, predictions.metadata | {"split": "test"})
        tested.save(run.predictions("test"))
