import numpy as np
import pytest
from scipy.optimize import minimize

from swe2_trl.objective.concave import concave_secants, slopes_at


@pytest.mark.parametrize("seed", range(20))
def test_the_fit_matches_a_general_solver(seed):
    random = np.random.default_rng(seed)
    cost, rate, weight = np.cumsum(random.uniform(0.5, 3, 5)), random.random(5), random.uniform(0.2, 3, 5)
    rate = np.sort(rate) if seed % 2 else rate

    def secants(fitted):
        return np.diff(fitted) / np.diff(cost)

    concave_and_rising = {"type": "ineq", "fun": lambda fitted: -np.diff([*secants(fitted), 0])}
    best = minimize(
        lambda fitted: weight @ (fitted - rate) ** 2, np.zeros(5), constraints=concave_and_rising, tol=1e-13
    )
    np.testing.assert_allclose(concave_secants(cost, rate, weight), secants(best.x), atol=1e-5)


def test_a_logarithm_keeps_its_slope_between_and_beyond_the_points():
    cost, query = np.array([1.0, 2.0, 10.0]), np.array([1.5, 4.0, 30.0])
    np.testing.assert_allclose(slopes_at(query, cost, 0.2 * np.log(cost), np.ones(3)), 0.2 / query)
