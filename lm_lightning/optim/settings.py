"""The options under `--model.optim`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from lm_lightning.errors import require, require_positive


@dataclass
class OptimSettings:
    """How a model is optimised.

    Args:
        name: `adamw`; `adamw8bit` (needs the bitsandbytes extra); or `muon`, which is Muon for the `matrix` group
            and AdamW for the rest.
        lr: Peak learning rate of AdamW.
        betas: AdamW's averaging rates.
        eps: AdamW's epsilon.
        weight_decay: Decoupled weight decay.
        decay_groups: The parameter groups that decay, or `[all]`. Every model has `embedding`, `head`, `matrix` and
            `vector`; some add their own.
        lr_multipliers: A factor on the learning rate, by group.
        muon_lr: Peak learning rate of Muon.
        muon_momentum: Muon's Nesterov momentum.
        clip: The largest gradient norm; null turns clipping off.
        warmup: Steps of linear warm-up, or below 1 a fraction of the run.
        schedule: The rate after warm-up. `wsd` holds it, then lowers it linearly over the last `decay_fraction`.
        decay_fraction: The part of the run over which `wsd` decays.
        min_lr_ratio: The final rate, as a fraction of the peak.
    """

    name: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    decay_groups: list[str] = field(default_factory=lambda: ["matrix", "head"])
    lr_multipliers: dict[str, float] = field(default_factory=dict)
    muon_lr: float = 0.02
    muon_momentum: float = 0.95
    clip: float | None = 1.0
    warmup: float = 0.05
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    decay_fraction: float = 0.4
    min_lr_ratio: float = 0.0

    def __post_init__(self) -> None:
        require_positive(**{f"optim.{name}": getattr(self, name) for name in ("lr", "muon_lr", "clip", "eps")})
        for name in ("weight_decay", "warmup"):
            require(getattr(self, name) >= 0, f"optim.{name} cannot be negative")
        require(min(self.lr_multipliers.values(), default=0) >= 0, "optim.lr_multipliers cannot be negative")
        for name in ("decay_fraction", "min_lr_ratio", "muon_momentum"):
            require(0 <= getattr(self, name) <= 1, f"optim.{name} must be from 0 to 1, not {getattr(self, name)}")
        require(all(0 <= beta < 1 for beta in self.betas), f"optim.betas must be from 0 to below 1, not {self.betas}")
        require(self.name in ("adamw", "adamw8bit", "muon"), f"optim.name {self.name!r} is not an optimiser")
        require(self.schedule in ("cosine", "linear", "constant", "wsd"), f"no optim.schedule is {self.schedule!r}")

    def check_groups(self, groups: Iterable[str]) -> None:
        """Refuse the name of a parameter group that a model with these groups does not have."""
        known = sorted({"embedding", "head", "matrix", "vector", *groups})
        for name in (*self.lr_multipliers, *(set(self.decay_groups) - {"all"})):
            require(name in known, f"this model has no parameter group {name!r}; it has {', '.join(known)}")
