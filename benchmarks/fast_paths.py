"""What each hand-written backward pass saves: a training step with it, and with plain PyTorch in its place.

A fast path belongs in the package only if the plain step is at least 5% slower, on a CPU or on a GPU.
"""

import time
from argparse import Namespace
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.contenders import QUICK, Work, ours
from benchmarks.runner import parse, print_header, print_row
from benchmarks.worker import timed
from lm_lightning.ops.wkv4 import wkv4


def plain_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, _: tuple) -> tuple[Tensor, ...]:
    nats = F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, reduction="none")
    return nats.sum(), nats.detach(), nats.new_zeros(())


def plain_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def plain_wkv4(decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor, *state: Any) -> tuple[Tensor, ...]:
    outputs = []
    for token in zip(k.split(1, 1), v.split(1, 1), strict=True):
        y, state = wkv4(decay, bonus, *token, state)
        outputs.append(y)
    return torch.cat(outputs, 1), *state


def plain_sinkhorn(x: Tensor, steps: int, eps: float) -> Tensor:
    for step in range(steps):
        x = x / (x.sum(step % 2, keepdim=True) + eps)
    return x


def plain_experts(self: Any, h: Tensor, chosen: Tensor, weights: Tensor, _: Tensor) -> Tensor:
    """Every expert on every token, which is the plain form that compiles as one graph."""
    outputs = (F.silu(h @ self.gate.mT) * (h @ self.up.mT)) @ self.down.mT  # (experts, tokens, width)
    shares = weights.new_zeros(len(h), len(outputs)).scatter(1, chosen.view(len(h), -1), weights.view(len(h), -1))
    return self.shared(h) + (outputs * shares.T[..., None]).sum(0)


GPT, RWKV, SPIKEWHALE = (Work(name, 11_709, 8, 256, {"width": 256}) for name in ("GPT", "RWKV", "SpikeWhale"))
CASES = {  # name: the work, what to replace, and its plain form
    "loss": (Work("GPT", 50_304, 8, 256, {"width": 256}), "ops.loss._ChunkedLoss.apply", plain_loss),
    "rms_norm": (Work("GPT", 257, 8, 256, {"width": 256}), "ops.norm._CpuRMSNorm.apply", plain_rms_norm),
    "wkv4": (RWKV, "ops.wkv4._WKV.apply", plain_wkv4),
    "sinkhorn": (SPIKEWHALE, "ops.sinkhorn._Sinkhorn.apply", plain_sinkhorn),
    "experts": (SPIKEWHALE, "models.spikewhale.experts.Experts._mix", plain_experts),
}


class OperationCounter(TorchDispatchMode):
    """Counts operations other than views. On a GPU, each is about one kernel launch."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def compare(work: Work, target: str, plain: Any, options: Namespace) -> list[str]:
    device = torch.device(options.device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bfloat16")
    torch.manual_seed(0)
    model, loss = ours(work, None, device)
    for parameter in model.to(device).parameters():  # a layer that starts at zero would hide a wrong gradient
        parameter.data += 0.01 * torch.randn_like(parameter)
    inputs, targets = torch.randint(work.vocab_size, (2, work.batch, work.time), device=device)

    def step() -> float:
        """CPU time on a CPU, which other processes disturb less than the clock."""
        model.zero_grad()
        start = time.process_time()
        seconds = timed(lambda: autocast(loss)(inputs, targets).backward(), device)
        return time.process_time() - start if device.type == "cpu" else seconds

    def plain_step() -> float:
        with patch(f"lm_lightning.{target}", plain):
            return step()

    counts, gradients = [], []
    for warm_up in (step, plain_step):
        with OperationCounter() as counter:
            warm_up()
        counts.append(counter.count)
        gradients.append([parameter.grad for parameter in model.parameters()])
    if options.precision == "float32":
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    pairs = [(step(), plain_step()) for _ in range(options.repeats)]
    ratio = median(slow / fast for fast, slow in pairs)
    return [f"{median(fast for fast, _ in pairs):.3g}", f"{ratio:.2f}", *(f"{count:,}" for count in counts)]


def main(argv: list[str] | None = None) -> None:
    options = parse(argv, __doc__, CASES)
    if options.threads:
        torch.set_num_threads(options.threads)
    print_header("Fast path", "Work", "Seconds", "Plain / fast", "Operations", "Operations, plain")
    for name in options.names:
        work, target, plain = CASES[name]
        work = QUICK[work.model.lower()] if options.quick else work
        print_row(name, work, *compare(work, target, plain, options))


if __name__ == "__main__":
    main()
