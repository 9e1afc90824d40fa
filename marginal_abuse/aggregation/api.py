"""Run a method: `aggregate` on one question's votes, and `aggregate_votes` on a file or a frame."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from polars.selectors import by_name, matches

from marginal_abuse.aggregation.alarms import Alarm, find_alarms, log_alarms
from marginal_abuse.aggregation.base import Aggregator, LabelModel, rates_table
from marginal_abuse.aggregation.crowdkit import MODELS
from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.annotations import Floats, hard_labels
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import StrPath, refuse_overwriting
from marginal_abuse.plugins import import_class
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)

Prior = float | Sequence[float]

# A class is imported only when it is asked for, since `WithText` needs torch.
_METHODS = {
    "majority": "marginal_abuse.aggregation.majority.MajorityVote",
    "dawid_skene": "marginal_abuse.aggregation.dawid_skene.DawidSkene",
    "snorkel": "marginal_abuse.aggregation.snorkel.Snorkel",
    "flyingsquid": "marginal_abuse.aggregation.flyingsquid.FlyingSquid",
    "bayesian": "marginal_abuse.aggregation.bayesian.Bayesian",
    **dict.fromkeys(MODELS, "marginal_abuse.aggregation.crowdkit.CrowdKit"),
    "with_text": "marginal_abuse.labelling.WithText",
}


@dataclass(frozen=True, eq=False)
class Aggregation:
    """What one method made of one question's votes.

    Attributes:
        model: The fitted label model.
        probabilities: Each item's probability of each class, as [items, classes].
        alarms: Signs that these labels are wrong.
        remarks: Sentences that the model has for the user, even when nothing is wrong.
    """

    model: LabelModel
    probabilities: Floats
    alarms: list[Alarm]
    remarks: Sequence[str] = ()

    def __repr__(self) -> str:
        headline = f"{len(self.probabilities):,} items labelled by {self.model!r}"
        return "\n".join([headline, *(f"Alarm: {alarm.message}" for alarm in self.alarms)])


def get_aggregator(method: str, /, **settings: Any) -> Aggregator:
    """Return the aggregator that a short name or a class path stands for."""
    if method not in _METHODS and "." not in method:
        raise UserError(
            f"There is no method {method!r}. Give a class path or one of {listed(_METHODS, 20)}."
        )
    build = import_class(_METHODS.get(method, method), Aggregator)
    if inspect.isabstract(build):
        raise UserError(f"{method!r} has no `fit` method.")
    if method in MODELS:
        build = partial(build, method)
    signature = inspect.signature(build)
    try:
        signature.bind(**settings)
    except TypeError as error:
        accepted = listed(signature.parameters) or "none"
        raise UserError(f"Wrong settings for {method}: {error}. It takes {accepted}.") from error
    return build(**settings)


def aggregate(
    aggregator: Aggregator, annotations: Annotations, *, question: str = "", quiet: bool = False
) -> Aggregation:
    """Fit an aggregator, and return its model, its labels for the same items and their alarms.

    The alarms are also logged, under the name of the `question`, unless `quiet` is set.
    """
    name = type(aggregator).__name__
    if not annotations.n_votes:
        raise UserError("There are no votes to aggregate.")
    annotations = annotations.dealt_at_random()
    model = aggregator.fit(annotations)
    if not isinstance(model, LabelModel):
        raise UserError(f"{name}.fit must return a LabelModel, not a {type(model).__name__}.")
    probabilities = np.asarray(model.predict_proba(annotations), dtype=np.float64)
    shape = (annotations.n_items, annotations.n_classes)
    if probabilities.shape != shape:
        raise UserError(f"{name} gave an array of shape {probabilities.shape}, not {shape}.")
    if not ((probabilities >= 0).all() and np.allclose(probabilities.sum(axis=1), 1, atol=1e-4)):
        raise UserError(f"{name} gave rows that are not probabilities which sum to 1.")
    alarms = find_alarms(annotations, model, probabilities)
    result = Aggregation(model, probabilities, alarms, model.remarks_on(annotations))
    if not quiet:
        for remark in result.remarks:
            logger.info(remark)
        log_alarms({name: alarms}, question)
    return result


@dataclass(frozen=True, eq=False)
class Labels:
    """Each question's aggregation, with the votes that it came from, so that it can give tables.

    Attributes:
        questions: The votes. A question that is asked alone has the empty name.
        results: The fitted model, probabilities and alarms, by the question's name.
        errors: For each question that has no result, why the method could not run.
        out: The file that `items` was written to, if any.
    """

    questions: Questions
    results: Mapping[str, Aggregation]
    errors: Mapping[str, str]
    out: Path | None = None

    @property
    def items(self) -> pl.DataFrame:
        """A row for each item: `item`, perhaps `split`, `label`, `n_votes` and `p_<class>`.

        With several questions, each has its own of the last three, as `<question>.<column>`.
        """
        tables = {name: self._labels(name) for name in self.questions.votes}
        return self.questions.items.select(
            by_name("item", "split", require_all=False), *side_by_side(tables, "row").drop("row")
        )

    @property
    def raters(self) -> pl.DataFrame:
        """A row for each rater: `rater`, `n_votes` and `accuracy`, as the model estimates it.

        A yes/no question adds `sensitivity` and `specificity`. With several questions, each has its
        own columns, as `<question>.<column>`. Made-up raters get no estimates.
        """
        tables = {}
        for name, votes in self.questions.votes.items():
            result = None if votes.report.anonymous else self.results.get(name)
            tables[name] = result.model.rater_table(votes) if result else rates_table(votes, {})
        return side_by_side(tables, "rater")

    def show(self) -> None:
        """Print `items` as CSV, unless they went to a file."""
        if self.out is None:
            write_table(self.items, None)

    def _labels(self, name: str) -> pl.DataFrame:
        """Return `row`, `label`, `n_votes` and `p_<class>` for each item of the question `name`.

        `row` is the item's position in `questions.items`. If the method failed on the question, the
        label and the probabilities are null.
        """
        votes = self.questions.votes[name]
        labels = pl.Series(votes.classes).clear(votes.n_items)
        probabilities = np.full((votes.n_items, votes.n_classes), np.nan)
        if result := self.results.get(name):
            probabilities = result.probabilities
            labels = pl.Series(votes.classes).gather(hard_labels(probabilities, votes.ordered))
        columns = {
            "row": self.questions.rows[name],
            "label": labels,
            "n_votes": votes.votes_per_item(),
            **{f"p_{label}": probabilities[:, k] for k, label in enumerate(votes.classes)},
        }
        return pl.DataFrame(columns, nan_to_null=True)


def side_by_side(tables: Mapping[str, pl.DataFrame], key: str) -> pl.DataFrame:
    """Return the questions' tables, given by name, joined on the column `key` and sorted by it.

    The other columns become `<question>.<column>`, unless the name is empty. In a row that a
    question lacks, its `n_votes` is 0 and its other cells are null.
    """
    named = (
        table.select(key, pl.exclude(key).name.prefix(name and f"{name}."))
        for name, table in tables.items()
    )
    return pl.concat(named, how="align").with_columns(matches(r"\.n_votes$").fill_null(0))


def aggregate_votes(
    data: Any,
    method: str = "majority",
    *,
    prior: Prior | Mapping[str, Prior] | None = None,
    gold: StrPath | Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: StrPath | None = None,
    rater_table: StrPath | None = None,
    **source: Any,
) -> Labels:
    """Turn votes into one label for each item and question.

    With --grades, the label is the median. The method is fitted on each question by itself, and
    one on which it cannot run gets no labels.

    Args:
        data: The votes: a file, a folder or a named set. In Python, also a frame.
        method: majority counts the votes. bayesian also learns how far to trust each rater.
            with_text also reads the texts, and works even with one vote an item. The others are
            dawid_skene, snorkel, flyingsquid, glad, mace, one_coin and wawa, or a class path.
        prior: For snorkel and flyingsquid: the positive rate, or a list of one rate a class. For
            several questions, give them by name, as in "{hate: 0.1, threat: 0.02}".
        gold: For bayesian and with_text: a table of labels that are known to be right. Those
            items keep their label, and show which raters are right.
        settings: Any other setting of the method, as in --settings.n_iter 500. For with_text,
            --settings.encoder NAME is the Hugging Face model that reads the texts.
        out: A .csv, .tsv, .jsonl or .parquet file. Without it, the command prints CSV.
        rater_table: Also write each rater's estimated accuracy here.
        **source: Fields of `Source`, such as `positive="toxic"`.
    """
    labels_source = Source.of(data, **source)
    # A data config's gold is no mistake for the other methods.
    if gold is None and method in ("bayesian", "with_text"):
        gold = labels_source.gold
    refuse_overwriting(input_files(labels_source, gold), [out, rater_table])

    def build(**options: object) -> Aggregator:
        """Return the chosen aggregator, with its settings and the options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        return get_aggregator(method, **dict(settings or {}, **given))

    for rate in prior.values() if isinstance(prior, Mapping) else [prior]:
        build(prior=rate, gold=gold)  # wrong settings are refused before a large file is read
    questions = load_questions(data, **source | {"gold": gold})
    priors = _priors(prior, list(questions.votes))
    results = {}
    errors = {}
    for name, votes in questions.votes.items():
        gold_column = votes.items["gold"] if gold is not None and votes.has_gold else None
        if name and method == "with_text":  # so that its reports can be told apart
            logger.info(f"Question {name!r}:")
        try:
            results[name] = aggregate(
                build(prior=priors.get(name), gold=gold_column), votes, question=name
            )
        except UserError as error:
            errors[name] = str(error)
    if not results:
        name, cause = next(iter(errors.items()))
        raise UserError(f"No question can be labelled. On {name!r}: {cause}" if name else cause)
    for name, cause in errors.items():
        logger.warning(f"{method} cannot run on {name!r}, so its labels are left empty. {cause}")

    labels = Labels(questions, results, errors, Path(out) if out else None)
    if rater_table:
        write_table(labels.raters, Path(rater_table))
    if labels.out:
        write_table(labels.items, labels.out)
    return labels


def _priors(prior: Prior | Mapping[str, Prior] | None, names: list[str]) -> Mapping[str, Prior]:
    """Return {question: its prior} from the `prior` option. `names` are all the questions."""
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
