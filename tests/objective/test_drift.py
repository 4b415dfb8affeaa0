from dataclasses import replace

import numpy as np
import pytest

from swe2_trl.objective.drift import drift_warnings, smooth_penalty
from swe2_trl.objective.frontier import Frontier, Outcomes, fit_frontier

EFFORTS = ("medium", "high", "max")
PENALTY = {"medium": 0.2, "high": 0.07, "max": 0.02}


def fitted(costs=(1, 3, 9), rates=(0.4, 0.62, 0.84), *, tasks=100, seed=0):
    """Each task is seen at one effort only, as in training."""
    random = np.random.default_rng(seed)
    task = np.arange(3 * tasks).repeat(4)
    effort = task % 3
    cost = np.array(costs)[effort] * random.lognormal(0, 0.5, 3 * tasks)[task]
    outcomes = Outcomes(task, np.array(EFFORTS)[effort], random.random(len(task)) < np.array(rates)[effort], cost)
    return fit_frontier(outcomes, efforts=EFFORTS, resamples=100)


def test_lambda_approaches_the_refit_in_bounded_moves():
    refit = fitted()
    target = refit.cost_penalty()
    penalty = {name: 50 * slope for name, slope in target.items()}
    for _ in range(80):
        before, penalty = penalty, smooth_penalty(penalty, refit)
        assert all(max(target[name], before[name] / 1.25) <= penalty[name] * (1 + 1e-12) for name in EFFORTS)
    assert penalty == pytest.approx(target, rel=1e-3)


def test_a_vague_refit_moves_lambda_less():
    sure = fitted()
    point = sure.points["max"]
    vague = replace(sure, points=sure.points | {"max": replace(point, slope_interval=(0, 5 * point.slope))})
    current = PENALTY | {"max": 1.5 * point.slope}
    assert smooth_penalty(current, sure)["max"] < smooth_penalty(current, vague)["max"] < current["max"]


@pytest.mark.parametrize("options", [{"rates": (0, 0, 0)}, {"costs": (1, 1, 1)}, {"tasks": 4}])
def test_a_weak_refit_leaves_lambda_alone(options):
    assert smooth_penalty(PENALTY, fitted(**options)) == PENALTY


def test_efforts_that_still_behave_alike_keep_their_lambdas_apart():
    moved = smooth_penalty(PENALTY, fitted((1, 1, 9), (0.4, 0.4, 0.8)))
    assert [moved[name] == PENALTY[name] for name in EFFORTS] == [True, True, False]


def test_lambda_leaves_zero():
    refit = fitted()
    moved = smooth_penalty(dict.fromkeys(EFFORTS, 0.0), refit)
    assert all(0 < moved[name] < slope for name, slope in refit.cost_penalty().items())


def test_lambdas_never_cross():
    refit, penalty = fitted(rates=(0.02, 0.6, 0.8)), PENALTY
    assert refit.points["medium"].slope < refit.points["high"].slope
    for _ in range(40):
        penalty = smooth_penalty(penalty, refit)
        assert penalty["medium"] > penalty["high"] > penalty["max"]


@pytest.mark.parametrize("solve_rate", [0.0, 0.05])
def test_giving_up_names_the_effort_and_its_lambda(solve_rate):
    warnings = drift_warnings(fitted(), fitted((0.1, 3, 9), (solve_rate, 0.62, 0.84), seed=1), PENALTY)
    assert list(warnings) == ["give_up:medium"]
    assert all(part in warnings["give_up:medium"] for part in ("`medium`", "lambda is 0.2.", "cost_penalty"))


def test_every_effort_giving_up_is_reported_though_no_slopes_are_left():
    warnings = drift_warnings(fitted(), fitted((0.01, 0.03, 0.09), (0, 0, 0)), PENALTY)
    assert list(warnings) == [f"give_up:{name}" for name in EFFORTS]


def test_solving_as_much_for_less_is_not_giving_up():
    assert drift_warnings(fitted(), fitted((0.2, 0.6, 1.8), seed=1), PENALTY) == {}


def test_merging_names_both_efforts_and_their_lambdas():
    warnings = drift_warnings(fitted(), fitted((1, 3, 3), (0.4, 0.62, 0.62), seed=1), PENALTY)
    assert list(warnings) == ["merge:high:max"]
    assert all(part in warnings["merge:high:max"] for part in ("`high` and `max`", "0.07 and 0.02", "cost_penalty"))


def test_efforts_that_never_were_distinct_have_not_merged():
    assert drift_warnings(fitted((1, 1, 1)), fitted((1, 1, 1), seed=1), PENALTY) == {}


@pytest.mark.parametrize("tasks", [3, 10, 40])
def test_noise_raises_no_warning(tasks):
    close = (1, 1.5, 2.25), (0.1, 0.2, 0.3)
    base = fitted(*close)
    assert not any(drift_warnings(base, fitted(*close, tasks=tasks, seed=seed), PENALTY) for seed in range(1, 20))


def test_a_base_with_only_the_public_keys_still_warns():
    keys = ("cost", "solve_rate", "slope", "slope_interval", "dominated")
    points = {name: {key: point[key] for key in keys} for name, point in fitted().to_json()["points"].items()}
    warnings = drift_warnings(Frontier.from_json({"points": points}), fitted((0.1, 3, 3), (0, 0.6, 0.6)), PENALTY)
    assert set(warnings) == {"give_up:medium", "merge:high:max"}
