"""The memory and time of the distillation loss on a CPU as the vocabulary grows, beside a loss on whole logits."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F

from benchmarks.runner import megabytes, print_header, print_row
from benchmarks.timing import timed
from lm_lightning.models import GPT
from lm_lightning.objectives import Distillation


def peak_bytes(function: Callable[[], object]) -> int:
    """The most that the function has allocated at once. It is counted by the allocator, so it never varies."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(vocab_size: int, tokens: int, width: int) -> dict[str, tuple[int, float]]:
    """For each form of the loss: its bytes beyond the weights and their gradients, and its seconds."""
    student, teacher = (GPT(vocab_size, 64, width=width, layers=1, heads=2) for _ in range(2))
    objective = Distillation("in memory")
    objective.teacher = teacher.requires_grad_(False)
    inputs, targets = torch.randint(vocab_size, (2, tokens // 64, 64))
    hidden = student.states({"inputs": inputs}).detach().requires_grad_()

    def chunked() -> torch.Tensor:
        return objective(student, {"inputs": inputs, "targets": targets}, hidden).total

    def whole() -> torch.Tensor:
        log_q, log_p = student.logits(hidden).log_softmax(-1), teacher(inputs).log_softmax(-1)
        kl = F.kl_div(log_q, log_p, reduction="sum", log_target=True)
        return 0.9 * kl + 0.1 * F.nll_loss(log_q.flatten(0, 1), targets.flatten(), reduction="sum")

    def both_passes(loss: Callable[[], torch.Tensor]) -> None:
        torch.autograd.grad(loss(), [hidden, student.head.weight])

    steps = {loss.__name__: partial(both_passes, loss) for loss in (chunked, whole)}
    gradient = student.head.weight.nbytes
    return {name: (peak_bytes(step) - gradient, timed(step, hidden.device)) for name, step in steps.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("Vocabulary", "MB", "MB, whole logits", "Seconds", "Seconds, whole logits")
    for vocab_size in (8_192, 32_768, 131_072):
        sizes, seconds = zip(*measure(vocab_size, tokens=512, width=256).values(), strict=True)
        print_row(f"{vocab_size:,}", *map(megabytes, sizes), *(f"{each:.2f}" for each in seconds))


if __name__ == "__main__":
    main()
