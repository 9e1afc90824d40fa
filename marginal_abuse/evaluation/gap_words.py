"""Say in plain words how groups of raters differ."""

from typing import Any

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.anonymity import LEAST_RATERS
from marginal_abuse.evaluation.target import share

_SENTENCES = {
    "binary": "The group {group} votes positive {size} points {way} often than the others",
    "classes": "The group {group} answers {answer} {size} points {way} often than the others",
    "grades": "The group {group} grades {size} steps {way} than the others",
    "agreement": "The model agrees with the group {group} {size} points {way} often than with the "
    "others",
}
_MOST_NAMED = 4


def describe(
    column: str, rows: dict[str, dict[str, Any]], kind: str, confidence: float = 0.95
) -> tuple[str, str]:
    """A headline and its detail for one background's groups.

    `kind` says what their gaps are in: a question's kind, or `agreement` with a model.
    """
    name, of_model = listed([column]), kind == "agreement"
    compared = {group: row for group, row in rows.items() if row["gap"] is not None}
    if not compared:
        apart = len(rows) > 1 and not any(row["n_shared_items"] for row in rows.values())
        return f"Raters cannot be compared by {name}", (
            "No item has votes from two of the groups. Have them label some of the same items."
            if apart
            else "That takes two groups who voted on some of the same items, each with at least "
            f"{LEAST_RATERS} raters. Smaller groups are pooled, so that nobody can be singled out."
        )
    if not (clear := [group for group, row in compared.items() if row["differs"]]):
        words = "the model takes no clear side" if of_model else "raters do not clearly differ"
        near = [group for group, row in compared.items() if row["gap_low"] * row["gap_high"] > 0]
        doubt = (
            f"The interval leaves out 0 for {listed(near)}, but that can happen by luck when "
            "several groups are compared. More raters would settle it."
            if near
            else "A group with few raters may still differ: its interval shows by how much."
        )
        return f"By {name}, {words}", (
            "On the same items, no group's gap to the others is larger than chance could make it. "
            + doubt
        )
    clear.sort(key=lambda group: -abs(rows[group]["gap"]))
    lines = [_sentence(group, rows[group], kind, confidence) for group in clear[:_MOST_NAMED]]
    if rest := clear[_MOST_NAMED:]:
        lines.append(f"The gap is also clear for {listed(rest)}.")
    words = "the model follows some raters more closely" if of_model else "raters vote differently"
    return f"By {name}, {words}", " ".join(lines)


def _sentence(group: str, row: dict[str, Any], kind: str, confidence: float) -> str:
    scale, spec = (1, ".2f") if kind == "grades" else (100, ".1f")
    size, *ends = (abs(row[key]) * scale for key in ("gap", "gap_low", "gap_high"))
    ways = ("lower", "higher") if kind == "grades" else ("less", "more")
    words = _SENTENCES[kind].format(
        group=listed([group]),
        answer=listed([row["gap_class"]]),
        size=format(size, spec),
        way=ways[row["gap"] > 0],
    )
    interval = f"{share(confidence)} interval: {min(ends):{spec}} to {max(ends):{spec}}"
    return f"{words} on the same items ({interval})."
