"""Cut a split into batches of texts of like length, and deal them out to the ranks.

A rank is one of the processes that train or score together, and `world_size` is their number. A row
is an item's position in its split. A filler is a dummy item, with row -1, for a rank that has run
out of items.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from torch.utils.data import Dataset, DistributedSampler, default_convert

from marginal_abuse.data import Annotations, Questions
from marginal_abuse.data.annotations import Floats, Input, Ints, text_inputs
from marginal_abuse.encoding.tokenizer import Features, Tokens
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec

# This many steps' items are sorted by length together, which leaves little padding and still mixes
# the batches each epoch.
_POOL = 50


@dataclass(frozen=True, eq=False)
class Split:
    """The items that a model trains on or scores.

    Attributes:
        items: One row an item, with its id in `item`, its `text` and any further columns.
        context: The columns that are read before the text.
        questions: The votes, unless the items are unlabelled.
        targets: In training, each question's targets by its name: [items] of P(yes), or
            [items, classes] for classes and grades.
        distilled: Whether the targets are another model's scores. They then cover all the items, of
            which the unlabelled ones come last. Otherwise they cover those with votes on the
            question.
    """

    items: pl.DataFrame
    context: tuple[str, ...] = ()
    questions: Questions | None = None
    targets: dict[str, Floats] | None = None
    distilled: bool = False

    @classmethod
    def of(cls, votes: Questions | Annotations, targets: dict[str, Any] | None = None) -> Self:
        """Return a `Split` of all the items that these votes are on."""
        questions = Questions.of(votes)
        return cls(questions.items, questions.first.context, questions, targets)

    def inputs(self) -> list[Input]:
        """Return (text,) for each item, or (text, joined context) if there is context."""
        return text_inputs(self.items, self.context)


@dataclass
class Batches(Dataset[Batch]):
    """A tokenised split. `batches[rows]` is a `Batch`; no rows give one filler of no weight.

    Attributes:
        split: The items, with their votes and targets.
        tokens: The token ids of each item's windows.
        spec: The questions, raters and tokenizer of the model to feed.
        batch_size: What a batch's loss is divided by.
        multiple: A batch's length is padded to a multiple of this.
        features: A frozen encoder's vectors [windows, width], if they were cached. They take the
            place of the tokens.
        max_length: Padding stops at this length.
    """

    split: Split
    tokens: Tokens
    spec: TrainingSpec
    batch_size: float
    multiple: int = 1
    features: Features | None = None
    max_length: int = sys.maxsize

    def __post_init__(self) -> None:
        crowds = self.spec.crowds.items()
        self._answers = [_Answers(self.split, *named, self.batch_size) for named in crowds]

    @property
    def lengths(self) -> Ints:
        """The number of tokens in each item's first window, which is its longest."""
        return self.tokens.lengths[self.tokens.bounds[:-1]]

    def __getitem__(self, rows: Ints) -> Batch:
        rows = rows if len(rows) else np.array([-1])
        windows, owners = self.tokens.rows_of(rows.clip(0))  # a filler has the first item's text
        inputs: list[Any] = [np.zeros((len(windows), 0), dtype=np.int64)] * 2
        features: Any = None
        if self.features is None:
            pad_id = self.spec.tokenizer.pad_id
            inputs = self.tokens.inputs(windows, pad_id, self.multiple, self.max_length)
        else:
            features = self.features[windows]
        ids, mask, *types = inputs
        shared: dict[str, Any] = {
            "window_item": owners,
            "window_row": windows,
            "window_kind": self.tokens.kinds[windows],
        }
        first, *others = (Batch(ids, mask, **each.of(rows) | shared) for each in self._answers)
        batch = first._replace(
            token_type_ids=types[0] if types else None, features=features, others=others
        )
        return default_convert(batch)  # which makes a tensor of each array


