import math

import numpy as np
import pytest

from swe2_trl.analysis.report.axes import fitting_axis, linear_axis, log_axis, step_axis
from swe2_trl.analysis.report.formats import PERCENT, PLAIN, USD


@pytest.mark.parametrize("ratio", [1, 1.001, 1.3, 3, 9, 100, 3e6])
def test_costs_of_any_size_and_spread_get_a_few_distinct_short_ticks(ratio):
    for cost in np.geomspace(1e-5, 30, 200).tolist():
        costs = [cost, cost * ratio]
        axis = fitting_axis(costs, USD, typical=costs)
        assert 2 <= len(axis.ticks) == len(set(axis.ticks.values())) <= 7
        assert len(axis.widest) <= 10
        assert all(0 <= axis.at(value) <= 100 for value in [*costs, *axis.ticks])
        assert axis.log == (ratio >= 100)


def test_a_log_axis_gives_zero_a_line_below_the_rest():
    axis = log_axis([0, 1e-14, 1e-1], PLAIN)
    assert axis.ticks[0] == "0"
    assert 0 < axis.at(0) < axis.at(1e-14) < axis.at(1e-1) < 100
    assert math.isfinite(log_axis([0, 0], PLAIN).at(0))


def test_a_rate_has_no_tick_past_100_percent():
    assert list(linear_axis([1, 1], PERCENT).ticks.values())[-1] == "100%"


def test_steps_are_whole():
    assert list(step_axis(3).ticks.values()) == ["0", "1", "2", "3"]
