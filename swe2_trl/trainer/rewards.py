"""Calls a user's reward functions so that one episode which breaks them doesn't stop the step."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from torch import nn
from trl.trainer.utils import is_async_callable

from swe2_trl.envs.tools import describe
from swe2_trl.errors import EnvironmentFailure
from swe2_trl.rollout.episode import Ending, Episode

Scores = list[float | None]
Grade = Callable[[dict[str, Any]], Awaitable[Scores]]


def guarded(function: Any, name: str, episodes: Sequence[Episode], trusted: bool) -> Any:
    """`function`, made to grade episodes one by one if it raises on the batch. Those that it raises on go unscored.

    Until the run has scored something and the function is `trusted`, raising on every episode is a bug, and is raised.
    """
    if isinstance(function, nn.Module):
        return function
    is_async = is_async_callable(function)

    async def grade(arguments: dict[str, Any]) -> Scores:
        return list(await function(**arguments) if is_async else function(**arguments))

    async def call_async(**arguments: Any) -> Scores:
        try:
            return await grade(arguments)
        except Exception:
            scores, bugs = await _one_by_one(grade, arguments, name, episodes)
            if bugs == len(episodes) and not trusted:
                raise
            return scores

    def call(**arguments: Any) -> Scores:
        try:
            call_async(**arguments).send(None)  # around a plain function, the coroutine never has to wait
        except StopIteration as done:
            return done.value
        raise AssertionError("unreachable")

    return call_async if is_async else call


def environment_grades(class_name: str, episodes: Sequence[Episode]) -> Callable[..., Scores]:
    """Stands in for TRL's call of `get_reward`, which the agent loop has already made, under a time limit."""

    def grades(environments: Sequence[Any], **_: Any) -> Scores:
        pairs = zip(episodes, environments, strict=True)
        return [episode.environment_reward if type(env).__name__ == class_name else None for episode, env in pairs]

    return grades


async def _one_by_one(
    grade: Grade, arguments: dict[str, Any], name: str, episodes: Sequence[Episode]
) -> tuple[Scores, int]:
    """Each episode's score, and how many raised something other than `EnvironmentFailure`."""
    scores: Scores = [None] * len(episodes)
    bugs = 0
    for index, episode in enumerate(episodes):
        if episode.ending is Ending.ENVIRONMENT_ERROR:
            continue
        alone = {key: [value[index]] if isinstance(value, list) else value for key, value in arguments.items()}
        try:
            # A column of the completions table needs a value for every episode, or none.
            (scores[index],) = await grade(alone | {"log_extra": lambda *_, **__: None})
        except Exception as error:
            episode.end(Ending.ENVIRONMENT_ERROR, f"{name} raised {describe(error)}")
            bugs += not isinstance(error, EnvironmentFailure)
    return scores, bugs
