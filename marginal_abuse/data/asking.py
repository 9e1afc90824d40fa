"""Which questions the settings ask of a table, and the settings of each."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import polars as pl

from marginal_abuse.data.labels import NOTHING_TICKED, is_yes_no, label_key, map_labels
from marginal_abuse.data.source import MAPPING, Source, as_list, question_list, refuse_repeated
from marginal_abuse.data.tables.cells import AND, THEN, cell, parse_list
from marginal_abuse.errors import UserError, listed


def asked(source: Source) -> dict[str, Source]:
    """Each question's name, and a source for it alone. A lone question has the empty name."""
    entries = question_list(source.questions)
    if not entries and isinstance(source.label, list):
        entries = [{"name": re.sub(r"[._ ]?\*", "", name), "label": name} for name in source.label]
    refuse_repeated([entry["name"] for entry in entries])
    sources = {}
    for own in entries:
        name, unshared = own.pop("name"), dict.fromkeys(MAPPING if own.keys() & MAPPING else ())
        sources[name] = replace(source, **{"questions": None, "label": name, **unshared, **own})
    if source.questions:
        sources = {name: sources[name] for name in picked(sources, source)}
    return sources if len(sources) > 1 else {"": next(iter(sources.values()), source)}


def picked(names: Collection[str], source: Source) -> list[str]:
    """The questions that `label` names, or else all."""
    wanted = as_list(source.label, names)
    refuse_repeated(wanted)
    if unknown := [name for name in wanted if name not in names]:
        raise UserError(
            f"`label` picks among the questions {listed(names, 30)}, and {listed(unknown)} is "
            "not one of them."
        )
    return wanted or list(names)


def fitted(
    sources: Mapping[str, Source], labels: Mapping[str, pl.Series], shared: Source
) -> dict[str, Source]:
    """Leave the shared `grades`, `positive` and `negative` to the questions whose labels they name.

    A setting that fits no question stays with all of them, where it is refused.
    """
    sharing = [
        name
        for name, own in sources.items()
        if all(getattr(own, key) == getattr(shared, key) for key in MAPPING)
    ]
    if len(sources) < 2 or not (shared.grades or shared.positive or shared.negative):
        return dict(sources)
    skipped = {name: set(map(label_key, as_list(sources[name].skip))) for name in sharing}
    keys = {name: _mentioned(labels[name]) - skipped[name] for name in sharing}

    def occurring(side: str, *names: str) -> list[str]:
        given = as_list(getattr(shared, side))
        return [value for value in given if any(label_key(value) in keys[name] for name in names)]

    scales = [name for name in sharing if occurring("grades", name) and not is_yes_no(keys[name])]
    side = "positive" if shared.positive else "negative"
    cut = [
        name
        for name in sharing
        if name not in scales
        and (occurring(side, name) or (occurring("negative", name) and not is_yes_no(keys[name])))
    ]
    fits = dict(sources)
    for name in sharing:
        if scales and name not in scales:
            fits[name] = replace(fits[name], grades=None)
        if cut and name not in cut:
            fits[name] = replace(fits[name], positive=None, negative=None)
        elif cut and not (shared.positive and shared.negative):
            others = set(occurring(side, *cut)) - set(occurring(side, name))
            own = [value for value in as_list(getattr(shared, side)) if value not in others]
            fits[name] = Source.of(fits[name], **{side: own})
    return fits


def by_option(answers: pl.Series, source: Source) -> tuple[pl.Series, dict[str, Source]]:
    """Respell answers that tick several options, and make a yes/no question of each option."""
    if source.positive or source.negative or source.grades:
        raise UserError(
            "`options` makes a yes/no question of each option, so give no `positive` or `grades` "
            "with it."
        )
    options, values = as_list(source.options), answers.drop_nulls().unique().to_list()
    lists = {value: found for value in values if (found := parse_list(value)) is not None}
    cells = {value: cell(lists.get(value, value)) or NOTHING_TICKED for value in values}
    # A comma may belong to an option's name, so it separates only where nothing else does.
    marks = (mark for mark in (AND, "|", "\n", ";", ",") if any(mark in c for c in cells.values()))
    mark, named = AND if lists else next(marks, AND), set(map(label_key, options))
    cells = {v: c if label_key(c) in named else c.replace(mark, AND) for v, c in cells.items()}
    if options == ["all"]:
        ticks = {tick for answer in cells.values() for tick in answer.split(AND)} - {NOTHING_TICKED}
        options = list(map_labels(dict.fromkeys(ticks, 1), Source(skip=source.skip)).summary)
    if not options:
        raise UserError("No answer ticks an option.")
    sources = {name: replace(source, options=None, positive=[name]) for name in options}
    return answers.replace(cells), sources


def _mentioned(labels: pl.Series) -> set[str]:
    """The label values, and the choices within them."""
    values = labels.drop_nulls().unique().head(20_000)
    marks = f"[][,;|'\"\n{AND}{THEN}]"
    return {label_key(part) for value in values for part in (value, *re.split(marks, value))}
