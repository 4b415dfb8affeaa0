"""Choosing sample episodes: for each effort a typical success and failure, early and late in the run."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swe2_trl.analysis.report.palette import NEUTRAL, effort_looks
from swe2_trl.analysis.report.transcript import Cut, Message, pieces, transcript
from swe2_trl.analysis.run import Run, read_episodes

_FILES_AT_EACH_END = 3
_CANDIDATES = 15
_OUTCOMES = ("solved", "failed", "unscored")

Slot = tuple[str, str]


@dataclass(frozen=True)
class Sample:
    outcome: str
    facts: dict[str, Any]
    """The episode's row, without its messages."""
    messages: list[Message | Cut]
    error: list[str | Cut]


def episodes_section(runs: list[Run]) -> dict[str, Any] | None:
    panels = [{"run": run.name, "efforts": _by_effort(run)} for run in runs]
    if not any(panel["efforts"] for panel in panels):
        return None
    return {"panels": panels, "looks": defaultdict(lambda: NEUTRAL, effort_looks(runs))}


def _by_effort(run: Run) -> dict[str, dict[str, list[Sample]]]:
    files = run.rollout_files
    half = (len(files) + 1) // 2
    early = _choose(files[:half][:_FILES_AT_EACH_END], run.efforts, late=False)
    late = _choose((files[half:] or files)[::-1][:_FILES_AT_EACH_END], run.efforts, late=True)
    steps = [sample.facts["step"] for sample in (*early.values(), *late.values())]
    # In a file of many steps, the first episode of a rare kind may come late, and the last one early.
    middle = (min(steps, default=0) + max(steps, default=0)) / 2
    early = {slot: sample for slot, sample in early.items() if sample.facts["step"] <= middle}
    late = {slot: sample for slot, sample in late.items() if sample.facts["step"] > middle}
    seen = [effort for effort, _ in (*early, *late)]
    return {
        effort: {
            period: [chosen[effort, outcome] for outcome in _OUTCOMES if (effort, outcome) in chosen]
            for period, chosen in (("Early", early), ("Late", late))
        }
        for effort in dict.fromkeys([*run.efforts, *seen])
        if effort in seen
    }


def _choose(files: list[Path], efforts: list[str], late: bool) -> dict[Slot, Sample]:
    """For each effort and outcome, the episode of middling cost at the outermost step that has one."""
    found: dict[Slot, list[Sample]] = {}
    for file in files:
        for episode in read_episodes(file):
            _consider(found, episode, late)
        if efforts and all((effort, outcome) in found for effort in efforts for outcome in ("solved", "failed")):
            break
    return {
        slot: sorted(rivals, key=lambda s: s.facts["cost"] or 0)[len(rivals) // 2] for slot, rivals in found.items()
    }


def _consider(found: dict[Slot, list[Sample]], episode: dict[str, Any], late: bool) -> None:
    outcome = _outcome(episode["success"])
    rivals = found.setdefault((episode["effort"], outcome), [])
    lead = (episode["step"] - rivals[0].facts["step"]) * (1 if late else -1) if rivals else 0
    if lead > 0:
        rivals.clear()
    if lead >= 0 and len(rivals) < _CANDIDATES:
        messages = transcript(episode.pop("messages", None))
        rivals.append(Sample(outcome, episode, messages, pieces(episode.get("error"))))


def _outcome(success: float | None) -> str:
    return "unscored" if success is None else "solved" if success >= 0.5 else "failed"
