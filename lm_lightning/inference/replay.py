"""Decode on a GPU by replaying one CUDA graph for each token.

A graph repeats the same kernels on the same memory. So the attention cache is allocated once at its full length, the
position is a tensor that the graph itself advances, and each module's new state is copied over its old one.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.errors import is_out_of_memory
from lm_lightning.models import Cache, LanguageModel

log = logging.getLogger(__name__)

DEVICES = ("cuda",)
MIN_STEPS = 16  # recording a graph costs about as much as five plain steps
CHECKED_STEPS = 2


class Replay:
    """Continues a cache by one token for each row at a time, up to `length` positions. It leaves the cache unchanged."""

    def __init__(self, model: LanguageModel, cache: Cache, ids: Tensor, length: int) -> None:
        self.model, self.length, self.position = model, length, cache.position
        self.ids = ids.clone()
        # To the model, every step is at the last position, and the rows fall short of it by less and less.
        shortfall = torch.zeros(len(ids), dtype=torch.long) if cache.shortfall is None else cache.shortfall
        self.shortfall = shortfall.to(ids.device) + (length - 1 - cache.position)
        self.states = {
            module: {name: self._preallocated(value) for name, value in state.items()}
            for module, state in cache.states.items()
        }
        # Recording runs the step, so it starts from these copies again afterwards.
        tensors = [self.shortfall, *(_tensor(value) for state in self.states.values() for value in state.values())]
        before = [tensor.clone() for tensor in tensors]
        self.replay = record(self._step)
        torch._foreach_copy_(tensors, before)

    def next_logits(self, ids: Tensor) -> Tensor:
        """Map (batch, 1) ids to (batch, vocab) logits."""
        self.ids.copy_(ids)
        self.position += 1
        return self.replay().clone()

    def _preallocated(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        buffer, end = value  # keys or values, and how many of them are filled
        return F.pad(buffer[:, :end], (0, 0, 0, 0, 0, self.length - end)), self.length - 1

    def _step(self) -> Tensor:
        cache = Cache()
        cache.position, cache.shortfall = self.length - 1, self.shortfall
        cache.states.update({module: dict(state) for module, state in self.states.items()})
        logits = self.model.logits(self.model.features(self.ids, cache).hidden)[:, 0]
        for module, state in self.states.items():
            for name, value in state.items():
                old, new = _tensor(value), _tensor(cache[module][name])
                if new.shape != old.shape:
                    raise ValueError(f"the cache's {name} grows")
                if new is not old:
                    old.copy_(new)
        self.shortfall -= 1
        return logits


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record `step` as a CUDA graph. The function that is returned replays it, and always returns the same tensor."""
    # Autocast's cache of 16-bit weights would be freed while the graph still reads it.
    autocast = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with autocast:
        with torch.cuda.stream(side):  # libraries set themselves up in a first call, which a graph cannot hold
            step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a loader's thread may be pinning memory
            logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]
