"""Decide which class each label value stands for.

Values are compared by `label_key`, so that case and the spelling of a number make no difference.
The classes are the `grades`, or yes and no by `positive` and `negative`, or else the values.
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from marginal_abuse.data.annotations import BINARY
from marginal_abuse.data.readers.cells import AND, NOTHING_TICKED, THEN, cell, parse_list
from marginal_abuse.data.source import MAPPING, Source, as_list
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

EMPTY, SKIPPED = -1, -2
MOST_CLASSES = 200
FORMULA_ERRORS = [
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#ERROR!", "#SPILL!"),
    *("#CALC!", "#NV", "#WERT!", "#BEZUG!", "#VALEUR!", "#NOM?", "#N/D", "#¡VALOR!", "#¡REF!"),
]
_MISSING = {"", "na", "n/a", "<na>", "nan", "null", *map(str.lower, FORMULA_ERRORS)}
_NUMBER = re.compile(r"[+-]?([0-9]{1,20}([.,][0-9]{0,20})?|[.,][0-9]{1,20})([eE][+-]?0?[0-9])?")
# YAML reads yes and on as true, so a setting cannot tell them apart.
_SYNONYMS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_PLAIN = {"0": "0", "1": "1", "false": "0", "true": "1"}
# Words that commonly name the steps of a scale, lowest first.
_SCALES = (
    "none|no|not.*|never|clean|safe, minimal|very low, low|mild|slight|minor|rarely|slightly.*, "
    "medium|moderate|sometimes|somewhat.*, high|strong|major|serious|often, "
    "severe|very (?!low).*|always, extreme.*|critical",
    "strongly disagree, disagree, neutral|neither.*, agree, strongly agree",
)


@dataclass(frozen=True)
class LabelMapping:
    """The classes, each value's position among them (or `EMPTY` or `SKIPPED`), and a summary."""

    classes: tuple[str, ...]
    codes: dict[str, int]
    summary: dict[str, str]


def map_labels(counts: Mapping[str, int], source: Source) -> LabelMapping:
    """Return the mapping of the distinct label values, which come with their numbers of rows."""
    if len(counts) > 100 * MOST_CLASSES:
        raise _too_many(list(counts))
    source = with_label_lists(source, counts)
    given = {name: as_list(getattr(source, name)) for name in ("positive", "negative", "skip")}
    grades = as_list(source.grades)
    if any(THEN in value for value in counts):
        paths = {tuple(path.split(THEN)) for value in counts for path in value.split(AND)}
        given = {side: [p for v in given[side] for p in _paths_below(v, paths)] for side in given}
    named = {label_key(value) for values in (*given.values(), grades) for value in values}
    if given["negative"] and NOTHING_TICKED in counts.keys() - named:
        given["negative"].append(NOTHING_TICKED)
    missing = _MISSING - named | {""}
    skip = set(map(label_key, given["skip"]))
    alone = named | set(map(label_key, counts)) if given["positive"] or given["negative"] else set()
    parts = {value: _choices(value, named, alone) for value in counts}
    choices = {value: set(map(label_key, parts[value])) - missing for value in counts}
    found = {key for keys in choices.values() for key in keys} - skip
    spellings: Counter[str] = Counter()
    for value, count in counts.items():
        spellings.update(dict.fromkeys(map(_shown, parts[value]), count))
    names = {label_key(name): name for name in sorted(spellings, key=lambda n: (spellings[n], n))}
    ordered = sorted(found, key=_order)

    if grades:
        classes = tuple(map(_shown, grades))
        code = _graded({key: names[key] for key in ordered}, grades, given)
    elif given["positive"] or given["negative"] or found <= _PLAIN.keys():
        classes = BINARY
        code = _binary({key: names[key] for key in ordered}, given)
    else:
        classes = tuple(names[key] for key in ordered)
        code = {key: position for position, key in enumerate(ordered)}
        if len(classes) > MOST_CLASSES:
            raise _too_many(list(classes))
        words = [names[key] for key in ordered if not _NUMBER.fullmatch(key)]
        if words and {key for key in found if _NUMBER.fullmatch(key)} == {"0", "1"}:
            logger.warning(
                f"The labels are 0 and 1, apart from {listed(words)}, which is read as a class of "
                "its own. If it is a mistake or should not count, correct it or add it to `skip`."
            )
    several = [value for value in counts if len(choices[value] - skip) > 1]
    if several and (grades or classes != BINARY):
        raise UserError(
            f"Some answers hold several choices, such as {listed(parts[several[0]])}. "
            "Name those that count as positive with the `positive` setting, or make a yes/no "
            "question of each with --options all."
        )
    codes = {
        value: max((code.get(key, SKIPPED) for key in keys), default=EMPTY)
        for value, keys in choices.items()
    }
    return LabelMapping(classes, codes, {names[key]: classes[code[key]] for key in ordered})


