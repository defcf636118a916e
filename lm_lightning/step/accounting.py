"""What a model costs: its parameters, its FLOPs, and rough times and memory on a GPU."""

from dataclasses import dataclass
from typing import Self

from torch import nn

Groups = dict[str, list[nn.Parameter]]
"""A model's parameters, by the name of their optimiser group."""

# These are fitted to uncompiled runs of our architectures on an H200, and are right to a factor of about two.
LAUNCH_SECONDS = 7e-4  # the host's time in a micro-batch, for each parameter tensor
EAGER_FLOPS = 2e14  # what uncompiled kernels sustain
ACTIVATION_BYTES = 10  # kept for the backward pass, for each input and output of a matrix; GPT needs a third of it


def weight_count(parameter: nn.Parameter) -> int:
    return parameter.numel() * (1 if parameter.is_floating_point() else 2)  # two 4-bit weights share a byte


def parameter_counts(groups: Groups, idle: int) -> dict[str, int]:
    sizes = {name: sum(map(weight_count, group)) for name, group in groups.items()}
    total = sum(sizes.values())
    non_embedding = total - sizes.get("embedding", 0) - sizes.get("head", 0)
    return {"total": total, "active": total - idle, "non_embedding": non_embedding}


def matmul_weights(groups: Groups, head: nn.Module, *, only_trained: bool = False) -> int:
    """Count the weights that a token is multiplied by. Each costs 2 FLOPs in a forward pass."""
    weights = [*_block_matrices(groups), *head.parameters()]  # the head is a matmul even if it is tied to the embedding
    if only_trained:
        weights = [weight for weight in weights if weight.requires_grad]
    return sum(weight_count(weight) for weight in weights if weight.ndim > 1)


def _block_matrices(groups: Groups) -> list[nn.Parameter]:
    others = [group for name, group in groups.items() if name not in ("embedding", "head", "vector")]
    return [parameter for group in others for parameter in group if parameter.ndim > 1]


@dataclass(frozen=True)
class Costs:
    """Estimates for training on a GPU. They come from the model's shape and not from a clock, so they never vary."""

    tensors: int
    weights: int
    widths: int  # the inputs and outputs of all matrices in the blocks
    flops_per_token: float

    @classmethod
    def of(cls, groups: Groups, flops_per_token: float) -> Self:
        parameters = [parameter for group in groups.values() for parameter in group]
        widths = sum(sum(matrix.shape[-2:]) for matrix in _block_matrices(groups))
        return cls(len(parameters), sum(map(weight_count, parameters)), widths, flops_per_token)

    def eager_seconds(self, tokens: int) -> float:
        """The time of an uncompiled micro-batch. The host launches kernels while the GPU runs earlier ones."""
        return max(LAUNCH_SECONDS * self.tensors, tokens * self.flops_per_token / EAGER_FLOPS)

    def compile_seconds(self) -> float:
        """The time to compile with an empty cache."""
        return 20 + 0.6 * self.tensors

    def memory(self, tokens: int) -> int:
        """At most the bytes for the weights, gradients, optimiser state and a micro-batch's activations."""
        return 16 * self.weights + ACTIVATION_BYTES * self.widths * tokens

    def micro_batches_to_merge(self, tokens: int, accumulation: int, gpu_bytes: int) -> int:
        """How many micro-batches to run as one: as many as take no longer than one, and fit in half the GPU."""
        for count in range(accumulation, 1, -1):
            is_free = self.eager_seconds(count * tokens) == self.eager_seconds(0)
            if accumulation % count == 0 and is_free and self.memory(count * tokens) < gpu_bytes / 2:
                return count
        return 1
