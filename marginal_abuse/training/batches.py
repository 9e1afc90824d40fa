"""Cut a split into batches of texts of like length, and deal them out to the ranks.

Both samplers subclass `DistributedSampler`, so that Lightning does not shard them again.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from marginal_abuse.encoding.tokenizer import Tokens
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec
from marginal_abuse.training.splits import Split

Rows = NDArray[np.int64]

# This many steps' items are sorted by length together, which leaves little padding and still mixes
# the batches each epoch.
_POOL = 50


class Batches(torch.utils.data.Dataset[Batch]):
    """A tokenised split. `batches[rows]` is a `Batch`; no rows give one filler of no weight."""

    def __init__(
        self,
        split: Split,
        tokens: Tokens,
        spec: TrainingSpec,
        batch_size: int,
        multiple: int = 1,
        features: NDArray[np.float32] | None = None,
    ) -> None:
        """Lengths are padded to a `multiple`. With `features`, no encoder needs the tokens."""
        self.tokens, self.spec, self.multiple, self.features = tokens, spec, multiple, features
        self.batch_size: float = batch_size
        self._n_items = len(split.items)
        self._answers = [_Answers(split, name, crowd) for name, crowd in spec.crowds.items()]

    def __len__(self) -> int:
        return self._n_items

    def whole(self, n_parts: int, device: torch.device) -> list[Batch]:
        """Return all the items, in a few batches whose losses average to the whole split's."""
        large = copy(self)
        large.batch_size = len(self) / n_parts
        return [large[rows].on(device) for rows in np.array_split(np.arange(len(self)), n_parts)]

    def __getitem__(self, rows: Rows) -> Batch:
        shown = rows if len(rows) else np.zeros(1, dtype=np.int64)
        ids = mask = np.zeros((len(shown), 0), dtype=np.int64)
        segments = features = None
        if self.features is None:
            pad_id, most = self.spec.tokenizer.pad_id, self.spec.max_length
            ids, mask, *types = self.tokens.inputs(shown, pad_id, self.multiple, most)
            segments = types[0] if types else None
        else:
            features = torch.from_numpy(self.features[shown])
        row = torch.from_numpy(rows if len(rows) else shown - 1)
        unread = torch.zeros((len(shown), 0), dtype=torch.long)
        first, *others = (
            Batch(unread, unread, row, **answers.of(rows, shown, self.batch_size))
            for answers in self._answers
        )
        return first._replace(
            input_ids=torch.from_numpy(ids),
            attention_mask=torch.from_numpy(mask),
            token_type_ids=None if segments is None else torch.from_numpy(segments),
            features=features,
            others=tuple(others),
        )


class _Answers:
    """One question's votes and targets, laid out over all the split's items."""

    def __init__(self, split: Split, name: str, crowd: Crowd) -> None:
        task, n_items = crowd.task, len(split.items)
        self.counts, self.majority = np.zeros((2, n_items), dtype=np.int64)
        self.heads = self.labels = np.zeros(0, dtype=np.int64)
        shares = np.zeros((n_items, len(task.classes)))
        if split.questions is not None:
            votes, places = split.questions.votes[name], split.questions.rows[name]
            self.counts[places], self.majority[places] = votes.votes_per_item(), votes.majority()
            shares[places] = votes.class_shares()
            self.heads = votes.rater_positions(crowd.raters)[votes.rater_index]
            self.labels = votes.label_index.astype(np.int64)
        self.share = task.compact(shares)
        self.targets = task.compact(np.eye(len(task.classes))[self.majority])
        self.answered = (self.counts > 0) | split.distilled
        if split.targets is not None:
            self.targets[slice(None) if split.distilled else places] = split.targets[name]
        self.starts = np.cumsum(self.counts) - self.counts
        self.mean_votes = max(self.counts.sum() / max(np.count_nonzero(self.counts), 1), 1)

    def of(self, rows: Rows, shown: Rows, batch_size: float) -> dict[str, Any]:
        """Return a `Batch`'s labels for some rows. `shown` is those rows, or else the filler."""
        counts = self.counts[rows]
        vote_item = np.repeat(np.arange(len(rows)), counts)
        shifts = self.starts[rows] - (np.cumsum(counts) - counts)
        votes = np.arange(len(vote_item)) + shifts[vote_item]
        answered = self.answered[shown] & (len(rows) > 0)
        return {
            "target": _floats(self.targets[shown]),
            "majority": _floats(self.majority[shown]),
            "share": _floats(self.share[shown]),
            "item_weight": _floats(answered / batch_size),
            "vote_item": torch.from_numpy(vote_item),
            "vote_rater": torch.from_numpy(self.heads[votes]),
            "vote_label": _floats(self.labels[votes]),
            "vote_weight": float(1 / (batch_size * self.mean_votes)),
        }


class TrainingSampler(DistributedSampler[Any]):
    """Each item once an epoch, and the same number of batches for every rank.

    The items of an optimiser step depend only on the seed, the epoch and the global batch size,
    not on how ranks and accumulation divide them. A rank's part of the last step may be empty.

    Args:
        position: Gives the epoch, and how many of its batches this rank has already trained on.
    """

    def __init__(
        self,
        lengths: NDArray[np.int64],
        batch_size: int,
        position: Callable[[], tuple[int, int]],
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        accumulation: int = 1,
    ) -> None:
        self.lengths, self.position, self.seed = lengths, position, seed
        self.rank, self.num_replicas, self.accumulation = rank, world_size, accumulation
        self.step_size = batch_size * world_size * accumulation

    def __len__(self) -> int:
        return math.ceil(len(self.lengths) / self.step_size) * self.accumulation

    def __iter__(self) -> Iterator[Rows]:
        epoch, done = self.position()
        batches = [
            batch
            for step in self._steps(epoch)
            for batch in np.array_split(step[self.rank :: self.num_replicas], self.accumulation)
        ]
        yield from batches[done:]

    def _steps(self, epoch: int) -> list[Rows]:
        """Return the items of each optimiser step of an epoch, over all ranks."""
        random = np.random.default_rng([self.seed, epoch])
        steps = [
            step
            for pool in _cut(random.permutation(len(self.lengths)), self.step_size * _POOL)
            for step in _cut(pool[np.argsort(self.lengths[pool], kind="stable")], self.step_size)
        ]
        return [steps[position] for position in random.permutation(len(steps))]


class EvaluationSampler(DistributedSampler[Any]):
    """Each item once, in the same batches whatever the number of ranks."""

    def __init__(
        self, lengths: NDArray[np.int64], rows: Rows, batch_size: int, rank: int, world_size: int
    ) -> None:
        batches = _cut(rows[np.argsort(-lengths[rows], kind="stable")], batch_size)
        # So that a limit on batches takes a fair sample, and not the longest texts.
        order = np.random.default_rng(0).permutation(len(batches))
        batches = [batches[position] for position in order]
        batches += [rows[:0]] * (-len(batches) % world_size)
        self.batches = batches[rank::world_size]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Rows]:
        return iter(self.batches)


def _cut(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _floats(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32))