def with_label_lists(source: Source, values: Collection[str]) -> Source:
    """Return the source with each bare `a,b` read as two labels, unless `values` has it as one."""
    names = [n for n in (*MAPPING, "skip") if isinstance(getattr(source, n), str)]
    if not names:
        return source
    known = [value.replace(THEN, "/") for value in values]
    # A number may be typed with a decimal comma.
    known += [value.replace(".", ",") for value in values if _NUMBER.fullmatch(value)]
    if is_yes_no(values):
        known += ["0,0", "1,0"]
    return Source.of(source, **{name: as_list(getattr(source, name), known) for name in names})


def is_yes_no(values: Iterable[str]) -> bool:
    """Return whether labels are plainly binary: 0/1, true/false or yes/no."""
    return set(map(label_key, values)) - _MISSING <= _PLAIN.keys()


def as_scale(classes: Sequence[str]) -> list[str] | None:
    """Return three or more classes from lowest to highest if they look like a scale, else None."""
    keys = [label_key(name).replace("_", " ") for name in classes]
    numbers = [_NUMBER.match(key) for key in keys]
    rankings = [[float(number[0].replace(",", ".")) for number in numbers if number]]
    for steps in (scale.split(", ") for scale in _SCALES):
        rankings += [[n for key in keys for n, step in enumerate(steps) if re.fullmatch(step, key)]]
    for ranks in rankings:
        if 2 < len(classes) == len(ranks) == len(set(ranks)):
            return [name for _, name in sorted(zip(ranks, classes, strict=True))]
    return None


def _graded(
    found: dict[str, str], grades: list[str], given: dict[str, list[str]]
) -> dict[str, int]:
    """Return each label's position among the grades. `found` has the labels' names, by key."""
    if given["positive"] or given["negative"]:
        raise UserError(
            "Give `grades` to keep the scale, or `positive` and `negative` to make it yes or no, "
            "but not both."
        )
    positions = {label_key(grade): position for position, grade in enumerate(grades)}
    if not 2 <= len(positions) == len(grades) <= MOST_CLASSES:
        raise UserError(
            f"`grades` is {listed(grades, 20)}. It must list 2 to {MOST_CLASSES} different "
            "labels, lowest first, such as [none,mild,severe]."
        )
    if both := [value for value in given["skip"] if label_key(value) in positions]:
        raise UserError(f"{listed(both)} is in both `grades` and `skip`.")
    if stray := [found[key] for key in found if key not in positions]:
        raise UserError(
            f"The label {listed(stray)} is not one of the grades {listed(grades, 20)}. "
            "Correct it, or add it to `grades` or `skip`."
        )
    return {key: positions[key] for key in found}


def _paths_below(value: str, paths: set[tuple[str, ...]]) -> list[str]:
    """Return the answers at or below the one node of a taxonomy whose path ends in `value`."""
    nodes = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    named = [
        node
        for node in sorted(nodes)
        if label_key(value)
        in (label_key("/".join(("", *node)[start:])) for start in range(len(node) + 1))
    ]
    if len(named) > 1:
        raise UserError(
            f"{value!r} names more than one place in the taxonomy: "
            f"{listed('/' + '/'.join(node) for node in named)}. Give one of these paths instead."
        )
    below = [
        "/".join(path) for node in named for path in sorted(paths) if path[: len(node)] == node
    ]
    return below or [value]


