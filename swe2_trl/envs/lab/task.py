"""The lab's tasks, and the environment in which they are played."""

import random
from typing import Any

FILES = ("parser", "lexer", "cache", "router", "config", "utils")
SUSPICIONS = (1, 2, 4, 8)
SIZES = (1, 2, 4, 8, 16)
EDIT_SECONDS = 1


def draw_task(rng: random.Random) -> dict[str, Any]:
    """A repository of equally large files, where the bug's place is drawn in proportion to their suspicion."""
    suspicions = [rng.choice(SUSPICIONS) for _ in FILES]
    size = rng.choice(SIZES)
    listing = "".join(f" {name}.py:{suspicion}" for name, suspicion in zip(FILES, suspicions, strict=True))
    return {
        "prompt": [{"role": "user", "content": f"size={size}{listing}"}],
        "suspicions": suspicions,
        "size": size,
        "bug": rng.choices(range(len(FILES)), suspicions)[0],
    }


def lab_tasks(split: str, count: int) -> list[dict[str, Any]]:
    """`count` tasks. Each split is a stream of independent draws of its own."""
    rng = random.Random(f"lab/{split}")
    return [{"task_id": f"{split}-{index}", **draw_task(rng)} for index in range(count)]


class LabEnvironment:
    """Reading a file takes `size` seconds and tells whether the bug is there. An edit ends the episode."""

    def reset(self, size: int, bug: int, **row: Any) -> None:
        self._size, self._buggy_path, self._solved = size, f"{FILES[bug]}.py", False
        self.episode_over = False
        # Charged at the start, since an episode that ends any other way pays for the edit too.
        self.tool_seconds = EDIT_SECONDS

    def read(self, path: str) -> str:
        """Look for the bug in a file.

        Args:
            path: The file's name.
        """
        if self.episode_over or path not in _PATHS:
            return self._stop()
        self.tool_seconds += self._size
        return f"{path}:{'bug' if path == self._buggy_path else 'clean'}"

    def edit(self, path: str) -> str:
        """Fix the bug, if it is in this file.

        Args:
            path: The file's name.
        """
        self._solved |= not self.episode_over and path == self._buggy_path
        return self._stop()

    def get_reward(self) -> float:
        return float(self._solved)

    def _stop(self) -> str:
        self.episode_over = True
        return "submitted"


_PATHS = frozenset(f"{name}.py" for name in FILES)
