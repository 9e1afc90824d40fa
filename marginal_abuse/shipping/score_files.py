"""Read a file of `item,score` from anywhere: a vendor, a language model, or `score`.

`match_columns` finds our decisions among another scorer's columns, be it a file or a model.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from marginal_abuse.data import Source, stream_texts
from marginal_abuse.data.columns import plain, split_named, usual_columns
from marginal_abuse.data.readers.files import item_column, naming, read_table
from marginal_abuse.data.source import as_list, question_list
from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.stats.metrics import Scores
from marginal_abuse.tasks import Binary, Classes, Decision, Task, dotted, sigmoid
from marginal_abuse.text import FORMULA

# Patterns for the name of a lone column of scores, the likeliest first.
_NAMES = ("score", "probability", "prob", "logit", "prediction", ".*score", ".*")
_EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_THOUSANDS = r"[,.'\s](\d{3})"
_WIDEST_LOGIT = 20  # beyond about 37, the sigmoid would make different scores equal

Missing = Literal["unflagged", "skip"]  # what it means that a file has no score for an item


class Origin(NamedTuple):
    """Where our labels come from: their path or frame, and the settings that read them."""

    data: Any
    source: Source

    @property
    def question(self) -> str:
        """What the settings call a lone question, whose own name is empty."""
        names = [entry["name"] for entry in question_list(self.source.questions)]
        return [*as_list(self.source.options or self.source.label), *names, ""][0]

    def inputs(self) -> pl.DataFrame:
        """Return `item`, `text` and any context of each row, as `score` reads them, or nothing."""
        names = ("item", "text", "context", "format", "encoding")
        with suppress(UserError), silenced("marginal_abuse.data"):
            return pl.concat(stream_texts(self.data, **{n: vars(self.source)[n] for n in names}))
        return pl.DataFrame()


class Match(NamedTuple):
    """Where another scorer has one of our decisions.

    Attributes:
        name: Its name for the decision.
        columns: The columns whose sum is the score.
        classes: From our column for each class's probability to its own, if it has those.
        ranking: Whether the score only ranks the items, as one score for a whole scale does.
    """

    name: str
    columns: list[str]
    classes: dict[str, str]
    ranking: bool = False

    def scores(self, table: pl.DataFrame) -> pl.Series:
        """Return the decision's score in each row of the other scorer's table."""
        highest = dotted(self.name, "score")  # in a long text, from the decision's highest window
        parts = [highest] if highest in table else self.columns
        return table[parts].sum_horizontal(ignore_nulls=False)

    def renamed(self, decision: str, table: pl.DataFrame) -> pl.DataFrame:
        """Return the other scorer's table under our names, given our name for the decision.

        The columns are `DECISION.score` and, if it has classes' probabilities, `QUESTION.p_CLASS`.
        """
        classes = {ours: table[theirs] for ours, theirs in self.classes.items()}
        return pl.DataFrame({dotted(decision, "score"): self.scores(table), **classes})


class ScoreColumn:
    """One column of a file, on whose scale higher means more likely positive.

    Args:
        file: The file's name, for messages.
        rows: The columns that say which item a row is about, and last the `score`.
        items: Our items.

    Attributes:
        original: Each item's score as written, or NaN.
        scaled: The same, brought between 0 and 1 in the same order.
        is_ranking: Whether the scores can be neither probabilities nor percentages.
        notes: What was made of scores that are not between 0 and 1.
    """

    def __init__(self, file: str, rows: pl.DataFrame, items: pl.DataFrame) -> None:
        values = rows["score"].to_numpy()
        _refuse_codes(values)
        low = values.min()
        high = values.max()
        self.original = self.scaled = _scores_of(items, rows)
        self.is_ranking = low < 0 or 1 < high <= 10 or high > 100
        self.notes = []
        read = f"The scores in {file} run from {low:.3g} to {high:.3g}, so they were read as"
        if self.is_ranking:
            self.scaled = sigmoid(self.original / max(1, max(-low, high) / _WIDEST_LOGIT))
            self.notes.append(f"{read} a ranking, and not as probabilities.")
        elif high > 1:
            self.scaled = self.original / 100
            self.notes.append(f"{read} percentages.")


class ScoreFile:
    """A file or frame of scores, asked the questions in `tasks` about our `items`.

    It need not answer them all. If it has no ids, items are found by their text and `context`.
    With the labels' `origin`, what `score` wrote for their own file is matched to it row by row.

    Attributes:
        name: The file's name, for messages.
        matches: Where it has each decision that it answers, by the decision's name.
        columns: Each `ScoreColumn`, by the name that `Scorer.predict` would give it.
    """

    def __init__(
        self,
        given: Any,
        tasks: dict[str, Task],
        items: pl.DataFrame,
        context: Sequence[str] = (),
        origin: Origin | None = None,
    ) -> None:
        self.name = Path(given).name if isinstance(given, str | os.PathLike) else "the given table"
        table = read_table(given)
        self.columns = {}
        self._tasks = tasks
        with naming(self.name):
            keys, cells = _keys(table, context)
            asked = ""
            if origin and "n_windows" in cells:  # `score` wrote it
                asked = origin.question
                keys, cells = _by_input(keys, cells, items, origin)
            columns = cells.columns
            self.matches = match_columns(columns, tasks, asked) or _match_any(columns, tasks)
            for decision, match in self.matches.items():
                for scores in _read(cells, keys.to_series(), decision, match):
                    rows = keys.with_columns(score=scores).drop_nulls("score")
                    self.columns[scores.name] = ScoreColumn(self.name, rows, items)

    def refuse_gaps(self, needed: Mapping[str, np.ndarray]) -> None:
        """Ask what it means if an item has no score. `needed` has each question's rows or mask."""
        for question, items in needed.items():
            for decision in self._tasks[question].decisions:
                column = self.columns.get(dotted(question, decision.name, "score"))
                if column and (gaps := np.isnan(column.scaled[items])).any():
                    about = f" on {question!r}" if question else ""
                    raise UserError(
                        f"{self.name} has no score{about} for {gaps.sum():,} of the {len(gaps):,} "
                        "items to evaluate. Say what that means, since it changes the result:\n"
                        "  --missing unflagged  if the scorer failed on them, or refused them\n"
                        "  --missing skip       if you left them out, whatever their content"
                    )


