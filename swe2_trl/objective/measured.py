"""What the rollouts say about each effort and each pair of efforts, before any curve is fitted."""

import numpy as np

from swe2_trl.objective.bootstrap import TaskBootstrap
from swe2_trl.objective.points import CAP, DISTINCT_RATIO

# Means that differ by less than this share differ by rounding alone.
ROUNDING = 1e-9


class Measured:
    """The scored rollouts, and draws (see `bootstrap`) of each effort's mean cost and solve rate.

    Attributes:
        distinct: `distinct[i, j]` says that effort j costs clearly more than effort i.
        dominated: `dominated[j]` says that some effort costs less than j and solves at least as much.
    """

    def __init__(self, sample: TaskBootstrap, success: np.ndarray, cost: np.ndarray) -> None:
        self.sample, self.rollout_success, self.rollout_cost = sample, success, cost
        self.cost, self.solve_rate = sample.by_effort(cost), sample.by_effort(success)
        self.efforts = range(self.cost.shape[1])
        self.distinct = np.array([[self.costs_more(i, j, DISTINCT_RATIO) for j in self.efforts] for i in self.efforts])
        mean_cost, mean_rate = self.cost[0], self.solve_rate[0]
        cheaper = mean_cost[:, None] < mean_cost * (1 - ROUNDING)
        self.dominated = (cheaper & (mean_rate[:, None] >= mean_rate - ROUNDING * np.abs(mean_rate))).any(axis=0)

    def costs_more(self, cheaper: int, costlier: int, ratio: float = 1.0) -> bool:
        """Whether the paired interval of the two efforts' cost ratio lies above `ratio`."""
        return self._exceeds(self.cost, cheaper, costlier, ratio)

    def solves_more(self, worse: int, better: int) -> bool:
        """Whether the paired interval of the gain in solve rate lies above zero."""
        return self._exceeds(self.solve_rate, worse, better, 1.0)

    def positive_cost(self) -> np.ndarray:
        """The cost draws, with a free effort priced at a tenth of the cheapest other so that it has a logarithm."""
        return np.where(self.cost > 0, self.cost, self.cost[0][self.cost[0] > 0].min() / 10)

    def caps(self) -> np.ndarray:
        """Draws of each effort's largest safe lambda.

        An effort that solved nothing would be capped at zero and never learn to save. It may go as high as
        keeps the way of working of some other effort better than quitting.
        """
        cost = self.positive_cost()
        borrowed = (self.solve_rate[:, None, :] / np.maximum(cost[:, None, :], cost[:, :, None])).max(axis=2)
        return CAP * np.where(self.solve_rate[0] > 0, self.solve_rate / cost, borrowed)

    def _exceeds(self, draws: np.ndarray, low: int, high: int, ratio: float) -> bool:
        margin = draws[:, high] - ratio * (1 + ROUNDING) * draws[:, low]
        return bool(margin[0] > 0 and self.sample.interval(margin, (low, high))[0] > 0)
