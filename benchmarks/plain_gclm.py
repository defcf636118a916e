"""GCLM written the obvious way: channel-first convolutions, a loop over FFT blocks, and all the logits at once."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PlainBlock(nn.Module):
    def __init__(self, width: int, taps: int | None, fft_size: int) -> None:
        super().__init__()
        self.ln1, self.ln3 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.depthwise, self.pointwise = nn.Conv1d(width, width, 5, groups=width), nn.Conv1d(width, width, 1)
        self.ln2 = nn.LayerNorm(width) if taps else None
        self.kernel = nn.Parameter(torch.randn(width, taps) * 0.01) if taps else None
        self.ff = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.fft_size = fft_size

    def overlap_save(self, x: Tensor) -> Tensor:
        time, overlap = x.shape[-1], self.kernel.shape[1] - 1
        response, padded = torch.fft.rfft(self.kernel, self.fft_size), F.pad(x, (overlap, 0))
        blocks = []
        for start in range(0, time, self.fft_size - overlap):
            spectrum = torch.fft.rfft(padded[..., start : start + self.fft_size], self.fft_size)
            blocks.append(torch.fft.irfft(spectrum * response, self.fft_size)[..., overlap:])
        return torch.cat(blocks, -1)[..., :time]

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.pointwise(F.relu(self.depthwise(F.pad(self.ln1(x).mT, (4, 0))))).mT
        if self.ln2 is not None:
            x = x + self.overlap_save(self.ln2(x).mT).mT
        return x + self.ff(self.ln3(x))


class PlainGCLM(nn.Module):
    def __init__(
        self, vocab_size: int, positions: int, width: int = 256, layers: int = 4, taps: int = 256, fft_size: int = 1024
    ) -> None:
        super().__init__()
        self.embedding, self.position = nn.Embedding(vocab_size, width), nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(PlainBlock(width, None if i % 2 else taps, fft_size) for i in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.position(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))
