"""The coordinates of a line chart, which page.html draws as SVG."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 380, 290
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 20, 12, HEIGHT - 44
MOST_POINTS, MOST_DOTS = 150, 20
PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")

Curve = tuple[NDArray, NDArray]


@dataclass
class Line:
    """The mean of several curves and the band between their extremes, as SVG coordinates."""

    points: str
    band: str
    dots: list[tuple[float, float]]


class Chart:
    """One line for each of `groups`, which holds a curve for each seed. Values above `ceiling` are clipped."""

    def __init__(self, groups: list[list[Curve]], title: str, ceiling: float) -> None:
        curves = [curve for group in groups for curve in group]
        self.title = title
        self._right = max(np.mean([xs[-1] for xs, _ in group]) for group in groups if group) or 1.0
        low = min(ys.min() for _, ys in curves)
        pad = 0.05 * (ceiling - low) or 0.1
        self._low, self._high = low - pad, ceiling + pad
        self.x_ticks = [(self._x(tick), _with_prefix(tick)) for tick in ticks(0, self._right)]
        levels = ticks(self._low, self._high)
        decimals = max(len(f"{level:g}".partition(".")[2]) for level in levels)
        self.y_ticks = [(self._y(level), f"{level:.{decimals}f}") for level in levels]
        self.lines = [self._line(group) if group else None for group in groups]

    def _x(self, value: float) -> float:
        return round(float(LEFT + (RIGHT - LEFT) * value / self._right), 1)

    def _y(self, value: float) -> float:
        return round(float(BOTTOM - (BOTTOM - TOP) * (value - self._low) / (self._high - self._low)), 1)

    def _line(self, curves: list[Curve]) -> Line:
        count = max(len(xs) for xs, _ in curves)  # with a time budget, seeds stop at different steps
        xs = np.mean([_resampled(xs, count) for xs, _ in curves], 0)
        seeds = np.array([_resampled(ys, count) for _, ys in curves])
        mean, low, high = (
            [(self._x(x), self._y(y)) for x, y in zip(xs, ys, strict=True)]
            for ys in (seeds.mean(0), seeds.min(0), seeds.max(0))
        )
        return Line(_path(mean), _path(low + high[::-1]), mean if len(mean) <= MOST_DOTS else [])


def _resampled(values: NDArray, count: int) -> NDArray:
    """Interpolate to `count` points, then average neighbours if there are too many to draw."""
    stretched = np.interp(np.linspace(0, len(values) - 1, count), np.arange(len(values)), values)
    return np.array([part.mean() for part in np.array_split(stretched, min(count, MOST_POINTS))])


def _path(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def ticks(low: float, high: float) -> list[float]:
    """At most six round numbers between `low` and `high`."""
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) < 6)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _with_prefix(value: float) -> str:
    power = int(math.log10(max(value, 1)) // 3)
    return f"{value / 1000**power:g}{PREFIXES[power]}"
