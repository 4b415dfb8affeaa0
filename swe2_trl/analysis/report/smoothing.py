"""Turning noisy per-step metrics into curves that the eye can follow."""

import numpy as np

from swe2_trl.analysis.run import Series

MOST_POINTS = 240
FEWEST_TO_SMOOTH = 12


def thin(series: Series, peaks: bool = False) -> Series:
    """At most `MOST_POINTS` points: the mean of each stretch of steps or, with `peaks`, its largest value."""
    count = len(series.steps)
    if count <= MOST_POINTS:
        return series
    starts = np.linspace(0, count, MOST_POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=count)
    if peaks:
        rows = starts + [np.argmax(stretch) for stretch in np.split(series.values, starts[1:])]
        return Series(series.steps[rows], series.values[rows])
    return Series(np.add.reduceat(series.steps, starts) / sizes, np.add.reduceat(series.values, starts) / sizes)


def smooth(series: Series, width: float = 0.025) -> Series:
    """A local straight-line fit, which unlike a moving average doesn't lag or flatten the ends.

    The window is `width` of the run in the square root of the step, so it is short early on, when learning is fast.
    """
    steps, values = thin(series)
    if len(steps) < FEWEST_TO_SMOOTH:
        return series
    time = np.sqrt(steps - steps[0] + 0.02 * (steps[-1] - steps[0]))
    offsets = (time[None, :] - time[:, None]) / (time[-1] - time[0])
    weights = np.exp(-0.5 * (offsets / max(width, 2 / len(steps))) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    centre = (weights * offsets).sum(axis=1)
    spread = offsets - centre[:, None]
    slope = (weights * spread) @ values / ((weights * spread**2).sum(axis=1) + 1e-12)
    return Series(steps, np.clip(weights @ values - slope * centre, values.min(), values.max()))


def mean_between(series: Series, first: float, last: float) -> float | None:
    inside = series.values[(series.steps >= first) & (series.steps <= last)]
    return float(inside.mean()) if len(inside) else None
