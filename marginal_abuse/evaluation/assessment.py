"""Evaluate a model from its predictions. Only the validation split decides anything.

Every question is evaluated as yes/no decisions. Each decision gets a calibrator and a threshold
from the validation split, and is then measured on the test split.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.columns import kept_name
from marginal_abuse.evaluation import raters, report
from marginal_abuse.evaluation.against import Rival, compare, compare_means
from marginal_abuse.evaluation.breakdowns import (
    default_slices,
    group_metrics,
    hatecheck_metrics,
    slice_metrics,
    worst_mistakes,
)
from marginal_abuse.evaluation.metrics import (
    compute_metrics,
    curves,
    gold_distribution,
    gold_metrics,
    metrics_with_intervals,
)
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.summary import (
    MODEL_KEYS,
    DecisionResult,
    EvaluationResult,
    FileThreshold,
    QuestionResult,
    Threshold,
    Verdict,
)
from marginal_abuse.evaluation.survey_equivalence import survey_equivalence
from marginal_abuse.stats.bounds import bounded_metrics
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import (
    Figures,
    Mask,
    Scores,
    can_be_judged,
    decision_metrics,
    reliability,
)
from marginal_abuse.stats.thresholds import Choice, Target, choose_threshold, rules_out
from marginal_abuse.tasks import dotted


def evaluate(
    validation: Predictions, test: Predictions, target: Target | None = None, **options: Any
) -> Figures:
    """Return the content of evaluation.json, and write nothing. `Assessment` has the options."""
    return Assessment(validation, test, target or Target(), **options).result().to_json()


def choose_thresholds(
    validation: Predictions, target: Target
) -> tuple[dict[str, Calibrator], dict[str, float | None]]:
    """Return two dicts by decision name: the calibrators, and the thresholds on their scale.

    They are those that an `Assessment` would choose. A threshold is None if the data supports none.
    """
    calibrators = {}
    thresholds = {}
    for name in validation.decisions:
        calibrators[name], choice = _calibrate(validation.decision(name), target)
        thresholds[name] = choice.value
    return calibrators, thresholds


def _calibrate(validation: Predictions, target: Target) -> tuple[Calibrator, Choice]:
    """Return one decision's calibrator, and its threshold on the calibrated scale."""
    labels = validation.labels
    scores = validation.scores
    calibrator = Calibrator.fit(labels, scores)
    return calibrator, choose_threshold(labels, calibrator(scores), target, validation.units)


