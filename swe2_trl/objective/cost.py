"""The cost C of an episode, in USD, from that episode alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from swe2_trl.errors import InputError
from swe2_trl.objective.fields import checked_mapping, non_negative


@dataclass(frozen=True)
class Prices:
    """What tokens and time cost. With `tokens_per_second=None`, sampling takes no time."""

    usd_per_million_input: float = 1.0
    usd_per_million_cached_input: float = 0.1
    usd_per_million_output: float = 4.0
    usd_per_hour: float = 1.0
    tokens_per_second: float | None = 50.0


PRICE_FIELDS = tuple(price.name for price in fields(Prices))


@dataclass(frozen=True)
class Usage:
    """What an episode consumed."""

    input_tokens: int
    cached_input_tokens: int
    sampled_tokens: int
    tool_seconds: float


def cost(usage: Usage, prices: Prices) -> float:
    usd_per_million = (
        usage.input_tokens * prices.usd_per_million_input
        + usage.cached_input_tokens * prices.usd_per_million_cached_input
        + usage.sampled_tokens * prices.usd_per_million_output
    )
    sampling_seconds = usage.sampled_tokens / prices.tokens_per_second if prices.tokens_per_second else 0.0
    return usd_per_million / 1e6 + (sampling_seconds + usage.tool_seconds) * (prices.usd_per_hour / 3600)


def count_usage(prompt_tokens: int, sampled_mask: Sequence[int], tool_seconds: float = 0.0) -> Usage:
    """Count a prompt and its completion, where `sampled_mask` is 1 for the policy's tokens and 0 for tools'.

    Each turn after the first reads the tool output that precedes it as new input, and all before that from cache.
    """
    sampled = sum(sampled_mask)
    turn_ends = (i for i in range(1, len(sampled_mask)) if sampled_mask[i - 1] and not sampled_mask[i])
    return Usage(
        input_tokens=prompt_tokens + len(sampled_mask) - sampled,
        cached_input_tokens=sum(prompt_tokens + end for end in turn_ends),
        sampled_tokens=sampled,
        tool_seconds=tool_seconds,
    )


def parse_prices(setting: Any) -> Prices:
    """Read the `cost` setting. Prices that it leaves out keep their defaults."""
    values: dict[str, Any] = {}
    for key, value in checked_mapping(setting, "cost", PRICE_FIELDS).items():
        instant = key == "tokens_per_second" and value in (None, math.inf)
        values[key] = None if instant else non_negative(value, f"cost.{key}")
    if values.get("tokens_per_second") == 0:
        raise InputError("`cost.tokens_per_second` is 0. Expected a positive speed, or null if sampling is instant.")
    return Prices(**values)
