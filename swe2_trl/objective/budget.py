"""The budget curve: what the same rollouts would cost and solve if each were stopped at a budget B."""

import numpy as np

from swe2_trl.objective.bootstrap import TaskBootstrap

BUDGETS = 32
# The hull's very last segment is decided by a handful of rollouts, so its end is read over this share of the cost.
END_SHARE = 0.25


def budget_curve(sample: TaskBootstrap, success: np.ndarray, cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Draws of the means of `min(C, B)` and of `S if C <= B else 0`, from the origin up to no budget at all."""
    budgets = np.unique(np.quantile(cost, np.arange(1, BUDGETS + 1) / BUDGETS, method="inverted_cdf"))
    first_enough = np.searchsorted(budgets, cost)
    finished, spent, solved = (
        sample.by_bin(values, first_enough, len(budgets)).cumsum(axis=1)
        for values in (np.ones_like(cost), cost, success)
    )
    origin = ((0, 0), (1, 0))
    return np.pad(spent + (finished[:, -1:] - finished) * budgets, origin), np.pad(solved, origin)


def end_slope(cost: np.ndarray, solve_rate: np.ndarray) -> np.ndarray:
    """For each row's curve, the slope of its concave hull over the last `END_SHARE` of its cost."""
    start = (1 - END_SHARE) * cost[:, -1]
    gain = np.maximum(solve_rate[:, -1] - hull_height(cost, solve_rate, start), 0.0)
    return np.divide(gain, cost[:, -1] - start, out=np.zeros_like(gain), where=start > 0)


def hull_height(cost: np.ndarray, solve_rate: np.ndarray, at: np.ndarray) -> np.ndarray:
    """For each row's curve, its concave hull at the cost `at`: the highest chord that passes over that cost."""
    left, right, at = cost[:, :, None], cost[:, None, :], at[:, None, None]
    spans = (left <= at) & (at < right)
    along = np.divide(at - left, right - left, out=np.zeros(spans.shape), where=spans)
    chords = (1 - along) * solve_rate[:, :, None] + along * solve_rate[:, None, :]
    return chords.max(axis=(1, 2), where=spans, initial=0.0)
