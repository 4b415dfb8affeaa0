"""The formats through the public functions, on values that can be worked out on paper."""

import pytest
import torch

import swe2_kernels
from swe2_kernels import PackedWeight, fake_quantize, quantize


def test_the_public_names_are_these_four():
    assert sorted(swe2_kernels.__all__) == ["PackedWeight", "fake_quantize", "fused_moe", "quantize"]


def test_nvfp4_rounds_ties_to_even_and_stores_the_low_nibble_first(device):
    weight = torch.zeros(1, 2, 16, device=device)
    weight[0, 0, 0] = 2688.0
    weight[0, 1, :10] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0, -0.5, -3.0])
    packed = quantize(weight, "nvfp4")
    assert packed.global_scale.tolist() == [1.0]
    assert packed.scales.float().flatten().tolist() == [448.0, 1.0]
    assert packed.data[0, 1, :5].tolist() == [0x20, 0x42, 0x64, 0x76, 0xD9]
    assert packed.dequantize()[0, 1, :10].tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -3]


def test_fp8_has_a_scale_for_each_block_with_a_floor(device):
    weight = torch.zeros(1, 129, 144, device=device)
    weight[0, 0, :3] = torch.tensor([896.0, 34.0, 38.0])
    weight[0, 128, 128] = -112.0
    packed = quantize(weight, "fp8")
    floor = (torch.tensor(1e-4) / 448).item()
    assert packed.scales.tolist() == [[[2.0, floor], [floor, 0.25]]]
    assert packed.dequantize()[0, 0, :3].tolist() == [896.0, 32.0, 40.0]


def test_packed_weights_take_the_promised_share_of_bf16(format):
    weight = torch.randn(4, 256, 256).bfloat16()
    extra_bytes, bits = {"nvfp4": (4 * 4, 4.5), "fp8": (4 * 4 * 4, 8)}[format]
    assert quantize(weight, format).nbytes == weight.numel() * bits / 8 + extra_bytes


def test_fake_quantize_gives_the_packed_values_and_passes_the_gradient(format, dtype, device):
    weight = torch.randn(3, 40, 48, dtype=dtype, device=device, requires_grad=True)
    rounded, gradient = fake_quantize(weight, format), torch.randn_like(weight)
    rounded.backward(gradient)
    assert rounded.dtype == dtype
    assert torch.equal(rounded, quantize(weight, format).dequantize())
    assert not torch.equal(rounded, weight)
    assert torch.equal(weight.grad, gradient)


def test_a_transposed_view_packs_like_its_copy(format, device):
    weight = torch.randn(2, 32, 48, device=device).mT
    assert torch.equal(fake_quantize(weight, format), fake_quantize(weight.contiguous(), format))


@pytest.mark.parametrize("dimension", [1, 2])
def test_shards_that_share_amax_get_the_values_of_the_whole(format, dimension, device):
    weight = torch.randn(3, 256, 256, device=device)
    shards, amax = weight.chunk(2, dimension), weight.abs().amax((1, 2))
    whole = fake_quantize(weight, format)
    assert torch.equal(torch.cat([quantize(s, format, amax=amax).dequantize() for s in shards], dimension), whole)
    assert torch.equal(torch.cat([fake_quantize(s, format, amax=amax) for s in shards], dimension), whole)


def test_an_engine_can_keep_the_tensors_as_parameters_and_refill_them(format):
    def tensors(packed):
        return [tensor for tensor in (packed.data, packed.scales, packed.global_scale) if tensor is not None]

    old, new = (quantize(torch.randn(2, 32, 32), format) for _ in range(2))
    parameters = [torch.nn.Parameter(tensor, requires_grad=False) for tensor in tensors(old)]
    rebuilt = PackedWeight(format, *parameters)
    for parameter, tensor in zip(parameters, tensors(new), strict=True):
        parameter.copy_(tensor)
    assert rebuilt.shape == (2, 32, 32)
    assert torch.equal(rebuilt.dequantize(), new.dequantize())
