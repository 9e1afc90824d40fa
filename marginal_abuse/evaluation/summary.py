"""The result of an evaluation, and evaluation.json, which is its summary in plain values.

A result always has a list of questions, each with a list of yes/no decisions. The file lists named
questions under `questions`, and the decisions of classes or grades under `views`, but it drops a
level that has one unnamed part. Only this module knows that. docs/outputs.md has its keys.
"""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import as_json, read_json
from marginal_abuse.migrations import upgraded, version_of, with_later_keys
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.stats.thresholds import Target
from marginal_abuse.tasks import Task, dotted

Status = Literal["unfit", "unproven", "no_target", "fit"]  # from the worst to the best
MODEL_KEYS = ("weights", "model_id", "method", "encoder", "simulated", "frozen", "out_of_fold")


@dataclass(frozen=True)
class Verdict:
    """Whether the target is met, with the sentences that say so, say why, and warn of the rest."""

    status: Status
    headline: str
    grounds: list[str]
    cautions: list[str]


@dataclass(frozen=True)
class Threshold:
    """The least calibrated score to flag.

    Attributes:
        value: None if the data supports no threshold.
        reason: How it was chosen, or why none was.
        positives_needed: How many validation positives the target takes, if they are too few.
        ruled_out: Whether no threshold can reach the target.
        validation: The figures at the threshold. They have no bounds, since these items chose it.
        test: The same on test, with bounds.
        by_experts: Whether the experts' labels chose it and measure it, in place of the votes.
        recall_by_target: What each usual target precision would catch on validation.
    """

    value: float | None
    reason: str
    positives_needed: int | None
    ruled_out: bool = False
    validation: Figures | None = None
    test: Figures | None = None
    by_experts: bool = False
    recall_by_target: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FileThreshold(Threshold):
    """The threshold for a file of scores. `original` is its value on the file's own scale."""

    original: float | None = None


@dataclass(frozen=True, kw_only=True)
class Level:
    """What a decision, a question and a whole evaluation each have.

    Attributes:
        verdict: Of several decisions, its status is the worst of theirs.
        validation: The figures of `compute_metrics`. Of several decisions, they are means. A
            retest has none.
        test: The same, with intervals.
        against: The comparison with another scorer, if there is one.
    """

    verdict: Verdict
    validation: Figures
    test: Figures
    against: Figures | None

    def shared_fields(self) -> Figures:
        """Return `verdict`, `validation`, `test` and `against`, by name.

        A level with one unnamed part takes that part's.
        """
        return {each.name: getattr(self, each.name) for each in fields(Level)}


@dataclass(frozen=True, kw_only=True)
class DecisionResult(Level):
    """One yes/no decision's evaluation. Each field after `side` is that key of evaluation.json.

    With several actions on the decision, its verdict and threshold are those of the first.

    Attributes:
        question: Its question's name, which is empty for a question that was asked alone.
        side: Its own name, such as `at_least_high`, which is empty for a yes/no question.
        judged: Whether test has enough positives and negatives for the figures to mean anything.
        calibrator: Turns scores into probabilities. It was fitted on validation.
        threshold: The least calibrated score to flag, with its figures.
        slices: By column, the figures for each of its values, from `breakdowns.slice_metrics`.
        groups: By column, the fairness figures of each group, from `breakdowns.group_metrics`.
        private_groups: The columns of `groups` that describe raters.
        hatecheck: The figures on the HateCheck test cases, from `breakdowns.hatecheck_metrics`.
        gold: The figures by the experts' labels, from `metrics.gold_metrics`.
        new_items: The figures on the test items that came with later labels, from
            `metrics.new_item_metrics`.
        calibration: The `stats.metrics.reliability` of the `raw` and the `calibrated` scores.
        raters: How often the model matches each rater, from `raters.rater_accuracy`.
        survey_equivalence: How many raters the model is worth, from `raters`.
        uncertainty: How the model's doubt follows disagreement, from `raters.uncertainty`.
        curves: Points of the PR and ROC curves, from `metrics.curves`.
        mistakes: The worst false positives and negatives, from `breakdowns.worst_mistakes`.
    """

    question: str
    side: str
    judged: bool
    calibrator: Calibrator
    threshold: Threshold
    slices: dict[str, list[Figures]]
    groups: dict[str, list[Figures]]
    private_groups: list[str]
    hatecheck: Figures | None
    gold: Figures | None
    new_items: Figures | None
    calibration: Figures
    raters: Figures | None
    survey_equivalence: Figures | None
    uncertainty: Figures | None
    curves: Figures | None
    mistakes: Figures | None

    @property
    def name(self) -> str:
        """Such as `severity.at_least_high`. Empty for a yes/no question that was asked alone."""
        return dotted(self.question, self.side)

    @property
    def ranking_interval(self) -> list[float] | None:
        """The interval of ROC AUC on the test items that have a score, if they are enough."""
        interval: list[float] | None = self.test.get("scored", self.test)["roc_auc_interval"]
        return interval

    @property
    def public_groups(self) -> dict[str, list[Figures]]:
        """`groups` without the `private_groups`, which describe raters and no bundle may hold."""
        return {name: rows for name, rows in self.groups.items() if name not in self.private_groups}


