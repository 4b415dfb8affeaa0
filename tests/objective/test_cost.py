import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe2_trl import InputError
from swe2_trl.objective.cost import Prices, cost, count_usage, parse_prices

PRICES = Prices(3.0, 0.3, 15.0, usd_per_hour=7.2, tokens_per_second=40)
TOKENS = st.integers(1, 50)


@settings(derandomize=True, deadline=None)
@given(turns=st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=8), seconds=st.floats(0, 100))
def test_cost_is_what_an_api_would_bill_turn_by_turn(turns, seconds):
    bill, context = seconds * 7.2 / 3600, 0
    for read, written in turns:
        bill += (context * 0.3 + read * 3 + written * 15) / 1e6 + written / 40 * 7.2 / 3600
        context += read + written
    mask = [flag for read, written in turns for flag in [0] * read + [1] * written]
    prompt = turns[0][0]
    assert cost(count_usage(prompt, mask[prompt:], seconds), PRICES) == pytest.approx(bill)


def test_tool_output_is_input_and_not_length():
    usage = count_usage(100, [1] * 10 + [0] * 5000 + [1] * 10)
    assert (usage.sampled_tokens, usage.input_tokens, usage.cached_input_tokens) == (20, 5100, 110)


@pytest.mark.parametrize("instant", [None, math.inf])
def test_sampling_can_take_no_time(instant):
    prices = parse_prices({"usd_per_million_input": 0, "usd_per_million_output": 0, "tokens_per_second": instant})
    assert cost(count_usage(5, [1] * 5), prices) == 0


@pytest.mark.parametrize("bad", [math.nan, -1, math.inf, "cheap", None, True, [1]])
def test_a_price_must_be_a_number_of_zero_or_more(bad):
    with pytest.raises(InputError, match=r"`cost\.usd_per_hour` is"):
        parse_prices({"usd_per_hour": bad})


def test_a_speed_of_zero_is_refused():
    with pytest.raises(InputError, match="tokens_per_second"):
        parse_prices({"tokens_per_second": 0})
