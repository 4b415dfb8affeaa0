"""Following the frontier during training: moving lambda smoothly, and noticing when efforts go wrong."""

import math
from collections.abc import Mapping
from itertools import permutations

from swe2_trl.objective.points import CAP, DISTINCT_RATIO, FEW_TASKS, Frontier, Interval, Point, format_lambda

# One refit moves log lambda at most this share of the way, and lambda by at most this factor.
SMOOTHING = 0.3
MAX_MOVE = 1.25
# A refit whose standard error is this share of its slope moves lambda half as far as an exact one.
HALF_TRUST_ERROR = 0.5
# A run is checked again and again, so a change must exceed this many standard errors to raise a warning.
MERGE_ERRORS = 3.0
# Two things have to fall at once here, so each faces a lower bar.
GIVE_UP_ERRORS = 2.0
# An effort is giving up once both its solve rate and its cost are below these shares of the base model's.
GIVE_UP_SOLVE_RATE = 0.5
GIVE_UP_COST = 0.7


def smooth_penalty(current: Mapping[str, float], refit: Frontier) -> dict[str, float]:
    """Each effort's lambda, moved part of the way to the slope of a refitted frontier.

    Only a real frontier moves lambda, and only for efforts that are distinct from all others: two that behave alike
    share one slope, and moving both to it would merge them for good. Lambdas never cross.
    """
    if refit.source != "frontier":
        return dict(current)
    moved = {
        name: _move(value, refit.points[name]) if _trusted(name, refit) else value for name, value in current.items()
    }
    while crossed := [(a, b) for a, b in permutations(current, 2) if current[a] > current[b] and moved[a] <= moved[b]]:
        moved.update({name: current[name] for name in crossed[0]})
    return moved


def drift_warnings(base: Frontier, recent: Frontier, cost_penalty: Mapping[str, float]) -> dict[str, str]:
    """Warnings about efforts that merged or learnt to give up since `base`, each under an id that never changes."""
    names = [name for name in base.points if name in cost_penalty and _enough(base, name) and _enough(recent, name)]
    warnings = {
        f"give_up:{name}": _give_up_warning(name, base.points[name], recent.points[name], cost_penalty[name])
        for name in names
        if _gave_up(base.points[name], recent.points[name])
    }
    for cheap, dear in permutations(names, 2):
        if _merged(base, recent, cheap, dear):
            warnings[f"merge:{cheap}:{dear}"] = _merge_warning(base, recent, cheap, dear, cost_penalty)
    return warnings


def _enough(frontier: Frontier, name: str) -> bool:
    """A point that gives no count of its tasks is taken as exact."""
    point = frontier.points.get(name)
    return point is not None and (point.tasks >= FEW_TASKS or point.tasks == 0)


def _trusted(name: str, refit: Frontier) -> bool:
    others = [other for other in refit.points if other != name]
    return _enough(refit, name) and all(refit.distinct(name, other) or refit.distinct(other, name) for other in others)


def _move(value: float, point: Point) -> float:
    if not point.slope:
        return value
    share = SMOOTHING / (1 + (_error(point.slope_interval) / point.slope / HALF_TRUST_ERROR) ** 2)
    if value == 0:  # No factor moves zero, so the first step is linear.
        return share * point.slope
    return value * min(max((point.slope / value) ** share, 1 / MAX_MOVE), MAX_MOVE)


def _error(interval: Interval | None) -> float:
    return (interval[1] - interval[0]) / (2 * 1.96) if interval else 0.0


def _gave_up(base: Point, recent: Point) -> bool:
    # A few tasks that all fail show no spread at all, so the base model's spread over as many tasks is a floor.
    scale = math.sqrt(base.tasks / recent.tasks) if recent.tasks else 0.0

    def fell(before: float, after: float, spans: tuple[Interval | None, Interval | None], share: float) -> bool:
        error = math.hypot(_error(spans[0]), max(_error(spans[1]), scale * _error(spans[0])))
        return before > 0 and after < share * before and before - after > GIVE_UP_ERRORS * error

    rates, costs = (base.solve_rate_interval, recent.solve_rate_interval), (base.cost_interval, recent.cost_interval)
    return fell(base.solve_rate, recent.solve_rate, rates, GIVE_UP_SOLVE_RATE) and fell(
        base.cost, recent.cost, costs, GIVE_UP_COST
    )


def _merged(base: Frontier, recent: Frontier, cheap: str, dear: str) -> bool:
    points = [frontier.points[name] for frontier in (base, recent) for name in (cheap, dear)]
    if not base.distinct(cheap, dear) or min(point.cost for point in points) <= 0:
        return False
    before, after = _ratio(base, cheap, dear), _ratio(recent, cheap, dear)
    error = math.hypot(*(_error(point.cost_interval) / point.cost for point in points))
    return after < DISTINCT_RATIO and math.log(before / after) > MERGE_ERRORS * error


def _ratio(frontier: Frontier, cheap: str, dear: str) -> float:
    return frontier.points[dear].cost / frontier.points[cheap].cost


def _merge_warning(base: Frontier, recent: Frontier, cheap: str, dear: str, penalty: Mapping[str, float]) -> str:
    return (
        f"Efforts `{cheap}` and `{dear}` have merged: `{dear}` cost {_ratio(base, cheap, dear):.1f} times as much as "
        f"`{cheap}` before training, and now costs {_ratio(recent, cheap, dear):.2f} times as much. Their lambdas are "
        f"{format_lambda(penalty[cheap])} and {format_lambda(penalty[dear])}. Move them apart in `cost_penalty`: "
        f"lower that of `{dear}` if it became cheap, or raise that of `{cheap}` if it became costly."
    )


def _give_up_warning(name: str, base: Point, recent: Point, penalty: float) -> str:
    safer = min(penalty, CAP * base.solve_rate / base.cost) / 2
    advice = (
        f"Lower it in `cost_penalty`, for example to {format_lambda(safer)}, and resume from an earlier checkpoint."
        if penalty > 0
        else "With no cost penalty the cause lies elsewhere: check the reward functions and the learning rate."
    )
    return (
        f"Effort `{name}` is learning to give up: its solve rate fell from {base.solve_rate:.3g} to "
        f"{recent.solve_rate:.3g}, and its cost from {base.cost:.3g} to {recent.cost:.3g}. Its lambda is "
        f"{format_lambda(penalty)}. {advice}"
    )
