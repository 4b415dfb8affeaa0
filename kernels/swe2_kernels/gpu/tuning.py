"""Choose tile sizes by rule, and blockings by timing them.

Triton's own autotuner would time whatever routing it met first, which in an engine is a dummy batch that sends every
token to the same experts, and it would fail if that happened during a graph capture.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton.testing
from torch import Tensor
from triton.runtime.errors import OutOfResources

from swe2_kernels.gpu import launch
from swe2_kernels.gpu.launch import Blocking
from swe2_kernels.packed import PackedWeight
from swe2_kernels.routing import Routing

TILES = (16, 32, 64, 128)
# The winners of a wider sweep on Hopper, by tile. The first of each runs when there is no chance to time them.
CANDIDATES = {
    "nvfp4": {
        16: [(64, 256, 3, 4), (64, 128, 4, 4), (128, 128, 3, 4), (128, 256, 3, 4)],
        32: [(128, 128, 3, 4), (64, 256, 3, 4), (64, 128, 4, 4)],
        64: [(128, 128, 3, 8), (128, 128, 3, 4), (64, 128, 3, 4)],
        128: [(128, 128, 2, 4), (64, 128, 3, 4), (128, 128, 4, 8), (256, 128, 3, 16)],
    },
    "fp8": {
        16: [(64, 128, 4, 4), (64, 128, 3, 4), (128, 128, 3, 4), (128, 128, 4, 8)],
        32: [(128, 128, 3, 4), (64, 128, 4, 4)],
        64: [(128, 128, 3, 8), (128, 128, 3, 4), (64, 128, 3, 4)],
        128: [(128, 64, 4, 4), (128, 64, 4, 8), (256, 128, 3, 8)],
    },
}
# Small enough for every dtype on every supported GPU.
PORTABLE = {"nvfp4": Blocking(64, 128, 2, 4), "fp8": Blocking(64, 64, 2, 4)}


class Plan(NamedTuple):
    tile: int
    gate_up: Blocking
    down: Blocking


_plans: dict[tuple[object, ...], Plan] = {}


def tile_for(slots: int, experts: int) -> int:
    """The smallest tile that nearly all experts fit in, since a second tile decodes the weights again."""
    mean = slots / experts
    return next((tile for tile in TILES if tile >= mean + 2 * math.sqrt(mean)), TILES[-1])


def candidates(format: str, tile: int) -> Sequence[Blocking]:
    return [Blocking(*blocking) for blocking in CANDIDATES[format][tile]]


def plan_for(hidden: Tensor, routing: Routing, gate_up: PackedWeight, down: PackedWeight) -> Plan:
    tokens, top_k = routing.ids.shape
    known_ids = launch.known_ids(routing, len(gate_up.data))
    tile = tile_for(tokens * top_k, known_ids)
    if not launch.is_native(hidden):
        return Plan(min(tile, 32), PORTABLE[gate_up.format], PORTABLE[down.format])
    # Once every expert has a tile, more tokens change little besides the tile's size.
    size = min(tokens * top_k, known_ids).bit_length()
    key = (hidden.device, gate_up.format, down.format, down.shape, top_k, known_ids, tile, size)
    if key not in _plans:
        if torch.cuda.is_current_stream_capturing() or os.environ.get("SWE2_KERNELS_AUTOTUNE") == "0":
            return Plan(tile, candidates(gate_up.format, tile)[0], candidates(down.format, tile)[0])
        _plans[key] = _tune(hidden, _spread_evenly(routing, known_ids), gate_up, down, tile)
    return _plans[key]


def _spread_evenly(routing: Routing, known_ids: int) -> Routing:
    # A generator of our own, so that tuning doesn't change what a seeded run samples.
    ids = routing.ids
    generator = torch.Generator(ids.device).manual_seed(0)
    return routing._replace(ids=torch.empty_like(ids).random_(known_ids, generator=generator))


def _tune(hidden: Tensor, routing: Routing, gate_up: PackedWeight, down: PackedWeight, tile: int) -> Plan:
    shuffled, tiles = launch.prepare(hidden, routing, gate_up, tile)
    activate = functools.partial(launch.activate, shuffled, tiles, gate_up, down, routing.ids.shape[1])
    first = fastest(activate, candidates(gate_up.format, tile))
    project_down = functools.partial(launch.project_down, activate(first), tiles, down)
    return Plan(tile, first, fastest(project_down, candidates(down.format, tile)))


def fastest(run: Callable[[Blocking], object], blockings: Sequence[Blocking]) -> Blocking:
    def milliseconds(blocking: Blocking) -> float:
        try:
            return triton.testing.do_bench(lambda: run(blocking), warmup=2, rep=10, return_mode="median")
        except OutOfResources:
            return math.inf

    return min(blockings, key=milliseconds)
