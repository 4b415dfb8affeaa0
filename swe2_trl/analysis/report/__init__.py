"""A run's report: one HTML file that needs no network and no JavaScript."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from swe2_trl.analysis.report.page import render_frontier, render_page
from swe2_trl.analysis.report.rollout_curves import with_rollout_curves
from swe2_trl.analysis.run import Run, read_run
from swe2_trl.errors import InputError
from swe2_trl.files import write_text

__all__ = ["frontier_svg", "write_frontier_svg", "write_report"]


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Write the report of one run, or of several side by side, and return its path.

    By default it goes into the first run's folder: as `report.html` for one run, `comparison.html` for several.
    """
    if not runs:
        raise InputError("No run was given. Name at least one run folder.")
    folders = [Path(run) for run in runs]
    name = "report.html" if len(folders) == 1 else "comparison.html"
    return _write(folders[0] / name if out is None else Path(out), render_page(_load(folders)))


def frontier_svg(run: Path) -> str:
    """The report's opening figure as a standalone SVG image, with its own background and styles."""
    return render_frontier(_load([Path(run)])[0])


def write_frontier_svg(run: Path, out: Path) -> Path:
    """Write `frontier_svg(run)` to `out`, and return that path."""
    return _write(out, frontier_svg(run))


def _load(folders: list[Path]) -> list[Run]:
    runs = [with_rollout_curves(read_run(folder)) for folder in folders]
    if max(Counter(run.name for run in runs).values()) == 1:
        return runs
    # As with a/seed-0 and b/seed-0: show as much of each path as tells them apart.
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    return [replace(run, name=path.relative_to(root).as_posix()) for run, path in zip(runs, paths, strict=True)]


def _write(path: Path, text: str) -> Path:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of the file to write.")
    try:
        write_text(path, text)
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror}. Choose another place for it.") from error
    return path
