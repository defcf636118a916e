"""The training clock, and the `perf/` metrics that come from it."""

import time
from dataclasses import asdict, dataclass

import torch

from lm_lightning.training import hardware


@dataclass
class Spent:
    seconds: float = 0.0
    waiting: float = 0.0
    tokens: int = 0


class Speed:
    """Time spent training: waiting for data and logging count, validating and saving do not."""

    def __init__(self, device: torch.device, flops_per_token: float, peak_flops: float | None, saved: dict) -> None:
        self.device, self.flops_per_token, self.peak_flops = device, flops_per_token, peak_flops
        self.total, self._reported = Spent(**saved), Spent(**saved)
        self.resume()

    def resume(self) -> None:
        self._mark = time.perf_counter()

    def tick(self, *, waiting: bool = False, tokens: int = 0) -> None:
        now = time.perf_counter()
        self.total.seconds += now - self._mark
        self.total.waiting += (now - self._mark) * waiting
        self.total.tokens += tokens
        self._mark = now

    def pause(self) -> None:
        hardware.synchronize(self.device)  # queued work belongs to training
        self.tick()

    def recent(self) -> dict[str, float]:
        """Since the last call."""
        before, self._reported = self._reported, Spent(**asdict(self.total))
        return self._metrics(before)

    def overall(self) -> dict[str, float]:
        return self._metrics(Spent())

    def _metrics(self, since: Spent) -> dict[str, float]:
        seconds = max(self.total.seconds - since.seconds, 1e-9)
        rate = (self.total.tokens - since.tokens) / seconds
        metrics = {
            "perf/tokens_per_s": rate,
            "perf/train_seconds": self.total.seconds,
            "perf/data_wait": (self.total.waiting - since.waiting) / seconds,
            "perf/flops": self.total.tokens * self.flops_per_token,
        }
        if self.peak_flops:
            metrics["perf/mfu"] = rate * self.flops_per_token / self.peak_flops
        if memory := hardware.peak_memory(self.device):
            metrics["perf/memory_gb"] = memory / 1e9
        return metrics
