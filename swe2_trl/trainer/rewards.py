"""Calls a user's reward functions so that one episode which breaks them doesn't stop the step."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from torch import nn
from trl.trainer.utils import is_async_callable

from swe2_trl.envs.tools import describe
from swe2_trl.errors import EnvironmentFailure
from swe2_trl.rollout.episode import Ending, Episode

Scores = list[float | None]


def guarded(function: Any, name: str, episodes: Sequence[Episode], trusted: bool) -> Any:
    """`function`, made to grade episodes one by one if it raises on the batch. Those that it raises on go unscored.

    Until the run has scored something and the function is `trusted`, raising on every episode is a bug, and is raised.
    """
    if isinstance(function, nn.Module):
        return function

    def call(**arguments: Any) -> Scores:
        attempts = _attempts(arguments, name, episodes, trusted)
        answer = None
        while True:
            try:
                wanted = attempts.send(answer)
            except StopIteration as done:
                return done.value
            try:
                answer = list(function(**wanted))
            except Exception as error:
                answer = error

    async def call_async(**arguments: Any) -> Scores:
        attempts = _attempts(arguments, name, episodes, trusted)
        answer = None
        while True:
            try:
                wanted = attempts.send(answer)
            except StopIteration as done:
                return done.value
            try:
                answer = list(await function(**wanted))
            except Exception as error:
                answer = error

    return call_async if is_async_callable(function) else call


def environment_grades(class_name: str, episodes: Sequence[Episode]) -> Callable[..., Scores]:
    """Stands in for TRL's call of `get_reward`, which the agent loop has already made, under a time limit."""

    def grades(environments: Sequence[Any], **_: Any) -> Scores:
        pairs = zip(episodes, environments, strict=True)
        return [episode.environment_reward if type(env).__name__ == class_name else None for episode, env in pairs]

    return grades


def _attempts(
    arguments: dict[str, Any], name: str, episodes: Sequence[Episode], trusted: bool
) -> Generator[dict[str, Any], Any, Scores]:
    """Yields the arguments of each call to make, and is sent its scores or its exception."""
    whole = yield arguments
    if not isinstance(whole, Exception):
        return whole
    scores: Scores = []
    bugs = 0
    for index, episode in enumerate(episodes):
        if episode.ending is Ending.ENVIRONMENT_ERROR:
            scores.append(None)
            continue
        alone = {key: [value[index]] if isinstance(value, list) else value for key, value in arguments.items()}
        answer = yield alone | {"log_extra": lambda *_, **__: None}
        if isinstance(answer, Exception):
            episode.end(Ending.ENVIRONMENT_ERROR, f"{name} raised {describe(answer)}")
            bugs += not isinstance(answer, EnvironmentFailure)
            answer = [None]
        scores += answer
    if bugs == len(episodes) and not trusted:
        raise whole
    return scores
