"""The mixers of GCLM and RWKV-7, which bring their own norms."""

import math

from torch import Tensor, nn

from lm_lightning.errors import require, require_positive
from lm_lightning.models.cache import Cache
from lm_lightning.models.gclm import GlobalConv, LocalConv
from lm_lightning.models.rwkv.common import Depth
from lm_lightning.models.rwkv.v7 import TimeMix


class Convolutions(nn.Module):
    """GCLM's local convolution, and then its global one."""

    has_norm = True
    unlimited_context = True

    def __init__(self, width: int, local_kernel: int = 5, global_kernel: int = 256) -> None:
        super().__init__()
        require_positive(local_kernel=local_kernel, global_kernel=global_kernel)
        self.local_conv = LocalConv(width, local_kernel)
        self.global_conv = GlobalConv(width, global_kernel, fft_size=4 << (global_kernel - 1).bit_length())

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        local = self.local_conv(x, cache)
        return local + self.global_conv(x + local, cache)

    def mixing_flops(self, seq_len: int) -> float:
        """The FFTs, minus the direct convolution that is counted for the global kernel's weights."""
        kernel = self.global_conv.kernel
        return 5 * math.log2(self.global_conv.fft_size) * len(kernel) - 2 * kernel.numel()


class RWKV7Mix(nn.Module):
    """RWKV-7's time mixing, as in its first layer: it has no value residual, which would tie it to other layers."""

    has_norm = True
    unlimited_context = True

    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        require(head_dim >= 2 and width % head_dim == 0, f"head_dim ({head_dim}) must divide width ({width})")
        self.time_mix = TimeMix(width, head_dim, Depth(layer=0, layers=1))
        self._flops = 9 * head_dim * width

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        return self.time_mix(x, None, cache)[0]

    def mixing_flops(self, seq_len: int) -> float:
        return self._flops
