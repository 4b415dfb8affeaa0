"""Checks that a run's efforts do something, given its model's chat template and its limits."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from swe2_trl.errors import InputError
from swe2_trl.objective.effort import Effort, Prompt

if TYPE_CHECKING:
    from swe2_trl.trainer.config import SWE2Config

logger = logging.getLogger(__name__)

Render = Callable[[Effort], list[int]]


def check_efforts(efforts: Sequence[Effort], args: "SWE2Config", render: Render | None, has_tools: bool) -> None:
    """Refuse two efforts that the model can't tell apart and that no limit separates.

    `render` gives the token ids of a sample prompt at an effort. It is None if a `rollout_func` does the rendering.
    """
    seen: dict[Any, str] = {}
    for effort in efforts:
        signature = _as_rendered(effort, args, render, has_tools) if render else _as_declared(effort)
        if (first := seen.setdefault(signature, effort.name)) != effort.name:
            raise InputError(
                f"Efforts `{first}` and `{effort.name}` render the same prompt and have the same limits, so the "
                "model can't tell them apart. Give them different `prompt` lines, `chat_template_kwargs` that "
                "the chat template reads, or a `max_tokens` below `max_completion_length`."
            )


def warn_if_templated(prompt: Prompt, efforts: Sequence[Effort], special_tokens: Sequence[str]) -> None:
    if isinstance(prompt, str) and prompt.startswith(tuple(special_tokens)) and any(e.prompt for e in efforts):
        logger.warning(
            "The prompts look as if a chat template was already applied, so the effort's line goes in front of it, "
            "where no chat request can put it. Give the prompts as lists of messages."
        )


def _as_rendered(effort: Effort, args: "SWE2Config", render: Render, has_tools: bool) -> tuple[Any, ...]:
    ceiling = args.max_completion_length or math.inf
    if (effort.max_tokens or 0) > ceiling:
        logger.warning(
            "`max_completion_length` (%s) cuts effort `%s` short of its `max_tokens`.", ceiling, effort.name
        )
    try:
        ids = render(effort)
    except TemplateError as error:
        raise InputError(
            f"The chat template can't render effort `{effort.name}`: {error}. An effort's line goes in the system "
            "message. Use a template that has one, or set efforts apart by `chat_template_kwargs` or `max_tokens`."
        ) from error
    return tuple(ids), min(effort.max_tokens or math.inf, ceiling), has_tools and effort.max_turns


def _as_declared(effort: Effort) -> tuple[Any, ...]:
    if effort.chat_template_kwargs or effort.max_tokens or effort.max_turns:
        logger.warning(
            "Only the prompt line of effort `%s` reaches your `rollout_func`. It must apply the effort's template "
            "arguments and limits itself: `trainer.batch_efforts` has the effort of each prompt.",
            effort.name,
        )
    return effort.prompt or None, repr(effort.chat_template_kwargs), effort.max_tokens, effort.max_turns
