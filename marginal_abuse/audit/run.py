"""Put the parts of an audit together."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.aggregation import Aggregator, get_aggregator
from marginal_abuse.audit.aggregators import METHODS, try_aggregators
from marginal_abuse.audit.agreement import Gold
from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.candidates import set_candidates_apart
from marginal_abuse.audit.filters import filter_costs
from marginal_abuse.audit.findings import list_findings
from marginal_abuse.audit.items import find_leaks, item_doubts, item_queue
from marginal_abuse.audit.overview import join_doubts, join_raters, overview
from marginal_abuse.audit.raters import rater_table
from marginal_abuse.audit.summary import compare_groups, describe_data, describe_groups
from marginal_abuse.audit.verdicts import VERDICTS, is_flagged
from marginal_abuse.data import Annotations, Questions, Source, assign_splits, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds
from marginal_abuse.data.splits import own_group, split_units
from marginal_abuse.data.tables import input_files
from marginal_abuse.errors import UserError
from marginal_abuse.files import refuse_overwriting, replacing_files, write_json
from marginal_abuse.reports.audit import write_audit_page
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
FILES = ("audit.json", "raters.csv", "items.csv", "report.html")


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What `audit` found.

    Attributes:
        summary: The content of `audit.json`, as plain values.
        raters: One row a rater, the best first. With several questions, one row for each
            `question` and rater.
        items: One row an item, the one most worth another label first.
        questions: With several questions, each one's own audit, by its name.
    """

    summary: dict[str, Any]
    raters: pl.DataFrame
    items: pl.DataFrame
    questions: Mapping[str, "Audit"] = field(default_factory=dict)

    def __repr__(self) -> str:
        sizes = "{n_votes:,} votes by {n_raters:,} raters on {n_items:,} items"
        findings = (f"- {f['headline']}. {f['detail']}" for f in self.summary["findings"])
        return "\n".join([f"Audit of {sizes.format(**self.summary)}", *findings])

    def write(self, out: str | PathLike[str], name: str = "your labels") -> None:
        """Write the four files together. `name` says on the page which labels were audited."""
        with replacing_files(Path(out)) as folder:
            summary, raters, items, page = (folder / file for file in FILES)
            write_json(summary, self.summary)
            write_table(self.raters, raters)
            write_table(self.items, items)
            parts = {
                question: (part.summary, part.raters, part.items)
                for question, part in (self.questions or {"": self}).items()
            }
            write_audit_page(self.summary, parts, name, page)


def audit(
    annotations: Any,
    methods: Sequence[str] = METHODS,
    *,
    out: str | PathLike[str] | None = None,
    candidates: str | Sequence[str] = (),
    epsilon: float = 0.1,
    rater_groups: str | Sequence[str] = (),
    **source_fields: Any,
) -> Audit:
    """Describe the labels, judge the raters, queue the items and try some aggregators.

    Args:
        annotations: The votes, or anything that `load_questions` takes, such as a frame or a path.
        methods: The aggregators to try, by name or class path.
        out: A folder for the report and its tables. By default nothing is written.
        candidates: Raters who are models or vendors. Each is tested on whether it could stand in
            for one of the others, and is left out of all other figures.
        epsilon: How far a candidate may trail a rater and still pass: 0.1 against crowd workers,
            and 0.2 against experts.
        rater_groups: Raters' backgrounds, such as age, by which to compare them.
        **source_fields: Fields of `Source`, such as `label="toxic"`. With `gold`, the raters and
            aggregators are also measured against experts' labels.
    """
    source = Source.of(annotations, **source_fields)
    aggregators = {method: get_aggregator(method) for method in methods}
    if out and Path(out).exists() and not Path(out).is_dir():
        raise UserError(f"--out names a folder, and {out} is a file.")
    if not 0 <= epsilon < 1:
        raise UserError(
            f"`epsilon` is {epsilon:g}. It must be at least 0 and below 1, such as 0.1."
        )
    refuse_overwriting(input_files(source), [Path(out, name) for name in FILES] if out else [])
    votes = load_questions(annotations, **source_fields)
    if not votes.n_votes:
        raise UserError("There are no votes to audit.")
    backgrounds = chosen_backgrounds(votes, source, rater_groups)
    names = [candidates] if isinstance(candidates, str) else [*map(str, candidates)]
    votes, tested = set_candidates_apart(votes, names, epsilon)
    # The leaks that matter are those of the split to be used.
    if source.time or source.group or own_group(source):
        votes = assign_splits(votes, source)
    result = _examine_all(votes, aggregators, source, backgrounds, tested)
    if out:
        result.write(out, Path(source.path or "your labels").resolve().name)
        logger.info("Open %s for the full report.", Path(out, FILES[-1]))
    return result


