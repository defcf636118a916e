"""What a model remembers between calls while it decodes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn


class Cache:
    """A dict for each module that wants one, and the number of tokens seen before the present call."""

    def __init__(self) -> None:
        self.position = 0
        self._slots: dict[nn.Module, dict[str, Any]] = defaultdict(dict)

    def __getitem__(self, module: nn.Module) -> dict[str, Any]:
        return self._slots[module]

    def with_past(self, module: nn.Module, x: Tensor, steps: int) -> Tensor:
        """x, which is (batch, time, ...), after the module's last `steps` inputs; zeros stand in before the start."""
        past = self[module].get("past")
        joined = torch.cat([x.new_zeros(len(x), steps, *x.shape[2:]) if past is None else past, x], 1)
        self[module]["past"] = joined[:, x.shape[1] :]
        return joined
