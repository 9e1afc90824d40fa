"""The `audit` command, and the `Audit` that it returns."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from marginal_abuse.aggregation import get_aggregator
from marginal_abuse.audit import plots, report
from marginal_abuse.audit.candidates import set_candidates_apart
from marginal_abuse.audit.results import Measurements, audit_question, sizes
from marginal_abuse.data import Questions, Source, load_questions
from marginal_abuse.data.backgrounds import chosen_backgrounds
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.source import as_list
from marginal_abuse.data.splits import fixed_group, split_items
from marginal_abuse.data.suggested_rows import refuse_answered
from marginal_abuse.errors import UserError
from marginal_abuse.files import StrPath, as_json, refuse_overwriting, replacing_files, write_json
from marginal_abuse.migrations import version_of
from marginal_abuse.reports import render_page
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)

FILES = ("audit.json", "raters.csv", "items.csv", "report.html")
_ITEM_COLUMNS = as_list(  # all that items.csv may have, whatever the options
    "rank,item,split,question,label,n_votes,n_agreeing,n_flagged,doubt,priority,also_in,"
    "context,text"
)
METHODS = ("majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian")


class Audit(Measurements):
    """What `audit` found: its measurements, and the ways to read, print and store them.

    Most programs need only `summary`, `raters`, `items` and `questions`.
    """

    def __repr__(self) -> str:
        lines = [f"Audit of {report.size(self)}", *map(str, report.findings(self))]
        return "\n- ".join(lines)

    @cached_property
    def questions(self) -> dict[str, "Audit"]:
        """With several questions, each one's own audit by its name, as if it were alone."""
        return {
            result.name: Audit(
                Questions.of(self.votes.votes[result.name]), [replace(result, name="")]
            )
            for result in self.results
            if result.name
        }

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `audit.json`: `format_version`, `findings` and the fields of `Summary`.

        With several questions, each one's is under `questions`, beside the figures on them all.
        """
        if self.lone:
            content = vars(self.lone.summary)
        else:
            content = {
                **sizes(self.votes),
                "simulated": self.votes.first.report.simulated,
                "context": self.votes.first.context,
                "leaks": self.leaks,
                "flagged_raters": self.flagged_raters,
                "candidates": self.candidates,
                "questions": {name: alone.summary for name, alone in self.questions.items()},
            }
        findings = [finding._asdict() for finding in report.findings(self)]
        return as_json({**version_of("audit"), "findings": findings, **content})

    def show(self) -> None:
        """Print the findings and the main tables, as the command does."""
        report.show(self)

    def write(self, out: StrPath, name: str = "your labels") -> None:
        """Write the `FILES` together into the folder `out`. The page calls the labels `name`."""
        refuse_answered(Path(out, "items.csv"), _ITEM_COLUMNS, Path(out, FILES[-1]))
        with replacing_files(Path(out)) as folder:
            summary, raters, items, page = (folder / file for file in FILES)
            write_json(summary, self.summary)
            write_table(self.raters, raters)
            write_table(self.items, items)
            render_page("audit.html", page, audit=self, name=name, report=report, plots=plots)


def audit(
    data: Any,
    methods: str | Sequence[str] = METHODS,
    *,
    out: StrPath | None = None,
    candidates: str | Sequence[str] = (),
    epsilon: float = 0.1,
    rater_groups: str | Sequence[str] = (),
    **source: Any,
) -> Audit:
    """Report on the quality of a label file and its raters.

    It describes the labels, judges the raters, ranks the items that most need another vote, and
    tries some ways of turning votes into labels. With `gold`, it also measures the raters and
    those ways against experts' labels.

    Args:
        data: The labels: a file, a folder of files, the name of a public data set, or a YAML
            config that describes them. In Python, also a frame or loaded votes.
        methods: The ways of turning votes into labels to try, by name or class path.
        out: The folder for audit.json, raters.csv, items.csv and report.html. Without it, nothing
            is written.
        candidates: Raters in the file that are a language model or a vendor. Each is tested on
            whether it could stand in for one of the other raters, and is left out of all other
            figures.
        epsilon: How far a candidate may trail a rater and still pass, since it costs less: the
            share of items on which the rater is closer to the others, less the share on which the
            candidate is. Use 0.1 against crowd workers and 0.2 against experts.
        rater_groups: Facts about the raters to compare them by, such as age or team. Each is a
            column of the label file or of `backgrounds`.
        **source: Fields of `Source`, such as `label="toxic"`.
    """
    reading = Source.of(data, **source)
    aggregators = {method: get_aggregator(method) for method in as_list(methods)}
    if not 0 <= epsilon < 1:
        raise UserError(
            f"`epsilon` is {epsilon:g}. It must be at least 0 and below 1, such as 0.1."
        )
    if out:
        if Path(out).is_file():
            raise UserError(f"--out names a folder, and {out} is a file.")
        refuse_overwriting(input_files(reading), [Path(out, name) for name in FILES])
    if candidates:  # a model may give an answer that no rater would, and is marked wrong for it
        source["doubts"] = reading.doubts or "keep_strays"
    questions = load_questions(data, **source)
    if not questions.n_votes:
        raise UserError("There are no votes to audit.")
    backgrounds = chosen_backgrounds(questions, reading, rater_groups)
    questions, tested = set_candidates_apart(questions, candidates, epsilon)
    # The leaks that matter are those of the split to be used.
    if reading.time or reading.group or fixed_group(reading):
        questions = split_items(questions, reading)
    results = [
        audit_question(name, votes, reading, aggregators, backgrounds, tested.get(name, {}))
        for name, votes in questions.votes.items()
    ]
    result = Audit(questions, results)
    if out:
        result.write(out, Path(reading.path or "your labels").resolve().name)
        logger.info("The audit's full report is %s.", Path(out, FILES[-1]))
    return result
