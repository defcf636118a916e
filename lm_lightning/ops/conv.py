"""Causal depthwise convolutions over (batch, time, channels)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve each channel with its own short kernel, which is (channels, taps); the last tap weighs the present.

    (batch, time, channels) is already a channels-last image of height 1, so nothing is transposed in memory.
    """
    channels, taps = kernel.shape
    padded = F.pad(x, (0, 0, taps - 1, 0))
    if x.is_cuda and torch.compiler.is_compiling() and taps <= 8:  # fused into one kernel, this beats cuDNN's
        y = padded[:, taps - 1 :] * kernel[:, -1]
        for tap in range(taps - 1):
            y = y + padded[:, tap : tap + x.shape[1]] * kernel[:, tap]
        return y if bias is None else y + bias
    image = padded.unsqueeze(1).permute(0, 3, 1, 2)  # (batch, channels, 1, time + taps - 1)
    return F.conv2d(image, kernel[:, None, None], bias, groups=channels).permute(0, 2, 3, 1).squeeze(1)


def causal_fft_conv(x: Tensor, kernel: Tensor, fft_size: int) -> Tensor:
    """Convolve each channel with its own long kernel, which is (channels, taps); tap 0 weighs the present.

    Overlap-save, with all blocks in one transform. fft_size exceeds taps and changes only the speed.
    Runs in float32, because there is no bfloat16 FFT.
    """
    time = x.shape[1]
    kernel = kernel[:, :time]  # later taps meet only the zeros before the start
    fft_size = min(fft_size, 1 << (time + kernel.shape[1] - 1).bit_length())
    with torch.autocast(x.device.type, enabled=False):
        return _FFTConv.apply(x.float(), kernel.float(), fft_size).to(x.dtype)


def _spectra(x: Tensor, size: int, hop: int, before: int) -> Tensor:
    """Transform blocks of `size` steps, `hop` apart, of x with zeros before it: (batch, channels, blocks, bins)."""
    batch, time, channels = x.shape
    padded = x.new_zeros(batch, channels, (time - 1) // hop * hop + size)
    padded[..., before : before + time] = x.mT
    return torch.fft.rfft(padded.unfold(2, size, hop))


def _join(blocks: Tensor, time: int) -> Tensor:
    return blocks.flatten(2)[..., :time].mT


class _FFTConv(torch.autograd.Function):
    """The backward pass is two more correlations. Autograd's own would run complex transforms of twice the size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, size: int) -> Tensor:
        overlap = kernel.shape[1] - 1
        response = torch.fft.rfft(kernel, size)[:, None]
        ctx.save_for_backward(x, response)
        ctx.sizes = size, overlap
        blocks = torch.fft.irfft(_spectra(x, size, size - overlap, overlap).mul_(response), size)
        return _join(blocks[..., overlap:], x.shape[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, response = ctx.saved_tensors
        size, overlap = ctx.sizes
        hop, (batch, time, channels) = size - overlap, x.shape
        ahead = _spectra(upstream, size, hop, 0)  # each block of the gradient, and the `overlap` steps after it
        own = torch.fft.rfft(F.pad(x.mT, (0, -time % hop)).reshape(batch, channels, -1, hop), size)
        d_kernel = torch.fft.irfft(own.conj_physical_().mul_(ahead).sum((0, 2)), size)[:, : overlap + 1]
        d_x = _join(torch.fft.irfft(ahead.mul_(response.conj()), size)[..., :hop], time)
        return d_x, d_kernel, None
