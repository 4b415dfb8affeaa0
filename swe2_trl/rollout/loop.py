"""Drives many episodes at once: each advances as soon as its own turn is sampled or its own tool returns."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from swe2_trl.rollout.backends import Backend, Request
from swe2_trl.rollout.workers import Call, Workers

# An episode in play. It yields what it needs next, and is sent the sampled turn or the call's outcome.
Play = Generator[Request | Call, Any, None]


def drive(plays: Sequence[Play], backend: Backend, workers: Workers, on_end: Callable[[], object]) -> None:
    """Run every play to its end, and call `on_end` as each gets there. The backend must be in a session."""

    def advance(key: int, answer: Any) -> None:
        try:
            need = plays[key].send(answer)
        except StopIteration:
            backend.release(key)
            on_end()
            return
        if isinstance(need, Request):
            backend.submit(key, need)
        else:
            workers.submit(key, need)

    try:
        for key in range(len(plays)):
            advance(key, None)
        while backend.busy or workers.busy:
            for key, outcome in workers.collect(wait=not backend.busy):
                advance(key, outcome)
            for key, turn in backend.step():
                advance(key, turn)
    finally:
        workers.abandon()
