"""Axes that place a value as a percentage of the plot, so that figures stretch while their text keeps its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from swe2_trl.analysis.report.formats import Unit, scientific

_MARGIN = 0.05
_NARROWEST_SPAN = 0.04  # Of the values' size. Zooming in further would dress up rounding as a difference.
_LOG_RATIO = 60  # Beyond this, the smallest value would be lost in a linear axis's margin.
_PHONE_CHARACTERS = 32  # How much text fits along a horizontal axis on a phone.


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False
    floor: float = 0
    """Where a log axis draws zero."""

    def at(self, value: float) -> float:
        """How far along the axis `value` lies, in percent."""
        place = math.log10(max(value, self.floor)) if self.log else value
        return round(100 * (place - self.low) / (self.high - self.low), 2)

    def down(self, value: float) -> float:
        """The same for a vertical axis, which SVG measures from the top."""
        return round(100 - self.at(value), 2)

    def value(self, percent: float) -> float:
        place = self.low + (self.high - self.low) * percent / 100
        return 10**place if self.log else place

    @property
    def widest(self) -> str:
        return max(self.ticks.values(), key=len)

    @property
    def narrow_stride(self) -> int:
        """On a phone, only every so-many-th label has room."""
        return math.ceil(len(self.ticks) * (len(self.widest) + 1) / _PHONE_CHARACTERS)


def linear_axis(values: Iterable[float], unit: Unit, most_ticks: int = 6) -> Axis:
    """An axis around `values`. It starts at zero when that costs little room."""
    low, high = _widened(*_extent(values), unit)
    if 0 < low < 0.25 * high:
        low = 0
    margin = _MARGIN * (high - low)
    start, end = (low if low == 0 else low - margin), high + margin
    ticks = _round_ticks(start, end, unit, most_ticks)
    if unit.suffix == "%" and high <= 1:
        ticks = {value: label for value, label in ticks.items() if value <= 1 + 1e-9}
    return Axis(start, end, ticks)


def step_axis(last_step: float) -> Axis:
    end = max(last_step, 1)
    return Axis(0, end, _round_ticks(0, end, Unit(), most=min(6, int(end) + 1)))


def log_axis(values: Iterable[float], unit: Unit, most_ticks: int = 6) -> Axis:
    """A log axis. Exact zeros get a line of their own below the rest."""
    values = list(values)
    positive = [value for value in values if value > 0]
    if not positive:
        return Axis(-1, 1, {0: unit(0, 0)})
    low, high = math.floor(math.log10(min(positive))), math.ceil(math.log10(max(positive)))
    high = max(high, low + 1)
    stride = math.ceil((high - low) / (most_ticks - 1))
    low = high - stride * math.ceil((high - low) / stride)
    powers = range(low, high + 1, stride)
    multiples = (1, 2, 5) if high - low == 1 else (1, 3) if high - low == 2 else (1,)
    marks = [m * 10.0**power for power in powers for m in multiples if m == 1 or power < high]
    ticks = {mark: _log_label(mark, unit, plain=low >= (-7 if unit.prefix else -4) and high <= 6) for mark in marks}
    if len(positive) < len(values):
        low -= stride
        ticks = {0: unit(0, 0)} | ticks
    margin = (high - low) * _MARGIN / 2
    return Axis(low - margin, high + margin, ticks, log=True, floor=10.0**low)


def fitting_axis(values: Iterable[float], unit: Unit, typical: Iterable[float], most_ticks: int = 6) -> Axis:
    """Linear, unless the `typical` values lie orders of magnitude apart."""
    low, high = _extent(value for value in typical if value > 0)
    if high > _LOG_RATIO * low:
        return log_axis(values, unit, most_ticks)
    return linear_axis(values, unit, most_ticks)


def _extent(values: Iterable[float]) -> tuple[float, float]:
    values = list(values)
    return min(values, default=0), max(values, default=0)


def _widened(low: float, high: float, unit: Unit) -> tuple[float, float]:
    if low == high == 0:
        return 0, 1
    lacking = _NARROWEST_SPAN * max(abs(low), abs(high)) - (high - low)
    if lacking <= 0:
        return low, high
    if unit.suffix == "%" and high <= 1 < high + lacking / 2:
        return low - lacking, high
    return low - lacking / 2, high + lacking / 2


def _round_ticks(start: float, end: float, unit: Unit, most: int) -> dict[float, str]:
    """As many round values between the ends as `most` allows, each with just the decimals that it needs."""
    power = math.floor(math.log10((end - start) / most))
    for gap in (multiple * 10.0**power for multiple in (1, 2, 5, 10, 20)):
        counts = range(math.ceil(start / gap - 1e-9), math.floor(end / gap + 1e-9) + 1)
        if len(counts) <= most:
            break
    decimals = max(0, -math.floor(math.log10(gap * unit.factor) + 1e-9))
    if unit.prefix == "$" and decimals == 1:
        decimals = 2
    if decimals > (7 if unit.prefix else 5) or gap >= 1e7:
        return {n * gap: unit.prefix + scientific(n * gap) if n else unit(0, 0) for n in counts}
    return {n * gap: unit(n * gap, decimals if n else 0) for n in counts}


def _log_label(mark: float, unit: Unit, plain: bool) -> str:
    if not plain:
        return unit.prefix + scientific(mark) + unit.suffix
    return unit(mark, max(0, -math.floor(math.log10(mark) + 1e-9)))
