"""An audit's typed results, and `audit_question`, which measures one question.

Every question is measured in the same way, whether or not there are others. `Measurements` holds
the list of them, and derives what concerns them all. `report.py` puts it in words.

A flagged rater is one whom `verdicts.py` finds poor. A camp is a set of raters who share a view,
and a background is a fact about each rater, such as their age. A candidate is a model or a vendor
that is tested as a rater's stand-in. "The vote" is each item's majority class or median grade.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from marginal_abuse.aggregation import Aggregator, aggregate, hard_labels, side_by_side
from marginal_abuse.aggregation.base import winners
from marginal_abuse.audit.agreement import Gold, krippendorff_alpha, uses_one_class
from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.candidates import Candidate, OverallCandidate
from marginal_abuse.audit.items import find_leaks, item_doubts, item_queue
from marginal_abuse.audit.raters import rater_table
from marginal_abuse.audit.verdicts import VERDICTS
from marginal_abuse.data import Annotations, Questions, Source, filter_raters
from marginal_abuse.data.annotations import SPLITS, Floats, Ints
from marginal_abuse.data.splits import split_units
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures
from marginal_abuse.stats.rater_groups import RaterGroups, Rows
from marginal_abuse.tasks import Task

logger = logging.getLogger(__name__)

_MIN_VOTES = (5, 20, 100, 500, 2000)  # the rater filters whose cost is measured
_TOP_RATERS = (10, 50, 100, 150, 200, 1000)
_MOST_CLASSES = 10  # on which backgrounds are compared


@dataclass
class Trial:
    """How far an aggregator departs from the vote, or the `error` that kept it from running.

    Attributes:
        method: The aggregator's name.
        alarms: Its warnings that the labels may be wrong, each with `kind` and `message`.
        prevalence: For yes or no, the share of items that it labels positive.
        labels_changed: How many of its labels differ from the vote.
        labels_moved_far: For grades, how many differ by more than one.
        gold: How well its labels match the experts', from `Gold.judge_labels`.
    """

    method: str
    alarms: list[Figures]
    error: str | None = None
    prevalence: float | None = None
    labels_changed: int | None = None
    labels_moved_far: int | None = None
    gold: Figures | None = None


@dataclass(frozen=True)
class Summary:
    """One question's figures, under the keys that docs/auditing.md explains for `audit.json`.

    The fields from `n_items` to `prevalence` are those of `_counts`. A shared item has several
    votes.

    Attributes:
        kind: `binary`, `classes` or `grades`.
        context: The columns that are read beside the text.
        anonymous: Whether the rater ids are made up, in which case no rater is judged.
        judged: Whether at least `LEAST_POSITIVES` items have a label other than the commonest.
        dropped: The rows that gave no vote, counted by reason.
        columns: For the item, rater, label and text: the column taken, and one of its values.
        mapping: The class that each label value was read as.
        classes: Each one's `name`, `n_votes` and `n_items`.
        n_single_vote: How many items have one vote.
        n_unanimous: How many shared items have votes for only one class.
        n_tied: How many items have a tied vote.
        commonest_share: The share of the votes on shared items that give their commonest answer.
        n_with_other_answer: How many shared items have a vote for any other.
        votes_per_item: Its `min`, `median` and `max`. `votes_per_rater` has the same.
        items_by_votes: The `n_items` that have each `n_votes`.
        n_repeated: How many pairs of a rater and an item have several answers.
        n_repeated_alike: How many of those have answers that all agree.
        splits: From `_split_counts`.
        leaks: Counts of the texts that splits share, from `find_leaks`.
        verdicts: How many raters have each verdict.
        flagged_raters: Their ids, the worst first.
        groups: Each camp's figures, from `_camp`.
        filters: The `_filter_costs`, and their `split`: `train`, or None for all votes.
        gold: How well the votes match the experts, from `Gold.describe`.
        rater_groups: From `compare_backgrounds`.
    """

    kind: str
    context: list[str]
    simulated: bool
    anonymous: bool
    judged: bool
    n_items: int
    n_raters: int
    n_votes: int
    n_one_class_raters: int
    krippendorff_alpha: float | None
    prevalence: float | None
    dropped: dict[str, int]
    columns: dict[str, list[str]]
    mapping: dict[str, str]
    classes: list[Figures]
    n_single_vote: int
    n_unanimous: int
    n_tied: int
    commonest_share: float | None
    n_with_other_answer: int
    votes_per_item: Figures
    votes_per_rater: Figures
    items_by_votes: list[Figures]
    n_repeated: int
    n_repeated_alike: int
    splits: list[Figures]
    leaks: list[Figures]
    verdicts: dict[str, int]
    flagged_raters: list[str]
    groups: list[Figures]
    filters: Figures
    aggregators: list[Trial]
    gold: Figures | None
    candidates: Mapping[str, Candidate]
    rater_groups: dict[str, Rows]


@dataclass(frozen=True, eq=False)
class QuestionAudit:
    """One question's results.

    Attributes:
        name: The question's name, which is empty if it is asked alone.
        summary: Its figures.
        raters: One row a rater, the best first.
        items: One row an item, the one most worth another label first.
        doubts: The figures that rank the items, in the order of the question's votes.
    """

    name: str
    summary: Summary
    raters: pl.DataFrame
    items: pl.DataFrame
    doubts: pl.DataFrame


class Measurements:
    """The results of all questions, of which there may be just one.

    Attributes:
        votes: The votes that were audited, without the candidates'.
        results: Each question's results.
        lone: The question, if it is asked alone. Outputs then leave out the level of questions.
        raters: One row a rater, the best first. Several questions give one for each `question`.
        items: One row an item, the one most worth another label first, on any `question`.
        leaks: The texts that occur in two splits, among the items of any question.
        flagged_raters: The raters who are flagged on any question, those with most flags first.
        candidates: Each candidate's result over all questions.
    """

    def __init__(self, votes: Questions, results: list[QuestionAudit]) -> None:
        self.votes = votes
        self.results = results
        first = results[0]
        self.lone = None if first.name else first
        if self.lone:
            self.raters = first.raters
            self.items = first.items
            self.leaks = first.summary.leaks
        else:
            raters = (r.raters.select(pl.lit(r.name).alias("question"), pl.all()) for r in results)
            self.raters = pl.concat(raters, how="diagonal_relaxed")
            self.leaks, also_in = find_leaks(votes.items, votes.first.context)
            doubts = {r.name: r.doubts.with_columns(row=votes.rows[r.name]) for r in results}
            urgent = (
                pl.concat(
                    table.select("row", pl.lit(name).alias("question"), "doubt", "priority")
                    for name, table in doubts.items()
                )
                .sort("priority", "doubt", descending=True, maintain_order=True)
                .unique("row", keep="first")
                .sort("row")
                .drop("row")
            )
            after = side_by_side(doubts, "row").drop("row")
            self.items = item_queue(votes.items, urgent, also_in, votes.first.context, after)
        flags = (
            self.raters.filter("flagged")
            .group_by("rater")
            .agg(-pl.len().cast(int), pl.min("skill"))
        )
        self.flagged_raters = flags.sort("len", "skill", "rater")["rater"].to_list()
        self.candidates = {
            name: OverallCandidate.of({r.name: r.summary.candidates[name] for r in results})
            for name in first.summary.candidates
        }


def audit_question(
    name: str,
    votes: Annotations,
    source: Source,
    aggregators: Mapping[str, Aggregator],
    backgrounds: pl.DataFrame,
    candidates: Mapping[str, Candidate],
) -> QuestionAudit:
    """Return everything that an audit measures on the question called `name`.

    `source` says which items form a unit. `aggregators` are those to try, by name. `backgrounds`
    has `rater` and a column for each background. `candidates` are tested already.
    """
    if name:
        logger.info("Auditing the question %r.", name)
    gold = None
    blind = votes = votes.dealt_at_random()
    if votes.has_gold and votes.items["gold"].count():
        blind = replace(votes, items=votes.items.drop("gold"))  # so that no aggregator can peek
        units = split_units(blind.items, replace(source, time=None))
        gold = Gold(blind, votes.items["gold"].fill_null(-1).to_numpy(), units)

    camps = find_camps(votes)
    raters = rater_table(votes, camps)
    doubts = item_doubts(votes, raters)
    if gold:
        raters = raters.hstack(gold.judge_raters())
    trials, raters = _try_aggregators(name, blind, aggregators, gold, raters)
    raters = raters.sort("rank", "n_votes", maintain_order=True)
    raters = raters.with_columns(pl.col(pl.Float64).round(6))
    flagged = raters.filter("flagged")["rater"].reverse().to_list()

    present = votes.items.get_column("split", default=[])
    splits = {split: votes.select_split(split) for split in SPLITS if split in present}
    leaks, also_in = find_leaks(votes.items, votes.context)
    items = item_queue(votes.items, doubts, also_in, votes.context)

    counts = votes.class_counts()
    read_report = votes.report
    per_item = counts.sum(axis=1)
    labelled = np.bincount(votes.majority(), minlength=votes.n_classes)
    shared = counts[per_item > 1]
    commonest = shared[:, shared.sum(axis=0).argmax()]
    classes = {"name": votes.classes, "n_votes": counts.sum(axis=0), "n_items": labelled}
    by_votes = pl.Series("n_votes", per_item).value_counts(name="n_items").sort("n_votes")
    repeated = alike = 0
    if read_report.repeats is not None:
        repeated, alike = read_report.repeats["repeated", "consistent"].sum().row(0)
    summary = Summary(
        kind=Task.of(votes).kind,
        context=list(votes.context),
        simulated=read_report.simulated,
        anonymous=read_report.anonymous,
        judged=bool(votes.n_items - labelled.max() >= LEAST_POSITIVES),
        **_counts(votes),
        dropped=dict(read_report.dropped),
        columns={role: list(taken) for role, taken in read_report.columns.items()},
        mapping=dict(read_report.mapping),
        classes=pl.DataFrame(classes).to_dicts(),
        n_single_vote=votes.n_items - len(shared),
        n_unanimous=int((np.count_nonzero(shared, axis=1) == 1).sum()),
        n_tied=int((winners(votes).sum(axis=0) > 1).sum()),
        commonest_share=float(commonest.sum() / shared.sum()) if len(shared) else None,
        n_with_other_answer=int((commonest < shared.sum(axis=1)).sum()),
        votes_per_item=_spread(per_item),
        votes_per_rater=_spread(votes.votes_per_rater()),
        items_by_votes=by_votes.to_dicts(),
        n_repeated=repeated,
        n_repeated_alike=alike,
        splits=_split_counts(splits),
        leaks=leaks,
        verdicts={verdict: len(raters.filter(verdict=verdict)) for verdict in VERDICTS},
        flagged_raters=flagged,
        groups=[_camp(votes.select_raters(camps == n), n) for n in range(1, camps.max() + 1)],
        filters={
            "split": "train" if "train" in splits else None,
            **_filter_costs(splits.get("train", votes), flagged),
        },
        aggregators=trials,
        gold=gold.describe() if gold else None,
        candidates=candidates,
        rater_groups=compare_backgrounds(votes, backgrounds),
    )
    return QuestionAudit(name, summary, raters, items, doubts)


def compare_backgrounds(votes: Annotations, backgrounds: pl.DataFrame) -> dict[str, Rows]:
    """Return how the raters of each background vote, beside the others on the same items.

    The result is {background: {group: figures}}, from `RaterGroups.by`. It is empty if
    `backgrounds` has no column but `rater`.
    """
    if backgrounds.width < 2:
        return {}
    labels = votes.label_index
    compared: dict[str | None, Floats] = {None: labels.astype(float)}
    if not (votes.is_binary or votes.ordered):
        commonest = np.argsort(-np.bincount(labels), kind="stable")[:_MOST_CLASSES]
        compared = {votes.classes[k]: (labels == k) * 1.0 for k in commonest}
    return RaterGroups(votes, compared, {}).by(backgrounds)


def _try_aggregators(
    question: str,
    votes: Annotations,
    aggregators: Mapping[str, Aggregator],
    gold: Gold | None,
    raters: pl.DataFrame,
) -> tuple[list[Trial], pl.DataFrame]:
    """Return each aggregator's trial, and the table of `raters` with each `accuracy_<method>`."""
    trials = []
    for method, aggregator in aggregators.items():
        try:
            result = aggregate(aggregator, votes, quiet=True)
            table = result.model.rater_table(votes)
        except UserError as error:
            where = repr(question) if question else "these labels"
            logger.warning("%s cannot run on %s: %s", method, where, error)
            trials.append(Trial(method, [], error=str(error)))
            continue
        labels = hard_labels(result.probabilities, votes.ordered)
        moved = abs(labels - votes.majority())
        trials.append(
            Trial(
                method,
                [alarm._asdict() for alarm in result.alarms],
                prevalence=float(labels.mean()) if votes.is_binary else None,
                labels_changed=int((moved > 0).sum()),
                labels_moved_far=int((moved > 1).sum()) if votes.ordered else None,
                gold=gold.judge_labels(labels) if gold else None,
            )
        )
        accuracy = table.select("rater", pl.col("accuracy").alias(f"accuracy_{method}"))
        raters = raters.join(accuracy.fill_nan(None), "rater", "left", maintain_order="left")
    return trials, raters


