"""float32 products through oneDNN, which on AMD CPUs with AVX-512 is about a third faster than MKL.

torch sends a product there only if it may be rounded to bfloat16. oneDNN rounds only where there is AMX, so on these
CPUs it keeps every bit, and that is checked. It builds and keeps code for each shape, and is slow on tiny ones. So it
suits the large products of training, and not attention, the experts' ever new shapes, scoring or decoding.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.ops.modes import is_eager_training, product_dtype


@contextmanager
def wide_products(wanted: bool = True) -> Iterator[None]:
    """A context or a decorator. It changes nothing for other dtypes, devices or CPUs."""
    with _through_onednn() if wanted and _is_wide_amd() and _is_exact() else nullcontext():
        yield


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, with wide products in both passes of training."""
    if is_eager_training() and x.is_cpu and product_dtype(x) == torch.float32 and _is_wide_amd():
        return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return F.linear(x, weight)


@contextmanager
def _through_onednn() -> Iterator[None]:
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


@cache
def _is_wide_amd() -> bool:
    has = torch.cpu.get_capabilities().get
    return bool(has("sse4a") and has("avx512_bf16") and not has("amx_tile"))  # only AMD has SSE4a


@cache
def _is_exact() -> bool:
    x = torch.linspace(1, 2, 256 * 256, dtype=torch.float32, device="cpu").view(256, 256)
    eye = torch.eye(256, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False), _through_onednn():
        return all(torch.equal(a @ eye, a) and torch.equal(eye @ a, a) for a in (x, x.T))


class _Linear(torch.autograd.Function):
    @staticmethod
    @wide_products()
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    @wide_products()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x
