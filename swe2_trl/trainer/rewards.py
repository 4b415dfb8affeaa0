"""Calls a user's reward functions so that one episode which breaks them doesn't stop the step."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from trl.trainer.utils import is_async_callable

from swe2_trl.envs.tools import describe
from swe2_trl.errors import EnvironmentFailure, InputError, did_you_mean
from swe2_trl.rollout.episode import Ending, Episode
from swe2_trl.trainer.seams import graded_environment_type

if TYPE_CHECKING:
    from swe2_trl.trainer.trainer import SWE2Trainer

Scores = list[float | None]
# Grades the episodes at these places in the batch, in one call.
Grade = Callable[[Sequence[int]], Awaitable[Scores]]


class Rewards:
    """The trainer's reward functions: the user's own, then one for each environment class with a `get_reward`."""

    def __init__(self, trainer: "SWE2Trainer", own_functions: int) -> None:
        self._trainer, self._own = trainer, own_functions
        self.decisive = _find_success_reward(trainer)
        self._lowest_grade: dict[type, float] = {}

    def doubts(self) -> Iterator[tuple[str, str]]:
        """Calibration takes all of S for success. A format reward is none: an episode that quits can keep it."""
        names = self._trainer.reward_func_names
        if self.decisive is None and self._own + (len(names) > self._own) > 1:
            yield (
                "success_reward",
                f"Lambda is calibrated on the sum of {', '.join(names)}. If one of them pays for form and not for "
                "solving, lambda may come out so large that quitting pays. Name the one that means solved in "
                "`success_reward`.",
            )

    def functions_for(self, episodes: Sequence[Episode]) -> list[Any]:
        """What TRL should call in their place to grade `episodes`."""
        trainer = self._trainer
        return [
            self._guarded(function, name, episodes)
            if index < self._own or trainer.rollout_func is not None
            else self._recorded_grades(graded_environment_type(function), episodes)
            for index, (function, name) in enumerate(zip(trainer.reward_funcs, trainer.reward_func_names, strict=True))
        ]

    def _recorded_grades(self, kind: type, episodes: Sequence[Episode]) -> Callable[..., Scores]:
        """The agent loop has already called `get_reward`, under a time limit."""

        def grades(environments: Sequence[Any], **_: Any) -> Scores:
            own = [episode if type(env) is kind else None for episode, env in zip(episodes, environments, strict=True)]
            scores = [episode.environment_reward if episode else None for episode in own]
            # Code that hangs its tests has failed, and must do no better than any other failure.
            lowest = min([self._lowest_grade.get(kind, 0.0), *(score for score in scores if score is not None)])
            self._lowest_grade[kind] = lowest
            return [lowest if episode and episode.grader_hung else s for episode, s in zip(own, scores, strict=True)]

        return grades

    def _guarded(self, function: Any, name: str, episodes: Sequence[Episode]) -> Any:
        """`function`, made to leave unscored only the episodes that it raises on."""
        if isinstance(function, nn.Module):
            return function
        is_async, run = is_async_callable(function), self._trainer.run

        async def invoke(arguments: dict[str, Any]) -> Scores:
            return list(await function(**arguments) if is_async else function(**arguments))

        async def call_async(**arguments: Any) -> Scores:
            try:
                return await invoke(arguments)
            except Exception as error:
                scores, bugs = await _recover(lambda places: invoke(_select(arguments, places)), name, episodes)
                if bugs == len(episodes) and not run.watch.has_scored:
                    raise  # it has never worked
                message = f"{name} raised {describe(error)} on a batch, and was called again."
                run.warn([(f"retry:{name}", message)], local=True)
                return scores

        def call(**arguments: Any) -> Scores:
            try:
                call_async(**arguments).send(None)  # around a plain function, the coroutine never has to wait
            except StopIteration as done:
                return done.value
            raise AssertionError("unreachable")

        return call_async if is_async else call


async def _recover(grade: Grade, name: str, episodes: Sequence[Episode]) -> tuple[Scores, int]:
    """Scores after a failed call, and how many episodes made it raise something other than `EnvironmentFailure`.

    A function may compare a batch's episodes with each other, so as many as possible are graded together.
    """

    async def together() -> dict[int, float | None] | None:
        places = [i for i, episode in enumerate(episodes) if episode.ending is not Ending.ENVIRONMENT_ERROR]
        try:
            return dict(zip(places, await grade(places), strict=True)) if places else {}
        except Exception:
            return None

    scores, bugs = await together(), 0
    if scores is None:
        alone = {}
        for place, episode in enumerate(episodes):
            try:
                if episode.ending is not Ending.ENVIRONMENT_ERROR:
                    (alone[place],) = await grade([place])
            except Exception as error:
                episode.end(Ending.ENVIRONMENT_ERROR, f"{name} raised {describe(error)}")
                bugs += not isinstance(error, EnvironmentFailure)
        scores = await together() or alone
    return [scores.get(place) for place in range(len(episodes))], bugs


def _select(arguments: dict[str, Any], places: Sequence[int]) -> dict[str, Any]:
    chosen = {key: [v[place] for place in places] if isinstance(v, list) else v for key, v in arguments.items()}
    # A column of the completions table needs one value for every episode.
    return chosen | {"log_extra": lambda *_, **__: None}


def _find_success_reward(trainer: "SWE2Trainer") -> int | None:
    name, names = trainer.args.success_reward, trainer.reward_func_names
    if name is None:
        return None
    if name not in names:
        raise InputError(f"`success_reward` is `{name}`, which is no reward function. {did_you_mean(name, names)}")
    if names.count(name) > 1 or trainer.reward_weights[names.index(name)] <= 0:
        raise InputError(f"`success_reward` must name one function with a positive weight, but `{name}` doesn't.")
    return names.index(name)
