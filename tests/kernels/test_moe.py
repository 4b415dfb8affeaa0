"""`fused_moe` as an engine uses it."""

import pytest
import torch
from torch.nn.functional import silu

from swe2_kernels import fake_quantize, fused_moe, quantize


def test_it_computes_what_a_trainer_does_with_fake_quantized_weights(
    dense_layer, batch, assert_rows_close, format, dtype, device
):
    layer = dense_layer(4, 96, 48, device=device)
    states, ids, weights = batch(9, 96, 4, 2, dtype, device)
    gate_up, down = (fake_quantize(weight, format).double()[ids] for weight in layer)
    gate, up = torch.einsum("tkoh,th->tko", gate_up, states.double()).chunk(2, 2)
    expected = torch.einsum("tkhi,tki,tk->th", down, silu(gate) * up, weights.double()).to(dtype)
    assert_rows_close(fused_moe(states, ids, weights, *(quantize(weight, format) for weight in layer)), expected)


def test_expert_parallel_ranks_add_up(dense_layer, batch, assert_rows_close, format, device):
    layer, inputs = dense_layer(6, 64, 32, device=device), batch(9, 64, 6, 3, device=device)
    total = 0
    for owned in ([4, 0, 2], [1, 3, 5]):
        expert_map = torch.full((6,), -1, device=device)
        expert_map[owned] = torch.arange(3, device=device)
        total += fused_moe(*inputs, *(quantize(weight[owned], format) for weight in layer), expert_map=expert_map)
    assert_rows_close(total, fused_moe(*inputs, *(quantize(weight, format) for weight in layer)))


def test_tensor_parallel_ranks_add_up(dense_layer, batch, assert_rows_close, format, device):
    (gate_up, down), inputs = dense_layer(2, 64, 256, device=device), batch(5, 64, 2, 2, device=device)
    total = 0
    for part in (slice(0, 128), slice(128, 256)):
        gate_up_shard = torch.cat([half[:, part] for half in gate_up.chunk(2, 1)], 1)
        total += fused_moe(
            *inputs,
            quantize(gate_up_shard, format, amax=gate_up.abs().amax((1, 2))),
            quantize(down[:, :, part], format, amax=down.abs().amax((1, 2))),
        )
    assert_rows_close(total, fused_moe(*inputs, quantize(gate_up, format), quantize(down, format)))


def test_a_nan_token_spoils_only_itself(packed_layer, batch, format, device):
    layer = packed_layer(format, 4, 96, 48, device=device)
    states, ids, weights = batch(9, 96, 4, 2, torch.bfloat16, device)
    expected = fused_moe(states, ids, weights, *layer)
    states[0] = float("nan")
    assert torch.equal(fused_moe(states, ids, weights, *layer)[1:], expected[1:])


def test_strided_inputs_and_empty_batches(packed_layer, batch, format, device):
    layer, inputs = packed_layer(format, 4, 96, 48, device=device), batch(9, 96, 4, 2, device=device)
    strided = [tensor.T.contiguous().T for tensor in inputs]
    assert torch.equal(fused_moe(*strided, *layer), fused_moe(*inputs, *layer))
    assert fused_moe(*(tensor[:0] for tensor in inputs), *layer).shape == (0, 96)


@pytest.mark.parametrize("threads", [2, 3])
def test_the_thread_count_does_not_change_the_result(dense_layer, batch, format, threads):
    layer, inputs = dense_layer(5, 208, 112), batch(70, 208, 5, 4)
    results, before = [], torch.get_num_threads()
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            results.append(fused_moe(*inputs, *(quantize(weight, format) for weight in layer)))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
