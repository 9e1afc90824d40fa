"""Keep ranks in agreement, so that one rank's stop or failure never leaves the others waiting."""

import atexit
import weakref
from collections.abc import Callable

import torch
from lightning import Trainer
from torch import distributed

from marginal_abuse.errors import UserError


def count_ranks(trainer: Trainer) -> int:
    """Under Lightning's launcher, `world_size` is final only once the ranks have started."""
    return max(trainer.world_size, trainer.num_devices * trainer.num_nodes)


def on_first_rank(trainer: Trainer, action: Callable[[], object]) -> None:
    """Run on rank 0, and raise its `UserError` on every rank."""
    message = None
    if trainer.is_global_zero:
        try:
            action()
        except UserError as error:
            message = str(error)
    if message := trainer.strategy.broadcast(message):
        raise UserError(message)


def stop_polling_for_sigterm(trainer: Trainer) -> None:
    """Lightning asks rank 0 for SIGTERM before each step, which makes the host wait for the GPU.

    No public hook turns that off. This is the only private name of Lightning's that we replace,
    and a test fails if Lightning stops using it.
    """
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def leave_groups_at_exit() -> None:
    """End gloo's threads before Python shuts down. Lightning sees to that only with NCCL.

    A thread that is still letting go of its last message by then aborts the process, and a
    finished job is reported as failed. A group's threads end when nothing refers to it any more,
    so never keep a reference to one.
    """
    atexit.unregister(_leave_groups)  # once is enough, however many trainers there are
    atexit.register(_leave_groups)


def _leave_groups() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


class Agreement:
    """Shares small numbers between ranks on the CPU, so that no GPU has to be waited for."""

    def __init__(self, trainer: Trainer) -> None:
        self._group = None
        if trainer.world_size > 1:  # torch keeps the group until `leave_groups_at_exit`
            self._group = weakref.ref(distributed.new_group(backend="gloo"))

    def highest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks."""
        if self._group is None:
            return list(numbers)
        shared = torch.tensor(numbers)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._group())
        return shared.tolist()
