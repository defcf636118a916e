"""Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, as one optimiser."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lm_lightning.optim.gradients import local, shard_like, whole_like

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
STACK_ELEMENTS = 2**25  # limits a step's extra memory, which is a few unsharded copies of one stack


def orthogonalize(x: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in (count, rows, columns) towards 1, by Newton-Schulz iteration.

    Runs in float32 on a CPU, where bfloat16 matmuls are several times slower without native support.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, steps).mT
    a, b, c = NEWTON_SCHULZ
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    elif x.shape[2] > 1.5 * x.shape[1]:
        return _orthogonalize_wide(x.float(), steps)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _orthogonalize_wide(x: Tensor, steps: int) -> Tensor:
    """Run the same iteration on the small Gram matrix: each step is x <- P x, so gram <- P gram P."""
    a, b, c = NEWTON_SCHULZ
    gram = product = x @ x.mT
    for step in range(steps):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor @ product if step else factor
        if step < steps - 1:
            gram = factor @ gram @ factor
    return product @ x


class Muon(torch.optim.AdamW):
    """Applies Muon to the groups that have a `momentum`, and AdamW to the others.

    It is one optimiser because Lightning counts a step for each optimiser, so two would halve the run.
    A stack of matrices, such as a layer's experts, is orthogonalised one matrix at a time.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        self.param_groups = [group for group in groups if "momentum" not in group]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if "momentum" in group:
                self._muon_step(group)
        return loss

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        layouts = group.get("transposed") or [False] * len(group["params"])  # older checkpoints have no such key
        for parameter, transposed in zip(group["params"], layouts, strict=True):
            if parameter.grad is not None:
                by_shape[parameter.shape, transposed].append(parameter)
                if not self.state[parameter]:  # Adam's loader expects a step count in every state
                    self.state[parameter].update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        # A fused optimiser skips its step when the tensor `found_inf` is 1, which needs no sync with the host.
        active = 1 - getattr(self, "found_inf", torch.zeros(()))
        for (shape, transposed), parameters in by_shape.items():
            count = max(1, STACK_ELEMENTS // shape.numel())
            for start in range(0, len(parameters), count):
                self._update(parameters[start : start + count], group, active, transposed)

    def _update(self, parameters: list[Tensor], group: dict[str, Any], active: Tensor, transposed: bool) -> None:
        """Update parameters of one shape as a stack, so that a GPU runs a few large kernels."""
        first = parameters[0]
        momenta = [local(self.state[parameter]["momentum"]) for parameter in parameters]
        grads = torch.stack([local(parameter.grad) for parameter in parameters]).nan_to_num_(0, 0, 0)
        momentum = torch.stack(momenta)
        momentum.add_((grads - momentum).mul_((1 - group["momentum"]) * active))
        torch._foreach_copy_(momenta, momentum.unbind())
        nesterov = torch.stack([whole_like(part, first) for part in grads.lerp_(momentum, group["momentum"])])
        del grads, momentum

        rows, columns = first.shape[-2:]
        with torch.autocast(first.device.type, enabled=False):
            updates = orthogonalize(nesterov.view(-1, rows, columns)) * active
        weights = [local(parameter) for parameter in parameters]
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"] * active)
        parts = [local(shard_like(update, first)) for update in nesterov.copy_(updates.reshape(nesterov.shape))]
        outputs_per_input = columns / rows if transposed else rows / columns
        torch._foreach_sub_(weights, parts, alpha=group["lr"] * max(1, outputs_per_input) ** 0.5)
