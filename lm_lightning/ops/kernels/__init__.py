"""Triton kernels for CUDA. Each replaces PyTorch code in the `ops` module of the same name.

Import a kernel only after `supports` returns true: Triton ships only with torch's CUDA builds for Linux.
"""

import functools
import logging
import os

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def supports(x: Tensor) -> bool:
    """True if the kernels can run on x's device and dtype."""
    return x.is_cuda and x.dtype != torch.float64 and _enabled(x.device.index)


@torch.compiler.assume_constant_result
def _enabled(index: int) -> bool:
    return os.environ.get("LM_LIGHTNING_KERNELS") != "0" and _triton_works(index)


@functools.cache
def _triton_works(index: int) -> bool:
    try:
        if torch.cuda.get_device_capability(index) < (8, 0):
            raise RuntimeError("this GPU is older than Ampere")
        import triton

        triton.runtime.driver.active.get_current_device()  # builds the driver, with a C compiler and Python's headers
    except Exception as error:
        log.warning(f"Triton's kernels cannot run ({error}). Using PyTorch's slower operations instead.")
        return False
    return True
