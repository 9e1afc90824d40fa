"""The `suggest` command: which texts to label next, and which to label again.

`suggest` reads the labels and gets a model: a `Scorer`, or else `quick_model`. `Priorities` turns
the model's probabilities into what a vote is worth, and `choose` makes the list.

A model's *answers* are each question's probabilities as [texts, classes], by the question's name. A
row of the list is of the kind `new` (the model is unsure of the text), `again` (a labelled text
that needs another vote) or `test` (drawn at random).
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits, load_questions, stream_texts
from marginal_abuse.data import history as seen
from marginal_abuse.data.annotations import Input, Ints, has_text, text_inputs
from marginal_abuse.data.columns import named_column, without
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.same_text import text_hashes
from marginal_abuse.data.splits import fixed_group, item_units
from marginal_abuse.data.suggested_rows import AGAIN, NEW, TEST, record_suggested, refuse_answered
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import StrPath, refuse_overwriting, temporary_database, write_json
from marginal_abuse.labelling.head import (
    Answers,
    Features,
    Whitening,
    cross_fit,
    frozen_features,
    require_texts,
)
from marginal_abuse.labelling.pool import KEY, Pool, SimilarityFilter
from marginal_abuse.labelling.report import Suggestions
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.scoring import context_columns_for, described
from marginal_abuse.tables import SUFFIXES, write_table
from marginal_abuse.tasks.kinds import Floats, Task, tasks_of

logger = logging.getLogger(__name__)

Predict = Callable[[pl.DataFrame], Answers]  # from a table with `text` and the context's columns

# A column of items: the id in the user's file, to which splitting may add a prefix.
_GIVEN_ID = " id"
_MODEL_VOTES = 3  # in `Priorities`, the model's opinion counts as this many votes


def suggest(
    labels: Any,
    unlabelled: Any = None,
    *,
    n: int,
    unlabelled_text: str | None = None,
    unlabelled_item: str | None = None,
    run: StrPath | None = None,
    unseen: bool = False,
    out: StrPath | None = None,
    test_share: float = 0.15,
    sample: int | None = None,
    encoder: str | None = None,
    seed: int = 0,
    **source: Any,
) -> Suggestions:
    """List the texts to label next, best first.

    The columns are item, kind, priority and text. The kind is new (the model is unsure of the
    text), again (a labelled text that needs another vote) or test (drawn at random, to keep the
    next evaluation fair).

    Args:
        labels: The votes so far: a file, a folder or a named set. In Python, also a frame.
        unlabelled: New texts, in a file of any size; - is standard input. Without them, only
            labelled texts are listed.
        n: How many texts to list. Each stands for one vote.
        unlabelled_text: The new texts' column, if it has no usual name.
        unlabelled_item: Their ids' column, if it has no usual name.
        run: A run or a bundle whose doubts to follow. By default a quick model is fitted.
        unseen: For a bundle, which does not record its items: the model never saw these labels.
        out: A .csv, .tsv, .jsonl or .parquet file, or a .json file of tasks that Label Studio
            imports. Without it, the command prints CSV.
        test_share: The share of the list that is drawn at random, to be tested on.
        sample: To save time, rank only this many of the new texts, drawn at random.
        encoder: The quick model's frozen encoder; by default a MiniLM for the texts' languages.
        seed: Decides the order in which texts are drawn for testing.
        **source: Fields of `Source` for the labels, such as `positive="toxic"`.
    """
    settings = Source.of(labels, **source)
    path = Path(out) if out else None
    roles = {"text": unlabelled_text, "item": unlabelled_item}
    roles = {role: name for role, name in roles.items() if name}
    if n < 1 or (sample is not None and sample < 1):
        raise UserError("`n` and `sample` are numbers of texts, and must be at least 1.")
    if not 0 <= test_share <= 1:
        raise UserError(f"`test_share` is {test_share:g}; it must be from 0 to 1.")
    if run and encoder:
        raise UserError("A run brings its own encoder. Give `run` or `encoder`, not both.")
    if roles and unlabelled is None:
        raise UserError("Give the file of new texts too, as --unlabelled.")
    if path and path.suffix.lower() not in (known := (*SUFFIXES, ".json")):
        raise UserError(f"Cannot write {out}: its name must end in one of {listed(known)}.")
    refuse_overwriting(input_files(settings, Source.of(unlabelled).path), [out])

    # A long text is read by its start, as the quick head reads it.
    scorer = Scorer.load(run, device="auto", long_texts="truncate") if run else None
    if scorer and scorer.context and not settings.context:
        source["context"] = scorer.context
    votes = load_questions(labels, **source)
    require_texts(votes)
    votes = votes.with_items(votes.items.with_columns(pl.col("item").alias(_GIVEN_ID)))
    votes = assign_splits(votes, settings)  # as `fit` would split them
    if "train" not in votes.items["split"]:
        raise UserError("The labels have no training items. Set `split` to none to split afresh.")
    if scorer:
        _check_fits(scorer, votes)
        history = scorer.history or seen.require_history(None, run, unseen)
        votes = _still_held_out(votes, history, settings)

    context = votes.first.context
    columns = ["item", "text", *context]
    if group := settings.group or fixed_group(settings):
        columns.append(group := named_column(votes.items.columns, "group", group))
    if clash := {"kind", "priority"} & set(columns):
        raise UserError(f"The list has its own column {listed(clash)}. Rename that of the labels.")
    # A Label Studio project that shows `$comment` refuses a task without that field.
    origin = votes.first.report.columns.get("text", ("",))[0]  # a column's name is in quotes
    aliases = without(re.findall(r"^'(.+?)'", origin), columns)
    sheet_columns = [*columns, *aliases, "kind", "priority"]
    if path:
        refuse_answered(path, sheet_columns)
    with temporary_database() as database:
        pool = Pool(database, list(dict.fromkeys(columns)))
        if unlabelled is not None:  # before the encoder runs, since the file may be wrong
            batches = _new_texts(unlabelled, roles, settings, context, group)
            pool.add(batches, votes.items, context, group, settings, seed)
        if scorer:
            model = _trained_model(scorer, votes.select_split("train"))
        else:
            features, encode = frozen_features(votes, encoder or SMALL_ENCODER)
            model = quick_model(votes, features, item_units(votes, settings), encode)
        table = choose(votes, *model, pool, n, test_share, group, sample)
    if table.is_empty():
        raise UserError("There is nothing to suggest: every text is empty or repeats another.")
    if len(table) < n:
        logger.warning(
            f"There are only {len(table):,} texts to suggest, not {n:,}. The others are held out, "
            "or nearly repeat a text that is labelled or on the list."
        )
    if path:
        refuse_answered(path, sheet_columns)  # again, since ranking may have taken an hour
        _write(table, path, aliases)
    if unlabelled is not None and input_files(Source(settings.path)):
        record_suggested(table, context, str(settings.path))
    return Suggestions(table, path)


def _new_texts(
    given: Any, roles: dict[str, Any], labels: Source, context: Sequence[str], group: str | None
) -> Iterator[pl.DataFrame]:
    """Yield batches of the new texts, with their columns under the names that the labels use.

    A batch has `item`, `text`, the context's columns and any group's. A missing id is empty.

    Args:
        given: The unlabelled texts, as `suggest` got them.
        roles: The user's names for their `text` and `item` columns, where given.
        labels: How the labels were read.
        context: The labels' columns that are read before a text.
        group: The labels' column of groups, if any.
    """
    fields = roles | {"context": Source.of(given).context or list(context)}
    beside = [group] if group else []
    batches = stream_texts(given, like=labels, lines=True, beside=beside, numbered=False, **fields)
    for batch in batches:
        batch = batch.rename(dict(zip(batch.columns[2:], context, strict=False)))
        if group and group not in batch:
            if labels.group:
                raise UserError(
                    f"The unlabelled texts have no column {group!r}, so some could join a group on "
                    "the other side of the split. Add that column, and leave it empty for a text "
                    "that belongs to no group."
                )
            batch = batch.with_columns(pl.lit("").alias(group))  # a named set's, which none is in
        yield from batch.iter_slices()


def _write(table: pl.DataFrame, out: Path, aliases: list[str]) -> None:
    """Write the list as a table or, to a .json file, as Label Studio's tasks.

    A task holds the text under the names in `aliases` too.
    """
    if out.suffix.lower() == ".json":
        table = table.with_columns(table["text"].alias(name) for name in aliases)
        write_json(out, [{"data": row} for row in table.to_dicts()])
    else:
        write_table(table, out)


# The model whose doubts are followed.


def _check_fits(scorer: Scorer, labels: Questions) -> None:
    """Refuse labels whose questions or context are not the model's."""
    tasks = tasks_of(labels)
    if not scorer.tasks.items() <= tasks.items():
        raise UserError(
            f"The model answers {described(scorer.tasks)}, but the labels hold "
            f"{described(tasks)}. Read them with the settings that trained the model, such as "
            "--label, --positive, --grades or --harmless."
        )
    if scorer.context:
        context_columns_for(scorer, list(labels.first.context))


