"""Read a file of `item,score` from anywhere: a vendor, a language model, or `score`.

Its columns are matched to the decisions that some labels ask for, and so are another model's.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.columns import plain, split_named, usual_columns
from marginal_abuse.data.history import History
from marginal_abuse.data.readers.files import item_column, naming, read_table
from marginal_abuse.errors import UserError, listed
from marginal_abuse.stats.metrics import Scores
from marginal_abuse.tasks import Binary, Classes, Decision, Task, dotted, sigmoid

_NAMES = ("score", "probability", "prob", "logit", "prediction")
_EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_WIDEST_LOGIT = 20  # beyond about 37, the sigmoid would make different scores equal


@dataclass(frozen=True)
class Match:
    """Where another scorer has one of our decisions.

    Attributes:
        name: Its own name for the decision.
        columns: The columns whose sum is the score.
        classes: Its column for each class's probability by ours, if `columns` are among those.
        ranking: Whether the score only ranks the items, as one score for a whole scale does.
    """

    name: str
    columns: list[str]
    classes: dict[str, str]
    ranking: bool = False


@dataclass(frozen=True, eq=False)
class ScoreColumn:
    """One decision's scores on the file's own scale, on which higher means more likely positive.

    Attributes:
        name: The file's name, for messages.
        table: `item` (or `text`, if there are no ids), `score` and perhaps `split` or the
            context. Rows with no score are left out.
    """

    name: str
    table: pl.DataFrame

    @property
    def full_marks(self) -> int | None:
        """1 if the scores can be probabilities, 100 if percentages, and otherwise None."""
        scores = self.table["score"].to_numpy()
        if scores.min() < 0 or scores.max() > 100 or 1 < scores.max() <= 10:
            return None
        return 1 if scores.max() <= 1 else 100

    def scale_notes(self) -> list[str]:
        """Return what was made of scores that are not between 0 and 1."""
        if self.full_marks == 1:
            return []
        low, high = np.quantile(self.table["score"].to_numpy(), [0, 1])
        how = "as percentages" if self.full_marks else "as a ranking, and not as probabilities"
        return [
            f"The scores in {self.name} run from {low:.3g} to {high:.3g}, so they were read {how}."
        ]

    def scaled(self, items: pl.DataFrame) -> Scores:
        """Return the items' scores, brought between 0 and 1 in the same order."""
        if self.full_marks:
            return self.of(items) / self.full_marks
        widest = np.abs(self.table["score"].to_numpy()).max()
        with np.errstate(invalid="ignore"):  # NaN stands for no score
            return sigmoid(self.of(items) / max(1, widest / _WIDEST_LOGIT))

    def of(self, items: pl.DataFrame) -> Scores:
        """Return each item's score, or NaN. A `split` column tells apart ids that restart."""
        key = self.table.columns[0]
        if key not in items:
            raise UserError(f"{self.name} needs an `item` column, since the labels have no texts.")
        keys = [name for name in self.table.drop("score").columns if name in items]
        wanted = items.select(pl.col(keys).fill_null("").str.strip_chars())
        rows = self.table.join(wanted, keys, "semi").unique([*keys, "score"])
        if rows.is_empty():
            raise UserError(
                f"{self.name} has a score for none of the {len(items):,} items. It names items "
                f"like {listed(self.table[key][:3])}, and the labels like {listed(items[key][:3])}."
            )
        if twice := _repeated(rows, keys):
            raise UserError(
                f"{self.name} gives different scores to the same item: {listed(twice)}. Keep one "
                "row for each item, or add a `split` column if the ids restart in each split."
            )
        if key == "item" and (unclear := _repeated(wanted.join(rows, keys, "semi"), keys)):
            raise UserError(
                f"The labels have items {listed(unclear)} in more than one split. Give "
                f"{self.name} a `split` column that says which of them each score is for."
            )
        return wanted.join(rows, keys, "left", maintain_order="left")["score"].to_numpy()


