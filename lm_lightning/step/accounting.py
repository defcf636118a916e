"""The parameters and FLOPs of a `LanguageModel`. Each function is also a method of that class."""

from collections import defaultdict
from typing import Any

from torch import nn


def parameter_groups(model: Any) -> dict[str, list[nn.Parameter]]:
    """The parameters, by the name of their optimiser group."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        groups[model.parameter_group(name, parameter)].append(parameter)
    return dict(groups)


def parameter_counts(model: Any) -> dict[str, int]:
    """`total`; `active`, which one token uses; and `non_embedding`, which leaves out the embeddings and the head."""
    sizes = {name: sum(map(_size, group)) for name, group in parameter_groups(model).items()}
    total = sum(sizes.values())
    non_embedding = total - sizes.get("embedding", 0) - sizes.get("head", 0)
    return {"total": total, "active": total - model.idle_parameters(), "non_embedding": non_embedding}


def flops_per_token(model: Any, seq_len: int | None = None) -> float:
    """Training FLOPs, forward and backward: 6 for each matrix weight that a token uses, plus the token mixing.

    A frozen weight needs no gradient of its own, and counts 4.
    """
    groups = parameter_groups(model)
    tables = {id(p) for name in ("embedding", "head", "vector") for p in groups.get(name, ())}
    weights = [p for p in model.parameters() if id(p) not in tables] + list(model.head.parameters())  # even if tied
    flops = sum(_size(p) * (6 if p.requires_grad else 4) for p in weights if p.ndim > 1)
    idle = model.idle_parameters() * (4 if model.adapters else 6)
    return flops - idle + 3 * model.mixing_flops(seq_len or model.seq_len)


def _size(parameter: nn.Parameter) -> int:
    return parameter.numel() * (1 if parameter.is_floating_point() else 2)  # two 4-bit weights share a byte