def _still_held_out(labels: Questions, history: seen.History, source: Source) -> Questions:
    """Return the labels with the items that the model held out moved from training to test.

    A warm start does not train on those, so a vote there would be wasted.
    """
    earlier_split = history.split_of(labels.items, labels.first.context)
    split = labels.items["split"]
    units = item_units(labels, source)
    trains = split.to_numpy() == "train"
    held = (
        trains
        & (earlier_split != seen.TRAIN)
        & np.isin(units, units[np.isin(earlier_split, [seen.VAL, seen.TEST])])
    )
    if (held == trains).all():  # they were a test set, and are now to train on
        return labels
    return labels.with_items(labels.items.with_columns(split.set(pl.Series(held), "test")))


def _trained_model(scorer: Scorer, training: Questions) -> tuple[Predict, Answers]:
    """Return a function from a table of texts to the scorer's answers, and its training answers.

    Those have a row for each item of `training` that has votes on the question.
    """
    names = dict(zip(scorer.context, training.first.context, strict=False))

    def predict(texts: pl.DataFrame) -> Answers:
        """Return each question's class probabilities for the texts."""
        return scorer.distributions(texts.select("text", **names))

    answers = predict(training.items)
    return predict, {name: answers[name][training.rows[name]] for name in answers}


def quick_model(
    labels: Questions, features: Features, units: Ints, encode: Callable[[list[Input]], Features]
) -> tuple[Predict, Answers]:
    """Fit a linear head to each question's training votes.

    Args:
        labels: The votes so far, split.
        features: A frozen encoder's features, with a row for each item.
        units: Each item's unit, as a number. A unit lies in one fold.
        encode: Gives the same features for new texts.

    Returns:
        A function from a table of texts to the heads' answers, and the out-of-fold answers for the
        training items that have votes on each question.
    """
    trains = labels.items["split"].to_numpy() == "train"
    training = labels.select_split("train")
    whitening = Whitening(features := features[trains])
    fits = {}
    whitened = whitening(features)
    for name, votes in training.votes.items():
        if len(rows := training.rows[name]):
            shares = votes.class_shares()
            fits[name] = cross_fit(Task.of(votes), whitened[rows], shares, units[trains][rows])

    def predict(texts: pl.DataFrame) -> Answers:
        """Return each question's class probabilities for the texts."""
        encoded = whitening(encode(text_inputs(texts, labels.first.context)))
        return {name: fit.head(encoded) for name, fit in fits.items()}

    return predict, {name: fit.out_of_fold for name, fit in fits.items()}


