"""The life of a run around TRL's training loop: lambda, the two measurements, the warnings and the records."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rich.console import Console
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl.trainer.utils import redact_secrets

from swe2_trl.analysis.report import write_report
from swe2_trl.analysis.terminal import frontier_table, printable
from swe2_trl.documents import read_versioned
from swe2_trl.errors import InputError
from swe2_trl.files import write_json
from swe2_trl.objective.drift import drift_warnings, smooth_penalty
from swe2_trl.objective.frontier import Frontier
from swe2_trl.objective.reward import parse_cost_penalty
from swe2_trl.rollout.episode import Row
from swe2_trl.serving import save_efforts
from swe2_trl.trainer.folder import RunFolder
from swe2_trl.trainer.measure import Measurement, measure
from swe2_trl.trainer.records import Record
from swe2_trl.trainer.watch import Watch, Window

if TYPE_CHECKING:
    from swe2_trl.trainer.trainer import SWE2Trainer

logger = logging.getLogger(__name__)

STATE_FILE = "swe2_state.json"
# With few groups a step, recalibration waits until each effort has had this many, to tell the efforts apart.
GROUPS_PER_REFIT = 16


class Oracle(Protocol):
    """Knows the best possible frontier of a task family, as the lab's does."""

    def __call__(self, tasks: Sequence[Row], base: Frontier, final: Frontier) -> dict[str, Any]: ...


