import pytest

from swe2_trl import InputError
from swe2_trl.envs.gym import ReasoningGym, final_answer

SUMS = {"chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}}


def test_the_library_scores_the_final_answer_and_questions_never_repeat():
    gym = ReasoningGym(SUMS, 500)
    rows = gym.rows()
    questions = [row["prompt"][0]["content"] for row in rows]
    assert len(set(questions)) == len(questions) < 500
    left, sign, right = questions[0].split(":")[-1].strip(" =").split()
    answer = int(left) + int(sign + right)
    texts = [f"It is {answer}.", f"<answer>{answer}</answer> 99", f"{answer} or {answer + 1}", f"{answer}77", ""]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert gym.solved(completions, ["chain_sum"] * 5, [rows[0]["gym_index"]] * 5) == [1, 1, 0, 0, 0]


def test_an_answer_that_is_no_number_is_the_last_line():
    assert final_answer("Think 3 times.\n olleh \n", expected="olleh") == "olleh"


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"countdown": {}}, "may run the model's answer as code"),
        ({"string_insertion": {}}, "may run the model's answer as code"),
        ({"chain_sums": {}}, "Did you mean `chain_sum`"),
        ({"chain_sum": {"terms": 2}}, "refuses the options of `chain_sum`"),
    ],
)
def test_unsafe_and_unknown_tasks_are_refused(tasks, message):
    with pytest.raises(InputError, match=message):
        ReasoningGym(tasks, 10)
