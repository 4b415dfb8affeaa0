"""Every kernel against the torch reference: the C ones, and the Triton ones both interpreted and on a GPU."""

import pytest
import torch

from swe2_kernels import quantize, reference
from swe2_kernels.formats import nvfp4_global_scale
from swe2_kernels.routing import Routing


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def test_quantizers_give_the_references_bits(backend, hard_weight, format):
    amax = reference.expert_amax(hard_weight)
    assert torch.equal(backend.expert_amax(hard_weight), amax)
    arguments = (hard_weight, format, nvfp4_global_scale(amax) if format == "nvfp4" else None)
    assert_same_bits(backend.quantize(*arguments), reference.quantize(*arguments))
    assert_same_bits(backend.fake_quantize(*arguments), reference.fake_quantize(*arguments))


@pytest.mark.parametrize("bad", [float("nan"), float("-inf")])
def test_a_bad_weight_shows_in_the_amax_and_the_fp8_scales(backend, bad, dtype):
    weight = torch.randn(2, 24, 48).to(dtype)
    weight[1, 7, 19] = bad
    assert backend.expert_amax(weight).isfinite().tolist() == [True, False]
    assert backend.quantize(weight, "fp8", None)[1].isfinite().flatten().tolist() == [True, False]


@pytest.fixture
def assert_matches(backend, assert_rows_close):
    def check(hidden, routing, layer):
        assert_rows_close(backend.fused_moe(hidden, routing, *layer), reference.fused_moe(hidden, routing, *layer))

    return check


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "intermediate"),
    [(1, 4, 2, 256, 128), (7, 3, 2, 176, 80), (3, 1, 1, 16, 16)],
    ids=["one-token", "ragged", "smallest"],
)
def test_the_product_matches(
    assert_matches, packed_layer, batch, format, tokens, experts, top_k, hidden, intermediate
):
    states, *choices = batch(tokens, hidden, experts, top_k)
    assert_matches(states, Routing(*choices), packed_layer(format, experts, hidden, intermediate))


def test_the_product_matches_in_float16(assert_matches, packed_layer, batch, format):
    states, ids, weights = batch(5, 64, 3, 2, torch.float16)
    assert_matches(states, Routing(ids.int(), weights.half()), packed_layer(format, 3, 64, 32))


def test_one_expert_can_take_several_tiles(assert_matches, packed_layer, batch, format):
    states, ids, weights = batch(101, 32, 8, 1)
    ids[3:] = 5
    assert_matches(states, Routing(ids, weights), packed_layer(format, 8, 32, 16))


def test_the_two_weights_can_differ_in_format(assert_matches, packed_layer, batch):
    states, *choices = batch(3, 64, 2, 1)
    nvfp4, fp8 = (packed_layer(format, 2, 64, 48) for format in ("nvfp4", "fp8"))
    assert_matches(states, Routing(*choices), (nvfp4[0], fp8[1]))
    assert_matches(states, Routing(*choices), (fp8[0], nvfp4[1]))


@pytest.mark.parametrize("expert_map", [None, [-1, 2, -1, 0, 1, 7]])
def test_unknown_and_repeated_ids(assert_matches, packed_layer, format, expert_map):
    ids = torch.tensor([[-1, 2], [3, 2**32 + 1], [1, 1], [-7, 0], [4, 5]])
    routing = Routing(ids, torch.rand(5, 2), expert_map and torch.tensor(expert_map, dtype=torch.int32))
    assert_matches(torch.randn(5, 32), routing, packed_layer(format, 3, 32, 16))


def test_a_batch_with_no_local_expert_gives_zeros(backend, packed_layer, format):
    routing = Routing(torch.full((3, 2), -1), torch.rand(3, 2))
    assert not backend.fused_moe(torch.randn(3, 32), routing, *packed_layer(format, 3, 32, 16)).any()


def test_subnormal_scales_and_codes_are_decoded(assert_matches, dense_layer, batch, format):
    # One huge weight, which meets a zero, pushes all the others to the bottom of e4m3's range.
    gate_up, down = dense_layer(2, 64, 32)
    gate_up[:, 0, 0] = 2e4
    states, *choices = batch(3, 64, 2, 2)
    states[:, 0] = 0.0
    assert_matches(states, Routing(*choices), (quantize(gate_up, format), quantize(down, format)))
