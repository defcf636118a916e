"""Decisions that all ranks must take together."""

import os
import threading
import time
from collections.abc import Callable

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from lm_lightning.errors import UserError


class Ranks:
    """Talks over a CPU channel of its own, so that agreeing never waits for a GPU."""

    def __init__(self, trainer: L.Trainer) -> None:
        self.first = trainer.is_global_zero
        self.group = dist.new_group(backend="gloo") if trainer.world_size > 1 else None

    def largest(self, *values: float) -> list[float]:
        if self.group is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def on_first(self, action: Callable[[], object]) -> None:
        """Run on rank 0. If it fails, every rank stops, and none is left waiting."""
        error = None
        if self.first:
            try:
                action()
            except (UserError, OSError) as caught:
                error = caught
        if self.largest(error is not None)[0]:
            raise error or Followed


class Followed(Exception):
    """Another rank has failed, and says why."""


def started_by_rank_zero(trainer: L.Trainer) -> bool:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0


def end_with_parent() -> None:
    """Lightning's rank 0 ends its children when one of them dies, but nothing ends them when it is killed itself."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
