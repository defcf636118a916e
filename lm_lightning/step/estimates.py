"""Rough costs of training on a GPU, from a model's shape alone.

A run's choices come from these and not from a clock, so the same command always chooses the same. The constants are
fitted to uncompiled runs of our architectures on an H200, and are right to a factor of about two.
"""

from typing import Any

from torch import nn

LAUNCH_SECONDS = 7e-4  # the host's time in a micro-batch, for each parameter tensor
EAGER_FLOPS = 2e14  # what uncompiled kernels sustain
ACTIVATION_BYTES = 10  # kept for the backward pass, for each input and output of a matrix; GPT needs a third of it


def launch_seconds(model: nn.Module) -> float:
    return LAUNCH_SECONDS * len(list(model.parameters()))


def kernel_seconds(model: Any, tokens: int) -> float:
    return tokens * model.flops_per_token() / EAGER_FLOPS


def eager_seconds(model: Any, tokens: int) -> float:
    """The time of an uncompiled micro-batch. The host launches kernels while the GPU runs earlier ones."""
    return max(launch_seconds(model), kernel_seconds(model, tokens))


def compile_seconds(model: nn.Module) -> float:
    """The time to compile with an empty cache."""
    return 20 + 0.6 * len(list(model.parameters()))


def micro_batches_to_merge(model: Any, tokens: int, accumulation: int, gpu_bytes: int) -> int:
    """How many micro-batches to run as one: all that leave the GPU waiting for the host and fit in half its memory."""

    def is_tiny(count: int) -> bool:
        fits = memory(model, count * tokens) < gpu_bytes / 2
        return fits and kernel_seconds(model, count * tokens) < launch_seconds(model)

    return max(
        count for count in range(1, accumulation + 1) if accumulation % count == 0 and (count == 1 or is_tiny(count))
    )


def memory(model: Any, tokens: int) -> int:
    """An upper estimate of the bytes for weights, gradients, optimiser state and a micro-batch's activations."""
    matrices = [
        p for name, group in model.parameter_groups().items() if name not in ("embedding", "head") for p in group
    ]
    widths = sum(sum(matrix.shape[-2:]) for matrix in matrices if matrix.ndim > 1)
    return 16 * model.parameter_counts()["total"] + ACTIVATION_BYTES * widths * tokens
