"""The three sources of lambda: the frontier, else the budget curve, else a heuristic."""

from collections.abc import Sequence

import numpy as np

from swe2_trl.objective.budget import budget_curve, end_slope
from swe2_trl.objective.concave import slopes_at
from swe2_trl.objective.measured import Measured
from swe2_trl.objective.points import CAP, FEW_TASKS, Source

# The budget curve is used only if it puts each effort's lambda at least this many times the next one's.
WELL_APART = 1.5
HEURISTIC_RATIO = 3.0


def read_slopes(measured: Measured, order: Sequence[int]) -> tuple[Source, np.ndarray]:
    """The best source that the rollouts support, and its draws of each effort's capped lambda."""
    kept = np.flatnonzero(~measured.dominated)
    if measured.distinct[np.ix_(kept, kept)].any():
        return "frontier", np.minimum(_frontier_slopes(measured), measured.caps())
    top = _top_slope(measured, order[0])
    if (slopes := _budget_slopes(measured, order, top)) is not None:
        return "budget_curve", slopes
    return "heuristic", _ladder(measured, order, top, HEURISTIC_RATIO)


def levels(measured: Measured) -> list[list[int]]:
    """The undominated efforts by cost, with neighbours pooled where the secant between them would be noise."""
    pooled: list[list[int]] = []
    for effort in np.lexsort((measured.solve_rate[0], measured.cost[0])).tolist():
        if measured.dominated[effort]:
            continue
        if pooled and not _stands_apart(measured, pooled[-1], effort):
            pooled[-1].append(effort)
        else:
            pooled.append([effort])
    return pooled


def _stands_apart(measured: Measured, level: list[int], effort: int) -> bool:
    sure_secant = measured.costs_more(level[-1], effort) and measured.solves_more(level[-1], effort)
    return sure_secant or bool(measured.distinct[level, effort].any())


def _frontier_slopes(measured: Measured) -> np.ndarray:
    pooled, query = levels(measured), measured.positive_cost()
    variance = measured.solve_rate.var(axis=0) / measured.solve_rate[0].max() ** 2
    # The floor keeps an effort whose tasks all happened to agree from taking the whole weight.
    precision = 1 / (variance + 0.1 * variance.mean() + 1e-12)
    members = np.array([np.isin(measured.efforts, level) for level in pooled]).T
    share = members * measured.sample.tasks[:, None] / (measured.sample.tasks @ members)
    cost, solve_rate, weight = query @ share, measured.solve_rate @ share, precision @ members
    query = np.where(measured.dominated, query, cost @ members.T)
    return np.array([slopes_at(*row, weight) for row in zip(query, cost, solve_rate, strict=True)])


def _top_slope(measured: Measured, first: int) -> np.ndarray:
    """The first effort's cap, guarded against a lucky sample.

    The fallbacks put lambda right at the cap, and on few successes its margin is smaller than the noise in S / C.
    So efforts that behave alike measure S / C again, and lambda stays under the low end of that interval.
    """
    own = measured.caps()[:, first]
    alike = ~(measured.distinct[first] | measured.distinct[:, first])
    break_even = measured.solve_rate[:, alike].sum(axis=1) / measured.positive_cost()[:, alike].sum(axis=1)
    if break_even[0] == 0:
        return own
    surely_below = measured.sample.interval(break_even)[0] / break_even[0]
    return np.minimum(own, break_even * np.clip(surely_below, CAP / HEURISTIC_RATIO, CAP))


def _budget_slopes(measured: Measured, order: Sequence[int], top: np.ndarray) -> np.ndarray | None:
    """Spread the efforts from where the hull is as steep as the cap allows to its end, if the two are well apart.

    A hull through the origin starts at least as steep as S / C, so its earlier slopes would all be capped alike.
    """
    sample = measured.sample
    if sample.all_tasks < FEW_TASKS:
        return None
    end = end_slope(*budget_curve(sample, measured.rollout_success, measured.rollout_cost))
    steps = max(len(order) - 1, 1)
    positive = sample.interval(end - 1e-6 * top)[0] > 0
    apart = top[0] >= WELL_APART**steps * end[0] and sample.interval(top - end)[0] > 0
    if not (positive and apart):
        return None
    if len(order) == 1:
        return np.minimum(end, top)[:, None]
    ratio = np.divide(top, end, out=np.full_like(top, np.inf), where=end > 0) ** (1 / steps)
    return _ladder(measured, order, top, np.maximum(ratio, 1.0))


def _ladder(measured: Measured, order: Sequence[int], top: np.ndarray, ratio: np.ndarray | float) -> np.ndarray:
    """Lambdas that fall by `ratio` from one effort to the next, or by more where an effort's own cap says so."""
    slopes = measured.caps()
    for effort in order:
        slopes[:, effort] = np.minimum(slopes[:, effort], top)
        top = slopes[:, effort] / ratio
    return slopes
