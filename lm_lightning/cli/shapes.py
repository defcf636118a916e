"""Find the width and depth at which an architecture has a given number of non-embedding parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lm_lightning.errors import UserError
from lm_lightning.models import LanguageModel
from lm_lightning.models.layers import head_count

GOOD, TOLERANCE = 0.05, 0.10  # the roundest width within GOOD of the size wins; otherwise the closest one does
ROUNDEST = 128
ATTEMPTS = 24  # widths to try around one estimate


class SizeError(UserError):
    """An architecture cannot be given a size."""


def depth_for(size: int) -> int:
    """The depth of a transformer of this size that is 64 times as wide as deep. Recall needs two layers."""
    return max(2, round((size / (12 * 64**2)) ** (1 / 3)))


def usual_shape(settings: dict[str, Any], width: int, layers: int) -> dict[str, Any]:
    """The arguments for a width and depth, among those that `settings` has. Their proportions stay as they are."""
    shape = {"width": width, "layers": layers}
    growth = width / settings["width"] if settings.get("width") else 1
    heads = head_count(width)
    if settings.get("heads") and settings.get("head_dim"):  # together they need not span the width
        shape["heads"] = max(1, round(settings["heads"] * growth))
    elif settings.get("heads"):
        shape["heads"] = heads
    elif settings.get("head_dim"):
        shape["head_dim"] = width // heads
    if "heads" in shape and (settings.get("kv_heads") or 1) > 1:
        wanted = shape["heads"] * settings["kv_heads"] / settings["heads"]
        divisors = [count for count in range(1, shape["heads"] + 1) if shape["heads"] % count == 0]
        shape["kv_heads"] = min(divisors, key=lambda count: abs(count - wanted))
    if isinstance(settings.get("ffn_width"), int):
        shape["ffn_width"] = max(1, round(settings["ffn_width"] * growth))
    return {name: value for name, value in shape.items() if name in settings}


@dataclass
class ShapeSearch:
    """Builds a class on the meta device, which takes no memory, until it has about `size` parameters.

    Args:
        cls: The architecture. Its class method `shape_at(settings, width, layers)` amends `usual_shape`.
        settings: All of the constructor's arguments.
        fixed: The arguments that must stay as they are.
        size: The non-embedding parameters that are wanted.
    """

    cls: type[LanguageModel]
    settings: dict[str, Any]
    fixed: set[str]
    size: int
    counts: dict[tuple[int, int], int | None] = field(default_factory=dict)  # by width and depth; None if refused
    refusal: str = ""

    def best(self) -> tuple[dict[str, Any], int]:
        """The arguments to change, and the size that they give. It may be far from the wanted one."""
        name = self.cls.__name__
        if not ({"width", "layers"} <= self.settings.keys() or self.cls.shape_at(self.settings, ROUNDEST, 2)):
            raise SizeError(f"{name} has no `width` and `layers` for --size to set: give it a `shape_at` method")
        for width, layers in self._candidates():
            if (count := self._count(width, layers)) and self._error(count) <= GOOD:
                return self._shape(width, layers), count
        built = {key: count for key, count in self.counts.items() if count}
        if not built:
            raise SizeError(f"{name} cannot be built at any width near --size {self.size:,}: {self.refusal}")
        closest = min(built, key=lambda key: self._error(built[key]))
        return self._shape(*closest), built[closest]

    def _candidates(self) -> Iterator[tuple[int, int]]:
        layers = self.settings["layers"] if "layers" in self.fixed else depth_for(self.size)
        if "width" in self.fixed:
            width = self.settings["width"]
            shallow, deep = self._count(width, layers), self._count(width, 2 * layers)
            if shallow and deep and deep > shallow:
                exact = layers * (1 + (self.size - shallow) / (deep - shallow))
                yield from ((width, min(max(1, rounded(exact)), 256)) for rounded in (math.floor, math.ceil))
            return
        estimate = math.sqrt(self.size / (12 * layers))
        for _ in range(5):  # the size grows about as the square of the width
            nearby = sorted(_widths_near(estimate, 0.3), key=lambda width: (width % 8 > 0, abs(width - estimate)))
            width = next((width for width in nearby[:ATTEMPTS] if self._count(width, layers)), 0)
            if not width:
                break
            estimate = width * math.sqrt(self.size / (self._count(width, layers) or 1))
        nearby = _widths_near(estimate, 0.06)
        nearby.sort(key=lambda width: (-math.gcd(width, ROUNDEST), abs(width - estimate)))
        yield from ((width, layers) for width in nearby[:ATTEMPTS])

    def _shape(self, width: int, layers: int) -> dict[str, Any]:
        shape = usual_shape(self.settings, width, layers) | self.cls.shape_at(self.settings, width, layers)
        return {name: value for name, value in shape.items() if name not in self.fixed}

    def _count(self, width: int, layers: int) -> int | None:
        if (width, layers) not in self.counts:
            try:
                model = _build(self.cls, self.settings | self._shape(width, layers))
                self.counts[width, layers] = model.parameter_counts()["non_embedding"]
            except (UserError, ValueError, AssertionError) as error:  # such as a width that the heads do not divide
                self.counts[width, layers], self.refusal = None, self.refusal or str(error) or repr(error)
        return self.counts[width, layers]

    def _error(self, count: int) -> float:
        return abs(count / self.size - 1)


def _build(cls: type[LanguageModel], settings: dict[str, Any]) -> LanguageModel:
    try:
        with torch.device("meta"):
            return cls(**settings)
    except (RuntimeError, NotImplementedError):  # the constructor reads a tensor's values, which needs real memory
        return cls(**settings)


def _widths_near(estimate: float, spread: float) -> list[int]:
    """Even widths within a relative distance of the estimate, and always the nearest on each side."""
    estimate = min(estimate, 2**17)
    low, high = math.floor(estimate * (1 - spread) / 2), math.ceil(estimate * (1 + spread) / 2)
    return [2 * half for half in range(max(1, low), max(1, high) + 1)]
