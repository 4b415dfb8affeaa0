"""Finds a recipe and reads its YAML. Nothing here loads torch, so a wrong path is reported at once."""

import os
from pathlib import Path
from typing import Any

from swe2_trl.documents import read_yaml
from swe2_trl.errors import InputError, did_you_mean

_PACKAGE = Path(__file__).parents[1]


def shipped_recipes() -> dict[str, Path]:
    """The recipes inside an installed package, or else those of the checkout."""
    folder = _PACKAGE / "shipped_recipes" if (_PACKAGE / "shipped_recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(config: str) -> tuple[Path, dict[str, Any]]:
    """The path and settings of a recipe that is given by path or by name. Its `env` is applied, as in TRL."""
    path, shipped = Path(config), shipped_recipes()
    if not path.is_file():
        if config not in shipped:
            raise InputError(f"`{config}` is neither a file nor a shipped recipe. {did_you_mean(path.stem, shipped)}")
        path = shipped[config]
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a mapping of settings. Expected lines such as `learning_rate: 1e-6`.")
    variables = settings.pop("env", None) or {}
    if not isinstance(variables, dict):
        raise InputError(f"{path}: `env` is not a mapping of environment variables.")
    os.environ.update({str(name): str(value) for name, value in variables.items()})
    return path, settings
