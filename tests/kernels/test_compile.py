"""The Triton kernels build for real GPUs, with the arguments that the package launches them with. No GPU needed."""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from swe2_kernels.gpu import backend, launch, tuning
from swe2_kernels.routing import Routing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]


def compile_launch(kernel, capability, arguments, keywords):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    options = {name: value for name, value in keywords.items() if name not in kernel.arg_names}
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@pytest.fixture
def build_for(monkeypatch):
    """Make every launch compile its kernel instead, and collect the results."""

    def install(capability):
        built = []

        def run(kernel, *arguments, grid, warmup, **keywords):
            built.append(compile_launch(kernel, capability, arguments, keywords))

        monkeypatch.setattr(JITFunction, "run", run)
        monkeypatch.setattr(launch, "can_overlap", lambda device: capability >= 90)
        monkeypatch.setattr(launch, "is_native", lambda inputs: inputs.dtype == torch.bfloat16)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        return built

    return install


@pytest.mark.parametrize("capability", [90, 100])
def test_the_quantizers_compile(build_for, format, capability):
    built, weight = build_for(capability), torch.ones(2, 128, 128, dtype=torch.bfloat16)
    backend.expert_amax(weight)
    for function in (backend.quantize, backend.fake_quantize):
        function(weight, format, torch.ones(2) if format == "nvfp4" else None)
    assert len(built) == 3
    assert all(kernel.asm["cubin"] for kernel in built)
    assert not any("fma." in kernel.asm["ptx"] for kernel in built)


@pytest.mark.parametrize(
    ("capability", "tokens", "instruction"),
    [(80, 1, "mma.sync"), (90, 1, "wgmma"), (90, 128, "wgmma"), (100, 1, "tcgen05.mma"), (100, 128, "tcgen05.mma")],
)
def test_the_layer_compiles_to_tensor_cores(build_for, packed_layer, batch, format, capability, tokens, instruction):
    layer, (states, *choices) = packed_layer(format, 2, 1024, 512), batch(tokens, 1024, 2, 2, torch.bfloat16)
    built = build_for(capability)
    backend.fused_moe(states, Routing(*choices), *layer)
    assert [kernel.name for kernel in built] == ["prepare_kernel", *["product_kernel"] * 2, "combine_kernel"]
    assert all(kernel.asm["cubin"] for kernel in built)
    assert all(instruction in kernel.asm["ptx"] for kernel in built[1:3])
    # An untuned launch must fit the smallest shared memory that a supported GPU gives a program.
    assert max(kernel.metadata.shared for kernel in built) <= 99 * 1024
    if capability == 90:
        # The speed rests on decoded weights going from registers to the tensor cores, and not through shared memory.
        assert not any("local_alloc %" in kernel.asm["ttgir"] for kernel in built[1:3])


def test_tiles_grow_with_the_load_on_an_expert():
    assert [tuning.tile_for(slots, 128) for slots in (8, 1024, 2048, 4096, 10**6)] == [16, 16, 32, 64, 128]