class _Answers:
    """One question's votes and targets for all of a split's items, and for a filler after them."""

    def __init__(self, split: Split, name: str, crowd: Crowd, batch_size: float) -> None:
        """Lay out the question called `name`. `crowd` has its raters, in the heads' order."""
        task = crowd.task
        n_items = len(split.items)
        counts, majority = np.zeros((2, n_items + 1), dtype=int)
        shares = np.zeros((n_items + 1, len(task.classes)))
        self._heads, self._labels = np.zeros((2, 0), dtype=int)
        if split.questions:
            votes = split.questions.votes[name]
            rows = split.questions.rows[name]
            counts[rows] = votes.votes_per_item()
            majority[rows] = votes.majority()
            shares[rows] = votes.class_shares()
            self._labels = votes.label_index
            self._heads = votes.rater_positions(crowd.raters)[votes.rater_index]
        answered = np.arange(n_items + 1) < n_items if split.distilled else counts > 0
        targets = task.compact(np.eye(len(task.classes))[majority])
        if split.targets:
            targets[answered] = split.targets[name]
        self._columns = {
            "target": targets,
            "majority": majority,
            "share": task.compact(shares),
            "item_weight": answered / batch_size,
        }
        self._counts = counts
        self._ends = counts.cumsum()
        self._vote_weight = (
            float(1 / (batch_size * counts[counts > 0].mean())) if counts.any() else 0.0
        )

    def of(self, rows: Ints) -> dict[str, Any]:
        """Return the fields of `Batch` for these rows that do not come from the texts, in NumPy.

        `row`, `target`, `majority`, `share` and `item_weight` have an entry for each item.
        `vote_item`, `vote_rater` and `vote_label` have one for each vote. `vote_weight` is a
        number.
        """
        counts = self._counts[rows]
        vote_item = np.arange(len(rows)).repeat(counts)
        votes = np.arange(len(vote_item)) + (self._ends[rows] - counts.cumsum())[vote_item]
        return {
            **{name: cells[rows].astype(np.float32) for name, cells in self._columns.items()},
            "row": rows,
            "vote_item": vote_item,
            "vote_rater": self._heads[votes],
            "vote_label": self._labels[votes].astype(np.float32),
            "vote_weight": self._vote_weight,
        }


def training_batches(
    lengths: Ints,
    batch_size: int,
    seed: int,
    rank: int,
    world_size: int,
    accumulation: int,
    epoch: int,
) -> list[Ints]:
    """Return one rank's batches in an epoch, each an array of rows. Every rank gets as many.

    The items of an optimiser step depend only on the seed, the epoch and the global batch size,
    not on how ranks and accumulation divide them. A rank's part of the last step may be empty.

    Args:
        lengths: The number of tokens in each item of the split.
        batch_size: The most items in a batch.
        seed: The run's seed.
        rank: This process's number, from 0.
        world_size: The number of processes.
        accumulation: How many batches a rank adds up for one optimiser step.
        epoch: The epoch's number, from 0.
    """
    random = np.random.default_rng([seed, epoch])
    step_size = batch_size * world_size * accumulation
    steps = [
        step
        for pool in _cut(random.permutation(len(lengths)), step_size * _POOL)
        for step in _cut(pool[lengths[pool].argsort(kind="stable")], step_size)
    ]
    random.shuffle(steps)
    return [part for step in steps for part in np.array_split(step[rank::world_size], accumulation)]


def scoring_batches(
    lengths: Ints, rows: Ints, batch_size: int, rank: int, world_size: int
) -> list[Ints]:
    """Return one rank's share of `rows`, as an array of rows for each batch.

    `lengths` is the number of tokens in each item of the split. The batches are the same for any
    number of ranks. Empty ones are added so that every rank has as many.
    """
    batches = _cut(rows[np.argsort(-lengths[rows], kind="stable")], batch_size)
    # So that a limit on batches takes a fair sample, and not the longest texts.
    np.random.default_rng(0).shuffle(batches)
    batches += [rows[:0]] * (-len(batches) % world_size)
    return batches[rank::world_size]


@dataclass
class RankSampler(DistributedSampler[Any]):
    """One rank's batches. It is a `DistributedSampler`, so that Lightning does not shard it again.

    Attributes:
        length: The batches in a whole epoch, even of one that is resumed in the middle.
        remaining: Returns those that are still to come.
    """

    length: int
    remaining: Callable[[], list[Ints]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Ints]:
        yield from self.remaining()


def _cut(rows: Ints, size: int) -> list[Ints]:
    """Return the rows cut into consecutive arrays of this size. The last may be shorter."""
    return np.split(rows, range(size, len(rows), size))
