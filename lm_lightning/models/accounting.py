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
    sizes = {name: sum(p.numel() for p in group) for name, group in parameter_groups(model).items()}
    total = sum(sizes.values())
    non_embedding = total - sizes.get("embedding", 0) - sizes.get("head", 0)
    return {"total": total, "active": total - model.idle_parameters(), "non_embedding": non_embedding}


def flops_per_token(model: Any, seq_len: int | None = None) -> float:
    """Training FLOPs, forward and backward: 6 for each matrix weight that a token uses, plus the token mixing."""
    groups = parameter_groups(model)
    tables = {id(p) for name in ("embedding", "head", "vector") for p in groups.get(name, ())}
    weights = sum(p.numel() for p in model.parameters() if p.ndim > 1 and id(p) not in tables)
    weights += sum(p.numel() for p in model.head.parameters() if p.ndim > 1)  # a tied head is still a matmul
    return 6 * (weights - model.idle_parameters()) + 3 * model.mixing_flops(seq_len or model.seq_len)
