import copy
from collections import Counter

import pytest

from swe2_trl import InputError
from swe2_trl.objective.effort import DEFAULT_EFFORTS, Effort, deal, parse_efforts

HIGH = Effort("high", prompt="Try hard.")
USER = {"role": "user", "content": "Fix it."}
PART = {"type": "text", "text": "Be kind."}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Fix it.", "Try hard.\n\nFix it."),
        ([USER], [{"role": "system", "content": "Try hard."}, USER]),
        (
            [{"role": "system", "content": "Be kind."}, USER],
            [{"role": "system", "content": "Be kind.\n\nTry hard."}, USER],
        ),
        (
            [{"role": "system", "content": [PART]}, USER],
            [{"role": "system", "content": [PART, {"type": "text", "text": "\n\nTry hard."}]}, USER],
        ),
    ],
)
def test_the_line_goes_in_its_place_and_the_prompt_is_left_alone(prompt, expected):
    before = copy.deepcopy(prompt)
    assert HIGH.condition(prompt) == expected
    assert prompt == before


def test_every_round_of_groups_holds_each_effort_once_in_an_order_set_by_the_seed():
    efforts = list(parse_efforts(DEFAULT_EFFORTS).values())
    dealt = {seed: [deal(efforts, seed, group).name for group in range(300)] for seed in (0, 1)}
    assert all(len(set(dealt[0][start : start + 3])) == 3 for start in range(0, 300, 3))
    assert min(Counter(dealt[0][::3]).values()) > 20, "a place in the data must not always get one effort"
    assert dealt[0] != dealt[1]
    assert deal(efforts, 0, 250).name == dealt[0][250]


def test_a_list_of_names_gets_a_line_each():
    efforts = parse_efforts(["low", "max"])
    assert [effort.prompt for effort in efforts.values()] == [
        "Reasoning effort: low.",
        DEFAULT_EFFORTS["max"]["prompt"],
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (["high", "high"], "duplicate name: `high`"),
        ({"high": {}, "High": {}}, "duplicate name: `High`"),
        ([{"name": "a", "prompt": "x"}, {"name": "a", "prompt": "y"}], "duplicate name: `a`"),
        ({}, "is empty"),
        ({"high": {"max_token": 5}}, "Did you mean `max_tokens`"),
        ({"max_tokens": 5}, "one level too high"),
        ({"high": {"max_turns": 0}}, r"`efforts\.high\.max_turns` is 0"),
        ({"high": {"prompt": 5}}, "Expected text"),
        ({"high": "Try hard."}, "Expected a mapping"),
        ({"a/b": {}}, "can't name an effort"),
        ({False: {}}, "quote names"),
    ],
)
def test_bad_efforts_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        parse_efforts(setting)
