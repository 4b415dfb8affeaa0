"""What a frontier is fitted to: the score and the cost of each rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swe2_trl.errors import InputError

# Far beyond any real cost or score, and small enough that sums and squares stay finite.
LARGEST = 1e100


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Parallel columns with one entry for each rollout.

    Args:
        task_id: Which task was attempted. Ids are compared as text.
        effort: The effort that it was attempted at.
        success: The score S, any finite number. None or NaN marks an unscored rollout.
        cost: The cost C, zero or more.
    """

    task_id: Sequence[Any] | np.ndarray
    effort: Sequence[str] | np.ndarray
    success: Sequence[float | None] | np.ndarray
    cost: Sequence[float] | np.ndarray

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in vars(self).items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"Outcomes need one entry per rollout in every column, but the lengths are {lengths}.")
        if not len(self):
            raise InputError("There are no rollouts to fit a frontier to. Check that the dataset is not empty.")
        success, cost = _numbers(self.success, "success"), _numbers(self.cost, "cost")
        self._refuse(~((cost >= 0) & (cost <= LARGEST)), cost, "cost", "a finite number, zero or more")
        self._refuse(np.abs(success) > LARGEST, success, "success", "a finite number, or None if unscored")
        object.__setattr__(self, "success", success)
        object.__setattr__(self, "cost", cost)

    def __len__(self) -> int:
        return len(self.cost)

    def _refuse(self, bad: np.ndarray, values: np.ndarray, name: str, expected: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            raise InputError(
                f"Rollout {row + 1} (task {str(self.task_id[row])!r}, effort {str(self.effort[row])!r}) has "
                f"{name} {values[row]}. Expected {expected}."
            )


def _numbers(column: Any, name: str) -> np.ndarray:
    try:
        numbers = np.array(column, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Every {name} must be a number: {error}.") from error
    if numbers.ndim != 1:
        raise InputError(f"Expected one {name} for each rollout, but found an array of shape {numbers.shape}.")
    return numbers
