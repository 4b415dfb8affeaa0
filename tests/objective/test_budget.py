import numpy as np
import pytest
from scipy.spatial import ConvexHull

from swe2_trl.objective.bootstrap import TaskBootstrap
from swe2_trl.objective.budget import budget_curve, hull_height
from swe2_trl.objective.frontier import Outcomes, fit_frontier


def alike(success, cost):
    row = np.arange(len(cost))
    return fit_frontier(
        Outcomes(row // 12, np.array(["medium", "high", "max"])[row % 3], success, cost), resamples=200
    )


def test_the_curve_is_what_stopping_at_each_budget_would_give():
    task, success, cost = np.array([0, 0, 1]), np.array([1.0, 0.0, 1.0]), np.array([1.0, 4.0, 2.0])
    spent, solved = budget_curve(TaskBootstrap(task, np.zeros(3, int), resamples=1, seed=0), success, cost)
    weights, budgets = [1, 1, 2], [0, 1, 2, 4]
    assert spent[0] == pytest.approx([np.average(np.minimum(cost, b), weights=weights) for b in budgets])
    assert solved[0] == pytest.approx([np.average(success * (cost <= b), weights=weights) for b in budgets])


@pytest.mark.parametrize("seed", range(10))
def test_the_hull_matches_qhull(seed):
    cost, rate = np.pad(np.random.default_rng(seed).random((2, 12)).cumsum(axis=1), ((0, 0), (1, 0)))
    at = 0.6 * cost[-1]
    facets = ConvexHull(np.column_stack([cost, rate])).equations
    expected = min(-(a * at + c) / b for a, b, c in facets if b > 0)
    assert hull_height(cost[None], rate[None], np.array([at]))[0] == pytest.approx(expected)


def test_a_straight_hull_gives_the_heuristic():
    random = np.random.default_rng(0)
    assert alike(random.random(2400) < 0.5, random.exponential(1, 2400)).source == "heuristic"


def test_a_hull_that_ends_flat_gives_the_heuristic():
    success = np.random.default_rng(0).random(2400) < 0.5
    assert alike(success, np.where(success, 1.0, 10.0)).source == "heuristic"


def test_a_bent_hull_spreads_the_efforts_from_the_cap_to_its_end():
    # Of eight rollouts, four solve at cost 1, one solves at cost 9, and three fail at cost 9.
    place = np.arange(2400) // 3 % 8
    frontier = alike(place < 5, np.where(place < 4, 1.0, 9.0))
    top, end = frontier.points["medium"].slope, (1 / 8) / (5 - 1)
    assert frontier.source == "budget_curve"
    assert top == pytest.approx(0.8 * (5 / 8) / 5, rel=0.05)
    assert list(frontier.cost_penalty().values()) == pytest.approx([top, (top * end) ** 0.5, end])
