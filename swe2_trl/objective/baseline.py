"""Baselines and advantages. Arrays have one row per group, and NaN rewards are unscored."""

from collections.abc import Callable

import numpy as np

from swe2_trl.objective.reward import Floats


def weighted_mean(rewards: Floats, weights: Floats) -> Floats:
    """b = sum(R * w) / sum(w) over each group's scored episodes."""
    weights = np.where(np.isnan(rewards), 0.0, weights)
    with np.errstate(invalid="ignore"):
        return np.nansum(rewards * weights, axis=-1, keepdims=True) / weights.sum(axis=-1, keepdims=True)


def mean(rewards: Floats, lengths: Floats) -> Floats:
    return weighted_mean(rewards, np.ones_like(rewards))


def leave_one_out(rewards: Floats, lengths: Floats) -> Floats:
    others = np.sum(~np.isnan(rewards), axis=-1, keepdims=True) - 1
    return (np.nansum(rewards, axis=-1, keepdims=True) - rewards) / np.where(others > 0, others, np.nan)


# The variance-optimal weight is the squared norm of an episode's score gradient. Length stands in for it at no cost.
BASELINES: dict[str, Callable[[Floats, Floats], Floats]] = {
    "length_weighted": weighted_mean,
    "mean": mean,
    "leave_one_out": leave_one_out,
}


def advantages(rewards: Floats, lengths: Floats, baseline: str = "length_weighted") -> Floats:
    """A = R - b, and 0 for an episode that is unscored or has nothing to be compared with."""
    return np.nan_to_num(rewards - BASELINES[baseline](rewards, lengths), nan=0.0)


def deviation(rewards: Floats) -> Floats:
    """The sample standard deviation of each row's scored episodes, or 0 where there are fewer than two."""
    squares = np.nansum((rewards - mean(rewards, rewards)) ** 2, axis=-1, keepdims=True)
    return np.sqrt(squares / np.maximum(np.sum(~np.isnan(rewards), axis=-1, keepdims=True) - 1, 1))