# The list.


def choose(
    labels: Questions,
    predict: Predict,
    on_training: Answers,
    pool: Pool,
    n: int,
    test_share: float,
    group: str | None = None,
    sample: int | None = None,
) -> pl.DataFrame:
    """Return at most `n` rows of `item`, `kind`, `priority` and the pool's columns, best first.

    Args:
        labels: The votes so far, split.
        predict: Gives the model's answers for new texts.
        on_training: Its answers for the training items that have votes on each question.
        pool: The new texts.
        n: The most rows.
        test_share: The share of the rows that are drawn at random.
        group: The column whose values stay on one side of the split, if any.
        sample: The most new texts to rank.
    """
    items = labels.items
    context = labels.first.context
    items = items.with_columns(item=items.get_column(_GIVEN_ID, default=items["item"]))
    priorities = Priorities(labels.select_split("train"), on_training)
    similar = SimilarityFilter(text_inputs(items, context) if pool.n_texts else [])

    def taken(pages: Iterable[pl.DataFrame], most: int, kind: str) -> pl.DataFrame:
        """Return the first `most` rows that are unlike all known texts, marked as `kind`."""
        rows = pl.DataFrame(schema=pool.schema)
        for page in filter(len, pages):
            if len(rows) == most:
                break
            rows = rows.vstack(page[similar.admit(text_inputs(page, context), most - len(rows))])
        return rows.with_columns(kind=pl.lit(kind))

    # The test items come first, so that what the model picks cannot bar any of them.
    tested = taken(pool.at_random(), round(n * test_share), TEST)
    ranked = pool.best_first(lambda page: priorities.of_new(predict(page)), sample, labels.n_votes)
    if group:
        reserved = set(tested[group]) - {""}
        ranked = (page.remove(page[group].is_in(reserved)) for page in ranked)
    room = n - len(tested)
    new = taken(ranked, room, NEW)
    again = _again(items, context, priorities.of_labelled(on_training))[new.columns]
    picked = new.vstack(again).sort("priority", descending=True, maintain_order=True).head(room)
    if test_share and len(picked) < room:  # all that is left is reserved
        tested = tested.vstack(taken(pool.at_random(reserved_only=True), room - len(picked), TEST))
    table = _with_free_ids(_interleaved(picked, tested), items["item"])
    return table.select("item", "kind", pl.col("priority").round(4), *pool.columns[1:])


