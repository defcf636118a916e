"""Build one optimiser from named groups of parameters."""

from collections.abc import Iterable

import torch
from torch import nn

from lm_lightning.errors import import_extra
from lm_lightning.optim.muon import Muon
from lm_lightning.optim.settings import OptimSettings


def build_optimizer(
    groups: dict[str, list[nn.Parameter]],
    settings: OptimSettings,
    *,
    fused: bool = True,
    transposed: Iterable[nn.Parameter] = (),
) -> torch.optim.Optimizer:
    """Build the optimiser. Each of its groups has a `name`, and a `peak_lr` that the schedule scales.

    `transposed` lists the matrices that are stored as (inputs, outputs). Muon scales their steps by the true shape.
    """
    transposed = set(transposed)
    settings.check_groups(groups)
    param_groups = []
    for name, parameters in groups.items():
        muon = settings.name == "muon" and name == "matrix"
        lr = (settings.muon_lr if muon else settings.lr) * settings.lr_multipliers.get(name, 1.0)
        decay = settings.weight_decay if {name, "all"} & set(settings.decay_groups) else 0.0
        group = {"params": parameters, "name": name, "lr": lr, "peak_lr": lr, "weight_decay": decay}
        if muon:
            group |= {"momentum": settings.muon_momentum, "transposed": [p in transposed for p in parameters]}
        param_groups.append(group)

    betas = (settings.betas[0], settings.betas[1])
    if settings.name == "adamw8bit":
        return import_extra("bitsandbytes", "bitsandbytes").optim.AdamW8bit(param_groups, betas=betas, eps=settings.eps)
    optimizer = Muon if settings.name == "muon" else torch.optim.AdamW
    return optimizer(param_groups, betas=betas, eps=settings.eps, fused=fused)
