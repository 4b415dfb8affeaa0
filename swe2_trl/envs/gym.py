"""Tasks from the `reasoning-gym` library, which also scores them."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from swe2_trl.errors import InputError, did_you_mean

# Some of the library's scorers run the answer as code, and model output may run only in a sandbox.
RUNS_ANSWER = re.compile(r"(?<![\w.])(eval|exec|compile|__import__)\(|sympy|\.evaluate\(|\.\w*(apply|execute)\w*\(")
NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
MAX_ANSWER_CHARS = 10_000


class ReasoningGym:
    """Generated tasks of several kinds, in equal shares.

    Args:
        tasks: The name of each generator, with its options.
        size: How many problems to draw, before repeated questions are dropped.
    """

    def __init__(self, tasks: Mapping[str, Any], size: int) -> None:
        try:
            from reasoning_gym.factory import DATASETS, create_dataset
        except ImportError as error:
            raise InputError("reasoning-gym is not installed. Run `pip install 'swe2-trl[gym]'`.") from error
        self._generators = {}
        for name, options in tasks.items():
            if name not in DATASETS:
                raise InputError(f"reasoning-gym has no task `{name}`. {did_you_mean(name, DATASETS)}")
            _refuse_if_it_runs_answers(name, DATASETS[name][0])
            try:
                self._generators[name] = create_dataset(
                    name, **{"size": size // len(tasks), "seed": 0} | (options or {})
                )
            except (TypeError, AssertionError, ValueError) as error:
                raise InputError(f"reasoning-gym refuses the options of `{name}`: {error}.") from error

    def rows(self) -> list[dict[str, Any]]:
        """One row for each distinct question, so that a held-out one is never trained on."""
        by_question = {
            entry["question"]: {"task_id": f"{name}-{index}", "gym_task": name, "gym_index": index}
            for name, generator in self._generators.items()
            for index, entry in enumerate(generator)
        }
        return [row | {"prompt": [{"role": "user", "content": question}]} for question, row in by_question.items()]

    def solved(self, completions: list[Any], gym_task: list[str], gym_index: list[int], **_: Any) -> list[float]:
        """1 where the library gives the answer full marks. Its partial credit would pay for listing guesses."""
        scores = []
        for completion, name, index in zip(completions, gym_task, gym_index, strict=True):
            entry = self._generators[name][index]
            answer = final_answer(completion[-1]["content"], expected=entry["answer"])
            scores.append(float(self._generators[name].score_answer(answer, entry) >= 1.0))
        return scores


def final_answer(text: str, expected: str | None) -> str:
    """What is inside the last `<answer>` tags; or else the last number, where one is expected; or the last line."""
    text = text[-MAX_ANSWER_CHARS:]
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    if re.fullmatch(NUMBER, str(expected)) and (numbers := re.findall(NUMBER, text)):
        return numbers[-1].replace(",", "")
    return text.strip().rpartition("\n")[2].strip()


def _refuse_if_it_runs_answers(name: str, generator: type) -> None:
    scorer_module = inspect.getmodule(generator.score_answer)  # type: ignore[attr-defined]
    if scorer_module is None or RUNS_ANSWER.search(inspect.getsource(scorer_module)):
        raise InputError(
            f"reasoning-gym's scorer for `{name}` may run the model's answer as code. Choose another task."
        )
