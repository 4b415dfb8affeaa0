"""Placing labels beside points so that they cover as little as possible, at every width of the page."""

import math
from dataclasses import dataclass

import numpy as np

Spot = tuple[float, float]

# The plot in pixels: on a phone, in one of several columns, and on a wide page.
_SIZES = np.array([(280, 320), (460, 320), (900, 420)]) / 100
_CHARACTER_WIDTH, _HALF_HEIGHT, _MARK_RADIUS = 7.8, 8, 9
_DISTANCES = (13, 26, 44, 64, 88)
_DIRECTIONS = 12


@dataclass(frozen=True)
class Label:
    text: str
    kind: str
    """CSS classes."""
    x: float
    y: float
    dx: float
    dy: float
    """From the point at (x, y) percent to the label's centre, in pixels."""
    leader: Spot | None
    """Where a line from the point ends, for a label that had to move away."""


class Labeller:
    """Places labels one by one, each in the best place that the earlier ones left."""

    def __init__(self, marks: list[Spot], lines: list[list[Spot]]) -> None:
        self._taken = [_box(mark, (0, 0), (_MARK_RADIUS, _MARK_RADIUS)) for mark in marks]
        self._ink = np.concatenate([np.empty((0, 2)), *map(_sampled, lines)]) * _SIZES[:, None]

    def place(self, text: str, kind: str, spot: Spot, degrees: float) -> Label:
        """`degrees` is the preferred direction, anticlockwise from the right."""
        half = (len(text) * _CHARACTER_WIDTH / 2 + 2, _HALF_HEIGHT)
        options = []
        for distance in _DISTANCES:
            for turn in np.linspace(-180, 180, _DIRECTIONS, endpoint=False):
                cos, sin = math.cos(math.radians(degrees + turn)), -math.sin(math.radians(degrees + turn))
                near = (round(distance * cos, 1), round(distance * sin, 1))
                centre = (near[0] + half[0] * _clamp(2 * cos), near[1] + half[1] * _clamp(2 * sin))
                cost = self._cost(_box(spot, centre, half)) + 2 * distance + abs(turn) / 8
                options.append((cost, distance, near, centre))
        _, distance, near, centre = min(options)
        self._taken.append(_box(spot, centre, half))
        return Label(text, kind, *spot, round(centre[0], 1), round(centre[1], 1), near if distance > 20 else None)

    def _cost(self, box: np.ndarray) -> float:
        low, high = box[:, 0], box[:, 1]
        taken = np.array(self._taken)
        covered = (np.minimum(taken[:, :, 1], high) - np.maximum(taken[:, :, 0], low)).clip(0).prod(axis=-1).sum()
        outside = (-low).clip(0).sum() + (high - 100 * _SIZES - 6).clip(0).sum()
        crossed = ((self._ink > low[:, None]) & (self._ink < high[:, None])).all(axis=-1).sum()
        return float(6 * covered + 40 * outside + 3 * crossed)


def _clamp(value: float) -> float:
    return max(-1.0, min(1.0, value))


def _box(spot: Spot, offset: Spot, half: Spot) -> np.ndarray:
    """Its two corners at each size: (size, corner, axis)."""
    centre = _SIZES * spot + offset
    return np.stack([centre - half, centre + half], axis=1)


def _sampled(line: list[Spot]) -> np.ndarray:
    """A spot every percent along the line."""
    spots = np.array(line).reshape(-1, 2).clip(-50, 150)
    if len(spots) < 2:
        return spots
    along = np.concatenate([[0], np.hypot(*np.diff(spots, axis=0).T).cumsum()])
    return np.stack([np.interp(np.arange(0, along[-1], 1.0), along, column) for column in spots.T], axis=1)