class Run(TrainerCallback):
    def __init__(self, trainer: "SWE2Trainer") -> None:
        self._trainer, self._args = trainer, trainer.args
        self._names = [effort.name for effort in trainer.efforts]
        self.folder = RunFolder(Path(self._args.output_dir), trainer.accelerator.is_main_process)
        self.console = Console(quiet=not self.folder.writes)
        self.watch = Watch(self._names)
        self.oracle: Oracle | None = None
        self._calibrates = self._args.cost_penalty == "auto"
        self.cost_penalty: dict[str, float] | None = None if self._calibrates else dict(self._args.cost_penalty)
        self._base: Measurement | None = None
        self._frontier: dict[str, Any] = {}  # the content of frontier.json
        self._warnings: dict[str, dict[str, Any]] = {}
        self._resumed = self._recording = False
        self._recent = Window(self._names)
        self._last_batch = (0, 0)

    # Before training

    def prepare(self, resume: str | Path | bool | None) -> None:
        """Called as `train` starts. A resumed run takes lambda from its checkpoint, and does not calibrate again."""
        self._resumed = bool(resume)
        if not resume:
            return
        checkpoint = (
            resume if resume is not True else self.folder.path.is_dir() and get_last_checkpoint(self.folder.path)
        )
        if not checkpoint:
            raise InputError(f"{self.folder.path} has no checkpoint to resume from. Unset `resume_from_checkpoint`.")
        path = Path(checkpoint) / STATE_FILE
        if not path.exists():
            raise InputError(
                f"{checkpoint} has no {STATE_FILE}, so it can't be resumed. Pass it as the model instead."
            )
        state = read_versioned(path)
        self._frontier, self._warnings = state["frontier"], state["warnings"]
        # Lambdas that are given anew by hand win. Unchanged ones must not undo recalibration.
        if self._calibrates or self._args.cost_penalty == self._frontier["cost_penalty"]:
            self.cost_penalty = parse_cost_penalty(state["cost_penalty"], self._names)

    def calibrate(self) -> None:
        """Measure the base model, and read lambda off its frontier unless it was given."""
        self._base = measure(self._trainer, "Calibrating" if self._calibrates else "Measuring the base model")
        self.console.print(frontier_table(self._base.frontier, f"Base model, on {self._base.where} tasks"))
        if self._recording:
            self.folder.write_episodes("measurements", self._base.records)
        if self._calibrates:
            self.cost_penalty = self._base.frontier.cost_penalty()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._resumed:
            self.folder.rewind(state.global_step)
        elif place := self.folder.set_aside():
            logger.warning("%s held the records of an earlier run. They are now in %s.", self.folder.path, place)
        self._recording = True
        self._trainer.sampler.forget_sync()
        self.save_efforts(self.folder.path)
        if not self._resumed:
            self._start_afresh()
        self.folder.write_document("frontier.json", self._frontier)
        self._write_description()

    def _start_afresh(self) -> None:
        if self._base is not None:  # an evaluation before training has calibrated already
            self.folder.write_episodes("measurements", self._base.records)
        elif self._calibrates or self._args.final_eval:
            self.calibrate()
        self._frontier = {
            "cost_penalty": self.cost_penalty,
            "source": self._base.frontier.source if self._base and self._calibrates else "given",
            "checkpoints": [self._base.to_json()] if self._base else [],
        }
        self._base = None

    # During training

    def record(self, records: Sequence[Record]) -> None:
        """Take in a batch that is about to be trained on."""
        step = records[0].step
        self._last_batch = (step, self._last_batch[1] + 1 if self._last_batch[0] == step else 0)
        self.folder.write_episodes("rollouts", records, part=self._last_batch[1])
        base = next((Frontier.from_json(c) for c in self._frontier.get("checkpoints", ()) if not c["held_out"]), None)
        self.warn(self.watch.check_drift(records, base, self.cost_penalty or {}))
        if self._args.recalibrate_steps:
            self._recent.add(records)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        due = args.recalibrate_steps and state.global_step % args.recalibrate_steps == 0
        if due and self.cost_penalty and self._recent.groups_per_effort >= GROUPS_PER_REFIT:
            self.cost_penalty = smooth_penalty(self.cost_penalty, self._recent.take_frontier())

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if self._recording:
            self.folder.write_metrics(state.global_step, logs or {})

    def warn(self, findings: Iterable[tuple[str, str]]) -> None:
        """Tell the user of each kind of trouble once."""
        for kind, message in findings:
            if kind not in self._warnings and self.folder.writes:
                message = printable(redact_secrets(message))
                self._warnings[kind] = {"step": self._trainer.state.global_step, "message": message}
                logger.warning(message)
                if self._recording:
                    self._write_description()

    def save(self, folder: Path) -> None:
        """Put beside a checkpoint what it takes to serve it and to resume from it."""
        self.save_efforts(folder)
        if self._frontier:
            state = {"cost_penalty": self.cost_penalty, "frontier": self._frontier, "warnings": self._warnings}
            write_json(folder / STATE_FILE, {"format": 1, **state})

    def save_efforts(self, folder: Path) -> None:
        if self._args.should_save:
            save_efforts(folder, self._trainer.efforts, self._args.chat_template_kwargs or {})

    # After training

    def finish(self) -> None:
        """Measure the trained model, and write the report."""
        if self._args.final_eval:
            self._measure_trained_model()
        if self.folder.writes:
            self.console.print(f"Report: {write_report([self.folder.path])}", markup=False, soft_wrap=True)

    def _measure_trained_model(self) -> None:
        final = measure(self._trainer, "Measuring the trained model")
        self.console.print(frontier_table(final.frontier, f"After {final.step} steps, on {final.where} tasks"))
        self.folder.write_episodes("measurements", final.records)
        earlier = [checkpoint for checkpoint in self._frontier["checkpoints"] if checkpoint["step"] < final.step]
        self._frontier["checkpoints"] = [*earlier, final.to_json()]
        if earlier:
            base = Frontier.from_json(earlier[0])
            self.warn(drift_warnings(base, final.frontier, self.cost_penalty or {}).items())
            self._frontier |= self.oracle(final.tasks, base, final.frontier) if self.oracle else {}
        self.folder.write_document("frontier.json", self._frontier)
        if gaps := self._frontier.get("gap_closed"):
            shares = ", ".join(f"{name} {share:.0%}" for name, share in gaps.items())
            self.console.print(f"Gap to the best possible policy closed: {shares}", markup=False)

    def _write_description(self) -> None:
        args = self._args
        settings = {name: getattr(args, name) for name in ("backend", "baseline", "efforts", "cost", "seed")}
        self.folder.write_document(
            "run.json",
            {
                "model": self._trainer.model.config.name_or_path or self._trainer.model.config.model_type,
                **settings,
                "versions": {name: metadata.version(name) for name in ("swe2-trl", "trl", "transformers", "torch")},
                "warnings": list(self._warnings.values()),
            },
        )
