"""Queries about autocast, autograd and compilation, for operations that choose a path by them."""

import torch
from torch import Tensor


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matmul with x: autocast's if it is on, else x's. Autocast skips hand-written backward passes."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def is_eager_cpu(x: Tensor) -> bool:
    """True when x is on a CPU outside `torch.compile`, which chooses its own kernels."""
    return x.is_cpu and not torch.compiler.is_compiling()


def is_eager_cpu_training(x: Tensor) -> bool:
    """True when x is on a CPU and gradients are on outside `torch.compile`, which optimises both passes itself."""
    return is_eager_cpu(x) and torch.is_grad_enabled()


def has_bfloat16(device_type: str) -> bool:
    """Whether the device has instructions for bfloat16 matmuls. Without them, bfloat16 is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Every CPU with AMX has AVX512-BF16 too. The public `torch.cpu.get_capabilities` is missing from torch 2.9.
    return device_type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
