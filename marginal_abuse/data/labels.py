"""Decide which class each label value stands for.

Values are compared by `label_key`, so that case and the spelling of a number make no difference.
The classes are the `grades`, or yes and no by `positive` and `negative`, or else the values.
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain, combinations
from typing import NamedTuple

from marginal_abuse.data.annotations import BINARY
from marginal_abuse.data.columns import without
from marginal_abuse.data.readers.cells import AND, NOTHING_TICKED, THEN, cell, parse_list
from marginal_abuse.data.source import MAPPING, Source, as_list, flag
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import fixed_data

logger = logging.getLogger(__name__)

EMPTY = -1  # the code of a value that is blank or means "missing"
SKIPPED = -2  # the code of a value that the setting `skip` names
MOST_CLASSES = 200
_WORDS = fixed_data(__file__)
FORMULA_ERRORS = _WORDS["formula_errors"]
_PLAIN = _WORDS["plain"]
_MISSING = {*_WORDS["missing"], *map(str.lower, FORMULA_ERRORS)}
_ABSTENTION = re.compile(_WORDS["abstention"])
_SUBJECT = re.compile(_WORDS["subject"])
_NUMBER = re.compile(r"[+-]?([0-9]{1,20}([.,][0-9]{0,20})?|[.,][0-9]{1,20})([eE][+-]?0?[0-9])?")


class LabelMapping(NamedTuple):
    """Which class each label value stands for.

    Attributes:
        classes: The class names.
        codes: For each value as it was written, its class's position, or `EMPTY` or `SKIPPED`.
        summary: For each label that counts, under its commonest spelling, its class's name.
    """

    classes: tuple[str, ...]
    codes: dict[str, int]
    summary: dict[str, str]


def map_labels(counts: Mapping[str, int], source: Source) -> LabelMapping:
    """Return which class each label value stands for. `counts` is {value: its number of rows}."""
    if len(counts) > 100 * MOST_CLASSES:
        raise _too_many(counts)
    source = with_label_lists(source, counts)
    given = {name: as_list(getattr(source, name)) for name in ("positive", "negative", "skip")}
    grades = as_list(source.grades)
    has_sides = source.positive or source.negative
    if grades and has_sides:
        raise UserError(
            "Give `grades` to keep the scale, or `positive` and `negative` to make it yes or no, "
            "but not both."
        )
    if any(THEN in value for value in counts):
        given = {side: _paths_below(values, counts) for side, values in given.items()}
    named = _keys(chain(grades, *given.values()))
    skip = _keys(given["skip"])
    if source.negative and NOTHING_TICKED in counts.keys() - named:
        given["negative"].append(NOTHING_TICKED)

    # A value is a set of choices, each known by its key and named by its commonest spelling.
    alone = named | _keys(counts) if has_sides or source.asks else set()
    missing = _MISSING - named | {""}
    choices = {}
    spellings = Counter[str]()
    for value, count in counts.items():
        parts = _choices(value, named, alone, f"[|\n{AND}]" if has_sides else AND)
        choices[value] = _keys(parts) - missing
        spellings.update(dict.fromkeys(map(_shown, parts), count))
    spelled = {label_key(name): name for name in sorted(spellings, key=lambda n: (spellings[n], n))}
    names = {key: spelled[key] for key in sorted(spelled.keys() - missing - skip, key=_order)}

    several = [value for value in counts if len(choices[value] - skip) > 1]
    if grades:
        classes = tuple(map(_shown, grades))
        code = _graded(names, grades, skip)
    elif has_sides or names.keys() <= _PLAIN.keys():
        classes = BINARY
        is_tick_any = several or re.search(f"{THEN}|\\(none\\)", "".join(counts))
        code = _binary(names, given, source.asks and not is_tick_any)
    else:
        classes = tuple(names.values())
        code = {key: place for place, key in enumerate(names)}
        if len(classes) > MOST_CLASSES:
            raise _too_many(classes)
        strays = [names[key] for key in without(names, _PLAIN)]
        # Beside 0 and 1, a number that is at all common is a class or a grade.
        n_numbers = sum(map(spellings.__getitem__, filter(_NUMBER.fullmatch, strays)))
        is_yes_or_no = {*map(_PLAIN.get, names)} >= {*BINARY} and 50 * n_numbers < spellings.total()
        if is_yes_or_no and source.doubts in (None, "ask") and not source.harmless:
            raise UserError(
                f"The labels are yes or no, apart from {listed(strays)}. Correct that, or give "
                f"{flag('skip', given['skip'] + strays)} if it is no vote. If it is a grade, list "
                "them all as --grades, lowest first. If it is a class of its own, name the one "
                "that needs no flag with --harmless, or give --doubts ignore."
            )
    if several and not has_sides and (source.asks or classes != BINARY):
        raise UserError(
            f"Some answers hold several choices, such as {listed(sorted(choices[several[0]]))}. "
            "Name those that count as positive with the `positive` setting, or make a yes/no "
            "question of each with --options all. If they are several people's votes, give --rater "
            "none, or give --raters a pattern if each has a column."
        )
    codes = {
        value: max((code.get(key, SKIPPED) for key in keys), default=EMPTY)
        for value, keys in choices.items()
    }
    return LabelMapping(classes, codes, {names[key]: classes[code[key]] for key in names})


def with_label_lists(source: Source, values: Collection[str]) -> Source:
    """Return the source with `positive`, `negative`, `grades`, `options` and `skip` as lists.

    A bare `a,b` is read as two labels, unless it is one of `values`, the labels in the data.
    """
    spellings = [value.replace(THEN, "/") for value in values]
    # A number may be typed with a decimal comma.
    spellings += [value.replace(".", ",") for value in values if _NUMBER.fullmatch(value)]
    if is_yes_no(values):
        spellings += ["0,0", "1,0"]
    lists = {name: as_list(getattr(source, name), spellings) for name in (*MAPPING, "skip")}
    return Source.of(source, **lists)


def is_yes_no(values: Iterable[str]) -> bool:
    """Return whether labels are plainly binary: 0/1, true/false or yes/no."""
    return _keys(values) - _MISSING <= _PLAIN.keys()


def as_scale(classes: Sequence[str]) -> list[str] | None:
    """Return three or more classes from lowest to highest if they look like a scale, else None."""
    keys = [label_key(name).replace("_", " ") for name in classes]
    numbers = [_NUMBER.match(key) for key in keys]
    rankings = [[float(number[0].replace(",", ".")) for number in numbers if number]]
    for steps in _WORDS["scales"]:
        rankings += [[n for key in keys for n, step in enumerate(steps) if re.fullmatch(step, key)]]
    for ranks in rankings:
        if 2 < len(classes) == len(ranks) == len(set(ranks)):
            return [name for _, name in sorted(zip(ranks, classes, strict=True))]
    return None


def subject_of(heading: str, mapping: LabelMapping) -> str | None:
    """Return what a question is about, such as `spam`, or None for abuse in general.

    Its positive labels or classes say so, or else its column's `heading`. A name that holds no
    known subject counts only if it is short, and has no general word.
    """
    is_binary = mapping.classes == BINARY
    labels = [label for label, side in mapping.summary.items() if side == "1" or not is_binary]
    is_no = is_binary and bool(_keys(labels) & {"0", "false"})
    words: list[str] = []
    for name in (" ".join(labels), heading):
        text = " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()
        if re.search(_WORDS["abuse"], _SUBJECT.sub("", text)):
            return None
        found = {match[0].replace(" ", "_"): match["abusive"] for match in _SUBJECT.finditer(text)}
        known = dict.fromkeys(_WORDS["subjects"].get(each, each) for each in found)
        if len(known) == 1 or (known and not any(found.values())):
            is_denied = is_binary and is_no != bool(re.match("(is )?no[nt]? ", text))
            return "not_" * is_denied + "_".join(known)
        if not (words or known) and (len(labels) == 1 or name == heading):
            words = [
                w for w in text.split() if len(w) > 2 and not re.fullmatch(_WORDS["filler"], w)
            ]
    if is_no or len(words) > 3 or any(re.fullmatch(_WORDS["general"], word) for word in words):
        return None
    return "_".join(dict.fromkeys(words)) or None


def _graded(names: dict[str, str], grades: list[str], skip: set[str]) -> dict[str, int]:
    """Return {a grade's `label_key`: its position in `grades`}, or refuse a label that is no grade.

    `names` has the labels that occur, by their keys. `skip` has the keys of the skipped labels.
    """
    positions = {label_key(grade): position for position, grade in enumerate(grades)}
    if not 2 <= len(positions) == len(grades) <= MOST_CLASSES:
        raise UserError(
            f"`grades` is {listed(grades, 20)}. It must list 2 to {MOST_CLASSES} different "
            "labels, lowest first, such as [none,mild,severe]."
        )
    if both := [grade for grade in grades if label_key(grade) in skip]:
        raise UserError(f"{listed(both)} is in both `grades` and `skip`.")
    if stray := [names[key] for key in names if key not in positions]:
        raise UserError(
            f"The label {listed(stray)} is not one of the grades {listed(grades, 20)}. "
            "Correct it, or add it to `grades` or `skip`."
        )
    return positions


def _paths_below(values: list[str], answers: Iterable[str]) -> list[str]:
    """Return the values, with each that names a node of a taxonomy replaced by the paths below it.

    A value names the node whose path ends in it. Only the paths among `answers` count.
    """
    paths = sorted({tuple(path.split(THEN)) for answer in answers for path in answer.split(AND)})
    nodes = sorted({path[: depth + 1] for path in paths for depth in range(len(path))})
    ends = {node: _keys("/".join(("", *node)[n:]) for n in range(len(node) + 1)) for node in nodes}
    below = []
    for value in values:
        match [node for node in nodes if label_key(value) in ends[node]]:
            case []:
                below.append(value)
            case [node]:
                below += ["/".join(path) for path in paths if path[: len(node)] == node]
            case several:
                raise UserError(
                    f"{value!r} names more than one place in the taxonomy: "
                    f"{listed('/' + '/'.join(node) for node in several)}. Give one of these paths "
                    "instead."
                )
    return below


def _choices(value: str, named: set[str], alone: set[str], always: str) -> list[str]:
    """Return the options that one answer ticks, such as `a` and `b` for `[a, b]`.

    `named` has the keys of the labels that the settings name, which are never split. `alone` has
    the keys of all known labels, and a comma or `#` splits an answer only into those. `always` is a
    pattern for the marks that split it in any case.
    """
    if label_key(value) in named or _NUMBER.fullmatch(value.strip()):
        return [value]
    if (values := parse_list(value)) is not None:
        return (cell(values) or "").split(AND)
    if len(parts := re.split("[,;|]|(?<=.)#(?=.)", value)) > 1 and _keys(parts) <= alone:
        return parts  # any other comma may belong to an option's name
    return re.split(always, value)


def _binary(names: dict[str, str], given: dict[str, list[str]], asks: bool) -> dict[str, int]:
    """Return {a label's key: 1 if it is positive, else 0}.

    `names` has the labels that occur, by their keys. `given` has the values of the settings
    `positive`, `negative` and `skip`, by those names.

    With one side given, the labels left over are the other side. If `asks`, several such labels
    are refused where one is like `unsure`, or where `positive` leaves words.
    """
    digits = _PLAIN if names.keys() <= _PLAIN.keys() else {}  # then `yes` also names a label `1`

    def same(value: str) -> str:
        """Return a label's key, or the digit that it stands for if the labels are plain digits."""
        return digits.get(key := label_key(value), key)

    sets = {side: set(map(same, values)) for side, values in given.items()}
    for one, other in combinations(sets, 2):
        if both := sets[one] & sets[other]:
            raise UserError(f"{listed(sorted(both))} is in both `{one}` and `{other}`.")
    positive = sets["positive"]
    negative = sets["negative"]
    unnamed = [name for name in names.values() if same(name) not in positive | negative]
    if bool(positive) != bool(negative):
        side = "positive" if positive else "negative"
        absent = [value for value in given[side] if same(value) not in {*names, *digits}]
        if absent == given[side]:
            raise UserError(
                f"The {side} value {listed(absent)} never occurs. The labels are "
                f"{listed(names.values(), 20)}. Write several values as [a,b]."
            )
        if absent:
            logger.warning(f"The {side} value {listed(absent)} never occurs.")
    unsure = list(filter(_ABSTENTION.fullmatch, unnamed))
    kindred = [name for name in unnamed if _keys(re.split(_WORDS["qualifier"], name)) & positive]
    is_doubtful = unsure or (positive and not all(map(_NUMBER.match, map(same, unnamed))))
    if (
        (unnamed and positive and negative)
        or (asks and len(unnamed) > 1 and is_doubtful)
        or any(re.search("[,;#]", name) for name in kindred)
    ):
        lists = given | {"skip": given["skip"] + unsure, "positive": given["positive"] + kindred}
        rest = "negative" if positive else "positive"
        lists[rest] = lists[rest] + without(unnamed, unsure + kindred)
        raise UserError(
            f"The labels {listed(unnamed, 20)} are neither positive nor negative. Correct any that "
            "is mistyped, and say what the others mean (under `questions`, in that question's own "
            "settings). These lists are a guess from their names, "
            f"so check them: {' '.join(flag(side, lists[side]) for side in lists if lists[side])}"
        )
    if negative:
        return {key: int(same(key) not in negative) for key in names}
    return {key: int(same(key) in (positive or {"1"})) for key in names}


def _shown(value: str) -> str:
    """Return a value without spaces around it, and a number in its shortest form."""
    value = value.strip().replace(THEN, "/")
    if _NUMBER.fullmatch(number := unicodedata.normalize("NFKC", value).replace("\u2212", "-")):
        return f"{Decimal(number.replace(',', '.')).normalize() + 0:f}"
    return value


def label_key(value: str) -> str:
    """Return what the spellings of one label share, such as `1`, `1.0` and `1,0`."""
    key = unicodedata.normalize("NFKC", _shown(value)).casefold()
    return _WORDS["synonyms"].get(key, key)


def _keys(values: Iterable[str]) -> set[str]:
    """Return the distinct `label_key`s of some values."""
    return set(map(label_key, values))


def _order(key: str) -> tuple[bool, float, str]:
    """Return a sort key that puts numbers first, by their value."""
    number = _NUMBER.fullmatch(key)
    return not number, float(key) if number else 0, key


def _too_many(values: Collection[str]) -> UserError:
    """Return the error for more labels than there may be classes."""
    return UserError(
        f"There are {len(values):,} different labels ({listed(values, 4)}), and the limit is "
        f"{MOST_CLASSES} classes. Is this the right column? The `label` setting names it."
    )