@dataclass(eq=False)
class Assessment:
    """What to evaluate. `result` does the work.

    Attributes:
        validation: Labelled predictions, which set the calibrators and the thresholds.
        test: Labelled predictions of the same model, which are only measured.
        target: What every threshold must achieve. By default, the best F1.
        slices: Columns of `test` to break the figures down by; by default, its categories.
        groups: Columns of `test` that name the groups an item is about, for fairness.
        hatecheck: The same model's predictions on HateCheck.
        against: Another scorer's scores for the test items, by the name of each decision it has.
        backgrounds: `rater`, and the facts by which to ask whose votes the model follows.
        n_gold: How many items the experts labelled in all splits, by the question's name.
        original_scores: For a file of scores, each yes/no question's on the file's own scale: the
            validation items' and then the test items'.
        scale_name: What to call that file.
        notes: Further cautions, such as what was left out.
    """

    validation: Predictions
    test: Predictions
    target: Target = field(default_factory=Target)
    slices: Sequence[str] | None = None
    groups: Sequence[str] = ()
    hatecheck: Predictions | None = None
    against: Mapping[str, Rival] | None = None
    backgrounds: pl.DataFrame | None = None
    n_gold: Mapping[str, int] = field(default_factory=dict)
    original_scores: Mapping[str, Scores] = field(default_factory=dict)
    scale_name: str = ""
    notes: Sequence[str] = ()

    def result(self) -> EvaluationResult:
        """Return the evaluation of every question, with the verdict on them all."""
        validation = self.validation
        test = self.test
        target = self.target
        questions = [self._question(name) for name in test.tasks]
        decisions = [decision for question in questions for decision in question.decisions]
        if "" in test.tasks:
            whole = questions[0].shared_fields()
        else:
            whole = self._means(decisions, validation, test)
        if self.against and "" not in test.decisions:
            incomplete = [decision.question for decision in decisions if not decision.against]
            figures = compare_means(test, self.against, incomplete, target.confidence)
            whole["against"] = report.mean_comparison(
                figures, self.against, decisions, len(test), target
            )
        cautions = whole["verdict"].cautions
        if n_unlike := len(validation.rows_to_rescore()) + len(test.rows_to_rescore()):
            cautions.append(report.not_as_shipped(n_unlike))
        cautions.extend(self.notes)
        whole |= {key: test.metadata.get(key) for key in MODEL_KEYS} | {"frozen": self._frozen}
        return EvaluationResult(
            questions=questions, target=target, as_shipped=not n_unlike, **whole
        )

    @property
    def _frozen(self) -> bool:
        """Whether the test scores are from a model whose encoder was frozen."""
        return bool(self.test.metadata.get("frozen"))

    def _question(self, name: str) -> QuestionResult:
        """Return one question's evaluation, with those of its decisions."""
        task = self.test.tasks[name]
        test = self.test.question(name)
        decisions = [self._decision(name, side.name) for side in task.decisions]
        if "" in test.decisions:
            [decision] = decisions
            parts: Figures = decision.shared_fields() | {"gold": decision.gold}
            answers = _flags(decision.calibrator(test.scores), decision.threshold.value).astype(int)
        else:
            parts = self._means(decisions, self.validation.question(name), test)
            answers = task.decide(test.probabilities)
            confusion = np.zeros((len(task.classes), len(task.classes)), dtype=int)
            np.add.at(confusion, (test.positions, answers), 1)
            parts.update(confusion=confusion.tolist(), gold=gold_distribution(test))
        confidence = self.target.confidence
        group_agreement = raters.agreement_by_group(test, answers, self.backgrounds, confidence)
        return QuestionResult(
            name=name,
            task=task,
            decisions=decisions,
            rater_groups=group_agreement,
            rater_group_findings=report.whom_it_follows(group_agreement, confidence),
            **parts,
        )

    def _means(
        self, decisions: list[DecisionResult], validation: Predictions, test: Predictions
    ) -> Figures:
        """Return `verdict`, `validation`, `test` and `against` for several decisions together.

        These are the fields of a `Level`. The figures are means, and `against` is None.
        """
        named = dict(zip(test.decisions, decisions, strict=True))
        return {
            "verdict": report.overall_verdict(named, self.target, self._frozen),
            "validation": _without_parts(compute_metrics(validation)),
            "test": _without_parts(metrics_with_intervals(test, self.target.confidence)),
            "against": None,
        }

    def _decision(self, question: str, side: str) -> DecisionResult:
        """Return one decision's evaluation. A split is empty if no rater answered there.

        `side` is the decision's name within its question, such as `at_least_high`. It is empty for
        a yes/no question.
        """
        name = dotted(question, side)
        target = self.target
        confidence = self.target.confidence
        validation = self.validation.decision(name)
        test = self.test.decision(name)
        calibrator, choice = _calibrate(validation, target)

        def calibrated(items: Predictions) -> Predictions:
            """Return the predictions with their scores calibrated."""
            return items.with_columns(score=calibrator(items.scores))

        scaled = calibrated(test)
        labels = test.labels
        value = choice.value
        flagged = _flags(scaled.scores, value)
        slices = self.slices
        # The items' columns that describe their raters, such as a site, are private.
        named = [] if self.backgrounds is None else self.backgrounds.columns[1:]
        private = [*(test.metadata.get("backgrounds") or ()), *map(kept_name, named)]
        if slices is None:
            slices = [c for c in default_slices(test) if c not in (*self.groups, *private)]
        hatecheck = comparison = None
        if self.hatecheck:
            cases = calibrated(self.hatecheck.decision(name))
            hatecheck = hatecheck_metrics(cases, value, confidence)
        if self.against and (rival := self.against.get(name)):
            answered = self.test.answered(question)
            columns = [*slices, *self.groups]
            if figures := compare(test, flagged, rival, answered, columns, confidence):
                comparison = report.comparison(
                    figures, rival.notes, figures["n_used"], len(test), target
                )
        worth = survey_equivalence(validation, test, confidence)
        measured = DecisionResult(
            verdict=Verdict("unproven", "", [], []),  # until it has been judged by the rest
            validation=compute_metrics(validation),
            test=metrics_with_intervals(test, confidence) | {"n_units": len(set(test.units))},
            against=comparison,
            question=question,
            side=side,
            judged=can_be_judged(labels),
            calibrator=calibrator,
            threshold=self._threshold(name, choice, calibrated(validation), scaled),
            slices={column: slice_metrics(scaled, column, value) for column in slices},
            groups={c: group_metrics(scaled, c, value, confidence) for c in self.groups},
            private_groups=[column for column in self.groups if column in private],
            hatecheck=hatecheck,
            gold=gold_metrics(
                test, None if value is None else flagged, target, self.n_gold.get(question, 0)
            ),
            calibration={
                "raw": reliability(labels, test.scores),
                "calibrated": reliability(labels, scaled.scores),
            },
            raters=raters.rater_accuracy(test),
            survey_equivalence=worth | report.worth_in_raters(worth, confidence),
            uncertainty=raters.uncertainty(test),
            curves=curves(labels, test.scores, target.prevalence),
            mistakes=worst_mistakes(scaled, flagged),
        )
        verdict = report.verdict(measured, target, self._frozen, self.scale_name)
        return replace(measured, verdict=verdict)

    def _threshold(
        self, name: str, choice: Choice, validation: Predictions, test: Predictions
    ) -> Threshold:
        """Return the threshold with its figures, from both splits' calibrated predictions."""
        target = self.target
        value = choice.value
        reason = report.threshold_reason(choice, validation.labels, target)
        chosen = value, reason, choice.positives_needed
        scores = np.r_[validation.scores, test.scores]
        if value is None:  # nothing is chosen, so the test items may add their evidence
            labels = np.r_[validation.labels, test.labels]
            units = np.r_[validation.units, test.units + len(validation)]
            threshold = Threshold(*chosen, ruled_out=rules_out(labels, scores, target, units))
        else:
            threshold = Threshold(
                *chosen,
                validation=decision_metrics(validation.labels, validation.scores >= value),
                test=bounded_metrics(
                    test.labels,
                    test.scores >= value,
                    target.confidence,
                    target.prevalence,
                    test.units,
                ),
            )
        if name not in self.original_scores:
            return threshold
        least = None if value is None else float(self.original_scores[name][scores >= value].min())
        return FileThreshold(**vars(threshold), original=least)


def _flags(calibrated: Scores, threshold: float | None) -> Mask:
    """Return which scores reach the threshold, or 0.5 if there is none."""
    return calibrated >= (0.5 if threshold is None else threshold)


def _without_parts(figures: Figures) -> Figures:
    """Return figures without those of each question or decision, which has its own result."""
    return {key: value for key, value in figures.items() if key not in ("questions", "views")}