def match_columns(
    columns: Sequence[str], tasks: Mapping[str, Task], asked: str = ""
) -> dict[str, Match]:
    """Return a `Match` for each decision of `tasks` that the columns cover, by our name for it.

    Questions go by name, unless each side has only one. Our lone one may be `asked` by a name.

    `columns` are another scorer's, named as the `score` command names them.
    """
    spellings = {_folded(name): name for name in columns} | {name: name for name in columns}
    scored = [name.removesuffix(".score") for name in columns if name.endswith(".score")]
    matches: dict[str, Match] = {}
    for question, task in tasks.items():
        names = [question or asked]
        if len(tasks) == 1:
            names.append("")
        if not question and len(scored) == 1:
            names += scored
        for decision, theirs in product(task.decisions, names):
            if match := _match(spellings, question, theirs, task, decision):
                matches.setdefault(dotted(question, decision.name), match)
    return matches


def wanted_columns(tasks: Mapping[str, Task]) -> list[str]:
    """Return the names of the columns that answer these questions in full.

    A yes/no question needs `QUESTION.score`, and any other a `QUESTION.p_CLASS` for each class. A
    lone question's columns have no prefix.
    """
    return [
        dotted(question, column)
        for question, task in tasks.items()
        for column in (["score"] if isinstance(task, Binary) else map("p_{}".format, task.classes))
    ]


def _match(
    real: dict[str, str], ours: str, theirs: str, task: Task, decision: Decision
) -> Match | None:
    """Return where another scorer has one decision of a question, or None if it lacks it.

    Args:
        real: The real name of each of its columns, by that name and by its `_folded` form.
        ours: Our name for the question.
        theirs: The name to look for among its columns.
        task: The question's kind.
        decision: The decision to find.
    """

    def present(*names: str) -> list[str]:
        """Return the file's own spelling of each of these columns that it has."""
        return [column for name in names if (column := real.get(name) or real.get(_folded(name)))]

    name = dotted(theirs, decision.name)
    start = dotted(theirs, "p_")
    n_classes = len({c for c in real.values() if _folded(c).startswith(_folded(start))})
    classes = present(*(start + label for label in task.classes))
    own = present(dotted(name, "score"), dotted(name, "probability"))
    if decision.name and len(classes) == len(task.classes) == n_classes:
        by_ours = dict(zip(wanted_columns({ours: task}), classes, strict=True))
        # Its own column follows the decision's highest window, and the classes' follow one for all.
        return Match(name, own[:1] or [classes[k] for k in decision.classes], by_ours)
    if columns := own + present(name):
        # Beside classes' probabilities, `score` is their expected grade.
        return Match(name, columns[:1], {}, ranking=not decision.name and n_classes > 1)
    whole = [] if isinstance(task, Classes) else present(dotted(theirs, "score"), theirs)
    return Match(theirs, whole[:1], {}, ranking=True) if whole else None


