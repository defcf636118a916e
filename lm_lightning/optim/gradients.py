"""What happens to the gradients between the last backward pass of a step and the update."""

from typing import Any

import torch
from torch import Tensor


def whole(tensor: Any) -> Tensor:
    """A sharded tensor gathered from all ranks; any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def local(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor; any other as it is."""
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor


def whole_like(part: Tensor, other: Any) -> Tensor:
    """The tensor of which every rank has a part, if `other` is sharded."""
    if not hasattr(other, "device_mesh"):
        return part
    return whole(other.from_local(part, other.device_mesh, other.placements, shape=other.shape, stride=other.stride()))


def shard_like(tensor: Tensor, other: Any) -> Tensor:
    """This rank's part of a tensor that every rank has whole, if `other` is sharded."""
    if not hasattr(other, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)


@torch.no_grad()
def scale_and_clip(optimizer: torch.optim.Optimizer, scale: Tensor, clip: float | None) -> Tensor:
    """Multiply the gradients by `scale` and clip them, in one pass. Returns their norm before clipping."""
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    scale = scale.float().to(grads[0].device)
    norm = whole(torch.nn.utils.get_total_norm(grads)) * scale
    if clip:
        scale = scale * (clip / (norm + 1e-6)).clamp(max=1)
    torch._foreach_mul_([local(grad) for grad in grads], scale)
    return norm


def skip_unless(finite: Tensor, optimizer: Any) -> None:
    """Make the coming update a no-op if `finite` is false. A fused optimiser decides without waiting for the host."""
    if optimizer.defaults.get("fused") and finite.device.type != "mps":
        optimizer.found_inf = (~finite).float()
    elif not finite:
        optimizer.zero_grad(set_to_none=True)
