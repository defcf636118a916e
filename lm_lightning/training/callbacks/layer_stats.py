"""Log what happens in each block of the model."""

import math
from collections.abc import Iterable
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from lm_lightning.batch import Batch, as_batch
from lm_lightning.errors import require, require_positive
from lm_lightning.models import LanguageModel
from lm_lightning.optim.gradients import local
from lm_lightning.training.ranks import summed
from lm_lightning.training.replay import in_eval_mode, outside_a_step, watching


class LayerStats(L.Callback):
    """Logs three values for each of `model.blocks`, and changes nothing in the run.

    - `layers/N/output_rms`: of the block's output on the step's windows, before the update and without dropout.
    - `layers/N/grad_norm`: the block's part of `grad_norm`, so before clipping.
    - `layers/N/update_ratio`: the norm of the step's change to the block's trained matrices, over their norm before it.

    Args:
        every_steps: Measure every this many optimiser steps. Such a step takes one more forward pass.
    """

    def __init__(self, every_steps: int = 50) -> None:
        require_positive(every_steps=every_steps)
        self.every_steps = every_steps

    def on_train_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        require(
            not isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy),
            f"layer statistics cannot read the weights that {type(trainer.strategy).__name__} has flattened: "
            "use configs/trainer/fsdp.yaml",
        )
        self._batches: list[Batch] = []
        self._matrices: list[list[tuple[Tensor, Tensor]]] = []  # by block: each weight, and its copy before the update

    def on_train_batch_start(self, trainer: L.Trainer, model: LanguageModel, batch: Any, batch_idx: int) -> None:
        if (trainer.global_step + 1) % self.every_steps == 0:
            self._batches.append(as_batch(batch))

    def on_before_optimizer_step(self, trainer: L.Trainer, model: LanguageModel, optimizer: Optimizer) -> None:
        if not self._batches:
            return
        self._output_rms = _output_rms(model, self._batches)
        self._batches = []
        self._grad_norms = [_norm(model, _gradients(block.parameters())) for block in model.blocks]
        optimised = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._whole_norm = _norm(model, _gradients(optimised))

        groups = model.parameter_groups()
        others = {*groups.get("vector", ()), *groups.get("embedding", ())}
        for block in model.blocks:  # the copies are on the host, because the device may have no room for them
            trained = [weight for weight in block.parameters() if weight.requires_grad and weight not in others]
            self._matrices.append([(weight, local(weight.detach()).to("cpu", copy=True)) for weight in trained])

    def on_train_batch_end(self, trainer: L.Trainer, model: LanguageModel, *_: Any) -> None:
        if not self._matrices:
            return
        # Our norms were taken before the model rescaled the gradient by the step's count of scored tokens. The model
        # logs the whole norm after rescaling, so the ratio of the two whole norms is that factor.
        scale = float(model.totals.latest.get("grad_norm", self._whole_norm)) / (self._whole_norm or 1)
        metrics = {}
        for index, pairs in enumerate(self._matrices):
            change = _norm(model, (local(weight.detach()) - old.to(weight.device) for weight, old in pairs))
            size = _norm(model, (old for _, old in pairs))
            metrics[f"layers/{index}/output_rms"] = self._output_rms[index]
            metrics[f"layers/{index}/grad_norm"] = self._grad_norms[index] * (scale if math.isfinite(scale) else 1)
            if size:
                metrics[f"layers/{index}/update_ratio"] = change / size
        self._matrices = []
        model.report(metrics)


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def _square_sum(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))) ** 2


def _norm(model: LanguageModel, tensors: Iterable[Tensor]) -> float:
    """The norm of these tensors together. Those of a sharded model are this rank's parts."""
    squares = sum(map(_square_sum, tensors))
    return math.sqrt(summed(model.trainer, squares)[0] if model.is_sharded else squares)


def _output_rms(model: LanguageModel, batches: list[Batch]) -> list[float]:
    """Each block's, over the batches of all ranks. It is NaN for a block that is not called as a module."""
    blocks = {str(index): block for index, block in enumerate(model.blocks)}
    squares, counts = dict.fromkeys(blocks, 0.0), dict.fromkeys(blocks, 0)

    def add(name: str, output: Tensor) -> None:
        squares[name] += _square_sum(output)
        counts[name] += output.numel()

    with in_eval_mode(model), outside_a_step(model), watching(blocks, add):
        for batch in batches:
            LanguageModel.states(model, batch)
    sums = zip(summed(model.trainer, *squares.values()), summed(model.trainer, *counts.values()), strict=True)
    return [math.sqrt(total / count) if count else math.nan for total, count in sums]
