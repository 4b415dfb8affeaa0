"""What must hold for any shape and any size of weight."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swe2_kernels import fake_quantize, fused_moe, quantize, reference
from swe2_kernels.routing import Routing

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
widths = st.integers(1, 18).map(lambda blocks: 16 * blocks)


@st.composite
def weights(draw, exponents=(-12, 12), dtypes=(torch.float32, torch.bfloat16)):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = (draw(st.integers(1, 3)), draw(st.integers(1, 140)), draw(widths))
    spread = (torch.randn(shape) * draw(st.sampled_from([0, 1, 3]))).exp2()
    return (torch.randn(shape) * spread * 2.0 ** draw(st.integers(*exponents))).to(draw(st.sampled_from(dtypes)))


@quick
@given(weight=weights(exponents=(-140, 100)))
def test_the_kernels_round_like_the_reference(format, weight):
    packed = quantize(weight, format)
    expected, _ = reference.fake_quantize(weight, format, packed.global_scale)
    assert expected.isfinite().all()
    assert torch.equal(packed.dequantize(), expected)
    assert torch.equal(fake_quantize(weight, format), expected)


@quick
@given(weight=weights(dtypes=[torch.float32]))
def test_the_error_is_at_most_half_a_step(format, weight):
    error, amax = (fake_quantize(weight, format) - weight).abs(), weight.abs().amax((1, 2), keepdim=True)
    if format == "nvfp4":
        block_amax = weight.abs().unflatten(2, (-1, 16)).amax(3).repeat_interleave(16, 2)
        bound = block_amax / 6 * (1 + 2**-4) + 6 * 2**-10 * amax / 2688
    else:
        bound = weight.abs() * 2**-4 + 2**-10 * amax.clamp_min(1e-4) / 448
    assert (error <= bound * 1.0001).all()


@quick
@given(weight=weights())
def test_rounding_is_symmetric_and_keeps_experts_apart(format, weight):
    rounded = fake_quantize(weight, format)
    assert torch.equal(fake_quantize(-weight, format), -rounded)
    assert torch.equal(fake_quantize(weight[-1:], format), rounded[-1:])


@quick
@given(tokens=st.integers(1, 60), experts=st.integers(1, 5), hidden=widths, intermediate=widths)
def test_the_product_matches_the_reference(
    packed_layer, assert_rows_close, format, tokens, experts, hidden, intermediate
):
    torch.manual_seed(tokens)
    layer = packed_layer(format, experts, hidden, intermediate)
    states, ids, shares = torch.randn(tokens, hidden), torch.randint(-1, experts, (tokens, 3)), torch.rand(tokens, 3)
    assert_rows_close(
        fused_moe(states, ids, shares, *layer), reference.fused_moe(states, Routing(ids, shares), *layer)
    )