def _examine_all(
    questions: Questions,
    aggregators: Mapping[str, Aggregator],
    source: Source,
    backgrounds: pl.DataFrame,
    candidates: Mapping[str, dict[str, Any]],
) -> Audit:
    """Audit each question as if it were alone, and then join the results."""
    parts, doubts = {}, {}
    for name, votes in questions.votes.items():
        if name:
            logger.info("Auditing the question %r.", name)
        asked = {"candidates": candidates[name], "rater_groups": compare_groups(votes, backgrounds)}
        parts[name], doubts[name] = _examine(votes, aggregators, source, name, asked)
    if "" in parts:
        return parts[""]

    context = questions.first.context
    leaks, also_in = find_leaks(questions.items, context)
    raters = join_raters({name: part.raters for name, part in parts.items()})
    items = item_queue(questions.items, join_doubts(questions, doubts), also_in, context)
    # The texts come before the questions' many columns.
    each = [f"{name}.{column}" for name, own in doubts.items() for column in own.columns]
    items = items[[*(column for column in items.columns if column not in each), *each]]
    summary = overview(
        questions, {name: part.summary for name, part in parts.items()}, raters, leaks
    )
    return Audit({"format_version": FORMAT_VERSION, **summary}, raters, items, parts)


def _examine(
    annotations: Annotations,
    aggregators: Mapping[str, Aggregator],
    source: Source,
    name: str,
    asked: dict[str, Any],
) -> tuple[Audit, pl.DataFrame]:
    """One question's audit, and its items' doubts in the order of the items.

    `asked` has the parts of its summary that options asked for.
    """
    gold = None
    if annotations.has_gold and annotations.items["gold"].count():
        classes = annotations.items["gold"].fill_null(-1).to_numpy()
        annotations = replace(annotations, items=annotations.items.drop("gold"))  # none may peek
        gold = Gold(
            annotations, classes, split_units(annotations.items, replace(source, time=None))
        )
    groups = find_camps(annotations)
    raters = rater_table(annotations, groups)
    flagged = is_flagged(raters)
    leaks, also_in = find_leaks(annotations.items, annotations.context)
    trials, accuracies = try_aggregators(annotations, aggregators, gold, name)
    doubts = item_doubts(annotations, raters)
    items = item_queue(annotations.items, doubts, also_in, annotations.context)
    raters = raters.hstack(gold.judge_raters()) if gold else raters
    raters = raters.hstack(accuracies.drop("rater")).sort("rank", "n_votes", maintain_order=True)
    raters = raters.with_columns(pl.col(pl.Float64).round(6))

    summary = {"format_version": FORMAT_VERSION, **describe_data(annotations)}
    # A rater filter sees the training split only.
    has_train = any(split["split"] == "train" for split in summary["splits"])
    training = annotations.select_split("train") if has_train else annotations
    costs = filter_costs(training, flagged[training.rater_positions(annotations.raters)])
    summary |= {
        "leaks": leaks,
        "verdicts": {verdict: int((raters["verdict"] == verdict).sum()) for verdict in VERDICTS},
        "flagged_raters": raters.filter("flagged")["rater"].reverse().to_list(),
        "groups": describe_groups(annotations, groups),
        "filters": {
            "split": "train" if has_train else None,
            "n_items": training.n_items,
            "n_raters": training.n_raters,
            "n_votes": training.n_votes,
            "costs": costs,
        },
        "aggregators": trials,
        "gold": gold and gold.describe(),
        **asked,
    }
    summary["findings"] = [finding._asdict() for finding in list_findings(summary, raters)]
    return Audit(summary, raters, items), doubts
