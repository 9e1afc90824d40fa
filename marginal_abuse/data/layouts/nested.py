"""One record an item, with its votes inside: as objects, by rater, or in parallel lists."""

import re
from collections.abc import Iterable
from typing import Any

from marginal_abuse.data.columns import matching_columns, plain, usual_columns
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.data.tables.cells import Record, Row, flatten, is_objects
from marginal_abuse.errors import UserError, listed

_VOTE_FIELDS = "annotations|annotators|raters|workers|votes|labels|ratings|judge?ments|responses"


def nested(record: Record, source: Source) -> tuple[Row, list[Row]]:
    """The item's fields, and a row for each vote."""
    holders = vote_fields(record, source)
    item = next((record[key] for key in usual_columns(record, "item")), None)
    if holders and _is_plain_list(record[holders[0]]):
        lists = [name for name in record if isinstance(record[name], list)]
        holders += [name for name in lists if with_role([name], "label", source)]
        votes = [flatten(vote) for vote in by_vote({name: record[name] for name in holders}, item)]
    else:
        if len(holders) > 1 and source.label:
            parts = ".".join(as_list(source.label, holders)).split(".")
            holders = [name for name in holders if name in parts] or holders
        if len(holders) > 1:
            raise UserError(
                f"The votes could be in any of {listed(holders)}. "
                f"Choose one with the `label` setting, as in '{holders[0]}.label'."
            )
        votes = [flatten(v, f"{n}.") for n in holders for v in _votes(record[n], item, source)]
    fields = {name: value for name, value in record.items() if name not in holders and value != []}
    return flatten(fields), votes


def vote_fields(record: Record, source: Source) -> list[str]:
    """The fields that hold votes, or else those that list the raters."""
    filled = {name: part for name, part in record.items() if isinstance(part, list | dict) and part}
    return [name for name, value in filled.items() if _holds_votes(name, value, source)] or [
        name
        for name, value in filled.items()
        if _is_plain_list(value) and with_role([name], "rater", source)
    ]


def by_vote(lists: dict[str, list[Any]], item: object) -> list[Record]:
    """From parallel lists, the first of which has the raters, to a record for each vote."""
    raters, *others = map(len, lists.values())
    if unequal := [length for length in others if length != raters]:
        raise UserError(f"Item {item!r} has {raters} raters but {unequal[0]} labels.")
    return [dict(zip(lists, vote, strict=True)) for vote in zip(*lists.values(), strict=True)]


def with_role(names: Iterable[str], role: str, source: Source) -> list[str]:
    """The names that the user gave for a role, or else its usual names or their plurals."""
    given = [name.rpartition(".")[2] for name in as_list(getattr(source, role), names)]
    if found := [name for key in given for name in matching_columns(names, key)]:
        return found
    singular = {str(name).removesuffix("s"): name for name in names}
    return usual_columns(names, role) or [singular[name] for name in usual_columns(singular, role)]


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not is_objects(value)


def _holds_votes(name: str, value: Any, source: Source) -> bool:
    if _is_plain_list(value):
        return False
    usual = bool(re.fullmatch(_VOTE_FIELDS, plain(name))) or name in as_list(source.label, [name])
    if isinstance(value, list):
        return any(with_role(vote, "rater", source) or (usual and "id" in vote) for vote in value)
    if all(isinstance(part, list) for part in value.values()) and with_role(value, "rater", source):
        return True
    return usual and not source.raters


def _votes(held: Any, item: object, source: Source) -> list[Record]:
    if isinstance(held, list):
        return held
    if all(isinstance(part, list) for part in held.values()) and with_role(held, "rater", source):
        return by_vote(held, item)
    return [
        {"rater": rater, **(vote if isinstance(vote, dict) else {"label": vote})}
        for rater, vote in held.items()
        if vote is not None
    ]
