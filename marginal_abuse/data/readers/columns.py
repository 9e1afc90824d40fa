"""Tell which column holds the items, raters, labels and texts."""

import re
from collections.abc import Iterable, Sequence

from marginal_abuse.errors import UserError, listed

# Each role's usual names, as `plain` writes them. A later tier counts only if no earlier one does.
_THINGS = "comment|post|tweet|text|message|case|doc|document|example|instance|sample|content|unit"
_PEOPLE = "rater|annotator|worker|labell?er|coder|judge|reviewer|moderator|contributor"
_USUAL = {
    "item": (
        "item(id)?",
        f"task(id)?|({_THINGS}|sentence|review|record|question|rev|rewire)id",
        "id",
        "uid|uuid|unit|idx",
    ),
    "rater": (
        f"({_PEOPLE}|performer)(id)?|completedby|(labell?ed|annotated|rated|reviewed)by",
        f"({_PEOPLE})(name|email)",
        "user(id|name)?|participant(id)?",
    ),
    "label": (
        "label",
        "annotation|vote|rating|answer|response|judge?ment|class|decision|verdict|choice|labels",
        "(is)?(toxic|abusive|hateful|offensive|sexist)|toxicity|abuse|hate(speech)?",
    ),
    "text": (
        "text",
        "(comment|post|tweet|message|full)text|testcase",
        "tweet|post|message|content|body|sentence|document|utterance|posttokens",
        "comment|tokens",
    ),
    "split": ("split",),
}


def plain(name: str) -> str:
    """A name without case, spaces or punctuation: `Worker ID` and `worker_id` are one name."""
    return re.sub(r"[\W_]", "", name.casefold())


def usual_columns(columns: Iterable[str], role: str) -> list[str]:
    """The columns that have one of the role's most usual names."""
    names = {column: plain(base_name(column)) for column in columns}
    for tier in _USUAL[role]:
        if found := [column for column, name in names.items() if re.fullmatch(tier, name)]:
            return found
    return []


def is_usual(name: str) -> bool:
    """Whether a cell reads like the header of a column that has a role."""
    return len(name) < 40 and any(usual_columns([name], role) for role in _USUAL)


def matching_columns(columns: Iterable[str], name: str) -> list[str]:
    """The columns that a name stands for: exactly, else loosely, else as `Answer.name.label`."""
    columns = list(columns)
    loose = plain(name) or None
    return (
        [column for column in columns if column == name.strip()]
        or [column for column in columns if plain(column) == loose]
        or [column for column in columns if loose in map(plain, re.split(r"[.:]", column))]
    )


def named_column(columns: Sequence[str], role: str, name: str) -> str:
    """The column that the user named."""
    if found := only_column(matching_columns(columns, name), role):
        return found
    raise UserError(
        f"There is no column {name!r} for `{role}`. The columns are {listed(columns, 30)}."
    )


def only_column(candidates: Sequence[str], role: str) -> str | None:
    """The one candidate, if there is any. A guess between two could be silently wrong."""
    if len(candidates) > 1:
        raise UserError(
            f"The {role} could be in any of {listed(candidates, 30)}. "
            f"Choose one with the `{role}` setting (--{role})."
        )
    return candidates[0] if candidates else None


def distinct_names(header: Iterable[object]) -> list[str]:
    """Trim a header, name its blank cells, and number its repeats as `name (2)`."""
    names: dict[str, None] = {}
    seen: dict[str, int] = {}
    for position, cell in enumerate(header, 1):
        name = base = ("" if cell is None else str(cell).strip()) or f"unnamed {position}"
        while name in names:
            seen[base] = seen.get(base, 1) + 1
            name = f"{base} ({seen[base]})"
        names[name] = None
    return list(names)


def base_name(column: str) -> str:
    """A column's name without the number that `distinct_names` gave a repeat."""
    return re.sub(r" \([0-9]+\)$", "", column)