def _filter_costs(training: Annotations, flagged: list[str]) -> Figures:
    """Return the cost of each usual rater filter that would remove anyone from these votes.

    Beside the votes' `sizes`, `costs` has a row for each filter: its `kind`, its setting as
    `value`, `raters_kept`, `votes_lost`, `items_lost` and `labels_changed`. `flagged` has the ids
    of the flagged raters.
    """
    volume = training.votes_per_rater()
    labels = training.majority()
    filters = [
        ("unflagged", None, training.rater_positions(flagged) < 0),
        *(("min_rater_votes", least, volume >= least) for least in _MIN_VOTES),
    ]
    # Ask the filter that training uses, so that equal volumes are ordered as it orders them.
    with silenced(filter_raters.__module__):  # it would report a loss that is not real
        for most in _TOP_RATERS:
            busiest = filter_raters(training, top_k=most).raters
            filters.append(("top_raters", most, training.rater_positions(busiest) >= 0))
    costs = []
    for kind, value, keep in filters:
        if keep.all():
            continue
        kept = training.select_raters(keep)
        has_votes = np.bincount(training.item_index, keep[training.rater_index]) > 0
        costs.append(
            {
                "kind": kind,
                "value": value,
                "raters_kept": kept.n_raters,
                "votes_lost": training.n_votes - kept.n_votes,
                "items_lost": training.n_items - kept.n_items,
                "labels_changed": int((kept.majority() != labels[has_votes]).sum()),
            }
        )
    return {**sizes(training), "costs": costs}


