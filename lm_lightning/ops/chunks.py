"""What the chunked scans share. A scan splits time into chunks, and only the state passes from one to the next."""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = -30.0  # the lowest log of a decay; a smaller factor changes nothing in float32, and denormal numbers are slow


def split_time(x: Tensor, steps: int) -> Tensor:
    """(batch, time, ...) to (batch, chunks, steps, ...). The zeros that pad the last chunk leave a state unchanged."""
    if spare := -x.shape[1] % steps:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
    return x.unflatten(1, (-1, steps))


def decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=FLOOR).exp()


def decay_between(elapsed: Tensor) -> Tensor:
    """From the running sum of log decays, (..., steps): at [i, j], the factor from step j to step i, or 1 if j > i."""
    return torch.clamp(elapsed[..., :, None] - elapsed[..., None, :], FLOOR, 0).exp()