class ScoreFile:
    """A file or frame of scores, as an `ItemScorer` for some questions.

    Attributes:
        name: The file's name, for messages.
        tasks: The questions that it is asked. It need not answer them all.
        context: The columns that find an item together with its text, if the file has no ids.
        history: Empty, since the user is to leave out what the scorer was trained on.
        matches: Where it has each decision that it answers, by the decision's name.
        columns: The scores for each of those.
    """

    def __init__(self, given: Any, tasks: dict[str, Task], context: Sequence[str] = ()) -> None:
        self.name = Path(given).name if isinstance(given, str | os.PathLike) else "the given table"
        self.tasks, self.context, self.history = tasks, list(context), History()
        table = read_table(given)
        with naming(self.name):
            self._keys, self._cells = _keys(table, context)
            self.matches = match_columns(self._cells.columns, tasks) or self._match_any_name()
        self.columns = {
            name: self._column(match.columns, [*match.classes.values()])
            for name, match in self.matches.items()
        }

    def predict(self, items: pl.DataFrame) -> pl.DataFrame:
        """Return each item's scores from 0 to 1, in `Scorer.predict`'s columns, or NaN."""
        columns = {dotted(name, "score"): column for name, column in self.columns.items()}
        for match in self.matches.values():
            for ours, theirs in match.classes.items():
                if ours not in columns:
                    columns[ours] = self._column([theirs], [*match.classes.values()])
        return pl.DataFrame({name: column.scaled(items) for name, column in columns.items()})

    def _match_any_name(self) -> dict[str, Match]:
        """Return the matches for one question, for which any one column will do."""
        (question, task), *others = self.tasks.items()
        if others or isinstance(task, Classes):
            raise UserError(
                f"The scores need columns such as {listed(wanted_columns(self.tasks))}, as `score` "
                f"writes them. Beside the ids there are {listed(self._cells.columns, 30)}."
            )
        match = Match("", [_score_column(self._cells.columns)], {}, ranking=task.ordered)
        return {dotted(question, decision.name): match for decision in task.decisions}

    def _column(self, columns: list[str], classes: list[str]) -> ScoreColumn:
        """Return one column's scores, or the share that some columns have of all the `classes`."""
        ids = self._keys.to_series()
        with naming(self.name):
            numbers = pl.DataFrame({n: _numbers(self._cells[n], ids) for n in classes or columns})
            scores = numbers[columns].sum_horizontal(ignore_nulls=False)
            if classes:
                scores = (scores / _totals(numbers, ids)).clip(0, 1)
            table = self._keys.with_columns(score=scores).drop_nulls("score")
            if table.is_empty():
                raise UserError(f"There are no scores in {listed(columns)}.")
            _refuse_codes(table["score"].to_numpy())
        return ScoreColumn(self.name, table)


def match_columns(columns: Sequence[str], tasks: Mapping[str, Task]) -> dict[str, Match]:
    """Return where the columns, named as `score` names them, have each decision that they cover.

    Questions go by name, unless each side has only one.
    """
    real = {_folded(name): name for name in columns} | {name: name for name in columns}
    scored = [name.removesuffix(".score") for name in columns if name.endswith(".score")]
    found: dict[str, Match] = {}
    for question, task in tasks.items():
        names = [question]
        if len(tasks) == 1 and question:
            names.append("")
        elif len(tasks) == len(scored) == 1:
            names += scored
        for decision, theirs in product(task.decisions, names):
            if match := _match(real, question, theirs, task, decision):
                found.setdefault(dotted(question, decision.name), match)
    return found


def wanted_columns(tasks: Mapping[str, Task]) -> list[str]:
    """Return the columns that answer these questions in full."""
    return [
        dotted(question, column)
        for question, task in tasks.items()
        for column in (["score"] if isinstance(task, Binary) else map("p_{}".format, task.classes))
    ]


