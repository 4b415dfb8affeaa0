"""The lab's best possible policy, and how much of the gap to it a run has closed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from swe2_trl.envs.lab.task import EDIT_SECONDS, FILES
from swe2_trl.objective.cost import Prices
from swe2_trl.objective.frontier import Frontier


class BestPolicy:
    """Reads at most k files in order of suspicion, and then edits the next. For each task it picks the best k.

    It chooses k by what the agent can see. It is then scored by where each task's bug really is, averaged over the
    orders of equally suspect files, so that it shares the luck of the draw with the model that it is compared to.
    """

    def __init__(self, tasks: Sequence[dict[str, Any]]) -> None:
        suspicions = np.array([task["suspicions"] for task in tasks], dtype=float)
        self._sizes = np.array([task["size"] for task in tasks], dtype=float)[:, None]
        in_order = -np.sort(-suspicions, axis=1)
        at_bug = in_order == suspicions[np.arange(len(tasks)), [task["bug"] for task in tasks]][:, None]
        self._expected = self._by_k(in_order / in_order.sum(axis=1, keepdims=True))
        self._actual = self._by_k(at_bug / at_bug.sum(axis=1, keepdims=True))

    def point(self, penalty_per_second: float) -> tuple[float, float]:
        """Its mean seconds and solve rate."""
        seconds, solved = self._expected
        best_k = np.argmax(solved - penalty_per_second * seconds, axis=1)[:, None]
        seconds, solved = (np.take_along_axis(values, best_k, axis=1) for values in self._actual)
        return float(seconds.mean()), float(solved.mean())

    def _by_k(self, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Seconds and solve rate for each task and each k, given the chance that the j-th file holds the bug."""
        solved = chances.cumsum(axis=1)
        makes_read = np.hstack([np.zeros((len(chances), 1)), (1 - solved + chances)[:, : len(FILES) - 1]])
        return EDIT_SECONDS + self._sizes * makes_read.cumsum(axis=1), solved


def compare_with_best(tasks: Sequence[dict[str, Any]], base: Frontier, final: Frontier) -> dict[str, Any]:
    """The best frontier, and the share of the gap to it that each effort closed at its calibrated lambda."""
    if base.source is None or base.points.keys() != final.points.keys():
        return {}
    best, points, closed = BestPolicy(tasks), {}, {}
    for effort, penalty in base.cost_penalty().items():
        cost, solve_rate = best.point(penalty)
        start, end = (f.points[effort].solve_rate - penalty * f.points[effort].cost for f in (base, final))
        points[effort] = {"cost": cost, "solve_rate": solve_rate}
        if (gap := solve_rate - penalty * cost - start) > 0:
            closed[effort] = (end - start) / gap
    curve = sorted({best.point(penalty) for penalty in np.geomspace(1e-3, 1, 120)})
    return {"best_possible": {"curve": curve, "points": points}, "gap_closed": closed}


def knows_best(prices: Prices) -> bool:
    """The best policy is known only where tokens are free and a second costs 1."""
    return prices == Prices(0, 0, 0, usd_per_hour=3600, tokens_per_second=None)
