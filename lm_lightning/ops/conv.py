"""Causal depthwise convolutions. x is (batch, time, channels), and a kernel is (channels, taps)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve each channel with its own short kernel. The last tap weighs the current position."""
    channels, taps = kernel.shape
    padded = F.pad(x, (0, 0, taps - 1, 0))
    if x.is_cuda and torch.compiler.is_compiling() and taps <= 8:  # Inductor fuses this loop, and beats cuDNN
        y = padded[:, taps - 1 :] * kernel[:, -1]
        for tap in range(taps - 1):
            y = y + padded[:, tap : tap + x.shape[1]] * kernel[:, tap]
        return y if bias is None else y + bias
    # x already has the memory layout of a channels-last image of width 1, so conv2d needs no copy. With time as the
    # width instead, a CPU's backward pass takes three times as long.
    image = padded.unsqueeze(2).permute(0, 3, 1, 2)  # (batch, channels, time + taps - 1, 1)
    return F.conv2d(image, kernel[:, None, :, None], bias, groups=channels).permute(0, 2, 3, 1).squeeze(2)


def causal_fft_conv(x: Tensor, kernel: Tensor, fft_size: int) -> Tensor:
    """Convolve each channel with its own long kernel, by overlap-save. Tap 0 weighs the current position.

    fft_size must exceed the number of taps, and changes only the speed. Runs in float32: there is no bfloat16 FFT.
    """
    time = x.shape[1]
    kernel = kernel[:, :time]  # later taps would meet only the zeros before the start
    overlap = kernel.shape[1] - 1
    size = min(fft_size, 1 << (time + overlap).bit_length())
    hop = size - overlap
    with torch.autocast(x.device.type, enabled=False):
        spectrum = torch.fft.rfft(kernel.float(), size)
        if time <= hop:  # one block, in which the zeros that pad the transform keep it from wrapping round
            y = torch.fft.irfft(_multiply(torch.fft.rfft(x.float().mT, size), spectrum), size)
            return y[..., :time].mT.to(x.dtype)
        blocks = F.pad(x.float().mT, (overlap, -time % hop)).unfold(2, size, hop)  # (batch, channels, blocks, size)
        spectra = _multiply(torch.fft.rfft(blocks), spectrum[:, None])
        y = torch.fft.irfft(spectra, size)[..., overlap:]  # a block's first `overlap` outputs have wrapped round
    return y.flatten(2)[..., :time].mT.to(x.dtype)


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    """The product of two complex tensors. When compiling, it is written out in real numbers.

    The gradient of a complex product needs conjugates, which torch keeps as a flag on the saved tensors. Inductor's
    layout changes and a CUDA graph's replay both drop that flag, and the gradient is then wrong.
    """
    if not torch.compiler.is_compiling():
        return x * y
    (a, b), (c, d) = torch.view_as_real(x).unbind(-1), torch.view_as_real(y).unbind(-1)
    return torch.view_as_complex(torch.stack([a * c - b * d, a * d + b * c], -1))
