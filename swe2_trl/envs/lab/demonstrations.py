"""Sloppy demonstrations, from which the lab's base model learns to be neither hopeless nor good."""

import random
from typing import Any

from swe2_trl.envs.lab.task import FILES, LabEnvironment, draw_task

READING_BUDGET_SECONDS = {"medium": 3, "high": 12, "max": 60}
MAX_READS = 7


def demonstration(rng: random.Random) -> list[dict[str, Any]]:
    """A conversation that barely heeds suspicion, reads some files twice, and may read on after finding the bug."""
    task, effort = draw_task(rng), rng.choice(list(READING_BUDGET_SECONDS))
    environment = LabEnvironment()
    environment.reset(**task)
    messages = [{"role": "system", "content": f"Effort: {effort}"}, *task["prompt"]]
    seen: set[int] = set()

    def pick(pull_of_seen: float) -> int:
        pulls = [suspicion**0.3 * (pull_of_seen if i in seen else 1) for i, suspicion in enumerate(task["suspicions"])]
        return rng.choices(range(len(FILES)), pulls)[0]

    def use(tool: str, file: int) -> None:
        path = f"{FILES[file]}.py"
        call = {"type": "function", "function": {"name": tool, "arguments": {"path": path}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": tool, "content": getattr(environment, tool)(path)})

    budget = READING_BUDGET_SECONDS[effort] * rng.lognormvariate(0, 0.6)
    for _ in range(min(int(budget / task["size"]), MAX_READS)):
        if len(seen) == len(FILES) or (task["bug"] in seen and rng.random() < 0.6):
            break
        file = pick(pull_of_seen=0.15)
        seen.add(file)
        use("read", file)
    use("edit", task["bug"] if task["bug"] in seen and rng.random() < 0.95 else pick(pull_of_seen=0.1))
    # Our loop ends the episode at the edit. TRL's own asks for one more turn.
    return [*messages, {"role": "assistant", "content": "done"}]
