"""Triton kernels for CUDA. Each stands in for PyTorch code in the module of the same name, one folder up.

Import one only after `serve` has said yes: Triton comes with torch's CUDA builds for Linux, and with no others.
"""

import functools
import logging
import os

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def serve(x: Tensor) -> bool:
    """Whether the kernels can work on x."""
    return x.is_cuda and x.dtype != torch.float64 and _enabled(x.device.index)


@torch.compiler.assume_constant_result
def _enabled(index: int) -> bool:
    return os.environ.get("LM_LIGHTNING_KERNELS") != "0" and _work_on(index)


@functools.cache
def _work_on(index: int) -> bool:
    try:
        if torch.cuda.get_device_capability(index) < (8, 0):
            raise RuntimeError("this GPU is older than Ampere")
        import triton

        triton.runtime.driver.active.get_current_device()  # builds its driver: needs a C compiler and Python's headers
    except Exception as error:
        log.warning(f"Triton's kernels cannot run ({error}). PyTorch's slower operations take their place.")
        return False
    return True
