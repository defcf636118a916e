"""The coordinates of a line chart, which page.html draws as SVG."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 380, 290
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 20, 12, HEIGHT - 44
MOST_POINTS, MOST_DOTS, MOST_TICKS = 150, 20, 7
PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")

Curve = tuple[NDArray, NDArray]


@dataclass
class Series:
    """A line, a band around it from `low` to `high`, and dots, in the units of the data."""

    xs: NDArray
    ys: NDArray
    low: NDArray
    high: NDArray
    dots: Curve


def mean_of(curves: list[Curve]) -> Series:
    """The mean of the seeds' curves, and the band between their extremes."""
    count = max(len(xs) for xs, _ in curves)  # with a time budget, seeds stop at different steps
    xs = np.mean([_resampled(xs, count) for xs, _ in curves], 0)
    seeds = np.array([_resampled(ys, count) for _, ys in curves])
    mean, dots = seeds.mean(0), len(xs) if len(xs) <= MOST_DOTS else 0
    return Series(xs, mean, seeds.min(0), seeds.max(0), (xs[:dots], mean[:dots]))


@dataclass
class Line:
    """A series as SVG coordinates."""

    points: str
    band: str
    dots: list[tuple[float, float]]


class Chart:
    """A line for each config. Values above `ceiling` are clipped.

    The x axis is linear from 0 or, if `log_ticks` is given, logarithmic with the ticks that this function chooses.
    """

    def __init__(
        self,
        series: dict[str, Series],
        x_title: str,
        y_title: str,
        ceiling: float | None = None,
        log_ticks: Callable[[float, float], list[float]] | None = None,
    ) -> None:
        self.x_title, self.y_title = x_title, y_title
        xs = np.concatenate([np.append(each.xs, each.dots[0]) for each in series.values()])
        ys = np.concatenate([np.append(each.ys, each.dots[1]) for each in series.values()])
        ceiling = ys.max() if ceiling is None else ceiling
        pad = 0.05 * (ceiling - ys.min()) or 0.1
        self._low, self._high = ys.min() - pad, ceiling + pad
        self._scale: Callable[[float], float] = math.log if log_ticks else float
        left, right = (xs.min() / 1.15, xs.max() * 1.15) if log_ticks else (0, xs.max() or 1.0)
        self._left, self._right = self._scale(left), self._scale(right)
        self.x_ticks = [(self._x(tick), _with_prefix(tick)) for tick in (log_ticks or ticks)(left, right)]
        levels = ticks(self._low, self._high)
        decimals = max(len(f"{level:g}".partition(".")[2]) for level in levels)
        self.y_ticks = [(self._y(level), f"{level:.{decimals}f}") for level in levels]
        self.lines = {name: self._line(each) for name, each in series.items()}

    def _x(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (self._scale(value) - self._left) / (self._right - self._left), 1)

    def _y(self, value: float) -> float:
        return round(float(BOTTOM - (BOTTOM - TOP) * (value - self._low) / (self._high - self._low)), 1)

    def _line(self, series: Series) -> Line:
        curves = [(series.xs, series.ys), (series.xs, series.low), (series.xs, series.high), series.dots]
        mean, low, high, dots = ([(self._x(x), self._y(y)) for x, y in zip(*curve, strict=True)] for curve in curves)
        return Line(_path(mean), _path(low + high[::-1]), dots)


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


def decades(low: float, high: float) -> list[float]:
    """A few round numbers for a logarithmic axis."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        found = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
        if len(found) <= MOST_TICKS:
            break
    return _thinned(found) if len(found) > 1 else ticks(low, high)


def octaves(low: float, high: float) -> list[float]:
    return _thinned([2.0**power for power in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)])


def _thinned(found: list[float]) -> list[float]:
    return found[:: math.ceil(len(found) / MOST_TICKS) or 1]


def _with_prefix(value: float) -> str:
    power = int(math.log10(max(value, 1)) // 3)
    return f"{value / 1000**power:.4g}{PREFIXES[power]}"
