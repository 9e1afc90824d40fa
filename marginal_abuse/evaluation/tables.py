"""A finished evaluation as `Table`s, which the terminal, the page and the model card all show.

Columns' titles and the layouts of the small tables are in report.yaml.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.report import WORDS, figure_cell, outcome
from marginal_abuse.evaluation.summary import (
    DecisionResult,
    EvaluationResult,
    QuestionResult,
)
from marginal_abuse.reports import Cell, Table, integer, number, percent, signed
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures
from marginal_abuse.stats.rater_groups import Rows
from marginal_abuse.stats.thresholds import LEAST_RECALL, share

MEAN_NOTE = (
    "In the mean, every question counts equally, however many decisions it has. It leaves out "
    f"decisions with under {LEAST_POSITIVES} positive or negative items, as too few to judge."
)
FAIRNESS_NOTE = (
    "Compare each AUC with the overall one, since even a model that guesses treats all groups "
    "alike. A low subgroup AUC means poor ranking within the group. A low BPSN AUC means that its "
    "harmless items score like abuse elsewhere, and a low BNSP AUC that its abuse scores like "
    "harmless items elsewhere."
)
_LONGEST_NAME = 80  # a longer value is a text, which may be abusive


def table(name: str, figures: Figures, **words: str) -> Table:
    """Return the table that report.yaml lays out under `tables` as `name`, filled from `figures`.

    `words` are further values for the fields of its title and header.
    """
    layout = WORDS["tables"][name]
    rows = [
        [label, *cells]
        for label, keys in layout["rows"].items()
        if any(cells := [figure_cell(figures, key) for key in keys])
    ]
    header = [text.format_map(figures | words) for text in layout["header"]]
    return Table(layout["title"].format_map(figures | words), header, rows).without_empty()


def figures_table(result: EvaluationResult) -> Table:
    """Return the main figures on validation and on test. Of several decisions, they are means."""
    title = "Means over the decisions" if result.is_plural else "Figures"
    if result.simulated:
        title += ", on simulated items"
    return table("figures", result.to_json(), title=title, level=share(result.target.confidence))


def distribution_table(question: QuestionResult) -> Table:
    """Return how close the model's probabilities of classes or grades are to the raters' shares."""
    classes = listed(question.task.classes, 20)
    return table("distribution", vars(question), classes=classes).about(question.name)


def decisions_table(result: EvaluationResult) -> Table:
    """Return a row for each decision, on test, and a last one for their mean."""
    prevalence = result.prevalence
    records = []

    def cells(figures: Figures) -> Figures:
        """Return one decision's cells, by their columns' titles."""
        columns = WORDS["decision columns"].items()
        return {
            title.format(share(prevalence or 0)): figure_cell(figures, key)
            for title, key in columns
        }

    for position, decision in enumerate(result.decisions, 1):
        test = decision.test
        word = outcome(decision)
        record = {
            "Decision": Cell(decision.name, link=f"#view-{position}"),
            "Verdict": Cell(word, badge=WORDS["tones"].get(word, "plain")),
            "#Positive": Cell(integer(test["n_positive"]), f"of {test['n_items']:,}"),
            **cells(vars(decision) | {"threshold": vars(decision.threshold)}),
        }
        if prevalence:  # the precision at that prevalence takes its place
            record["#Precision"] = None
        records.append(record)
    records.append({"Decision": "Mean", "Verdict": "", **cells(vars(result))})
    return replace(Table.of("Each decision, on test", records).without_empty(), highlight=-1)


def targets_table(result: EvaluationResult) -> Table:
    """Return the share of the validation positives that each target precision would catch."""
    caught = {d.name or "Caught": d.threshold.recall_by_target for d in result.decisions}
    targets = sorted({target for recalls in caught.values() for target in recalls})
    rows = [
        [name, *(_catch(recalls.get(target)) for target in targets)]
        for name, recalls in caught.items()
        if recalls
    ]
    title = "What each target would catch of the positives, on validation"
    return Table(title, ["Target precision", *(f"#{target}" for target in targets)], rows)


def _catch(recall: float | None) -> Cell | None:
    """Return a cell of `targets_table`, which marks a recall that is never fit to ship."""
    if recall is None:
        return None
    return Cell(percent(recall, 0), "too few" if recall < LEAST_RECALL else "")


def breakdown_table(
    column: str,
    rows: list[Figures],
    keys: Sequence[str],
    most: int | None = None,
    overall: Figures | None = None,
    **titles: str,
) -> Table:
    """Return a table of groups, slices or raters.

    Args:
        column: What names the rows.
        rows: The figures of each, with its name first.
        keys: The figures to show.
        most: Of more rows than this, only the largest are shown.
        overall: The figures of all items, for a first row to hold the others against.
        **titles: The titles of keys that report.yaml has none for, or that need another.
    """
    note = ""
    if most and len(rows) > most:
        note = f"The largest {most} of {len(rows):,} rows. All are in evaluation.json."
        rows = nlargest(most, rows, key=lambda row: row.get("n_items") or row["n_votes"])
    named = [(Cell("All"), overall)] if overall else []
    for row in rows:
        name = next(iter(row.values())) or "(none)"
        named.append((Cell(name, hidden=column == "text" or len(name) > _LONGEST_NAME), row))
    body = [[name, *(figure_cell(row, key) for key in keys)] for name, row in named]
    # A header that starts with `#` would be taken for that of a column of figures.
    first = f" {column}" if column.startswith("#") else column
    header = [first, *(f"#{(WORDS['titles'] | titles)[key]}" for key in keys)]
    return Table(column, header, body, note, highlight=0 if overall else None)


def disguises_table(result: EvaluationResult) -> Table:
    """Return what each disguise does to the flags. It has no rows if that was not measured."""
    keys = "n_flagged", "kept_rate", "n_harmless", "wrong_rate"
    shown = breakdown_table("Disguise", result.disguises, keys, n_flagged="Rightly flagged")
    return replace(shown, title="Disguised test items", note=WORDS["disguise note"])


def fairness_tables(
    decision: DecisionResult, groups: Figures, keys: Sequence[str], most: int | None = None
) -> Iterator[Table]:
    """Yield a table for each of `groups`, all or some of a decision's, and for HateCheck's.

    `groups` maps a column's name to its rows of `group_metrics`. `keys` and `most` are as in
    `breakdown_table`.
    """
    tables = [(f"Fairness by {column}", column, rows) for column, rows in groups.items() if rows]
    if decision.hatecheck:
        cases = "A fifth of HateCheck" if decision.hatecheck.get("is_sample") else "HateCheck"
        tables.append((f"{cases} by target group", "Target group", decision.hatecheck["groups"]))
    for title, column, rows in tables:
        shown = breakdown_table(column, rows, keys, most)
        whole = f"{title} (overall AUC {number(rows[0]['overall_auc'])}) {shown.note}"
        yield replace(shown, title=whole.strip()).about(decision.name)


def group_table(column: str, rows: Rows, confidence: float = 0.95) -> Table:
    """Return the table of one background's groups of raters, in an audit or an evaluation.

    It has a row for each group. `column` names the background, and `rows` is its part of
    `RaterGroups.by`.
    """
    records = []
    for group, row in rows.items():
        record: Figures = {"Group": group}
        record |= {
            f"#{title}": figure_cell(row, key) for key, title in WORDS["rater group titles"].items()
        }
        record["Answer with the clearest gap"] = row["gap_class"]
        if row["mean_grade"] is not None and "agreement" not in row:
            record["#Gap, in grades"] = figure_cell(row, "gap", signed)
        else:
            record["#Gap, in points"] = figure_cell(row, "gap", lambda gap: signed(100 * gap, 1))
        if row["gap"] is not None:
            record["Clear gap"] = "yes" if row["differs"] else "no"
        records.append(record)
    note = (
        f"A point is a percentage point. Under each figure is its {share(confidence)} interval, "
        "which is wide for a group of few people, however many votes they cast. A gap is called "
        "clear only if it stands out after allowing for the number of groups. Groups of fewer "
        "than five raters are shown together as “(pooled)”, so that nobody can be singled out."
    )
    return Table.of(f"Raters by {column}", records, note).without_empty()
