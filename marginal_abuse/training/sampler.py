"""Batches of texts of like length, dealt out to the ranks.

Both samplers subclass `DistributedSampler` so that Lightning does not shard them again.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

Rows = NDArray[np.int64]

# This many steps' items are sorted by length together, which leaves little padding and still mixes
# the batches each epoch.
_POOL = 50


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
