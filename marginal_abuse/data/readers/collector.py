"""Gather the answers inside a tool's records as rows."""

from typing import Any

from marginal_abuse.data.readers.layout import DROPPED, ITEM, NOT_RATED, RATER, Layout
from marginal_abuse.data.readers.records import Row, to_table
from marginal_abuse.data.readers.tool_tables import answered, likely_text
from marginal_abuse.errors import UserError


class Answers:
    """Collects a row for each answer, with its item's fields."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.fields: dict[str, None] = {}
        self.questions: dict[str, None] = {}

    def add(self, fields: Row, answers: list[Row]) -> None:
        self.fields |= dict.fromkeys(fields)
        for answer in answers or [{DROPPED: NOT_RATED}]:
            self.questions |= dict.fromkeys(answer)
            # A question may have the name of a field, as `label` often does.
            self.rows.append(fields | {_asked(name): value for name, value in answer.items()})

    def layout(
        self, classes: tuple[list[str], list[str]] | None = None, **roles: list[str]
    ) -> Layout:
        table = to_table(self.rows)
        # The prefix stays only where it tells a question from a field.
        columns = {
            name: _asked(name) if name in self.fields or not name else name
            for name in self.questions
            if name[:1] != " "
        }
        table = table.rename({_asked(name): column for name, column in columns.items()})
        questions = list(columns.values())
        own = [name for name in self.fields if name[:1] != " "]
        known = {
            "item": [ITEM],
            "rater": [RATER],
            "label": answered(table, questions),
            "text": likely_text(own),
        }
        known |= {
            "label": [columns[n] for n in roles.pop("label", []) if n in columns] or known["label"]
        }
        return Layout(table, known | roles, questions, classes)


def _asked(name: str) -> str:
    return name if name[:1] == " " else f"answer.{name}"


def check_parallel(item: Any, raters: list[Any], *answers: list[Any]) -> None:
    for given in answers:
        if len(given) != len(raters):
            raise UserError(f"Item {item!r} has {len(raters)} raters but {len(given)} labels.")
