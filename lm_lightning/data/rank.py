"""How windows become one rank's batch of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray

from lm_lightning.batch import Batch

Arrays = dict[str, NDArray]
"""The fields of a `Batch` as NumPy arrays, either for a whole batch or, without the first axis, for one window."""


def stack(windows: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([window[name] for window in windows]) for name in windows[0]}


@dataclass(frozen=True)
class Rank:
    """This process's index among the data-parallel ranks, and its device."""

    index: int = 0
    count: int = 1
    on_gpu: bool = False
    gpu_index: int = -1

    @classmethod
    def of(cls, trainer: Trainer | None) -> Self:
        if trainer is None:
            return cls()
        device = trainer.strategy.root_device
        return cls(trainer.global_rank, trainer.world_size, device.type == "cuda", device.index or 0)

    def rows(self, size: int) -> slice:
        """This rank's rows of a global batch, in which each rank has `size` windows."""
        return slice(self.index * size, (self.index + 1) * size)

    def batch(self, arrays: Arrays) -> Batch:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.on_gpu:
            with torch.cuda.device(self.gpu_index):  # a new thread would open a context on GPU 0
                tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return Batch(**tensors)  # type: ignore[typeddict-item]
