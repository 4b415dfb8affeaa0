"""Slopes of an increasing, concave curve through a few points."""

import numpy as np
from scipy.optimize import nnls


def concave_secants(cost: np.ndarray, solve_rate: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The secants of the weighted least-squares fit that is concave and never falls. Costs must be increasing."""
    secants = np.diff(solve_rate) / np.diff(cost)
    if secants[-1] >= 0 and (secants[1:] <= secants[:-1]).all():
        return secants
    # Such a curve is a constant plus non-negative multiples of min(C, knot). Centring removes the constant.
    ramps = np.minimum(cost[:, None] / cost[1:], 1.0)
    share = weight / weight.sum()
    root = np.sqrt(share)
    heights = nnls(root[:, None] * (ramps - share @ ramps), root * (solve_rate - share @ solve_rate), maxiter=1000)[0]
    return np.cumsum((heights / cost[1:])[::-1])[::-1]


def knot_slopes(cost: np.ndarray, secants: np.ndarray) -> np.ndarray:
    """The slope at each point, held between the secants on its two sides.

    Frontiers are nearly straight against log cost, so that is where differences are taken.
    """
    steps = np.diff(np.log(cost))
    rises = secants * np.diff(cost) / steps
    inner = (rises[:-1] * steps[1:] + rises[1:] * steps[:-1]) / (steps[:-1] + steps[1:])
    slopes = np.concatenate([rises[:1], inner, rises[-1:]]) / cost
    return np.clip(slopes, np.append(secants, 0.0), np.append(np.inf, secants))


def slopes_at(query: np.ndarray, cost: np.ndarray, solve_rate: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The fitted curve's slope at each cost in `query`. Past the last point it goes on straight in log cost."""
    cost, first = np.unique(cost, return_index=True)
    if len(cost) < 2:
        return np.zeros_like(query)
    slopes = knot_slopes(cost, concave_secants(cost, solve_rate[first], weight[first]))
    log_slopes = np.interp(np.log(query), np.log(cost), np.log(np.maximum(slopes, np.finfo(float).tiny)))
    return np.exp(log_slopes) * np.minimum(cost[-1] / query, 1.0)
