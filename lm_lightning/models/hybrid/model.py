"""Hybrid: pre-norm blocks of a token mixer and a feed-forward, with a choice of mixer for each layer."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from lm_lightning.errors import require, require_fraction, require_positive
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.hybrid.mixers import (
    MIXERS,
    Spec,
    build_mixer,
    mixer_class,
    name_and_arguments,
    require_trusted,
)
from lm_lightning.models.layers import FeedForward, RMSNorm
from lm_lightning.step.shapes import head_count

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
        self.trust({"mixers": mixers})  # an unknown name is the first thing to report
        layers, pattern = layers or len(mixers), _pattern(mixers)
        require(
            layers % len(pattern) == 0, f"layers ({layers}) must be a multiple of {len(pattern)}, to repeat the mixers"
        )
        shared = {"head_dim": head_dim, "window": window, "seq_len": seq_len}

        self.embedding = nn.Embedding(vocab_size, width)
        blocks = [
            Block(width, build_mixer(spec, width, shared), ffn_width or 4 * width, dropout)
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
        mixers: list[Any] = [block.mixer for block in self.blocks]
        return sum(mixer.mixing_flops(seq_len) for mixer in mixers if hasattr(mixer, "mixing_flops"))

    @classmethod
    def trust(cls, settings: dict[str, Any]) -> None:
        """Import the mixers in settings that the user gave, so that `from_settings` accepts them from a checkpoint."""
        for spec in settings.get("mixers") or ():
            mixer_class(name_and_arguments(spec)[0])

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        for spec in settings.get("mixers") or ():
            require_trusted(spec)
        return cls(**settings)

    @classmethod
    def shape_at(cls, settings: dict[str, Any], width: int, layers: int) -> dict[str, Any]:
        """For `--size`: repeat the pattern of mixers a whole number of times."""
        period = len(_pattern(settings["mixers"] or DEFAULT_MIXERS))
        return {"layers": period * max(1, round(layers / period))}


def _pattern(mixers: Sequence[Spec]) -> list[Spec]:
    """The shortest list that gives `mixers` when it is repeated."""
    whole = list(mixers)
    return next(whole[:n] for n in range(1, len(whole) + 1) if whole[:n] * (len(whole) // n) == whole)
