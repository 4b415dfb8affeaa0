from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe2_trl.objective.baseline import BASELINES, advantages, deviation
from swe2_trl.objective.reward import reward, split_scores

NAN = np.nan
EPISODES = st.lists(st.tuples(st.none() | st.integers(-50, 50), st.integers(1, 4000)), min_size=1, max_size=12)


def exact_advantage(episodes, index, baseline):
    """The definitions, one episode at a time, in exact arithmetic."""
    pool = [
        (r, n) for i, (r, n) in enumerate(episodes) if r is not None and (baseline != "leave_one_out" or i != index)
    ]
    if episodes[index][0] is None or not pool:
        return 0
    weights = [n if baseline == "length_weighted" else 1 for _, n in pool]
    return episodes[index][0] - Fraction(sum(r * w for (r, _), w in zip(pool, weights, strict=True)), sum(weights))


@pytest.mark.parametrize("baseline", BASELINES)
@settings(derandomize=True, deadline=None)
@given(episodes=EPISODES)
def test_advantages_follow_their_definition(baseline, episodes):
    rewards, lengths = np.array(episodes, dtype=float).T
    expected = [float(exact_advantage(episodes, index, baseline)) for index in range(len(episodes))]
    assert advantages(rewards[None], lengths[None], baseline)[0] == pytest.approx(expected, abs=1e-9)


def test_an_unscored_episode_is_not_a_failed_one():
    assert advantages(np.array([1, NAN, 0]), np.array([10.0, 50, 30])).tolist() == [0.75, 0, -0.25]


def test_groups_do_not_mix():
    result = advantages(np.array([[1.0, 0], [101, 100], [NAN, NAN]]), np.ones((3, 2)))
    assert result.tolist() == [[0.5, -0.5], [0.5, -0.5], [0, 0]]


def test_deviation_is_the_sample_deviation_of_scored_episodes():
    result = deviation(np.array([[1, NAN, 4, 6], [NAN, 2, NAN, NAN]]))
    assert result[:, 0] == pytest.approx([np.std([1, 4, 6], ddof=1), 0])


def test_mean_reward_depends_only_on_solve_rate_and_mean_cost():
    success, cost = np.random.default_rng(0).random((2, 100)) ** 4
    assert reward(success, 0.3, cost).mean() == pytest.approx(success.mean() - 0.3 * cost.mean())


def test_an_episode_is_unscored_only_when_every_function_abstains():
    success, shaping = split_scores(np.array([[1, 0.5], [NAN, 0.5], [NAN, NAN]]))
    np.testing.assert_array_equal(success, [1.5, 0.5, NAN])
    assert not shaping.any()


def test_the_success_function_alone_decides():
    success, shaping = split_scores(np.array([[1, 0.5], [NAN, 0.5], [0, NAN]]), decisive=0)
    np.testing.assert_array_equal(success, [1, NAN, 0])
    assert shaping.tolist() == [0.5, 0.5, 0]
