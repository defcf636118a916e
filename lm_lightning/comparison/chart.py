"""The geometry of a line chart. The page's template draws it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 380, 290
LEFT, RIGHT, TOP, BOTTOM = 50, WIDTH - 18, 10, HEIGHT - 44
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
    """`groups` has, for each line, the curves of its seeds. Values above `ceiling` run off the top."""

    def __init__(self, groups: list[list[Curve]], title: str, ceiling: float) -> None:
        curves = [curve for group in groups for curve in group]
        self.title, self._right = title, max(xs[-1] for xs, _ in curves) or 1.0
        low = min(ys.min() for _, ys in curves)
        pad = 0.05 * (ceiling - low) or 0.1
        self._low, self._high = low - pad, ceiling + pad
        self.x_ticks = [(self._x(tick), _with_prefix(tick)) for tick in ticks(0, self._right)]
        self.y_ticks = [(self._y(tick), f"{tick:g}") for tick in ticks(self._low, self._high)]
        self.lines = [self._line(group) if group else None for group in groups]

    def _x(self, value: float) -> float:
        return round(float(LEFT + (RIGHT - LEFT) * value / self._right), 1)

    def _y(self, value: float) -> float:
        return round(float(BOTTOM - (BOTTOM - TOP) * (value - self._low) / (self._high - self._low)), 1)

    def _line(self, curves: list[Curve]) -> Line:
        # Under a clock, seeds stop at different steps: they are lined up by the share of the run that is behind them.
        longest = max((xs for xs, _ in curves), key=len)
        shares = longest / (longest[-1] or 1)
        xs = _thinned(shares * np.mean([xs[-1] for xs, _ in curves]))
        seeds = np.array([_thinned(np.interp(shares * own[-1], own, ys)) for own, ys in curves])
        mean, low, high = (
            [(self._x(x), self._y(y)) for x, y in zip(xs, ys, strict=True)]
            for ys in (seeds.mean(0), seeds.min(0), seeds.max(0))
        )
        return Line(_path(mean), _path(low + high[::-1]), mean if len(mean) <= MOST_DOTS else [])


def _thinned(values: NDArray) -> NDArray:
    return np.array([part.mean() for part in np.array_split(values, min(len(values), MOST_POINTS))])


def _path(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def ticks(low: float, high: float) -> list[float]:
    """Round numbers in the range, six at most."""
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) < 6)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _with_prefix(value: float) -> str:
    power = int(math.log10(max(value, 1)) // 3)
    return f"{value / 1000**power:g}{PREFIXES[power]}"
