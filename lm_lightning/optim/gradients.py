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


def scale_and_clip(grads: list[Tensor], count: Tensor | None, weight: int, clip: float | None) -> Tensor:
    """Multiply the gradients by weight / count and clip them, in one pass. Return their norm before clipping."""
    if torch.compiler.is_compiling():  # torch 2.9 cannot trace `get_total_norm`
        norm = torch.stack(torch._foreach_norm(grads)).norm()
    else:
        norm = whole(torch.nn.utils.get_total_norm(grads))
    scale = norm.new_ones((), dtype=torch.float32)
    if count is not None:
        scale = (weight / torch.where(count > 0, count, 1)).float().to(norm.device)
    norm = norm * scale
    if clip:
        scale = scale * (clip / (norm + 1e-6)).clamp(max=1)
    torch._foreach_mul_([local(grad) for grad in grads], scale)
    return norm


def skip_if(failed: Tensor, optimizer: Any) -> None:
    """Make the coming update a no-op if `failed` is 1. A fused optimiser decides without waiting for the host."""
    if optimizer.defaults.get("fused") and failed.device.type != "mps":
        optimizer.found_inf = failed
    elif failed:
        optimizer.zero_grad(set_to_none=True)
