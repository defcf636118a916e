"""Decisions that all ranks must take together."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy

from lm_lightning.errors import UserError, explained

_groups: WeakKeyDictionary = WeakKeyDictionary()  # the Gloo group of each trainer


class SharedError(UserError):
    """An error at which every rank stops, so that none is left waiting for another."""


class Followed(SystemExit):
    """Another rank has failed, and prints the reason."""

    def __init__(self) -> None:
        super().__init__(1)


def largest(trainer: L.Trainer, *values: float) -> list[float]:
    """For each value, the largest that any rank has."""
    return _reduce(trainer, values, dist.ReduceOp.MAX)


def summed(trainer: L.Trainer, *values: float) -> list[float]:
    """For each value, its sum over the ranks."""
    return _reduce(trainer, values, dist.ReduceOp.SUM)


def _reduce(trainer: L.Trainer, values: tuple[float, ...], operation: dist.ReduceOp.RedOpType) -> list[float]:
    """The ranks talk over Gloo, so that they never wait for a GPU."""
    if trainer.world_size == 1:
        return list(values)
    if trainer not in _groups:
        problem = "the ranks cannot reach each other over Gloo; set GLOO_SOCKET_IFNAME to their interface, such as eth0"
        with explained(problem, RuntimeError):
            _groups[trainer] = dist.new_group(backend="gloo")
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, operation, _groups[trainer])
    return tensor.tolist()


@contextmanager
def failing_together(trainer: L.Trainer) -> Iterator[None]:
    """If the block fails on one rank, as a write to a full disk does, stop every rank."""
    try:
        yield
    except (UserError, OSError) as error:
        largest(trainer, True)
        raise SharedError(str(error)) from error
    if largest(trainer, False)[0]:
        raise Followed


def started_by_rank_zero(trainer: L.Trainer) -> bool:
    """Whether Lightning started this process, and not torchrun or SLURM."""
    strategy = trainer.strategy
    environment = strategy.cluster_environment if isinstance(strategy, ParallelStrategy) else None
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0


def end_with_parent() -> None:
    """Exit when the parent process dies. Nothing else ends the ranks that a killed rank 0 has started."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
