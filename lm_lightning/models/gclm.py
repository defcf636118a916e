"""GCLM: a language model of local and global convolutions, with no attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.errors import require, require_fraction, require_positive
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.ops.conv import causal_conv, causal_fft_conv


class LocalConv(nn.Module):
    """pointwise(relu(c + bias)), where c_t = Σ_j kernel_j ⊙ norm(x)_(t - taps + 1 + j) for each channel."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        bound = taps**-0.5  # the default initialisation of a depthwise Conv1d
        self.kernel = nn.Parameter(torch.empty(width, taps).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(width).uniform_(-bound, bound))
        self.pointwise = nn.Linear(width, width)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        time = x.shape[1]
        x = self.norm(x)
        if cache:
            x = cache.with_past(self, x, self.kernel.shape[1] - 1)
        if cache and time == 1:  # for one token, a dot product is faster
            return self.pointwise(F.relu((x * self.kernel.T).sum(1, keepdim=True) + self.bias))
        return self.pointwise(F.relu(causal_conv(x, self.kernel, self.bias)[:, -time:]))


class GlobalConv(nn.Module):
    """y_t = Σ_j kernel_j ⊙ norm(x)_(t - j) for each channel, computed by FFT."""

    def __init__(self, width: int, taps: int, fft_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.kernel = nn.Parameter(torch.randn(width, taps) * 0.01)
        self.fft_size = fft_size

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        time = x.shape[1]
        x = self.norm(x)
        if cache:
            x = cache.with_past(self, x, self.kernel.shape[1] - 1)
        if cache and time == 1:  # for one token, a dot product is faster
            return (x.flip(1) * self.kernel.T).sum(1, keepdim=True)
        return causal_fft_conv(x, self.kernel, self.fft_size)[:, -time:]

    def mixing_flops(self) -> float:
        """The FFTs, minus the direct convolution that the base class counts for the kernel's weights."""
        return 5 * math.log2(self.fft_size) * len(self.kernel) - 2 * self.kernel.numel()


class Block(nn.Module):
    def __init__(self, width: int, ffn_width: int, local: LocalConv, long: GlobalConv | None, dropout: float) -> None:
        super().__init__()
        self.local_conv = local
        self.global_conv = long
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, ffn_width)
        self.down = nn.Linear(ffn_width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.dropout(self.local_conv(x, cache))
        if self.global_conv is not None:
            x = x + self.dropout(self.global_conv(x, cache))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


class GCLM(LanguageModel):
    """Global and local convolution language model.

    Args:
        width: Width of the residual stream.
        layers: Number of blocks.
        ffn_width: Inner width of the feed-forward; 4 x width if not given.
        local_kernel: Taps of the local convolution in every block.
        global_kernel: Taps of the global convolution.
        global_every: Blocks 0, n, 2n... have a global convolution.
        fft_size: Block length of the global convolution, a power of two above global_kernel. It changes only the
            speed, and is derived if not given.
        positions: Rows of the learned position table: the training window if not given, and 0 for no table.
        dropout: Dropout on each residual branch.
    """

    uses_cache = True
    unlimited_context = True  # unless there is a position table, which sets max_len

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 8192,
        width: int = 256,
        layers: int = 4,
        ffn_width: int | None = None,
        local_kernel: int = 5,
        global_kernel: int = 256,
        global_every: int = 2,
        fft_size: int | None = None,
        positions: int | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        positions = seq_len if positions is None else positions  # first, so that the hyperparameters record it
        super().__init__(vocab_size, seq_len, **kwargs)
        require_positive(width=width, layers=layers, ffn_width=ffn_width, global_every=global_every)
        require_positive(local_kernel=local_kernel, global_kernel=global_kernel)
        require(positions >= 0, f"positions must be 0 or more, not {positions}")
        require_fraction(dropout=dropout)
        self.fft_size = 4 << (global_kernel - 1).bit_length() if fft_size is None else fft_size
        require(
            self.fft_size > global_kernel and self.fft_size.bit_count() == 1,
            f"fft_size must be a power of two above global_kernel ({global_kernel}), not {fft_size}",
        )
        self.max_len = positions or None
        self.embedding = nn.Embedding(vocab_size, width)
        self.position = nn.Embedding(positions, width) if positions else None
        self.blocks = nn.ModuleList(
            Block(
                width,
                ffn_width or 4 * width,
                LocalConv(width, local_kernel),
                GlobalConv(width, global_kernel, self.fft_size) if layer % global_every == 0 else None,
                dropout,
            )
            for layer in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        x = self.embedding(ids)
        if self.position is not None:
            x = x + self.position(token_positions(ids, cache))
        for block in self.blocks:
            x = block(x, cache)
        return self.norm(x)

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        return "kernel" if name.endswith(".kernel") else super().parameter_group(name, parameter)

    @classmethod
    def rates_at(cls, settings: dict[str, Any], size: int, rates: dict[str, float]) -> dict[str, float]:
        """For `--size`: with Muon, GCLM's best rates are about twice those of the other architectures."""
        return {name: 2 * rate for name, rate in rates.items()} if "muon_lr" in rates else {}

    def mixing_flops(self, seq_len: int) -> float:
        return sum(module.mixing_flops() for module in self.modules() if isinstance(module, GlobalConv))


class Convolutions(nn.Module):
    """The mixer `gclm` of a `Hybrid`: the local convolution, and then the global one."""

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
        return self.global_conv.mixing_flops()
