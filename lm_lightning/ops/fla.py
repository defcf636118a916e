"""Tensor-core kernels from `fla-core` (Yang and Zhang, flash-linear-attention), which is the `fla` extra.

`LM_LIGHTNING_KERNELS=fla` chooses them. They take 16-bit inputs, and keep the decay and the state in float32.
"""

import math
import os

import torch
from torch import Tensor

from lm_lightning.errors import import_extra
from lm_lightning.ops import kernels
from lm_lightning.ops.modes import matmul_dtype


def chosen_dtype(x: Tensor) -> torch.dtype | None:
    """The 16-bit type in which fla is to scan x, which is (batch, time, ...). None if our own code is to."""
    dtype = matmul_dtype(x)
    return dtype if _is_requested() and x.shape[1] > 1 and dtype.itemsize == 2 and kernels.supports(x) else None


@torch.compiler.assume_constant_result
def _is_requested() -> bool:
    return os.environ.get("LM_LIGHTNING_KERNELS") == "fla"


@torch.compiler.disable
def wkv7(inputs: list[Tensor], state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Like `ops.wkv7`."""
    r, log_decay, k, v, alpha, beta = inputs
    y, last = import_extra("fla.ops.rwkv7", "fla").chunk_rwkv7(
        *(r.to(dtype), log_decay.float(), k.to(dtype), v.to(dtype), alpha.to(dtype), beta.to(dtype)),
        initial_state=state.mT.contiguous(),  # fla's state is (key, value)
        output_final_state=True,
        safe_gate=True,
        lower_bound=-math.exp(-0.5),  # RWKV-7's fastest decay, which allows chunks of 64
        chunk_size=64,
    )
    return y.float(), last.mT


@torch.compiler.disable
def gated_delta_rule(inputs: list[Tensor], state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Like `ops.delta_rule`."""
    q, k, v, log_decay, beta = inputs
    return import_extra("fla.ops.gated_delta_rule", "fla").chunk_gated_delta_rule(
        *(q.to(dtype), k.to(dtype), v.to(dtype)),
        g=log_decay.float(),
        beta=beta.to(dtype),
        scale=1.0,
        initial_state=state,
        output_final_state=True,
    )


@torch.compiler.disable
def ssd(inputs: list[Tensor], state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Like `ops.ssd`. It is gated linear attention in which C is the query, and B the key, of every head."""
    x, log_decay, b, c = inputs
    q, k = (each.to(dtype)[:, :, None].expand(-1, -1, x.shape[2], -1).contiguous() for each in (c, b))
    y, last = import_extra("fla.ops.simple_gla", "fla").chunk_simple_gla(
        *(q, k, x.to(dtype)),
        g=log_decay.float(),
        scale=1.0,
        initial_state=state.transpose(1, 2).contiguous(),  # fla's state is (batch, heads, key, value)
        output_final_state=True,
    )
    return y, last.transpose(1, 2)
