"""Evaluate a model from its predictions. Only the validation split decides anything.

Every question is evaluated as yes/no decisions. Each decision gets a calibrator and a threshold
from the validation split, and is then measured on the test split. In a retest, a model brings those
that it ships with, and every item is a test item.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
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
from marginal_abuse.evaluation.disguises import Probe, disguise_metrics
from marginal_abuse.evaluation.metrics import (
    compute_metrics,
    curves,
    gold_distribution,
    gold_metrics,
    metrics_with_intervals,
    new_item_metrics,
    threshold_metrics,
)
from marginal_abuse.evaluation.predictions import Predictions, pooled
from marginal_abuse.evaluation.summary import (
    MODEL_KEYS,
    DecisionResult,
    EvaluationResult,
    FileThreshold,
    QuestionResult,
    Threshold,
    Verdict,
)
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import (
    LEAST_POSITIVES,
    Figures,
    Mask,
    Scores,
    can_be_judged,
    decision_metrics,
    reliability,
)
from marginal_abuse.stats.thresholds import (
    Choice,
    Target,
    choose_threshold,
    recall_by_target,
    rules_out,
)
from marginal_abuse.tasks import dotted
from marginal_abuse.tasks.actions import (
    ALLOW,
    actions_for,
    first_action,
    never_applying,
    unclear_classes,
)

_LEAST_GOLD = 20  # validation items on each side, for the experts to set a threshold with no target
_MOST_SCORES = 2000  # harmless posts, and as many abusive ones, whose scores the sliders get


def evaluate(
    validation: Predictions, test: Predictions, target: Target | None = None, **options: Any
) -> Figures:
    """Return the content of evaluation.json, and write nothing. `Assessment` has the options."""
    return Assessment(validation, test, target or Target(), **options).result().to_json()


def _calibrate(validation: Predictions, target: Target) -> tuple[Calibrator, Choice, bool]:
    """Return (one decision's calibrator, its threshold on that scale, whether experts set them).

    The experts' labels do if they are a random sample, with the positives that the target needs.
    """
    if validation.metadata.get("gold_sample") == "random":
        experts = validation.by_experts()
        calibrator, choice = _fitted(experts, target)
        is_enough = can_be_judged(experts.labels, LEAST_POSITIVES if target.least else _LEAST_GOLD)
        if is_enough and not choice.positives_needed:
            return calibrator, choice, True
    return *_fitted(validation, target), False


def _fitted(items: Predictions, target: Target) -> tuple[Calibrator, Choice]:
    """Return the calibrator and the threshold that these items' labels give."""
    scored = items.select(items.is_scored)
    calibrator = Calibrator.fit(scored.labels, scored.scores)
    scores = _calibrated(items, calibrator).scores
    return calibrator, choose_threshold(items.labels, scores, target, items.units)


def _calibrated(items: Predictions, calibrator: Calibrator) -> Predictions:
    """Return the predictions with their scores calibrated, and 0 where there is no score."""
    return items.with_columns(score=np.where(items.is_scored, calibrator(items.scores), 0))


@dataclass(eq=False)
class Assessment:
    """What to evaluate. `result` does the work.

    Attributes:
        validation: Labelled predictions, which set the calibrators and the thresholds.
        test: Labelled predictions of the same model, which are only measured.
        target: What every threshold must achieve, or the actions. By default, the best F1.
        prevalence: A share of positives at which to show precision too, in place of the target's.
            It moves no threshold.
        thresholds: By each decision's name, one that was chosen earlier on these validation
            predictions and for this target. It stays as it is, for the decision's first action.
        calibrators: For a retest, those that the model ships with, by each decision's name. Then
            `validation` is empty and nothing is chosen: each decision keeps its one of
            `thresholds`, and each of the target's actions its own `threshold`.
        slices: Columns of `test` to break the figures down by; by default, its categories.
        groups: Columns of `test` that name the groups an item is about, for fairness.
        hatecheck: The same model's predictions on HateCheck.
        probe: The model itself, to score disguised copies of test items.
        against: Another scorer's scores for the test items, by the name of each decision it has.
        backgrounds: `rater`, and the facts by which to ask whose votes the model follows.
        n_gold: How many items the experts labelled in all splits, by the question's name.
        original_scores: For a file of scores, each yes/no question's on the file's own scale: the
            validation items' and then the test items'.
        scale_name: What to call that file.
        notes: Further cautions, such as what was left out.
        serious: Further cautions that must stand beside the verdict.
    """

    validation: Predictions
    test: Predictions
    target: Target = field(default_factory=Target)
    prevalence: float | None = None
    thresholds: Mapping[str, float | None] = field(default_factory=dict)
    calibrators: Mapping[str, Calibrator] = field(default_factory=dict)
    slices: Sequence[str] | None = None
    groups: Sequence[str] = ()
    hatecheck: Predictions | None = None
    probe: Probe | None = None
    against: Mapping[str, Rival] | None = None
    backgrounds: pl.DataFrame | None = None
    n_gold: Mapping[str, int] = field(default_factory=dict)
    original_scores: Mapping[str, Scores] = field(default_factory=dict)
    scale_name: str = ""
    notes: Sequence[str] = ()
    serious: Sequence[str] = ()

    def result(self) -> EvaluationResult:
        """Return the evaluation of every question, with the verdict on them all."""
        test = self.test
        target = self.target
        # With no target there are no actions, and the flags are counted as going to review.
        actions = actions_for(target.entries or [{"name": "review"}], test.tasks)
        questions = [self._question(name) for name in test.tasks]
        decisions = [decision for question in questions for decision in question.decisions]
        if "" in test.tasks:
            whole = questions[0].shared_fields()
        else:
            whole = self._means(decisions, self.validation, test)
        unused = {decision.name: decision for decision in decisions}
        judged = {}
        for action in actions:
            name = action["decision"]
            result = unused.pop(name, None) or self._decision(name, action)
            judged[f"{action['title']} at {target.of(action)}"] = result
            action.update(
                threshold=result.threshold.value,
                verdict=asdict(result.verdict),
                test=result.threshold.test,
            )
        if target.actions and actions and len(actions) + len(decisions) > 2:
            whole["verdict"] = report.overall_verdict(
                judged, target, self._shown.prevalence, test.metadata
            )
        if self.against and "" not in test.decisions:
            incomplete = [decision.question for decision in decisions if not decision.against]
            figures = compare_means(test, self.against, incomplete, target.confidence)
            whole["against"] = report.mean_comparison(
                figures, self.against, decisions, len(test), target
            )
        cautions = whole["verdict"].cautions
        shipped = target.entries and actions
        posts, disguises = self._of_posts(actions, decisions) if actions else (None, [])
        serious = [*self.serious, *report.serious_faults(decisions, disguises)]
        cautions[:0] = (
            unclear_classes(target.entries, test.tasks) + never_applying(shipped) + serious
        )
        if n_unlike := len(self.validation.rows_to_rescore()) + len(test.rows_to_rescore()):
            cautions.append(report.not_as_shipped(n_unlike))
        cautions.extend(self.notes)
        whole |= {key: test.metadata.get(key) for key in MODEL_KEYS} | {
            key: bool(test.metadata.get(key)) for key in ("frozen", "out_of_fold")
        }
        return EvaluationResult(
            questions=questions,
            target=target,
            prevalence=self._shown.prevalence,
            as_shipped=not n_unlike,
            actions=shipped,
            posts=posts,
            disguises=disguises,
            serious=serious,
            **whole,
        )

    def _of_posts(
        self, actions: list[Figures], decisions: list[DecisionResult]
    ) -> tuple[Figures, list[Figures]]:
        """Return (`_posts`, `disguise_metrics`), which take all decisions with an action together.

        A post is abusive if it is positive on any of them, by the labels that its threshold rests
        on, and flagged if any flags it. An item with no such label is left out.
        """
        names = {action["decision"] for action in actions}
        covered = {k: decision for k, decision in enumerate(decisions) if decision.name in names}
        raw = self.test.decision_scores
        scores = {}
        labels: Any = -1  # for an item with none
        for k, decision in covered.items():
            is_scored = self.test.scored_on(self.test.decisions[decision.name][0])
            scores[decision.name] = np.where(is_scored, decision.calibrator(raw[:, k]), -1)
            [items] = _judging(decision.threshold.by_experts, self.test.decision(decision.name))
            known = self.test.table["item"].replace_strict(
                items.table["item"], items.labels, default=-1
            )
            labels = np.maximum(labels, known.to_numpy())
        # Decisions with no threshold flag at 0.5, unless another has one.
        cuts = {k: d.threshold.value for k, d in covered.items() if d.threshold.value is not None}
        cuts = cuts or dict.fromkeys(covered, 0.5)

        def flags(raw: Scores) -> Any:
            return np.any([covered[k].calibrator(raw[:, k]) >= cut for k, cut in cuts.items()], 0)

        disguises = []
        if self.probe:
            disguises = disguise_metrics(
                self.probe, self.test, labels, flags, self.target.confidence
            )
        return self._posts(actions, scores, labels), disguises

    def _posts(self, actions: list[Figures], scores: dict[str, Scores], labels: Any) -> Figures:
        """Return what the actions do to 1,000 posts with such calibrated `scores` and `labels`.

        - `n_items`: how many [harmless, abusive] test items there are.
        - `prevalence`: the share of abusive posts that the counts assume.
        - `counts`: by each action's name and `allow`, how many [harmless, abusive] posts get it.
        - `scores`: by decision, the calibrated scores of the [harmless, abusive] items. Of a large
          test split, these are a sample. An unscored item has -1, which reaches no threshold.
        """
        sides = [labels == 0, labels == 1]
        sizes = np.sum(sides, axis=1)
        rate = (sizes.all() and self._shown.prevalence) or sizes[1] / sizes.sum().clip(1)
        weights = np.array([1 - rate, rate]) * 1000 / sizes.clip(1)
        given = first_action(actions, scores)
        return {
            "n_items": sizes.tolist(),
            "prevalence": rate,
            "counts": {
                name: (weights * np.sum(sides & (given == name), axis=1)).tolist()
                for name in (*(action["name"] for action in actions), ALLOW)
            },
            "scores": {
                name: [
                    values[side][:: side.sum() // _MOST_SCORES + 1].round(7).tolist()
                    for side in sides
                ]
                for name, values in scores.items()
            },
        }

    @property
    def _shown(self) -> Target:
        """The target, with the prevalence at which figures are shown."""
        return replace(self.target, prevalence=self.prevalence or self.target.prevalence)

    def _question(self, name: str) -> QuestionResult:
        """Return one question's evaluation, with those of its decisions."""
        task = self.test.tasks[name]
        test = self.test.question(name)
        decisions = [self._decision(dotted(name, side.name)) for side in task.decisions]
        if "" in test.decisions:
            [decision] = decisions
            parts: Figures = decision.shared_fields() | {"gold": decision.gold}
            scaled = _calibrated(test, decision.calibrator)
            answers = scaled.flags(decision.threshold.value).astype(int)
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
        return {
            "verdict": report.overall_verdict(
                dict(zip(test.decisions, decisions, strict=True)),
                self.target,
                self._shown.prevalence,
                self.test.metadata,
            ),
            "validation": {} if self.calibrators else _without_parts(compute_metrics(validation)),
            "test": _without_parts(metrics_with_intervals(test, self.target.confidence)),
            "against": None,
        }

    def _decision(self, name: str, later: Figures | None = None) -> DecisionResult:
        """Return one decision's evaluation. A split is empty if no rater answered there.

        It is for the decision's first action or, if there is none, for `target`. `later` is
        another action, which shares the first one's calibrator and labels.
        """
        question, side = self.test.decisions[name]
        actions = actions_for(self.target.entries, self.test.tasks)
        target = next((self.target.of(a) for a in actions if a["decision"] == name), self.target)
        confidence = target.confidence
        validation = self.validation.decision(name)
        test = self.test.decision(name)
        is_retest = bool(self.calibrators)
        calibrator, choice, by_experts = _calibrate(validation, target)
        if later:
            target = target.of(later)
        if is_retest:
            calibrator = self.calibrators[name]
            choice = Choice(later["threshold"] if later else self.thresholds[name], "shipped")
            is_sample = test.metadata.get("gold_sample") == "random"
            by_experts = is_sample and can_be_judged(test.by_experts().labels, _LEAST_GOLD)
        elif later:
            _, choice = _fitted(_judging(by_experts, validation)[0], target)
        elif choice.value and self.thresholds.get(name):
            choice = replace(choice, value=self.thresholds[name])
        scaled = _calibrated(test, calibrator)
        scaled_validation = _calibrated(validation, calibrator)
        labels = test.labels
        value = choice.value
        flagged = scaled.flags(value)
        gold = gold_metrics(test, scaled, value, self._shown, self.n_gold.get(question, 0))
        if gold and value and not by_experts and validation.has_gold.any():  # so it can check too
            both = pooled(scaled_validation.by_experts(), scaled.by_experts())
            gold["with_validation"] = {
                "n_positive": int(both.labels.sum()),
                "decisions": threshold_metrics(both, value, self._shown),
            }
        slices = self.slices
        # The items' columns that describe their raters, such as a site, are private.
        named = [] if self.backgrounds is None else self.backgrounds.columns[1:]
        private = [*(test.metadata.get("backgrounds") or ()), *map(kept_name, named)]
        if slices is None:
            slices = [c for c in default_slices(test) if c not in (*self.groups, *private)]
        hatecheck = comparison = None
        if self.hatecheck:
            cases = _calibrated(self.hatecheck.decision(name), calibrator)
            hatecheck = hatecheck_metrics(cases, value, confidence)
        if self.against and (rival := self.against.get(name)):
            answered = self.test.answered(question)
            columns = [*slices, *self.groups]
            if gaps := compare(test, scaled.scores, flagged, rival, answered, columns, confidence):
                comparison = report.comparison(gaps, rival.notes, gaps["n_used"], len(test), target)
        figures = metrics_with_intervals(test, confidence) | {"n_units": len(set(test.units))}
        if not test.is_scored.all():
            figures["scored"] = metrics_with_intervals(test.select(test.is_scored), confidence)
        worth = raters.survey_equivalence(test if is_retest else validation, test, confidence)
        measured = DecisionResult(
            verdict=Verdict("unproven", "", [], []),  # until it has been judged by the rest
            validation={} if is_retest else compute_metrics(validation),
            test=figures,
            against=comparison,
            question=question,
            side=side.name,
            judged=can_be_judged(labels),
            calibrator=calibrator,
            threshold=self._threshold(name, target, choice, scaled_validation, scaled, by_experts),
            slices={column: slice_metrics(scaled, column, value) for column in slices},
            groups={c: group_metrics(scaled, c, value, confidence) for c in self.groups},
            private_groups=[column for column in self.groups if column in private],
            hatecheck=hatecheck,
            gold=gold,
            new_items=new_item_metrics(_judging(by_experts, scaled)[0], value, self._shown),
            calibration={
                kind: reliability(items.labels, items.scores)
                for kind, items in zip(
                    ("raw", "calibrated"), _judging(by_experts, test, scaled), strict=True
                )
            },
            raters=raters.rater_accuracy(test),
            survey_equivalence=worth | report.worth_in_raters(worth, confidence),
            uncertainty=raters.uncertainty(test),
            curves=curves(labels, test.scores, self._shown.prevalence),
            mistakes=worst_mistakes(scaled, flagged),
        )
        verdict = report.verdict(measured, target, self.test.metadata, self.scale_name)
        return replace(measured, verdict=verdict)

    def _threshold(
        self,
        name: str,
        target: Target,
        choice: Choice,
        validation: Predictions,
        test: Predictions,
        by_experts: bool,
    ) -> Threshold:
        """Return the threshold with its figures, from both splits' calibrated predictions."""
        value = choice.value
        all_scores = np.r_[validation.scores, test.scores]
        validation, test = _judging(by_experts, validation, test)
        ruled_out = False
        chosen_on = None
        if value is None:  # nothing is chosen, so the test items may add their evidence
            both = pooled(validation, test)
            ruled_out = rules_out(both.labels, both.scores, target, both.units)
        elif not self.calibrators:
            chosen_on = decision_metrics(validation.labels, validation.flags(value))
        threshold = Threshold(
            value,
            report.threshold_reason(choice, validation.labels, target, by_experts),
            choice.positives_needed,
            ruled_out,
            validation=chosen_on,
            test=threshold_metrics(test, value, self._shown),
            by_experts=by_experts,
            recall_by_target=recall_by_target(
                validation.labels, validation.scores, target, validation.units
            ),
        )
        if name not in self.original_scores:
            return threshold
        cut = None if value is None else _round_cut(self.original_scores[name], all_scores >= value)
        return FileThreshold(**vars(threshold), original=cut)


def _judging(by_experts: bool, *splits: Predictions) -> list[Predictions]:
    """Return the splits with the labels that a threshold rests on: the experts', or the votes."""
    return [split.by_experts() if by_experts else split for split in splits]


def _round_cut(scores: Scores, flagged: Mask) -> float:
    """Return a short number in the middle of the gap between the flagged scores and the others."""
    least = float(np.nanmin(scores[flagged]))
    highest = max(scores[scores < least], default=least)
    middles = (float(f"{(highest + least) / 2:.{digits}g}") for digits in range(1, 17))
    return next((middle for middle in middles if highest < middle <= least), least)


def _without_parts(figures: Figures) -> Figures:
    """Return figures without those of each question or decision, which has its own result."""
    return {key: value for key, value in figures.items() if key not in ("questions", "views")}