def _match(
    real: dict[str, str], ours: str, theirs: str, task: Task, decision: Decision
) -> Match | None:
    """Return a decision's columns if the question that we call `ours` is there called `theirs`."""

    def present(*names: str) -> list[str]:
        return [column for name in names if (column := real.get(name) or real.get(_folded(name)))]

    name, start = dotted(theirs, decision.name), dotted(theirs, "p_")
    n_classes = len({c for c in real.values() if _folded(c).startswith(_folded(start))})
    classes = present(*(start + label for label in task.classes))
    if decision.name and len(classes) == len(task.classes) == n_classes:
        by_ours = dict(zip(wanted_columns({ours: task}), classes, strict=True))
        return Match(name, [classes[k] for k in decision.classes], by_ours)
    if columns := present(dotted(name, "score"), dotted(name, "probability"), name):
        # Beside classes' probabilities, `score` is their expected grade.
        return Match(name, columns[:1], {}, ranking=not decision.name and n_classes > 1)
    whole = [] if isinstance(task, Classes) else present(dotted(theirs, "score"), theirs)
    return Match(theirs, whole[:1], {}, ranking=True) if whole else None


def _folded(name: str) -> str:
    """Return a name in a form in which `Severity p low` is `severity.p_low`.

    A minus sign stays, since grades may be negative.
    """
    return re.sub(r"[\s_.]+", "_", name.strip().casefold())


def _keys(cells: pl.DataFrame, context: Sequence[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the columns that say which item a row is about, and the other columns."""
    texts = [] if usual_columns(cells.columns, "item") else usual_columns(cells.columns, "text")
    keys = {"text": texts[0]} if len(texts) == 1 else {"item": item_column(cells)}
    keys |= {name: name for name in context if name in cells and "text" in keys}
    table = pl.DataFrame({n: cells[own].fill_null("").str.strip_chars() for n, own in keys.items()})
    splits = [name for name in cells.columns if plain(name) == "split"]
    if len(splits) == 1:
        names = cells[splits[0]].fill_null("")
        meanings = {name: split_named(name) for name in names.unique()}
        table = table.with_columns(split=names.replace_strict(meanings, return_dtype=pl.String))
    return table, cells.drop(*keys.values(), *splits)


def _totals(classes: pl.DataFrame, ids: pl.Series) -> pl.Series:
    """Return what each row's probabilities add up to: 1 or 100, give or take their rounding."""
    totals = classes.sum_horizontal(ignore_nulls=False)
    whole = totals.is_between(0.9, 1.1) | totals.is_between(90, 110)
    if len(bad := (totals.is_not_null() & ~(whole & (classes.min_horizontal() >= 0))).arg_true()):
        raise UserError(
            f"{listed(classes.columns)} must be probabilities that add up to 1 or to 100. For item "
            f"{listed([ids[bad[0]]])} they are {listed(classes.row(bad[0]))} ({len(bad):,} in all)."
        )
    return totals


def _score_column(columns: list[str]) -> str:
    """Return the column with the most usual name, or else the only one beside ids and texts."""
    others = [name for name in columns if name not in usual_columns(columns, "text")]
    tiers = [[name for name in others if plain(name) == usual] for usual in _NAMES]
    tiers += [[name for name in others if plain(name).endswith("score")], others]
    found = next(filter(None, tiers), [])
    if len(found) != 1:
        beside = f"Beside the ids there are {listed(columns, 30)}." if columns else "There is none."
        raise UserError(f"One column must be called `score`. {beside}")
    return found[0]


def _numbers(cells: pl.Series, ids: pl.Series) -> pl.Series:
    """Return the numbers in cells such as `0.85`, `0,85`, `85%`, or yes and no."""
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


def _repeated(table: pl.DataFrame, keys: list[str]) -> list[str]:
    return table.filter(table.select(keys).is_duplicated())[keys[0]].unique().sort().to_list()