def sizes(votes: Annotations | Questions) -> Figures:
    """Return `n_items`, `n_raters` and `n_votes`."""
    return {"n_items": votes.n_items, "n_raters": votes.n_raters, "n_votes": votes.n_votes}


def _counts(votes: Annotations) -> Figures:
    """Return the `sizes`, `n_one_class_raters`, `krippendorff_alpha` and `prevalence` of votes.

    A one-class rater always gave the same label. `prevalence` is the share of items whose vote is
    positive, or None for classes and grades.
    """
    return {
        **sizes(votes),
        "n_one_class_raters": int(uses_one_class(votes).sum()),
        "krippendorff_alpha": krippendorff_alpha(votes),
        "prevalence": float(votes.majority().mean()) if votes.is_binary else None,
    }


def _split_counts(splits: dict[str, Annotations]) -> list[Figures]:
    """Return a row for each split: its name as `split`, its `_counts` and `n_unseen_raters`.

    Those are its raters with no vote in training, or None if there is no training split.
    """
    trained = set(splits["train"].raters) if "train" in splits else None
    return [
        {
            "split": split,
            **_counts(part),
            "n_unseen_raters": None if trained is None else len(set(part.raters) - trained),
        }
        for split, part in splits.items()
    ]


def _camp(members: Annotations, number: int) -> Figures:
    """Return a camp's number as `group`, with `raters`, `n_votes` and `krippendorff_alpha`.

    `members` holds the camp's votes. Their mean is `positive_rate` for yes or no and `mean_grade`
    for grades. Each is None otherwise.
    """
    mean = float(members.label_index.mean())
    return {
        "group": number,
        "raters": list(members.raters),
        "n_votes": members.n_votes,
        "positive_rate": mean if members.is_binary else None,
        "mean_grade": mean if members.ordered else None,
        "krippendorff_alpha": krippendorff_alpha(members),
    }


def _spread(counts: Ints) -> Figures:
    """Return the `min`, `median` and `max` of some counts."""
    return {"min": int(counts.min()), "median": float(np.median(counts)), "max": int(counts.max())}
