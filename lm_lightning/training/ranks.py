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

from lm_lightning.errors import UserError

_groups: WeakKeyDictionary = WeakKeyDictionary()  # the Gloo group of each trainer


class SharedError(UserError):
    """An error at which every rank stops, so that none is left waiting for another."""


class Followed(SystemExit):
    """Another rank has failed, and prints the reason."""

    def __init__(self) -> None:
        super().__init__(1)


class Ranks:
    """Communicates over a Gloo group on the CPU, so that agreeing never waits for a GPU."""

    def __init__(self, trainer: L.Trainer) -> None:
        if trainer.world_size > 1 and trainer not in _groups:
            try:
                _groups[trainer] = dist.new_group(backend="gloo")
            except RuntimeError as error:
                raise UserError(
                    f"the ranks cannot reach each other over Gloo ({str(error)[:150]}): set GLOO_SOCKET_IFNAME to the "
                    "network interface that joins the nodes, such as eth0"
                ) from error
        self.group = _groups.get(trainer)

    def largest(self, *values: float) -> list[float]:
        """For each value, the largest that any rank has."""
        if self.group is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails on one rank, as a write to a full disk does, stop every rank."""
        try:
            yield
        except (UserError, OSError) as error:
            self.largest(True)
            raise SharedError(str(error)) from error
        if self.largest(False)[0]:
            raise Followed


def started_by_rank_zero(trainer: L.Trainer) -> bool:
    """Whether Lightning started this process, and not torchrun or SLURM."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0


def end_with_parent() -> None:
    """Exit when the parent process dies. Nothing else ends the ranks that a killed rank 0 has started."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
