"""Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, as one optimiser."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.optim.gradients import local, shard_like, whole_like

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
STACK_ELEMENTS = 2**25  # limits a step's extra memory, which is a few unsharded copies of one stack


def orthogonalize(x: Tensor, dtype: torch.dtype = torch.float32, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in (count, rows, columns) towards 1, by Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, dtype, steps).mT
    a, b, c = NEWTON_SCHULZ
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)).to(dtype)
    if dtype == torch.float32 and x.shape[2] > 1.5 * x.shape[1]:  # in bfloat16, that form is unstable
        return _orthogonalize_wide(x, steps)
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


def orthogonalize_in_shares(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `orthogonalize`, for matrices that every rank has. Each computes a share, and sends it to the others."""
    ranks, count = dist.get_world_size(), len(x)
    own = orthogonalize(F.pad(x, (0, 0, 0, 0, 0, -count % ranks)).chunk(ranks)[dist.get_rank()], dtype).contiguous()
    shares = own.new_empty(ranks, *own.shape)
    dist.all_gather(list(shares), own)
    return shares.flatten(0, 1)[:count]


class Stack(NamedTuple):
    """Parameters of one shape. They are updated together, so that a GPU runs a few large kernels."""

    weights: list[Tensor]
    grads: list[Tensor]
    momenta: list[Tensor]
    gain: float  # on the learning rate: larger for a matrix with more outputs than inputs


def muon_update(
    stacks: list[Stack], rates: Tensor, failed: Tensor, decays: bool, in_shares: bool, dtype: torch.dtype
) -> None:
    """Take a step unless `failed` is 1. `rates` holds the learning rate, the momentum and the weight decay.

    They are a tensor so that a compiled update is not compiled again when they change.
    """
    lr, beta, decay = rates.unbind()
    active = 1 - failed
    for stack in stacks:
        first, weights, momenta = stack.weights[0], list(map(local, stack.weights)), list(map(local, stack.momenta))
        grads = torch.stack(list(map(local, stack.grads))).nan_to_num_(0, 0, 0)
        momentum = torch.stack(momenta)
        momentum.add_((grads - momentum).mul_((1 - beta) * active))
        torch._foreach_copy_(momenta, momentum.unbind())
        nesterov = grads.lerp_(momentum, beta.to(grads.dtype))
        if hasattr(first, "device_mesh"):
            nesterov = torch.stack([whole_like(part, first) for part in nesterov])
        del grads, momentum

        matrices = nesterov.view(-1, *first.shape[-2:])
        updates = (orthogonalize_in_shares if in_shares else orthogonalize)(matrices, dtype).reshape(nesterov.shape)
        if hasattr(first, "device_mesh"):
            updates = torch.stack([local(shard_like(update, first)) for update in updates])
        steps = updates.float() * stack.gain
        if decays:
            steps += decay * torch.stack(weights)
        torch._foreach_sub_(weights, steps.mul_(lr * active).to(first.dtype).unbind())


class Muon(torch.optim.AdamW):
    """Applies Muon to the groups that have a `momentum`, and AdamW to the others.

    It is one optimiser because Lightning counts a step for each optimiser, so two would halve the run.
    A stack of matrices, such as a layer's experts, is orthogonalised one matrix at a time.
    """

    update: Callable[..., None] = staticmethod(muon_update)  # a model that is compiled sets a compiled form
    in_shares = False  # set when all ranks have the same gradients, and can therefore divide the work
    dtype = torch.float32  # of the iteration; the model sets bfloat16 where that is faster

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
            if "momentum" in group and (stacks := self._stacks(group)):
                self._muon_step(group, stacks)
        return loss

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any], stacks: list[Stack]) -> None:
        device = stacks[0].weights[0].device
        rates = torch.tensor([float(group[name]) for name in ("lr", "momentum", "weight_decay")], dtype=torch.float32)
        # A fused optimiser skips its step when the tensor `found_inf` is 1, which needs no sync with the host.
        failed = self.found_inf if hasattr(self, "found_inf") else torch.zeros((), device=device)
        decays = bool(group["weight_decay"])
        with torch.autocast(device.type, enabled=False):
            self.update(stacks, rates.to(device, non_blocking=True), failed, decays, self.in_shares, self.dtype)

    def _stacks(self, group: dict[str, Any]) -> list[Stack]:
        by_shape = defaultdict(list)
        for parameter, transposed in zip(group["params"], group["transposed"], strict=True):
            if parameter.grad is not None:
                by_shape[parameter.shape, transposed].append(parameter)
                if not self.state[parameter]:  # Adam's loader expects a step count in every state
                    self.state[parameter].update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        stacks = []
        for (shape, transposed), parameters in by_shape.items():
            outputs_per_input = shape[-1] / shape[-2] if transposed else shape[-2] / shape[-1]
            count = max(1, STACK_ELEMENTS // shape.numel())
            for start in range(0, len(parameters), count):
                some = parameters[start : start + count]
                weights, grads = [p.detach() for p in some], [p.grad for p in some]
                momenta = [self.state[p]["momentum"] for p in some]
                stacks.append(Stack(weights, grads, momenta, max(1, outputs_per_input) ** 0.5))
        return stacks
