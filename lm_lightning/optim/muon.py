"""Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, as one optimiser."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lm_lightning.optim.gradients import shard_like, whole

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(x: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in (count, rows, columns) towards 1, by Newton-Schulz iteration.

    Runs in float32 on a CPU, where bfloat16 products are several times slower without native support.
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
    """The same iteration on the small Gram matrix alone: each step is x <- P x, so gram <- P gram P."""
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
    """Groups that have a `momentum` take Muon's update; a stack of matrices is orthogonalised one by one.

    Lightning counts a step per optimiser, so two of them would halve the run.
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
        # `found_inf` is how a fused optimiser is told, on the device, to skip a step.
        active = 1 - getattr(self, "found_inf", torch.zeros(()))
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state, grad = self.state[parameter], parameter.grad.nan_to_num_(0, 0, 0)
            if not state:  # Adam's loader expects a step count in every state
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
            state["momentum"].add_((grad - state["momentum"]).mul_((1 - group["momentum"]) * active))
            nesterov = whole(grad.lerp(state["momentum"], group["momentum"]))
            by_shape[parameter.shape[-2:]].append((parameter, nesterov.reshape(-1, *parameter.shape[-2:])))

        for (rows, columns), members in by_shape.items():
            parameters, directions = zip(*members, strict=True)
            with torch.autocast(parameters[0].device.type, enabled=False):
                updates = orthogonalize(torch.cat(directions)) * active
            for parameter, update in zip(parameters, updates.split([len(d) for d in directions]), strict=True):
                if group["weight_decay"]:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"] * active)
                update = shard_like(update.reshape(parameter.shape), parameter)
                parameter.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)
