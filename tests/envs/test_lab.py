import itertools
import random

import numpy as np
import pytest
from trl.chat_template_utils import parse_response

from swe2_trl.envs.lab.demonstrations import demonstration
from swe2_trl.envs.lab.oracle import BestPolicy, compare_with_best
from swe2_trl.envs.lab.task import FILES, LabEnvironment, lab_tasks
from swe2_trl.envs.lab.tokenizer import lab_tokenizer
from swe2_trl.objective.frontier import Frontier, Point


def play(task, reads, edit):
    """Read files in order until the bug shows, then edit. Returns seconds and success."""
    environment = LabEnvironment()
    environment.reset(**task)
    found = next((file for file in reads if environment.read(f"{FILES[file]}.py").endswith("bug")), edit)
    environment.edit(f"{FILES[found]}.py")
    return environment.tool_seconds, environment.get_reward()


@pytest.mark.parametrize("penalty", [0.1, 0.03, 0.01])
def test_no_order_of_reads_beats_the_best_policy(penalty):
    for task in lab_tasks("oracle", 4):
        worlds = [task | {"bug": bug} for bug, weight in enumerate(task["suspicions"]) for _ in range(weight)]
        seconds, solved = BestPolicy(worlds).point(penalty)
        plans = (order for size in range(1, 7) for order in itertools.permutations(range(6), size))
        outcomes = ([play(task | {"bug": bug}, order[:-1], order[-1]) for bug in range(6)] for order in plans)
        means = np.average(list(outcomes), axis=1, weights=task["suspicions"])
        assert solved - penalty * seconds == pytest.approx((means[:, 1] - penalty * means[:, 0]).max())


def test_the_bug_is_placed_in_proportion_to_suspicion():
    tasks = lab_tasks("train", 4000)
    share = np.array([max(task["suspicions"]) / sum(task["suspicions"]) for task in tasks])
    hits = np.array([task["bug"] == np.argmax(task["suspicions"]) for task in tasks])
    assert abs(hits.sum() - share.sum()) < 3 * np.sqrt((share * (1 - share)).sum())


def test_gap_closed_runs_from_the_base_to_the_best():
    tasks = lab_tasks("held-out", 200)
    best = np.array(BestPolicy(tasks).point(0.03))

    def frontier(cost, solve_rate):
        return Frontier({"high": Point(cost, solve_rate, 0.03, None, False)}, "frontier")

    for share in (0, 0.25, 1):
        final = frontier(*(share * best + (1 - share) * np.array([8, 0.5])))
        assert compare_with_best(tasks, frontier(8, 0.5), final)["gap_closed"] == {"high": pytest.approx(share)}


def test_an_episode_that_ends_without_an_edit_fails_and_still_pays_for_one():
    environment = LabEnvironment()
    environment.reset(size=4, bug=0)
    assert environment.read("parser.py") == "parser.py:bug"
    environment.read("nothing.py")
    environment.edit("parser.py")
    assert (environment.episode_over, environment.get_reward(), environment.tool_seconds) == (True, 0, 5)


def test_turns_are_readable_text_that_parses_as_a_tool_call():
    tokenizer = lab_tokenizer()
    ids = tokenizer.encode("read parser.py<|end|>")
    assert len(ids) == 4
    (call,) = parse_response(tokenizer, ids, prefix=tokenizer.encode("<|assistant|>"))["tool_calls"]
    assert call["function"] == {"name": "read", "arguments": {"path": "parser.py"}}
    rng = random.Random(0)
    for text in tokenizer.apply_chat_template([demonstration(rng) for _ in range(200)], tokenize=False):
        assert tokenizer.decode(tokenizer.encode(text)) == text
