"""Hybrid: pre-norm blocks of a token mixer and a feed-forward, with a choice of mixer for each layer."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lm_lightning.errors import explained, require, require_fraction, require_positive
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.layers import FeedForward, RMSNorm, head_count
from lm_lightning.step.weights import import_class

Spec = str | dict[str, Any]
"""A mixer's name or class path, or a dict with either one as `class_path` and, if wanted, `init_args`."""

MIXERS = {  # imported on use, so that a fork can delete GCLM or RWKV
    "attention": "lm_lightning.models.hybrid.attention.Attention",
    "sliding": "lm_lightning.models.hybrid.attention.SlidingAttention",
    "deltanet": "lm_lightning.models.hybrid.recurrent.GatedDeltaNet",
    "mamba2": "lm_lightning.models.hybrid.recurrent.Mamba2",
    "gclm": "lm_lightning.models.gclm.Convolutions",
    "rwkv7": "lm_lightning.models.rwkv.v7.RWKV7Mix",
}
DEFAULT_MIXERS = ("deltanet", "attention") * 2


class Block(nn.Module):
    def __init__(self, width: int, mixer: nn.Module, ffn_width: int, dropout: float) -> None:
        super().__init__()
        self.mixer_norm = nn.Identity() if getattr(mixer, "has_norm", False) else RMSNorm(width)
        self.mixer = mixer
        self.uses_cache = "cache" in inspect.signature(mixer.forward).parameters
        self.feed_forward_norm = RMSNorm(width)
        self.feed_forward = FeedForward(width, ffn_width, gated=False)
        self.dropout = nn.Dropout(dropout)
        nn.init.zeros_(self.feed_forward.down.weight)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        h = self.mixer_norm(x)
        x = x + self.dropout(self.mixer(h, cache=cache) if self.uses_cache else self.mixer(h))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Hybrid(LanguageModel):
    """A stack in which each layer has its own kind of token mixer.

    Args:
        mixers: Each layer's mixer: attention, sliding, deltanet, mamba2, gclm, rwkv7, or the class path of your own
            module. A dict of class_path and init_args gives a mixer options. By default deltanet and attention, twice.
        width: Width of the residual stream.
        layers: Number of blocks, over which the pattern of mixers repeats; one for each mixer if not given.
        head_dim: Size of a head, in every mixer that has heads; if not given, about 32, 64 or 128 as the width grows.
        window: Tokens that sliding attention sees.
        ffn_width: Inner width of the feed-forward; 4 x width if not given.
        dropout: Dropout on each residual branch.
    """

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        mixers: list[Spec] | None = None,
        width: int = 256,
        layers: int | None = None,
        head_dim: int | None = None,
        window: int = 64,
        ffn_width: int | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_positive(width=width, layers=layers, head_dim=head_dim, window=window, ffn_width=ffn_width)
        mixers = list(DEFAULT_MIXERS) if mixers is None else mixers  # first, so that the hyperparameters record both
        head_dim = head_dim or width // head_count(width)
        super().__init__(vocab_size, seq_len, **kwargs)
        require_fraction(dropout=dropout)
        require(mixers, f"mixers is empty: name at least one of {', '.join(MIXERS)}")
        for spec in mixers:
            _name_and_arguments(spec)  # an unknown name is the first thing to report
        layers, pattern = layers or len(mixers), _pattern(mixers)
        require(
            layers % len(pattern) == 0, f"layers ({layers}) must be a multiple of {len(pattern)}, to repeat the mixers"
        )
        shared = {"head_dim": head_dim, "window": window, "seq_len": seq_len}

        self.embedding = nn.Embedding(vocab_size, width)
        blocks = [
            Block(width, _build_mixer(spec, width, shared), ffn_width or 4 * width, dropout)
            for spec in pattern * (layers // len(pattern))
        ]
        self.blocks = nn.ModuleList(blocks)
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.uses_cache = all(block.uses_cache for block in blocks)
        self.unlimited_context = all(getattr(block.mixer, "unlimited_context", False) for block in blocks)

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, cache)
        return self.norm(x)

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        """Keep convolution kernels and thin projections away from Muon."""
        is_conv = isinstance(self.get_submodule(name.rpartition(".")[0]), nn.Conv1d) and parameter.ndim > 1
        if is_conv or name.endswith(".kernel"):
            return "kernel"
        if "_lora." in name or name.endswith(".rates.weight"):
            return "low_rank"
        return super().parameter_group(name, parameter)

    def mixing_flops(self, seq_len: int) -> float:
        # A mixer may be any `nn.Module`, so it has no base class that could declare this method.
        return sum(getattr(block.mixer, "mixing_flops", lambda _: 0)(seq_len) for block in self.blocks)

    @classmethod
    def named_classes(cls, settings: dict[str, Any]) -> list[str]:
        names = [_name_and_arguments(spec)[0] for spec in settings.get("mixers") or ()]
        return [name for name in names if name not in MIXERS]

    @classmethod
    def imported_classes(cls, settings: dict[str, Any]) -> list[str]:
        names = [_name_and_arguments(spec)[0] for spec in settings.get("mixers") or DEFAULT_MIXERS]
        return [MIXERS.get(name, name) for name in names]

    @classmethod
    def shape_at(cls, settings: dict[str, Any], width: int, layers: int) -> dict[str, Any]:
        """For `--size`: repeat the pattern of mixers a whole number of times."""
        period = len(_pattern(settings["mixers"] or DEFAULT_MIXERS))
        return {"layers": period * max(1, round(layers / period))}


def _pattern(mixers: Sequence[Spec]) -> list[Spec]:
    """The shortest list that gives `mixers` when it is repeated."""
    whole = list(mixers)
    return next(whole[:n] for n in range(1, len(whole) + 1) if whole[:n] * (len(whole) // n) == whole)


def _name_and_arguments(spec: Spec) -> tuple[str, dict[str, Any]]:
    entry: Any = {"class_path": spec} if isinstance(spec, str) else spec
    require(
        isinstance(entry, dict)
        and isinstance(entry.get("class_path"), str)
        and isinstance(entry.get("init_args") or {}, dict)
        and entry.keys() <= {"class_path", "init_args"},
        f"a mixer is a name, or a dict of class_path and init_args, not {str(spec)[:80]}",
    )
    name = entry["class_path"]
    require(
        name in MIXERS or "." in name,
        f"there is no mixer {name!r}: choose from {', '.join(MIXERS)}, or give a class path such as my.Mixer",
    )
    return name, entry.get("init_args") or {}


def _build_mixer(spec: Spec, width: int, shared: dict[str, Any]) -> nn.Module:
    """The constructor gets the width first, then those of `shared` that it names, and the spec's own arguments."""
    name, arguments = _name_and_arguments(spec)
    cls = import_class(MIXERS.get(name, name))
    require(isinstance(cls, type) and issubclass(cls, nn.Module), f"the mixer {name} is not an nn.Module")
    signature = inspect.signature(cls)
    arguments = {key: value for key, value in shared.items() if key in signature.parameters} | arguments
    with explained(f"the mixer {name} takes ({', '.join(signature.parameters)})", TypeError):
        signature.bind(width, **arguments)
    return cls(width, **arguments)