def _choices(value: str, named: set[str], alone: set[str]) -> list[str]:
    """Return the options in one answer. `alone` has the known ones, if labels are made binary."""
    if label_key(value) in named or _NUMBER.fullmatch(value.strip()):
        return [value]
    if (values := parse_list(value)) is not None:
        return (cell(values) or "").split(AND)
    if alone and set(map(label_key, parts := re.split("[,;]", value))) <= alone and len(parts) > 1:
        return parts  # any other comma may belong to an option's name
    return re.split(f"[|\n{AND}]" if alone else AND, value)


def _binary(found: dict[str, str], given: dict[str, list[str]]) -> dict[str, int]:
    """Return 1 for each positive label and 0 for each other. `found` has their names, by key."""
    plainly = found.keys() <= _PLAIN.keys()

    def same(key: str) -> str:
        return _PLAIN.get(key, key) if plainly else key

    sets = {name: {same(label_key(value)) for value in values} for name, values in given.items()}
    positive, negative = sets["positive"], sets["negative"]
    for one, other in (("positive", "negative"), ("positive", "skip"), ("negative", "skip")):
        if both := sets[one] & sets[other]:
            raise UserError(f"{listed(sorted(both))} is in both `{one}` and `{other}`.")
    if not positive and not negative:
        positive = {"1"}
    elif positive and negative:
        if stray := [found[key] for key in found if same(key) not in positive | negative]:
            raise UserError(
                f"The label {listed(stray)} is neither positive nor negative. "
                "Correct it, or add it to `positive`, `negative` or `skip`."
            )
    else:
        side = "positive" if positive else "negative"
        present = {same(key) for key in found} | ({"0", "1"} if plainly else set())
        absent = [value for value in given[side] if same(label_key(value)) not in present]
        if len(absent) == len(given[side]):
            raise UserError(
                f"The {side} value {listed(absent)} never occurs. The labels are "
                f"{listed(found.values(), 20)}. Write several values as [a,b]."
            )
        unnamed = [key for key in found if key not in sets[side] and not _NUMBER.fullmatch(key)]
        if mixed := [
            key for key in unnamed if set(map(label_key, re.split("[,;]", key))) & sets[side]
        ]:
            raise UserError(
                f"The label {listed(found[key] for key in mixed)} holds a {side} value among other "
                f"words. Add it to `{side}`, or give both `positive` and `negative` in full."
            )
        if absent:
            logger.warning(f"The {side} value {listed(absent)} never occurs.")
    return {
        key: int(same(key) in positive if positive else same(key) not in negative) for key in found
    }


def _shown(value: str) -> str:
    """Return a value without spaces around it, and a number in its shortest form."""
    value = value.strip().replace(THEN, "/")
    if _NUMBER.fullmatch(number := unicodedata.normalize("NFKC", value).replace("\u2212", "-")):
        return f"{Decimal(number.replace(',', '.')).normalize() + 0:f}"
    return value


def label_key(value: str) -> str:
    """Return what the spellings of one label share, such as `1`, `1.0` and `1,0`."""
    key = unicodedata.normalize("NFKC", _shown(value)).casefold()
    return _SYNONYMS.get(key, key)


def _order(key: str) -> tuple[bool, float, str]:
    """Return a sort key that puts numbers first, by their value."""
    number = _NUMBER.fullmatch(key)
    return not number, float(key) if number else 0, key


def _too_many(values: list[str]) -> UserError:
    return UserError(
        f"There are {len(values):,} different labels ({listed(values, 4)}), and the limit is "
        f"{MOST_CLASSES} classes. Is this the right column? The `label` setting names it."
    )
