"""Tensor-core kernels from `fla-core` (Yang and Zhang, flash-linear-attention), which is the `fla` extra."""

import math
import os

import torch
from torch import Tensor

from lm_lightning.errors import import_extra


@torch.compiler.assume_constant_result
def is_chosen_for_rwkv7() -> bool:
    """RWKV-7 has a kernel of its own, so it uses fla's only on request."""
    return os.environ.get("LM_LIGHTNING_KERNELS") == "fla"


@torch.compiler.disable
def wkv7(inputs: list[Tensor], state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`ops.wkv7` with matmuls in a 16-bit `dtype`. The decay and the state stay in float32."""
    r, log_decay, k, v, alpha, beta = inputs
    y, last = import_extra("fla.ops.rwkv7", "fla").chunk_rwkv7(
        *(r.to(dtype), log_decay, k.to(dtype), v.to(dtype), alpha.to(dtype), beta.to(dtype)),
        initial_state=state.mT.contiguous(),  # fla's state is (key, value)
        output_final_state=True,
        safe_gate=True,
        lower_bound=-math.exp(-0.5),  # RWKV-7's fastest decay, which allows chunks of 64
    )
    return y.float(), last.mT