def _again(items: pl.DataFrame, context: Sequence[str], priorities: Floats) -> pl.DataFrame:
    """Return the training items that may be labelled again. Held-out items never are.

    Nor is a text that has copies: it has been labelled several times already, and its answers
    could not be told from theirs if a tool dropped the id.

    The rows have the columns of `items`, and `KEY`, `kind` and `priority`. `priorities` has a value
    for each training item.
    """
    keys = text_hashes(items, context).alias(KEY)
    trains = items["split"] == "train"
    rows = items.with_columns(keys).filter(trains)
    rows = rows.with_columns(kind=pl.lit(AGAIN), priority=priorities)
    return rows.filter(has_text(rows), keys.is_unique().filter(trains))


def _interleaved(picked: pl.DataFrame, tested: pl.DataFrame) -> pl.DataFrame:
    """Return one list with the test rows spread evenly, so that a team may stop anywhere.

    Each takes the priority of the row before, so that sorting by it keeps them in place.
    """
    place = ((pl.row_index() + 0.5) / pl.len()).over(pl.col("kind") == TEST)
    table = picked.vstack(tested).sort(place, maintain_order=True)
    return table.with_columns(pl.col("priority").forward_fill().backward_fill().fill_null(0))


def _with_free_ids(table: pl.DataFrame, used: pl.Series) -> pl.DataFrame:
    """Return the list with an unused id for each new text, so its votes join no other item.

    `used` holds the ids of the labelled items.
    """
    item = pl.col("item")
    code = pl.col(KEY).bin.encode("hex")
    is_new = pl.col("kind") != AGAIN
    clashes = is_new & (item != "") & (item.is_in(used.implode()) | item.is_duplicated())
    if len(changed := table.filter(clashes)["item"]):
        logger.warning(
            f"{len(changed):,} new texts have an id that another text has, such as "
            f"{listed(changed[:3])}. A code is added to those ids, to keep the items apart."
        )
    return table.with_columns(
        pl.when(clashes)
        .then(item + "-" + code.str.head(8))
        .when(is_new & (item == ""))
        .then("text-" + code)
        .otherwise(item)
        .alias("item")
    )


class Priorities:
    """How much one more vote on a text would teach a model. New and labelled texts share one scale.

    A vote moves an item's target, and the model learns from the move. So the priority is the
    expected square of that move, on each decision of each question, times the chance of yes:
    mistakes near the top of a ranking cost the most PR AUC. With p the model's probability:

        a new text:          p · p (1 − p)
        one with n votes:    m · (m (1 − m) + (m − s)²) / (n + 1)²

    Here s is the share of yes among the votes, and m the chance that the next vote is yes.

    A new text has a priority of at most 1, which it reaches at p = 2/3. A rare class is worth more:
    each decision is weighed by one over the spread of its votes.

    Args:
        training: The votes on the training items.
        questions: The names of the questions that the model answers.
    """

    def __init__(self, training: Questions, questions: Iterable[str]) -> None:
        self._training = training
        self._weights = {}
        for name in questions:
            counts = self._yes(name, training.votes[name].class_counts()).sum(axis=0)
            rates = counts / max(training.votes[name].n_votes, 1)
            spreads = np.sqrt(rates * (1 - rates))
            self._weights[name] = (spreads > 0) / spreads.clip(0.05) / len(rates)
        if not (total := sum(map(sum, self._weights.values()))):
            raise UserError(
                "All of the training items have the same label, so a model cannot tell which "
                "texts are in doubt. Label some texts of the other kind first."
            )
        self._scale = 27 / 4 / total

    def of_new(self, probabilities: Answers) -> Floats:
        """Return the priority of a first vote on each text, given the model's answers for them."""
        moves = []
        for name, weights in self._weights.items():
            p = self._yes(name, probabilities[name])
            moves.append((p**2 * (1 - p)).clip(0) @ weights)
        return self._scale * np.sum(moves, axis=0)

    def of_labelled(self, probabilities: Answers) -> Floats:
        """Return the priority of another vote on each training item.

        `probabilities` has, for each question, a row for each training item with votes on it.
        """
        total = np.zeros(self._training.n_items)
        for name, weights in self._weights.items():
            votes = self._training.votes[name]
            yes = self._yes(name, votes.class_counts())
            n = votes.votes_per_item()[:, None]
            m = (yes + _MODEL_VOTES * self._yes(name, probabilities[name])) / (n + _MODEL_VOTES)
            moves = m * (m * (1 - m) + (m - yes / n) ** 2).clip(0) / (n + 1) ** 2
            total[self._training.rows[name]] += moves @ weights
        return self._scale * total

    def _yes(self, question: str, by_class: Floats | Ints) -> Floats:
        """Return the counts or probabilities of yes, as [items, decisions].

        `by_class` holds them for each class, as [items, classes].
        """
        decisions = Task.of(self._training.votes[question]).decisions
        return np.column_stack([by_class[:, d.classes].sum(axis=1) for d in decisions])
