"""What a user should know about a fitted frontier, in plain sentences."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from swe2_trl.objective.points import CAP, DISTINCT_RATIO, FEW_TASKS, Frontier


def listed(names: Iterable[str]) -> str:
    """Names as they stand in a sentence: "`a`, `b` and `c`"."""
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def describe(frontier: Frontier, all_tasks: int) -> tuple[str, ...]:
    """The notes on a frontier whose rollouts covered `all_tasks` different tasks."""
    return (*_source(frontier), *_shape(frontier), *_slopes(frontier), *_sample(frontier, all_tasks))


def _source(frontier: Frontier) -> Iterator[str]:
    why = "Fewer than two efforts are distinct and undominated"
    if frontier.source == "budget_curve":
        yield f"{why}, so lambda comes from the budget curve: what these rollouts would solve if stopped early."
    elif frontier.source == "heuristic":
        yield (
            f"{why}, and the budget curve gives no slopes that are positive and well apart. Lambda is therefore a "
            f"heuristic: at most {CAP} x solve rate / cost, divided by 1, 3, 9 and so on."
        )


def _shape(frontier: Frontier) -> Iterator[str]:
    points = frontier.points
    if dominated := [name for name, point in points.items() if point.dominated]:
        outcome = ", and left out of the fit" if frontier.source == "frontier" else ""
        yield f"Dominated{outcome}: {listed(dominated)}. Another effort costs less and solves at least as much."
    pairs = list(combinations(points, 2))
    if swapped := [(first, later) for first, later in pairs if frontier.distinct(later, first)]:
        first, later = swapped[0]
        yield f"`{first}` costs more than `{later}` but is listed before it. List `efforts` cheapest first."
    alike = [pair for pair in pairs if not (frontier.distinct(*pair) or frontier.distinct(*pair[::-1]))]
    if alike:
        which = listed(points) if len(alike) == len(pairs) else "; ".join(map(listed, alike[:6]))
        advice = " If their lambdas are close, part them with `cost_penalty`." if frontier.source == "frontier" else ""
        yield f"Not distinct: {which}. Their costs are not clearly {DISTINCT_RATIO} times apart.{advice}"


def _slopes(frontier: Frontier) -> Iterator[str]:
    if frontier.source is None:
        return
    points, slopes = frontier.points, frontier.cost_penalty()
    if capped := [name for name, point in points.items() if point.capped]:
        yield f"Lambda is capped at {CAP} x solve rate / cost for {listed(capped)}, so that quitting does not pay."
    if unsolved := [name for name, point in points.items() if point.solve_rate == 0]:
        yield (
            f"Nothing was solved at {listed(unsolved)}, so the other efforts set the cap there. Until it solves "
            "something, an effort learns only to stop early: loosen its limits or add easier tasks."
        )
    spans = {name: point.slope_interval or (0.0, 0.0) for name, point in points.items()}
    if vague := [name for name, (low, high) in spans.items() if high > 10 * low]:
        yield (
            f"Lambda is uncertain by more than a factor of 10 for {listed(vague)}, and may be noise. "
            "Sample more tasks, or set `cost_penalty`."
        )
    kept = sorted((name for name in points if not points[name].dominated), key=lambda name: points[name].cost)
    inverted = [(a, b) for a, b in combinations(kept, 2) if points[a].capped and slopes[a] <= slopes[b]]
    if inverted and frontier.source == "frontier":
        cheap, dear = inverted[0]
        yield (
            f"The cap leaves `{cheap}` with no larger a lambda than `{dear}`, which solves as much for its cost, so "
            f"training may merge or swap them. Loosen the limits of `{cheap}`, or set `cost_penalty`."
        )


def _sample(frontier: Frontier, all_tasks: int) -> Iterator[str]:
    points = frontier.points
    if unscored := {name: point.unscored for name, point in points.items() if point.unscored}:
        counts = ", ".join(f"{count:,} at `{name}`" for name, count in unscored.items())
        yield f"Unscored rollouts were left out: {counts}."
    if any(point.solve_rate > 1 + 1e-9 for point in points.values()):
        yield "Mean scores exceed 1, and lambda is in their units. If they are percentages, divide them by 100."
    if all(point.rollouts == 1 for point in points.values()):
        yield "Each effort has a single row, so the points are taken as exact and the intervals have no width."
        return
    if few := [name for name, point in points.items() if point.tasks < FEW_TASKS]:
        yield f"Fewer than {FEW_TASKS} tasks were scored at {listed(few)}, so the intervals can't be trusted."
    if min(point.tasks for point in points.values()) < all_tasks:
        yield "The efforts were not all scored on the same tasks. Each is averaged over its own."
