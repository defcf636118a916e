"""A model's `compile` and `activation_checkpointing` options: whether a step is compiled, and which parts of it.

A compiled step has up to four graphs. One runs for each micro-batch, from the embedding to the metric sums, and is
the one that CUDA graphs replay. The others run once a step: clipping, the running totals, and Muon.
"""

import importlib.util
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint

from lm_lightning.batch import Batch
from lm_lightning.errors import require
from lm_lightning.ops import frozen
from lm_lightning.ops.modes import has_bfloat16
from lm_lightning.step.accounting import Costs

log = logging.getLogger(__name__)

MODES = {  # the modes of `torch.compile`, as: whether it replays CUDA graphs, and whether it tunes its matmuls
    "default": (False, False),
    "reduce-overhead": (True, False),
    "max-autotune": (True, True),
    "max-autotune-no-cudagraphs": (False, True),
}
GPUS = ("cuda",)  # the devices that have CUDA graphs, and on which `auto` compiles


class Acceleration:
    """Applies the options. The first training step decides whether to compile, because it knows the run's size.

    Attributes:
        choice: What `auto` has chosen on a GPU, or None. Checkpoints store it, so that a run chooses only once.
        budget_seconds: The run's length, if it is given in time.
    """

    def __init__(self, compile: bool | str, recompute: bool) -> None:
        require(compile in ("auto", True, False, *MODES), f"compile is auto, true, false or one of {', '.join(MODES)}")
        self.compile, self.recompute = compile, recompute
        self.choice: bool | None = None
        self.budget_seconds: float | None = None
        self._has_decided = False
        self._loss: Any = None
        self._updates: dict[Callable[..., Any], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as weight averaging makes, starts with nothing compiled."""
        return vars(self) | {"_has_decided": False, "_loss": None, "_updates": {}}

    @property
    def is_compiled(self) -> bool:
        return bool(self._loss and self._loss.fast)

    @property
    def seconds(self) -> float:
        """The time that this `fit` has spent on compiling."""
        return sum(part.seconds for part in (self._loss, *self._updates.values()) if part)

    def apply(self, blocks: Iterable[nn.Module], costs: Costs) -> None:
        """Change the blocks in place, so that their parameters keep their names."""
        self.release()
        self.choice, self._blocks, self._costs = None, list(blocks), costs
        if self.recompute:
            for block in self._blocks:
                block.forward = partial(_recomputed, block)

    def release(self) -> None:
        """Drop the compiled code, and with it the memory that CUDA graphs hold."""
        if self._loss:
            torch.compiler.reset()
        self._has_decided, self._loss, self._updates = False, None, {}

    def loss(self, function: Callable[..., Any], model: LightningModule, batch: Batch, *args: Any) -> Any:
        """Return `function(model, batch, *args)`, which starts with a micro-batch's loss."""
        if not self._has_decided:
            self._has_decided = True
            self._loss = self._compile_loss(function, model, batch["inputs"].numel())
        if not self._loss:
            return function(model, batch, *args)
        with self._timed_if_unchecked(model):
            result = self._loss(model, batch, *args)
        self.choice = self.choice and self.is_compiled
        return result

    def update(self, function: Callable[..., Any], label: str, tolerance: float = 0.01) -> Callable[..., Any]:
        """The form in which to run a function that follows the step's last backward pass.

        With several ranks it stays plain: each rank tunes its own kernels, so the copies of the weights could drift.
        """
        if not (self.is_compiled and self._is_alone):
            return function
        if function not in self._updates:
            from lm_lightning.step.compiled import Compiled

            self._updates[function] = Compiled(function, label, tolerance)
        return self._updates[function]

    @contextmanager
    def accumulating(self, model: LightningModule) -> Iterator[None]:
        """Surround a backward pass. It adds the gradients up in one operation, where autograd takes one for each."""
        if not self._has_decided and self.compile not in ("auto", False):
            self._has_decided = True
            log.warning("The model has its own training_step, so it runs uncompiled.")
        if not self.is_compiled or self._loss.sharded:
            with self._timed_if_unchecked(model):
                yield
            return
        parameters: list[Any] = list(model.parameters())
        fresh = [parameter for parameter in parameters if parameter.grad is None]
        # DDP averages whatever `grad` holds during the backward pass, so there autograd has to do the adding.
        earlier = {p: p.grad for p in parameters if p.grad is not None and self._is_alone}
        for parameter in earlier:
            parameter.grad = None
        with self._loss.guarding_backward():
            yield
        self.choice = self.choice and self.is_compiled
        if both := [parameter for parameter in earlier if parameter.grad is not None]:
            torch._foreach_add_([earlier[p] for p in both], [p.grad for p in both])
        fresh = [parameter for parameter in fresh if parameter.grad is not None]
        if fresh and self._loss.has_graphs:  # the next replay overwrites a graph's outputs
            earlier |= zip(fresh, torch._foreach_mul([p.grad for p in fresh], 1), strict=True)
        for parameter, gradient in earlier.items():
            parameter.grad = gradient

    def _timed_if_unchecked(self, model: LightningModule) -> Any:
        """A sharded model has no comparison to compile in, so its first step counts as compilation."""
        is_first = self.is_compiled and self._loss.sharded and model.global_step == self._first_step
        return self._loss.timed() if is_first else nullcontext()

    def _compile_loss(self, function: Callable[..., Any], model: LightningModule, tokens: int) -> Any:
        trainer, is_auto, on_gpu = model.trainer, self.compile == "auto", model.device.type in GPUS
        sharded = isinstance(trainer.strategy, ModelParallelStrategy | FSDPStrategy)
        if is_auto and on_gpu and self.choice is None:
            self.choice = self._is_worth_compiling(model, tokens, sharded)
        is_wanted = (on_gpu and self.choice) if is_auto else self.compile
        if not is_wanted:
            return None
        if missing := missing_compiler(model.device):
            log.warning(f"Compiling needs {missing}, which was not found. The run continues uncompiled.")
            return None

        graphs, tunes = MODES[{"auto": "reduce-overhead", True: "default"}.get(self.compile, str(self.compile))]
        graphs = graphs and on_gpu
        if graphs and (self.recompute or sharded):
            graphs = False
            log.warning("CUDA graphs cannot be used with activation checkpointing or FSDP. The step has none.")
        log.info(f"Compiling the training step{', with CUDA graphs' if graphs else ''}. The first time takes minutes.")
        from lm_lightning.step.compiled import CompiledLoss  # importing the compiler takes a second

        if model.device.type == "cuda" and not has_bfloat16("cuda"):
            frozen.hide_bfloat16(model)
        self._is_alone = trainer.world_size == 1 and not sharded
        self._first_step = trainer.global_step
        options = {"triton.cudagraphs": graphs, "max_autotune": tunes}
        return CompiledLoss(function, self._blocks, allow_breaks=not is_auto, sharded=sharded, **options)

    def _is_worth_compiling(self, model: LightningModule, tokens: int, sharded: bool) -> bool:
        trainer = model.trainer
        batches = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
        seconds = min(batches * self._costs.eager_seconds(tokens), self.budget_seconds or float("inf"))
        if sharded:
            log.info(
                "FSDP cannot be captured whole, so the run is uncompiled. --model.compile true compiles its parts."
            )
        elif seconds < 2 * self._costs.compile_seconds():
            log.info("The run is too short to repay compiling. --model.compile reduce-overhead compiles it anyway.")
        else:
            return True
        return False


def _recomputed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(block).forward(block, *args, **kwargs)
    return checkpoint(partial(type(block).forward, block), *args, use_reentrant=False, **kwargs)


def missing_compiler(device: torch.device) -> str | None:
    """Name what `torch.compile` needs on this device and cannot find."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "the triton package"
        return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang", "cl"))) else "a C compiler"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return None if any(map(shutil.which, names)) else f"a C++ compiler ({' or '.join(names)})"
