"""The reward, R = S - lambda * C. Throughout the objective, NaN marks an unscored episode."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swe2_trl.errors import InputError
from swe2_trl.objective.fields import checked_mapping, non_negative

Floats = NDArray[np.float64]


def reward(success: Floats, cost_penalty: Floats, cost: Floats) -> Floats:
    # Linear in cost, for failures too: only then does mean reward depend on the frontier's two axes alone.
    return success - cost_penalty * cost


def split_scores(scores: Floats, decisive: int | None = None) -> tuple[Floats, Floats]:
    """Split weighted scores, of shape (episodes, reward functions), into success S and shaping.

    By default S is their sum, and an episode is unscored only if every function abstained. If function `decisive`
    is the one that means "solved", S is its score alone, and the others add up to the shaping.
    """
    if decisive is not None:
        return scores[:, decisive], np.nansum(np.delete(scores, decisive, axis=1), axis=1)
    return np.where(np.isnan(scores).all(axis=1), np.nan, np.nansum(scores, axis=1)), np.zeros(len(scores))


def parse_cost_penalty(setting: Mapping[str, Any], efforts: Collection[str]) -> dict[str, float]:
    """Read lambdas given by hand: one for each effort, none negative."""
    checked_mapping(setting, "cost_penalty", efforts)
    if missing := [name for name in efforts if setting.get(name) is None]:
        raise InputError(
            f"`cost_penalty` has no lambda for {', '.join(missing)}. Give one for every effort "
            f"({', '.join(efforts)}), or set `cost_penalty: auto` to calibrate them."
        )
    return {name: non_negative(setting[name], f"cost_penalty.{name}") for name in efforts}
