"""From named groups of parameters to one optimiser."""

import torch
from torch import nn

from lm_lightning.errors import import_extra
from lm_lightning.optim.muon import Muon
from lm_lightning.optim.settings import OptimSettings


def build_optimizer(
    groups: dict[str, list[nn.Parameter]], settings: OptimSettings, *, fused: bool = True
) -> torch.optim.Optimizer:
    """Each group carries its `name` and its `peak_lr`, which the schedule scales."""
    settings.check_groups(groups)
    param_groups = []
    for name, parameters in groups.items():
        muon = settings.name == "muon" and name == "matrix"
        lr = (settings.muon_lr if muon else settings.lr) * settings.lr_multipliers.get(name, 1.0)
        decay = settings.weight_decay if {name, "all"} & set(settings.decay_groups) else 0.0
        group = {"params": parameters, "name": name, "lr": lr, "peak_lr": lr, "weight_decay": decay}
        param_groups.append(group | {"momentum": settings.muon_momentum} if muon else group)

    betas = (settings.betas[0], settings.betas[1])
    if settings.name == "adamw8bit":
        return import_extra("bitsandbytes", "bitsandbytes").optim.AdamW8bit(param_groups, betas=betas, eps=settings.eps)
    optimizer = Muon if settings.name == "muon" else torch.optim.AdamW
    return optimizer(param_groups, betas=betas, eps=settings.eps, fused=fused)
