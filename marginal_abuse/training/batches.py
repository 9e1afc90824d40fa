"""Cut a split into batches of texts of like length, and deal them out to the ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, DistributedSampler

from marginal_abuse.data.annotations import Ints
from marginal_abuse.encoding.tokenizer import Tokens
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec
from marginal_abuse.training.splits import Split

Features = NDArray[np.float32]

# This many steps' items are sorted by length together, which leaves little padding and still mixes
# the batches each epoch.
_POOL = 50


@dataclass
class Batches(Dataset[Batch]):
    """A tokenised split. `batches[rows]` is a `Batch`; no rows give one filler of no weight.

    Attributes:
        split: The items, with their votes and targets.
        tokens: A row for each item.
        spec: That of the model to feed.
        batch_size: What a batch's loss is divided by.
        multiple: A batch's length is padded to a multiple of this.
        features: A frozen encoder's, if they were cached. They take the place of the tokens.
    """

    split: Split
    tokens: Tokens
    spec: TrainingSpec
    batch_size: float
    multiple: int = 1
    features: Features | None = None

    def __post_init__(self) -> None:
        self._answers = [_Answers(self.split, *named) for named in self.spec.crowds.items()]

    def __getitem__(self, rows: Ints) -> Batch:
        rows, spec = rows if len(rows) else np.array([-1]), self.spec
        inputs, features = [np.zeros((len(rows), 0), dtype=np.int64)] * 2, None
        if self.features is None:  # a filler has the first item's text
            pad_id = spec.tokenizer.pad_id
            inputs = self.tokens.inputs(rows.clip(0), pad_id, self.multiple, spec.max_length)
        else:
            features = torch.from_numpy(self.features[rows])
        ids, mask, *types = map(torch.from_numpy, inputs)
        first, *others = (
            Batch(ids, mask, **answers.of(rows, self.batch_size)) for answers in self._answers
        )
        return first._replace(
            token_type_ids=types[0] if types else None, features=features, others=tuple(others)
        )


class _Answers:
    """One question's votes and targets for all of a split's items, and for a filler after them."""

    def __init__(self, split: Split, name: str, crowd: Crowd) -> None:
        task, n_rows = crowd.task, len(split.items) + 1
        counts, majority, self._answered = np.zeros((3, n_rows), dtype=np.int64)
        shares, targets = np.zeros((2, n_rows, len(task.classes)))
        self._heads, self._labels = np.zeros((2, 0), dtype=np.int64)
        if split.questions:
            votes, rows = split.questions.votes[name], split.questions.rows[name]
            counts[rows], majority[rows] = votes.votes_per_item(), votes.majority()
            shares[rows], targets[rows, majority[rows]] = votes.class_shares(), 1
            self._heads = votes.rater_positions(crowd.raters)[votes.rater_index]
            self._labels = votes.label_index.astype(np.int64)
            if split.distilled:  # a teacher answers for every item
                rows = np.arange(n_rows - 1)
            self._answered[rows] = 1
        self._columns = {
            "target": task.compact(targets),
            "majority": majority,
            "share": task.compact(shares),
        }
        if split.targets:
            self._columns["target"][rows] = split.targets[name]
        self._counts, self._ends = counts, counts.cumsum()
        self._mean_votes = max(counts.sum() / max(np.count_nonzero(counts), 1), 1)

    def of(self, rows: Ints, batch_size: float) -> dict[str, Any]:
        """Return the fields of a `Batch` that do not come from the texts."""
        counts = self._counts[rows]
        vote_item = np.arange(len(rows)).repeat(counts)
        votes = np.arange(len(vote_item)) + (self._ends[rows] - counts.cumsum())[vote_item]
        floats = {name: column[rows] for name, column in self._columns.items()}
        floats["item_weight"] = self._answered[rows] / batch_size
        floats["vote_label"] = self._labels[votes]
        return {
            **{name: torch.from_numpy(values).float() for name, values in floats.items()},
            "row": torch.from_numpy(rows),
            "vote_item": torch.from_numpy(vote_item),
            "vote_rater": torch.from_numpy(self._heads[votes]),
            "vote_weight": float(1 / (batch_size * self._mean_votes)),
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
    """Return the rows of one rank's batches in an epoch. Every rank has as many batches.

    The items of an optimiser step depend only on the seed, the epoch and the global batch size,
    not on how ranks and accumulation divide them. A rank's part of the last step may be empty.
    """
    random, step_size = np.random.default_rng([seed, epoch]), batch_size * world_size * accumulation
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
    """Return one rank's batches of these rows. The batches are the same for any number of ranks."""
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
    """Return the rows in runs of this size. The last may be shorter."""
    return np.split(rows, range(size, len(rows), size))
