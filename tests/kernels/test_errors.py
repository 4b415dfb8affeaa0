"""Bad input is refused, with what was found and what to change."""

import dataclasses
import importlib.util

import pytest
import torch

from swe2_kernels import backends, fake_quantize, fused_moe, quantize

both = pytest.mark.parametrize("function", [quantize, fake_quantize])


@both
def test_an_unknown_format(function):
    with pytest.raises(ValueError, match="'int4': use 'nvfp4' or 'fp8'"):
        function(torch.ones(1, 16, 16), "int4")


@both
@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(2, 16, 24), "is 24, and must be a multiple of 16"),
        (torch.ones(16, 16), r"weight\[None\]"),
        (torch.ones(0, 16, 16), "none of them 0"),
        (torch.ones(1, 16, 16, dtype=torch.float64), "float64; expected float32, bfloat16 or float16"),
    ],
)
def test_a_weight_that_cannot_be_packed(function, format, weight, message):
    with pytest.raises(ValueError, match=message):
        function(weight, format)


@both
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_a_weight_that_is_not_finite(function, format, bad, device):
    weight = torch.randn(4, 130, 144, device=device)
    weight[1, 0, 0] = weight[3, -1, -1] = float(bad)
    with pytest.raises(ValueError, match=r"NaN or infinite values in experts \[1, 3\]"):
        function(weight, format)


@pytest.mark.parametrize(
    ("amax", "message"),
    [([1.0], r"expected \(2,\)"), ([1.0, 0.5], r"below .* experts \[1\]"), ([float("inf"), 1.0], r"experts \[0\]")],
)
def test_an_amax_that_does_not_cover_the_shard(amax, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(2, 16, 16), "nvfp4", amax=torch.tensor(amax))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"global_scale": None}, "global_scale is None"),
        ({"scales": torch.ones(2, 16, 2)}, "scales is torch.float32 .* expected torch.float8_e4m3fn"),
        ({"data": torch.ones(2, 16, 16, dtype=torch.uint8).mT}, "contiguous"),
        ({"format": "fp8"}, "data is torch.uint8"),
    ],
)
def test_tensors_that_are_not_a_packed_weight(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(quantize(torch.ones(2, 16, 32), "nvfp4"), **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_states": torch.ones(3, 48)}, "hidden states of width 48"),
        ({"hidden_states": torch.ones(1, 3, 32)}, "Flatten"),
        ({"hidden_states": torch.ones(3, 32, requires_grad=True)}, "no backward pass"),
        ({"topk_ids": torch.ones(3, 2)}, "expected int32 or int64"),
        ({"topk_weights": torch.ones(3, 1)}, r"\(3, 2\) and \(3, 1\)"),
        ({"topk_weights": torch.ones(3, 2, device="meta")}, "topk_weights on meta"),
        ({"expert_map": torch.ones(4)}, "expert_map is torch.float32"),
    ],
)
def test_arguments_that_do_not_fit_the_layer(packed_layer, batch, change, message):
    arguments = dict(zip(("hidden_states", "topk_ids", "topk_weights"), batch(3, 32, 4, 2), strict=True))
    gate_up, down = packed_layer("fp8", 4, 32, 16)
    with pytest.raises(ValueError, match=message):
        fused_moe(**arguments | change, gate_up=gate_up, down=down)


def test_a_device_without_kernels():
    with pytest.raises(RuntimeError, match="on meta; it runs on CPUs and NVIDIA GPUs"):
        quantize(torch.ones(1, 16, 16, device="meta"), "fp8")


@pytest.mark.parametrize(
    ("hip", "capability", "message"),
    [("6.2", (9, 4), "AMD GPU"), (None, (7, 5), r"7\.5; swe2_kernels needs 8\.0"), (None, (9, 0), "pip install")],
)
def test_a_gpu_that_cannot_run_the_kernels(monkeypatch, hip, capability, message):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match=message):
        backends.backend_for(torch.device("cuda", 99))
