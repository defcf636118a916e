"""Decode on a GPU by replaying one CUDA graph for each token.

A graph repeats the same kernels on the same memory. So the attention cache is allocated once at its full length, the
position is a tensor that the graph itself advances, and each module's new state is copied over its old one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.models import Cache, LanguageModel

DEVICES = ("cuda",)
MIN_STEPS = 16  # recording a graph costs about as much as five plain steps
CHECKED_STEPS = 2


def is_worthwhile(model: LanguageModel, steps: int) -> bool:
    """Whether to record a graph for so many tokens. A sharded model gathers weights in each step, so it has none."""
    return model.device.type in DEVICES and steps >= MIN_STEPS and not model.is_sharded


class Replay:
    """Takes over a cache, and continues each row by one token at a time, up to `length` positions.

    The first tokens are also decoded the plain way. If the two differ, `next_logits` raises a ValueError.
    """

    def __init__(self, model: LanguageModel, cache: Cache, ids: Tensor, length: int) -> None:
        self.model, self.length = model, length
        self.plain: Cache | None = cache
        self.checked_until = cache.position + CHECKED_STEPS
        self.ids = ids.clone()
        # A graph needs fixed shapes, so `cache.position` stays at the last slot.
        # The true position is `position - shortfall`, and each step lowers the shortfall by one.
        self.shortfall = torch.full([len(ids)], length - 1 - cache.position, device=ids.device)
        self.states = {
            module: {name: self._preallocated(value) for name, value in state.items()}
            for module, state in cache.states.items()
        }
        # Recording runs the step, which changes these tensors. So they are restored afterwards.
        tensors = [self.shortfall, *(_tensor(value) for state in self.states.values() for value in state.values())]
        before = [tensor.clone() for tensor in tensors]
        self.replay = record(self._step)
        torch._foreach_copy_(tensors, before)

    def next_logits(self, ids: Tensor) -> Tensor:
        """Map (batch, 1) ids to (batch, vocab) logits."""
        self.ids.copy_(ids)
        logits = self.replay().clone()
        if self.plain:
            expected = self.model.logits(self.model.features(ids, self.plain).hidden)[:, 0].float()
            rounding = 1e-2 if logits.dtype == torch.float32 else 0.1  # TF32, or 16 bits
            if (logits - expected).norm() > rounding * (expected - expected.mean(-1, keepdim=True)).norm():
                raise ValueError("its logits differ from the plain ones. Does the model use `token_positions`?")
            self.plain = self.plain if self.plain.position < self.checked_until else None
        return logits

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
