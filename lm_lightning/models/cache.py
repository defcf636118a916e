"""The decoding cache: what a model remembers between calls while it generates."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lm_lightning.errors import require


class Cache:
    """A dict of state for each module, `cache[module]`, and the position of each row.

    Attributes:
        position: The number of tokens before the current call, in the longest row.
        states: Each module's dict.
        shortfall: (batch,) how many fewer tokens each row has. None unless the cache comes from `join`.
    """

    def __init__(self) -> None:
        self.position = 0
        self.shortfall: Tensor | None = None
        self.states: dict[nn.Module, dict[str, Any]] = defaultdict(dict)

    def __getitem__(self, module: nn.Module) -> dict[str, Any]:
        return self.states[module]

    def with_past(self, module: nn.Module, x: Tensor, steps: int) -> Tensor:
        """Prepend the module's last `steps` inputs to x, which is (batch, time, ...). Inputs before the start are 0."""
        past = self[module].get("past")
        if past is None:
            past = x.new_zeros(len(x), steps, *x.shape[2:])
        joined = torch.cat([past, x], 1)
        self[module]["past"] = joined[:, x.shape[1] :]
        return joined

    @classmethod
    def join(cls, caches: Sequence["Cache"]) -> Self:
        """Batch the caches of single prompts of any lengths. The model must use `token_positions`, not `position`."""
        require(all(cache.position for cache in caches), "run the model on each cache's prompt before joining them")
        joined = cls()
        joined.position = max(cache.position for cache in caches)
        joined.shortfall = torch.tensor([joined.position - cache.position for cache in caches])
        for module, state in caches[0].states.items():
            joined[module].update({name: _join([cache[module][name] for cache in caches]) for name in state})
        return joined


def _join(values: Sequence[Any]) -> Any:
    """Batch one entry of several caches. Tensors are padded along time, and an integer is a length."""
    if isinstance(values[0], tuple):
        return tuple(_join(parts) for parts in zip(*values, strict=True))
    if isinstance(values[0], int):
        return max(values)
    single_rows = all(isinstance(value, Tensor) and len(value) == 1 for value in values)
    require(single_rows, "caches can be joined only if they hold tensors with a batch size of 1")
    return pad_sequence([value[0] for value in values], batch_first=True)


def token_positions(x: Tensor, cache: Cache | None, documents: Tensor | None = None) -> Tensor:
    """The position of each token of x, which is (batch, time, ...): (batch, time), or (1, time) if all rows agree.

    In a packed window, positions start from 0 wherever `documents` changes.
    """
    start = cache.position if cache else 0
    positions = torch.arange(start, start + x.shape[1], device=x.device)[None]
    if documents is not None:
        return positions - torch.where(documents != documents.roll(1, 1), positions, 0).cummax(1).values
    if cache is None or cache.shortfall is None:
        return positions
    return positions - cache.shortfall.to(x.device)[:, None]