def _match_any(columns: list[str], tasks: dict[str, Task]) -> dict[str, Match]:
    """Return a `Match` for each decision of a lone question, by our name for the decision.

    All have the one column that is likeliest to hold scores, whatever its name.
    """
    (question, task), *more = tasks.items()
    beside = f"Beside the ids, the columns are {listed(columns, 30) or 'none'}."
    if more or isinstance(task, Classes):
        raise UserError(
            f"The scores need columns such as {listed(wanted_columns(tasks))}, as `score` writes "
            f"them. {beside}"
        )
    others = [name for name in columns if name not in usual_columns(columns, "text")]
    tiers = [[name for name in others if re.fullmatch(usual, plain(name))] for usual in _NAMES]
    likeliest = next(filter(None, tiers), [])
    if len(likeliest) != 1:
        raise UserError(f"One column must be called `score`. {beside}")
    match = Match("", likeliest, {}, ranking=task.ordered)
    return {dotted(question, decision.name): match for decision in task.decisions}


def _folded(name: str) -> str:
    """Return a name in a form in which `Severity p low` is `severity.p_low`.

    A minus sign stays, since grades may be negative.
    """
    return re.sub(r"[\s_.]+", "_", name.strip().casefold())


def _keys(cells: pl.DataFrame, context: Sequence[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a file's table in two: the columns that say which item a row is about, and the rest.

    The first has `item` or, with no ids, `text` and any of the `context` columns. It ends with
    `split` if the file has one.
    """
    texts = usual_columns(cells.columns, "text")
    if len(texts) == 1 and not usual_columns(cells.columns, "item"):
        names = {"text": texts[0]} | {name: name for name in context if name in cells}
    else:
        names = {"item": item_column(cells)}
    splits = [name for name in cells.columns if plain(name) == "split"]
    if len(splits) == 1:
        names["split"] = splits[0]
    keys = _tidied(cells.select(**names))
    if "split" in keys:
        keys = keys.with_columns(keys["split"].map_elements(split_named, pl.String))
    return keys, cells.drop(*names.values(), *splits)


def _tidied(keys: pl.DataFrame) -> pl.DataFrame:
    """Return ids or texts without spaces around them, or the apostrophe that a CSV file adds."""
    return keys.select(
        pl.all().fill_null("").str.replace(f"^'({FORMULA[1:]})", "$1").str.strip_chars()
    )


def _by_input(
    keys: pl.DataFrame, cells: pl.DataFrame, items: pl.DataFrame, origin: Origin
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the `_keys` of what `score` wrote, with a row for each text that it read.

    Its ids may be the rows' numbers, restart in each split, or repeat for each vote, with scores
    that differ by rounding. If they are those of the labels' rows, in order, the texts are known.
    """
    ids = keys.to_series()
    is_known = ids.is_in(items["item"].implode()).any()
    if is_known and ids.is_unique().all():
        return keys, cells
    inputs = _tidied(origin.inputs())
    if "item" not in inputs or not ids.equals(inputs["item"]):
        return keys, cells
    keys = inputs if is_known else inputs.drop("item")
    first = keys.to_struct().is_first_distinct()
    return keys.filter(first), cells.filter(first)


def _scores_of(items: pl.DataFrame, table: pl.DataFrame) -> Scores:
    """Return each item's `score` in a table of `_keys`, or NaN. `split` tells apart equal ids."""
    key = table.columns[0]
    if key not in items:
        raise UserError("It needs an `item` column, since the labels have no texts.")
    keys = [name for name in table.columns[:-1] if name in items]
    wanted = _tidied(items[keys])
    rows = table.join(wanted, keys, "semi").unique([*keys, "score"])
    if rows.is_empty():
        raise UserError(
            f"It has a score for none of the {len(items):,} items. It names items like "
            f"{listed(table[key][:3])}, and the labels like {listed(items[key][:3])}."
        )
    strays = table.join(wanted, key, "anti")[key]
    unscored = wanted.join(rows, key, "anti")[key].implode()
    if len(spaced := strays.filter(strays.str.replace_all(_THOUSANDS, "$1").is_in(unscored))):
        raise UserError(
            f"It writes ids with thousands separators, such as {listed(spaced, 3)}, and the labels "
            "do not. Save that column as text."
        )
    if twice := _repeated(rows[keys]):
        raise UserError(
            f"It gives different scores to the same item: {twice}. Keep one row for each item, or "
            "add a `split` column if the ids restart in each split."
        )
    if key == "item" and (unclear := _repeated(wanted.join(rows, keys, "semi"))):
        raise UserError(
            f"The labels have items {unclear} in more than one split. Give the scores a `split` "
            "column that says which of them each is for."
        )
    return wanted.join(rows, keys, "left", maintain_order="left")["score"].to_numpy()


def _read(cells: pl.DataFrame, ids: pl.Series, decision: str, match: Match) -> pl.DataFrame:
    """Return one decision's numbers under our names. Classes' probabilities come to add up to 1.

    The columns are those of `Match.renamed`, and null is no score. `cells` is the file's table of
    strings, and `ids` names its rows in messages.
    """
    names = [*match.classes.values()] or match.columns
    numbers = pl.DataFrame({name: _numbers(cells[name], ids) for name in names + match.columns})
    if numbers.drop_nulls().is_empty():
        raise UserError(f"There are no scores in {listed(names)}.")
    scores = match.renamed(decision, numbers)
    if not match.classes:
        return scores
    numbers = numbers[names]
    totals = numbers.sum_horizontal(ignore_nulls=False)
    whole = totals.is_between(0.9, 1.1) | totals.is_between(90, 110)  # give or take their rounding
    if len(bad := (~whole | (numbers.min_horizontal() < 0)).arg_true()):
        raise UserError(
            f"{listed(names)} must be probabilities that add up to 1 or to 100. For item "
            f"{listed([ids[bad[0]]])} they are {listed(numbers.row(bad[0]))} ({len(bad):,} in all)."
        )
    return scores.select((pl.all() / totals).clip(0, 1))


def _numbers(cells: pl.Series, ids: pl.Series) -> pl.Series:
    """Return the numbers in cells such as `0.85`, `0,85`, `85%`, or yes and no.

    `85%` is 0.85, yes is 1, and an empty cell is null. `ids` names the rows in messages.
    """
    text = cells.fill_null("").str.strip_chars().str.to_lowercase().str.replace("−", "-")
    commas = text.filter(text.str.contains(","))
    if len(commas) and commas.str.contains(r"^-?[1-9]\d{0,2},\d{3}$").all():
        raise UserError(f"The comma in {commas[0]!r} may mark thousands or decimals. Leave it out.")
    digits = text.replace(_WORDS).str.strip_suffix("%").str.strip_chars().str.replace(",", ".")
    numbers = digits.cast(pl.Float64, strict=False)
    empty = text.is_in(_EMPTY)
    if len(bad := (~empty & ~numbers.is_finite().fill_null(False)).arg_true()):
        raise UserError(
            f"The score of item {listed([ids[bad[0]]])} is {listed([cells[bad[0]]])}, which is not "
            f"a number ({len(bad):,} in all). Leave the cell empty if an item has no score."
        )
    return (numbers / 100).zip_with(text.str.ends_with("%"), numbers).set(empty, None)


def _refuse_codes(scores: Scores) -> None:
    """Refuse a few values such as -1 or 999 among probabilities, which mark failures."""
    for top in (1, 100):
        outside = (scores < 0) | (scores > top)
        codes = np.unique(scores[outside])
        if 0 < len(codes) <= 2 and outside.mean() < 0.5 and len(np.unique(scores[~outside])) > 10:
            raise UserError(
                f"The scores run from 0 to {top}, apart from {listed(codes.tolist())}. If that "
                "means that an item has no score, leave its cell empty."
            )


def _repeated(keys: pl.DataFrame) -> str:
    """Return the ids or texts with several rows, listed for a message. It is empty if none do."""
    return listed(keys.filter(keys.is_duplicated()).to_series().unique().sort())
