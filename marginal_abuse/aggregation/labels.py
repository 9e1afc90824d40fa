"""The `aggregate` command as a function: from a file or a frame to one label for each item."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import hard_labels, rates_table
from marginal_abuse.aggregation.run import Aggregation, aggregate, get_aggregator
from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.annotations import ReadReport
from marginal_abuse.data.tables import input_files
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import refuse_overwriting
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)

Prior = float | Sequence[float]


@dataclass(frozen=True, eq=False, repr=False)
class Labels:
    """Each question's aggregation, with the votes that it came from, so that it can give tables.

    Attributes:
        questions: The votes. A question that is asked alone has the empty name.
        results: The fitted model, probabilities and alarms, by the question's name.
        errors: For each question that has no result, why the method could not run.
    """

    questions: Questions
    results: Mapping[str, Aggregation]
    errors: Mapping[str, str]

    def __repr__(self) -> str:
        outcomes = {**self.results, **self.errors}
        return "\n".join(
            f"{name}: {outcomes[name]}".removeprefix(": ") for name in self.questions.votes
        )

    @property
    def items(self) -> pl.DataFrame:
        """`item`, perhaps `split`, and each question's `label`, `n_votes` and `p_<class>`."""
        items = self.questions.items
        keys = items.select(name for name in ("item", "split") if name in items.columns)
        tables = {name: self._labels(name) for name in self.questions.votes}
        return side_by_side(keys, tables, self.questions.rows)

    @property
    def raters(self) -> pl.DataFrame:
        """Each rater's accuracy on each question, as the model estimates it."""
        votes = self.questions.votes
        raters = sorted({rater for own in votes.values() for rater in own.raters})
        tables, rows = {}, {}
        for name, own in votes.items():
            result = self.results.get(name)
            table = result.model.rater_table(own) if result else rates_table(own, {})
            tables[name] = table.drop("rater")
            rows[name] = table["rater"].replace_strict(raters, range(len(raters))).to_numpy()
        return side_by_side(pl.DataFrame({"rater": raters}), tables, rows)

    def _labels(self, name: str) -> pl.DataFrame:
        votes = self.questions.votes[name]
        labels = pl.repeat(None, votes.n_items, dtype=pl.String, eager=True)
        probabilities = np.full((votes.n_items, votes.n_classes), np.nan)
        if name in self.results:
            probabilities = self.results[name].probabilities
            labels = pl.Series(votes.classes).gather(hard_labels(probabilities, votes.ordered))
        columns = {"label": labels, "n_votes": votes.votes_per_item()}
        shares = {f"p_{label}": probabilities[:, k] for k, label in enumerate(votes.classes)}
        return pl.DataFrame(columns | shares, nan_to_null=True)


def side_by_side(
    shared: pl.DataFrame, tables: Mapping[str, pl.DataFrame], rows: Mapping[str, Any]
) -> pl.DataFrame:
    """Add each question's table as `<name>.<column>`. `rows` says where its rows lie in `shared`.

    A row that a question lacks has no votes, and its other cells are empty.
    """
    for name, table in tables.items():
        places = pl.repeat(None, len(shared), dtype=pl.Int64, eager=True)
        placed = table.select(pl.all().gather(places.scatter(rows[name], np.arange(len(table)))))
        placed = placed.with_columns(pl.col("^n_votes$").fill_null(0))
        shared = shared.hstack(placed.select(pl.all().name.prefix(name and f"{name}.")))
    return shared


def aggregate_votes(
    data: Any,
    method: str = "majority",
    *,
    prior: Prior | Mapping[str, Prior] | None = None,
    gold: str | PathLike[str] | Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | PathLike[str] | None = None,
    rater_table: str | PathLike[str] | None = None,
    **source_fields: Any,
) -> Labels:
    """Label the items of anything that `load_questions` takes. The arguments are the command's.

    The method is fitted on each question by itself. One on which it cannot run gets no labels.
    """
    source = Source.of(data, **source_fields)
    # A data config's gold is no mistake for the other methods.
    if gold is None and method in ("bayesian", "with_text"):
        gold = source.gold
    refuse_overwriting(input_files(source, gold), [out, rater_table])

    def build(prior: Any, gold: Any) -> Any:
        given = {"prior": prior, "gold": gold}
        named = {name: value for name, value in given.items() if value is not None}
        return get_aggregator(method, **{**(settings or {}), **named})

    for rate in prior.values() if isinstance(prior, Mapping) else [prior]:
        build(rate, gold)  # wrong settings are refused before a large file is read
    questions = load_questions(data, **source_fields | {"gold": gold})
    priors = _priors(prior, list(questions.votes))
    results, errors = {}, {}
    for name, votes in questions.votes.items():
        known = None if gold is None else _gold_table(votes)
        if known is not None:  # it names classes, which must not be read as the file's values
            votes = replace(votes, report=ReadReport())
        if name and method == "with_text":  # so that its reports can be told apart
            logger.info("Question %r:", name)
        try:
            results[name] = aggregate(build(priors.get(name), known), votes, question=name)
        except UserError as error:
            errors[name] = str(error)
    if not results:
        name, cause = next(iter(errors.items()))
        raise UserError(f"No question can be labelled. On {name!r}: {cause}" if name else cause)
    for name, cause in errors.items():
        logger.warning(f"{method} cannot run on {name!r}, so its labels are left empty. {cause}")

    labels = Labels(questions, results, errors)
    if rater_table:
        write_table(labels.raters, Path(rater_table))
    if out:
        write_table(labels.items, Path(out))
    return labels


def _priors(prior: Prior | Mapping[str, Prior] | None, names: list[str]) -> Mapping[str, Prior]:
    if prior is None:
        return {}
    if len(names) == 1:
        if isinstance(prior, Mapping):
            raise UserError("These labels answer one question, so give `prior` without a name.")
        return {names[0]: prior}
    if not isinstance(prior, Mapping) or not set(prior) <= set(names):
        raise UserError(
            f'Each question has a rate of its own, so give `prior` by name, as in "{{{names[-1]}: '
            f'0.1}}". It is {prior!r}, and the questions are {listed(names, 20)}.'
        )
    return prior


def _gold_table(votes: Annotations) -> pl.DataFrame | None:
    """One question's gold labels, if it has any."""
    if not votes.has_gold or not votes.items["gold"].count():
        return None
    known = votes.items.drop_nulls("gold")
    keys = (name for name in ("item", "split") if name in known.columns)
    return known.select(*keys, label=pl.Series(votes.classes).gather(known["gold"]))
