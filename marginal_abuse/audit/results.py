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
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures, ratio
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


class Counts:
    """The size and the agreement of some votes: a question's, or those of one of its splits.

    Attributes:
        n_one_class_raters: How many raters always gave the same label.
        prevalence: The share of items whose vote is positive, or None for classes and grades.
    """

    def __init__(self, votes: Annotations) -> None:
        self.n_items = votes.n_items
        self.n_raters = votes.n_raters
        self.n_votes = votes.n_votes
        self.n_one_class_raters = int(uses_one_class(votes).sum())
        self.krippendorff_alpha = krippendorff_alpha(votes)
        self.prevalence = float(votes.majority().mean()) if votes.is_binary else None


class Summary(Counts):
    """One question's figures, under the keys that docs/outputs.md explains for `audit.json`.

    The arguments are what `audit_question` has found. A shared item has several votes.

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

    def __init__(
        self,
        votes: Annotations,
        raters: pl.DataFrame,
        camps: Ints,
        leaks: list[Figures],
        trials: list[Trial],
        gold: Gold | None,
        candidates: Mapping[str, Candidate],
        backgrounds: pl.DataFrame,
    ) -> None:
        report = votes.report
        labelled = np.bincount(votes.majority(), minlength=votes.n_classes)
        self.kind = Task.of(votes).kind
        self.context = votes.context
        self.simulated = report.simulated
        self.anonymous = report.anonymous
        self.judged = bool(votes.n_items - labelled.max() >= LEAST_POSITIVES)
        super().__init__(votes)
        self.dropped = report.dropped
        self.columns = report.columns
        self.mapping = report.mapping

        counts = votes.class_counts()
        classes = {"name": votes.classes, "n_votes": counts.sum(axis=0), "n_items": labelled}
        self.classes = pl.DataFrame(classes).to_dicts()
        per_item = votes.votes_per_item()
        shared = counts[per_item > 1]
        commonest = shared[:, shared.sum(axis=0).argmax()]
        self.n_single_vote = votes.n_items - len(shared)
        self.n_unanimous = int((np.count_nonzero(shared, axis=1) == 1).sum())
        self.n_tied = int((winners(votes).sum(axis=0) > 1).sum())
        self.commonest_share = ratio(commonest.sum(), shared.sum())
        self.n_with_other_answer = int((commonest < shared.sum(axis=1)).sum())
        self.votes_per_item = _spread(per_item)
        self.votes_per_rater = _spread(votes.votes_per_rater())
        by_votes = pl.Series("n_votes", per_item).value_counts(name="n_items")
        self.items_by_votes = by_votes.sort("n_votes").to_dicts()
        self.n_repeated, self.n_repeated_alike = (
            0 if report.repeats is None else report.repeats[name].sum()
            for name in ("repeated", "consistent")
        )

        present = votes.items.get_column("split", default=[])
        splits = {split: votes.select_split(split) for split in SPLITS if split in present}
        self.splits = _split_counts(splits)
        self.leaks = leaks
        self.verdicts = {verdict: len(raters.filter(verdict=verdict)) for verdict in VERDICTS}
        self.flagged_raters = raters.filter("flagged")["rater"].reverse().to_list()
        self.groups = [_camp(votes.select_raters(camps == n), n) for n in range(1, camps.max() + 1)]
        self.filters = {
            "split": "train" if "train" in splits else None,
            **_filter_costs(splits.get("train", votes), self.flagged_raters),
        }
        self.aggregators = trials
        self.gold = gold.describe() if gold else None
        self.candidates = candidates
        self.rater_groups = compare_backgrounds(votes, backgrounds)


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
            name: OverallCandidate({r.name: r.summary.candidates[name] for r in results})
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

    leaks, also_in = find_leaks(votes.items, votes.context)
    items = item_queue(votes.items, doubts, also_in, votes.context)
    summary = Summary(votes, raters, camps, leaks, trials, gold, candidates, backgrounds)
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


def _split_counts(splits: dict[str, Annotations]) -> list[Figures]:
    """Return a row for each split: its name as `split`, its `Counts` and `n_unseen_raters`.

    Those are its raters with no vote in training, or None if there is no training split.
    """
    trained = set(splits["train"].raters) if "train" in splits else None
    return [
        {
            "split": split,
            **vars(Counts(part)),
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
        "raters": members.raters,
        "n_votes": members.n_votes,
        "positive_rate": mean if members.is_binary else None,
        "mean_grade": mean if members.ordered else None,
        "krippendorff_alpha": krippendorff_alpha(members),
    }


def _spread(counts: Ints) -> Figures:
    """Return the `min`, `median` and `max` of some counts."""
    return {"min": int(counts.min()), "median": float(np.median(counts)), "max": int(counts.max())}
