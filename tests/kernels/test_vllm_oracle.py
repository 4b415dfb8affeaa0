"""Both formats equal vLLM's reference quantizers, exactly."""

import pytest
import torch

from swe2_kernels import fake_quantize, quantize, reference

pytestmark = pytest.mark.slow


def nvfp4_oracle(matrix):
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant

    return ref_nvfp4_quant_dequant(matrix, 2688.0 / matrix.abs().amax().float().clamp_min(1e-8), 16)


def fp8_oracle(matrix):
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    with torch.compiler.set_stance("force_eager"):
        codes, scales = per_block_cast_to_fp8(matrix)
    spread = torch.kron(scales, torch.ones(128, 128))[: matrix.shape[0], : matrix.shape[1]]
    return (codes.float() * spread).to(matrix.dtype)


def assert_equals_the_oracle(weight, format):
    expected = torch.stack([{"nvfp4": nvfp4_oracle, "fp8": fp8_oracle}[format](matrix) for matrix in weight])
    packed = quantize(weight, format)
    assert torch.equal(packed.dequantize(), expected)
    assert torch.equal(fake_quantize(weight, format), expected)
    assert torch.equal(reference.fake_quantize(weight, format, packed.global_scale)[0], expected)


def test_on_hard_values(hard_weight, format):
    assert_equals_the_oracle(hard_weight, format)


@pytest.mark.parametrize("projection", ["gate_proj", "down_proj"])
def test_on_trained_weights(projection, format, dtype):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    # The model that the trainer's tests use, so this adds no download. Its layers stand in for experts.
    with safe_open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), "pt") as file:
        layers = [file.get_tensor(f"model.layers.{layer}.mlp.{projection}.weight") for layer in (0, 11, 29)]
    assert_equals_the_oracle(torch.stack(layers).to(dtype), format)
