"""Watches the episodes of a run for trouble that no single one of them shows."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from swe2_trl.errors import InputError
from swe2_trl.objective.drift import drift_warnings
from swe2_trl.objective.frontier import Frontier, Outcomes, fit_frontier
from swe2_trl.rollout.episode import Ending
from swe2_trl.trainer.records import Record

# Efforts are compared with the base model's once each has had this many more groups.
GROUPS_PER_CHECK = 48
# Over a long run, some window makes two efforts look merged by chance. A fresh and larger one must agree.
GROUPS_TO_CONFIRM = 144
# The frontier of the training rollouts is fitted to at most this many of the latest episodes.
MAX_WINDOW = 50_000
# With this many batches and this many groups in a row unscored, something is broken for good.
MAX_UNSCORED_BATCHES = 10
MAX_UNSCORED_GROUPS = 64

ADVICE = {
    Ending.TOOL_ERROR: "It ended there, and was graded as it stood. To show the model such errors and let it go on, "
    "as TRL does, set `on_tool_error: show`.",
    Ending.TOOL_TIMEOUT: "It ended there. The limit is `tool_timeout_seconds`.",
    Ending.OUTPUT_LIMIT: "It ended there. The limit is `max_tool_output_chars`.",
    Ending.ENVIRONMENT_ERROR: "It was left unscored.",
}
UNSCORED_ADVICE = "The episode was left unscored. Further cases are counted in `unscored`."
THREAD_COMPLAINTS = ("only works in main thread", "can only be used in that same thread")


class Window:
    """The outcomes of recent training episodes. Each group counts as one task."""

    def __init__(self, efforts: Sequence[str]) -> None:
        self._efforts = efforts
        self._rows: deque[tuple[int, str, float, float]] = deque(maxlen=MAX_WINDOW)

    def add(self, records: Sequence[Record]) -> None:
        self._rows.extend((record.group_id, record.effort, record.success, record.cost) for record in records)

    @property
    def groups_per_effort(self) -> float:
        return (self._rows[-1][0] - self._rows[0][0] + 1) / len(self._efforts) if self._rows else 0

    def take_frontier(self) -> Frontier:
        """Fit the window, and empty it."""
        outcomes = Outcomes(*map(list, zip(*self._rows, strict=True)))
        self._rows.clear()
        return fit_frontier(outcomes, efforts=self._efforts, resamples=200)


class Watch:
    """Each check yields (id, message) pairs. The same trouble always has the same id."""

    def __init__(self, efforts: Sequence[str]) -> None:
        self._window = Window(efforts)
        self._reference: Frontier | None = None
        self._unscored_groups: list[int] = []  # by batch, since the last scored episode
        self._suspected: set[str] = set()
        self.has_scored = False

    def check_episodes(self, records: Sequence[Record]) -> Iterator[tuple[str, str]]:
        for record in records:
            if record.error:
                yield (
                    record.ending,
                    (
                        f"In an episode of task {record.task_id!r}, {record.error}. {ADVICE[record.ending]} "
                        f"Further cases are counted in `endings/{record.ending}`."
                    ),
                )
            elif math.isnan(record.success):
                yield "none", f"A reward function returned None for task {record.task_id!r}. {UNSCORED_ADVICE}"
            if record.tool_calls and _needs_main_thread(record):
                yield "threads", "A tool failed because it ran on a thread of its own. Set `tool_threads: 0`."
        scored = any(not math.isnan(record.success) for record in records)
        self.has_scored |= scored
        streak = [] if scored else [*self._unscored_groups, len({record.group_id for record in records})]
        self._unscored_groups = streak
        if len(streak) >= MAX_UNSCORED_BATCHES and sum(streak) >= MAX_UNSCORED_GROUPS:
            cause = next((record.error for record in records if record.error), "the reward functions returned None")
            raise InputError(f"No episode could be scored in {len(streak)} batches in a row. Latest: {cause}.")

    def check_drift(
        self, records: Sequence[Record], base: Frontier | None, cost_penalty: Mapping[str, float]
    ) -> Iterator[tuple[str, str]]:
        """Where the base model was not measured on the training tasks, their first window stands in for it."""
        self._window.add(records)
        if self._window.groups_per_effort < (GROUPS_TO_CONFIRM if self._suspected else GROUPS_PER_CHECK):
            return
        recent = self._window.take_frontier()
        self._reference = self._reference or base or recent
        findings = drift_warnings(self._reference, recent, cost_penalty)
        merges = {kind for kind in findings if kind.startswith("merge")}
        yield from ((kind, text) for kind, text in findings.items() if kind not in merges - self._suspected)
        self._suspected = merges


def _needs_main_thread(record: Record) -> bool:
    texts = [record.error or "", *(str(m.get("content"))[:500] for m in record.messages if m["role"] == "tool")]
    return any(complaint in text for text in texts for complaint in THREAD_COMPLAINTS)
