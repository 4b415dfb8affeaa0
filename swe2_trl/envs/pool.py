"""Environments under TRL's contract: built once, pooled, reset often, and alive through scoring."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from transformers.utils import get_json_schema

from swe2_trl.envs.tools import Tool, Toolbox, describe, tools_of
from swe2_trl.errors import InputError

logger = logging.getLogger(__name__)


class EnvironmentPool:
    """Lends each episode an environment of its own, and calls `__exit__` on every one that it is done with.

    Args:
        factories: Environment name -> factory. A lone environment has the name None. Empty if there are only tools.
        plain_tools: Tools that every episode has.
        built: Instances that exist already, by name. The pool takes them over.
        timeout_seconds: How long to wait for the `__exit__` of an environment that is stuck in a call.
    """

    def __init__(
        self,
        factories: Mapping[str | None, Callable[[], Any]],
        plain_tools: Sequence[Tool],
        built: Mapping[str | None, list[Any]],
        timeout_seconds: float,
    ) -> None:
        self._factories, self._plain_tools, self._timeout_seconds = factories, plain_tools, timeout_seconds
        self._idle: dict[str | None, list[Toolbox]] = defaultdict(list)
        self._schemas: dict[str | None, list[dict[str, Any]]] = {}
        self._closing: list[threading.Thread] = []
        for name, instances in built.items():
            self._idle[name] += [self._equip(name, instance) for instance in instances]

    def name_for(self, row: Mapping[str, Any]) -> str | None:
        """The environment that `row` asks for."""
        if not self._factories or None in self._factories:
            return None
        if row.get("environment") not in self._factories:
            raise InputError(
                f"A row has `environment={row.get('environment')!r}`, which `environment_factory` doesn't offer. "
                f"Expected one of: {', '.join(map(str, self._factories))}."
            )
        return row["environment"]

    @contextmanager
    def lend(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[list[Toolbox]]:
        """One toolbox for each row, until the block ends."""
        lent: list[Toolbox] = []
        try:
            for row in rows:
                lent.append(self._take(self.name_for(row)))
            yield lent
        finally:
            for toolbox in reversed(lent):
                self._take_back(toolbox)

    def close(self) -> None:
        """Close every environment. The pool stays usable, and builds new ones when asked."""
        while self._idle:
            for toolbox in self._idle.popitem()[1]:
                close_environment(toolbox.environment)
        deadline = time.monotonic() + min(self._timeout_seconds, 60.0)
        while self._closing:
            self._closing.pop().join(max(deadline - time.monotonic(), 0.0))

    def _take(self, name: str | None) -> Toolbox:
        if self._idle[name]:
            return self._idle[name].pop()
        if not self._factories:
            return self._equip(name, None)
        try:
            return self._equip(name, self._factories[name]())
        except Exception as error:  # TRL built one when the trainer was made, so the factory has worked before
            return Toolbox(_Unbuilt(error), {}, [], name)

    def _take_back(self, toolbox: Toolbox) -> None:
        if not toolbox.spoiled:
            self._idle[toolbox.name].append(toolbox)
            return
        # Its `__exit__` may wait for the very call that hangs, so the step must not wait for `__exit__`.
        closer = threading.Thread(target=close_environment, args=(toolbox.environment,), daemon=True)
        closer.start()
        self._closing = [*filter(threading.Thread.is_alive, self._closing), closer]

    def _equip(self, name: str | None, environment: Any) -> Toolbox:
        if hasattr(environment, "__enter__"):
            environment.__enter__()
        tools = tools_of(environment, self._plain_tools)
        if name not in self._schemas:
            self._schemas[name] = [get_json_schema(tool) for tool in tools.values()]
        return Toolbox(environment, tools, self._schemas[name], name)


class _Unbuilt:
    """Stands in for an environment that couldn't be built. Its episode goes unscored, and the next one tries again."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def reset(self, **row: Any) -> None:
        raise self._error


def close_environment(environment: Any) -> None:
    """Call `__exit__`, if there is one. A failure is logged, so that the other environments still get theirs."""
    try:
        if hasattr(environment, "__exit__"):
            environment.__exit__(None, None, None)
    except Exception as error:
        logger.warning("%s.__exit__ raised %s", type(environment).__name__, describe(error))
