"""Which questions a `Source` asks, and which of its settings belong to each."""

import re
from collections.abc import Collection
from dataclasses import replace
from operator import attrgetter
from typing import Any

import polars as pl

from marginal_abuse.data.annotations import Questions
from marginal_abuse.data.columns import (
    LABEL,
    context_columns,
    without,
)
from marginal_abuse.data.labels import is_yes_no, label_key, map_labels, with_label_lists
from marginal_abuse.data.readers.cells import AND, NOTHING_TICKED, THEN, separated
from marginal_abuse.data.source import (
    MAPPING,
    LabelValues,
    Source,
    as_list,
    question_list,
    refuse_repeated,
)
from marginal_abuse.data.votes import Answers
from marginal_abuse.errors import UserError, listed

_MARKS = f"[][,;|'\"\n{AND}{THEN}]"  # that may stand between the choices in one answer


def sources_by_question(source: Source) -> dict[str, Source]:
    """Return a source for each question alone, by its name. A lone one has the empty name."""
    entries = question_list(source.questions)
    if not entries and isinstance(source.label, list):
        entries = [{"name": re.sub(r"[._ ]?\*", "", name), "label": name} for name in source.label]
    refuse_repeated([entry["name"] for entry in entries])
    sources = {}
    for entry in entries:
        name = entry.pop("name")
        if entry.keys() & MAPPING:  # its own reading replaces the shared one entirely
            entry = dict.fromkeys(MAPPING) | entry
        entry = {"label": name} | entry
        is_paired = "*" in f"{source.item}{source.text}"
        if source.rater == "none" and "*" in entry["label"] and not is_paired:
            entry["raters"] = entry["label"]  # a column for each question and seat
        sources[name] = replace(source, questions=None, **entry)
    if source.questions:
        sources = {name: sources[name] for name in _picked_questions(sources, source)}
    return sources if len(sources) > 1 else {"": next(iter(sources.values()), source)}


def _picked_questions(names: Collection[str], source: Source) -> list[str]:
    """Return those of the questions' `names` that `source.label` picks, or else all."""
    wanted = as_list(source.label, names)
    refuse_repeated(wanted)
    if unknown := without(wanted, names):
        raise UserError(
            f"`label` picks among the questions {listed(names, 30)}, and {listed(unknown)} is "
            "not one of them."
        )
    return wanted or list(names)


def share_settings(read: dict[str, Answers], shared: Source) -> None:
    """Keep `grades`, `positive` and `negative` only in the settings of the questions that they fit.

    A shared setting fits the questions that use one of its labels. One that fits no question stays
    with all of them, where it is refused.

    `read` has each question's answers, whose `source` is replaced in place. `shared` has the
    settings that were given for all questions.
    """
    values = {name: read[name].rows[LABEL].drop_nulls().unique() for name in read}
    every = pl.concat(values.values()).to_list()
    shared = with_label_lists(shared, every)
    keys = {}  # the labels of each question that has no reading of its own, and their choices
    for name, answers in read.items():
        answers.source = source = with_label_lists(answers.source, every)
        if attrgetter(*MAPPING)(source) == attrgetter(*MAPPING)(shared):
            whole = values[name][:20_000].to_list()
            mentioned = {*whole, *re.split(_MARKS, "|".join(whole))}
            keys[name] = set(map(label_key, mentioned)) - set(map(label_key, as_list(source.skip)))

    def used(setting: LabelValues, *names: str) -> set[str]:
        """Return those of a setting's labels that one of these questions uses."""
        return {v for v in as_list(setting) for name in names if label_key(v) in keys[name]}

    side = "positive" if shared.positive else "negative"
    labels = shared.positive or shared.negative
    graded = [name for name in keys if used(shared.grades, name) and not is_yes_no(keys[name])]
    binary = [
        name
        for name in without(keys, graded)
        if used(labels, name) or (used(shared.negative, name) and not is_yes_no(keys[name]))
    ]
    for name in keys:
        changes: dict[str, Any] = {}
        if graded and name not in graded:
            changes["grades"] = None
        if binary and name not in binary:
            changes["positive"] = changes["negative"] = None
        elif binary and not (shared.positive and shared.negative):
            changes[side] = without(as_list(labels), used(labels, *binary) - used(labels, name))
        read[name].source = replace(read[name].source, **changes)


def answers_by_option(answers: Answers) -> dict[str, Answers]:
    """Return {option: the answers, read as yes/no on it}, for each of the setting `options`.

    Without that setting, return `{"": answers}`.
    """
    rows = answers.rows
    source = answers.source
    if not source.options:
        return {"": answers}
    if source.positive or source.negative or source.grades:
        raise UserError(
            "`options` makes a yes/no question of each option, so give no `positive` or `grades` "
            "with it."
        )
    cells = separated(rows[LABEL])
    options = as_list(source.options, cells)
    named = set(map(label_key, options))
    cells = {
        value: value if label_key(value) in named else choices or NOTHING_TICKED
        for value, choices in cells.items()
    }
    if options == ["all"]:
        ticks = set(AND.join(cells.values()).split(AND)) - {NOTHING_TICKED}
        options = list(
            map_labels(dict.fromkeys(ticks, 1), Source(skip=source.skip, doubts="ignore")).summary
        )
    if not options:
        raise UserError("No answer ticks an option.")
    rows = rows.with_columns(rows[LABEL].replace(cells))
    return {
        name: Answers(
            rows, answers.taken, replace(source, options=None, positive=[name], doubts="ignore")
        )
        for name in options
    }


def as_asked(questions: Questions, source: Source) -> Questions:
    """Return `questions`, cut down to those that `source.label` picks, with its `context`."""
    votes = questions.votes
    names = _picked_questions(votes, source) if len(votes) > 1 else list(votes)
    context = tuple(context_columns(questions.items, source)) or questions.first.context
    if names == list(votes) and context == questions.first.context:
        return questions
    votes = {name: replace(votes[name], context=context) for name in names}
    return Questions.of(votes if len(votes) > 1 else votes[names[0]])


def with_harmless(questions: Questions, source: Source) -> Questions:
    """Return the questions with the class that the settings name as `harmless` marked, and first.

    One that is given for all questions applies to those that have such a class, and one must.
    """
    sources = sources_by_question(source)
    unmatched = {settings.harmless for settings in sources.values()} - {None}
    marked = dict(questions.votes)
    for name, votes in marked.items():
        wanted = sources.get(name, source).harmless
        named = [label for label in votes.classes if label_key(label) == label_key(wanted or "")]
        if named and not (votes.is_binary or votes.ordered):
            classes = (*named, *without(votes.classes, named))
            marked[name] = votes.with_classes(classes, harmless=named[0])
            unmatched.discard(wanted)
    if unmatched:
        raise UserError(
            f"`harmless` is {listed(unmatched)}, which is no class of {marked}. It names one of "
            "several classes in no order, so leave it out for yes or no and for grades."
        )
    return replace(questions, votes=marked)