@dataclass(frozen=True, kw_only=True)
class QuestionResult(Level):
    """One question's evaluation.

    Attributes:
        confusion: For classes or grades, counts of items as [the raters' answer, the model's].
        gold: The figures by the experts' labels. For classes or grades, the distribution's.
        rater_groups: For each background, how often the model agrees with each group of raters.
        rater_group_findings: What that shows for each background, as `headline` and `detail`.
    """

    name: str
    task: Task
    decisions: list[DecisionResult]
    confusion: list[list[int]] | None = None
    gold: Figures | None
    rater_groups: dict[str, Figures]
    rater_group_findings: list[Figures]


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(Level):
    """All that an evaluation found. Its fields of `MODEL_KEYS` are the predictions' metadata.

    Attributes:
        model_id: For a retest, the `Scorer.model_id` of what was tested as it ships.
        prevalence: The share of positives at which precision is also shown: the one that was asked
            for, or else the target's.
        as_shipped: Whether every text was scored as a bundle scores it.
        actions: In order, each with its `threshold`, its `verdict`, and that threshold's figures on
            `test`, with bounds. They are of all the items that reach it, whatever action they get.
        posts: What the actions do to 1,000 posts, from `Assessment._posts`, if any can apply.
        disguises: The rows of `disguises.disguise_metrics`, if there was a model to score them.
        serious: Those of the verdict's cautions that must be shown beside it.
        predictions_sha256: For a run, the hash of each split's file of predictions.
    """

    questions: list[QuestionResult]
    target: Target
    prevalence: float | None
    weights: str | None
    method: str | None
    encoder: str | None
    simulated: bool | None
    frozen: bool
    out_of_fold: bool
    as_shipped: bool
    model_id: str | None = None
    actions: list[Figures] = field(default_factory=list)
    posts: Figures | None = None
    disguises: list[Figures] = field(default_factory=list)
    serious: list[str] = field(default_factory=list)
    predictions_sha256: dict[str, str] | None = None

    @property
    def status(self) -> Status:
        """That of the verdict. Of several decisions, the worst."""
        return self.verdict.status

    @property
    def lesser_cautions(self) -> list[str]:
        """The verdict's cautions, but for the `serious` ones."""
        return [line for line in self.verdict.cautions if line not in self.serious]

    @property
    def decisions(self) -> list[DecisionResult]:
        """Every decision of every question."""
        return [decision for question in self.questions for decision in question.decisions]

    @property
    def is_plural(self) -> bool:
        """Whether the decisions have names, so that a report starts with a table of them."""
        return "" not in self.thresholds

    @property
    def thresholds(self) -> dict[str, float | None]:
        """Each decision's threshold, by its name."""
        return {decision.name: decision.threshold.value for decision in self.decisions}

    @property
    def threshold(self) -> float | None:
        """A lone decision's least calibrated score to flag, or None if the data supports none."""
        if len(self.decisions) > 1:
            raise UserError(
                f"This model makes several decisions. Use `thresholds`: {listed(self.thresholds)}."
            )
        return self.decisions[0].threshold.value

    @property
    def calibrators(self) -> dict[str, Calibrator]:
        """Each decision's calibrator, by its name."""
        return {decision.name: decision.calibrator for decision in self.decisions}

    @property
    def public_groups(self) -> list[str]:
        """The columns by which fairness was measured, but for raters' backgrounds."""
        return list(self.decisions[0].public_groups)

    def to_json(self) -> Figures:
        """Return the content of evaluation.json.

        It has `format_version`, `as_shipped`, `prevalence`, the `MODEL_KEYS`, `target`, `actions`,
        `posts`, `disguises`, `serious`, the four fields of `Level` and any `predictions_sha256`.
        Each question's `_question_json` is under `questions`, or at the top level for a lone one.
        """
        content = {each.name: getattr(self, each.name) for each in fields(EvaluationResult)}
        # It has `actions` only if it has some.
        content["target"] = {key: value for key, value in vars(self.target).items() if value != []}
        heading = {key: content[key] for key in (*MODEL_KEYS, "target")}
        questions = {q.name: _question_json(q, heading) for q in content.pop("questions")}
        if not self.predictions_sha256:
            del content["predictions_sha256"]
        content = questions.get("", {"questions": questions}) | content
        return as_json(version_of("evaluation") | content)

    @classmethod
    def read(cls, path: Path) -> "EvaluationResult":
        """Return the result in an evaluation.json of any version."""
        try:
            content = with_later_keys(upgraded("evaluation", read_json(path), path))
            questions = [_read_question(*named) for named in _questions(content).items()]
            return _read(cls, content, questions=questions, target=Target(**content["target"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is damaged ({error!r}). Delete it, and run `evaluate` with your target."
            ) from error


def view_evaluations(summary: Figures) -> dict[tuple[str, str], Figures]:
    """Return each decision's part of evaluation.json, keyed by (question's name, its own name).

    `summary` is the file's content, which calls decisions `views`. A part has the fields of
    `DecisionResult`, but for those two names.
    """
    return {
        (name, side): decision
        for name, question in _questions(summary).items()
        for side, decision in _sides(question).items()
    }


def _questions(content: Figures) -> Figures:
    """Return each question's part of the file, by its name."""
    return content.get("questions", {"": content})


def _sides(question: Figures) -> Figures:
    """Return each decision's part of its question's part, by the decision's own name."""
    return question.get("views", {"": question})


def _question_json(question: QuestionResult, heading: Figures) -> Figures:
    """Return a question's part of the file: the fields of `QuestionResult`.

    Its name is left out. Its decisions are under `views`, or merged in if it is a yes/no question.
    It and they each repeat the `heading`, which has the `MODEL_KEYS` and `target`.
    """
    sides = {}
    for decision in question.decisions:
        part = heading | vars(decision) | {"calibrator": decision.calibrator.state()}
        del part["question"]
        sides[part.pop("side")] = part
    content = vars(question) | {"task": question.task.state()}
    del content["name"], content["decisions"]
    if "" in sides:
        del content["confusion"]
    return sides.get("", heading | {"views": sides}) | content


def _read(level: Any, content: Figures, **given: Any) -> Any:
    """Return a `Level` of this class. Its fields that are not `given` come from `content`."""
    stored = {each.name: content[each.name] for each in fields(level) if each.name in content}
    return level(**stored | given | {"verdict": Verdict(**content["verdict"])})


def _read_question(name: str, content: Figures) -> QuestionResult:
    """Return the result in a question's part of the file."""
    decisions = []
    for side, part in _sides(content).items():
        kind = FileThreshold if "original" in part["threshold"] else Threshold
        decision = _read(
            DecisionResult,
            part,
            question=name,
            side=side,
            calibrator=Calibrator.from_state(part["calibrator"]),
            threshold=kind(**part["threshold"]),
        )
        decisions.append(decision)
    task = Task.from_state(content["task"])
    return _read(QuestionResult, content, name=name, task=task, decisions=decisions)
