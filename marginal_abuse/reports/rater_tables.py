"""The tables of raters' backgrounds and of candidates, for the pages and the terminal alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from marginal_abuse.reports.page import DASH, integer, number, percent, signed
from marginal_abuse.reports.terminal import print_table

Row = Mapping[str, Any]

# The figures of a group that an audit shows, and those that an evaluation does.
_OF_VOTES = {"positive_rate": "Positive votes", "mean_grade": "Mean grade (lowest is 0)"}
_OF_MODEL = {
    "agreement": "Model agrees",
    "recall": "Their yeses flagged",
    "false_positive_rate": "Their noes flagged",
    "model_mean_grade": "Model's mean grade",
}
_PAGE_ONLY = ("Their yeses flagged", "Their noes flagged", "Model's mean grade", "Matches the vote")


class Table(NamedTuple):
    """`#` marks the headers of numbers. A cell is its text, and an interval or the empty string."""

    title: str
    header: list[str]
    rows: list[list[tuple[str, str]]]

    def print(self, question: str = "") -> None:
        """A terminal has room for the main columns, and for the gap's interval."""
        columns = {
            name.removeprefix("#"): [
                f"{text} ({ends})" if ends and name.startswith("#Gap") else text
                for text, ends in cells
            ]
            for name, cells in zip(self.header, zip(*self.rows, strict=True), strict=True)
            if name.removeprefix("#") not in _PAGE_ONLY
        }
        title = f"{question}: " * bool(question) + self.title
        print_table(title, list(columns), zip(*columns.values(), strict=True))


def group_tables(summary: Row) -> list[Table]:
    """A table for each background in one question's audit or evaluation."""
    groups = summary.get("rater_groups", {})
    return [
        _table(f"Raters by {column}", [_group(name, row) for name, row in rows.items()])
        for column, rows in groups.items()
        if rows
    ]


def candidate_tables(summary: Row) -> list[Table]:
    """The table of one question's candidates, if it has any."""
    rows = [_candidate(name, own) for name, own in summary.get("candidates", {}).items()]
    return [_table("Candidates", rows)] if rows else []


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    header = [name for name in rows[0] if any(row[name] not in (DASH, (DASH, "")) for row in rows)]
    cells = ([row[name] for name in header] for row in rows)
    return Table(title, header, [[(c, "") if isinstance(c, str) else c for c in r] for r in cells])


def _group(name: str, row: Row) -> dict[str, Any]:
    cells: dict[str, Any] = {"Group": name}
    cells |= {"#Raters": integer(row["n_raters"]), "#Votes": integer(row["n_votes"])}
    for key, title in (_OF_VOTES | _OF_MODEL).items():
        cells[f"#{title}"] = _ranged(row, key, _grade if key.endswith("grade") else percent)
    cells["Answer with the clearest gap"] = DASH if row["gap_class"] is None else row["gap_class"]
    if row["mean_grade"] is not None and "agreement" not in row:
        cells["#Gap, in grades"] = _ranged(row, "gap", lambda gap: signed(gap, 2))
    else:
        cells["#Gap, in points"] = _ranged(row, "gap", lambda gap: signed(100 * gap, 1))
    cells["Clear gap"] = DASH if row["gap"] is None else "yes" if row["differs"] else "no"
    return cells


def _candidate(name: str, own: Row) -> dict[str, Any]:
    result = "passed" if own["passed"] else "not passed" if own["n_raters"] else "too few items"
    beaten = sum(rater["beaten"] for rater in own["raters"])
    return {
        "Candidate": name,
        "Result": result,
        "#Items": integer(own["n_items"]),
        "#Raters beaten": f"{beaten:,} of {own['n_raters']:,}",
        "#Winning rate": number(own["winning_rate"], 2),
        "#Advantage probability": number(own["advantage_probability"], 2),
        "#Matches the vote": percent(own["agreement"]),
        "#Positives found": percent(own["sensitivity"]),
        "#Right on gold": percent(own["gold_accuracy"]),
    }


def _ranged(row: Row, key: str, show: Callable[[float], str]) -> tuple[str, str]:
    if row.get(key) is None:
        return DASH, ""
    return show(row[key]), f"{show(row[f'{key}_low'])} to {show(row[f'{key}_high'])}"


def _grade(value: float) -> str:
    return number(value, 2)
