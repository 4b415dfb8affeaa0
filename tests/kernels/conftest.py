"""Fixtures for the kernels. With `--confcutdir=tests/kernels` they need only torch, Triton, pytest and Hypothesis."""

import dataclasses
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from swe2_kernels import PackedWeight, quantize
from swe2_kernels.backends import backend_for
from swe2_kernels.cpu import backend as cpu_backend
from swe2_kernels.routing import Routing


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["nvfp4", "fp8"])
def format(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def moved(value, device):
    if isinstance(value, PackedWeight):
        return PackedWeight(*(moved(getattr(value, field.name), device) for field in dataclasses.fields(value)))
    if isinstance(value, Routing):
        return Routing(*moved(tuple(value), device))
    if isinstance(value, tuple):
        return tuple(moved(part, device) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


class Proxy:
    """A backend that takes and returns CPU tensors, wherever it runs."""

    def __init__(self, run):
        self.run = run

    def __getattr__(self, name):
        return functools.partial(self.run, name)


def run_on_gpu(name, *arguments):
    return moved(getattr(backend_for(torch.device("cuda")), name)(*moved(arguments, "cuda")), "cpu")


@pytest.fixture(scope="session")
def interpreter():
    """Triton's interpreter is chosen when Triton is imported, so it gets a process of its own."""
    from swe2_kernels.gpu import backend

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(int).result()
        yield Proxy(lambda name, *arguments: pool.submit(getattr(backend, name), *arguments).result())


@pytest.fixture(
    scope="session",
    params=["avx2", pytest.param("interpreter", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def backend(request):
    if request.param == "avx2":
        assert backend_for(torch.device("cpu")) is cpu_backend, "these tests need a C compiler and AVX2"
        return cpu_backend
    return Proxy(run_on_gpu) if request.param == "cuda" else request.getfixturevalue("interpreter")


def with_zeros(weight):
    weight[0] = 0.0
    weight[1, :128, :128] = -0.0
    weight[1, :, 128::3] = 0.0
    return weight


def with_outliers(weight, dtype):
    weight[0, 3, 5] = -500.0
    weight[1, 130, 140] = torch.finfo(dtype).max / 2
    return weight


def with_ties(weight):
    """Every midpoint of both formats, and its neighbours, in blocks whose scale is exactly 1."""
    e2m1 = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    e4m3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    midpoints = (e4m3[1:] + e4m3[:-1]) / 2
    weight[0, 0, 0], weight[1, 0, 0] = 2688.0, 448.0
    for row, nudge in enumerate((1.0, 1 - 2**-23, 1 + 2**-23, 1 - 2**-7, 1 + 2**-7), start=1):
        weight[0, row, :16] = torch.cat((e2m1, -e2m1)) * nudge
        weight[1, row, :126] = midpoints * nudge * (-1) ** row
    weight[0, :126, 16] = 6 * midpoints
    return weight


@pytest.fixture(params=["normal", "zeros", "outliers", "subnormals", "every_magnitude", "ties"])
def hard_weight(request, dtype):
    """Two experts whose edges cut through FP8 blocks."""
    weight = torch.randn(2, 136, 176) * 0.02
    tiny = torch.finfo(dtype).smallest_normal
    makers = {
        "normal": lambda: weight,
        "zeros": lambda: with_zeros(weight),
        "outliers": lambda: with_outliers(weight, dtype),
        "subnormals": lambda: torch.stack((weight[0] * 10 * tiny, weight[1].where(weight[1] > 0, -tiny / 4))),
        "every_magnitude": lambda: weight * torch.logspace(0, -30, 136, base=2)[:, None],
        "ties": lambda: with_ties(weight),
    }
    return makers[request.param]().to(dtype)


@pytest.fixture(scope="session")
def dense_layer():
    def make(experts, hidden, intermediate, device="cpu"):
        # Rows and experts of different sizes, so that a scale read from the wrong place shows.
        return tuple(
            torch.randn(experts, rows, columns, device=device)
            * (torch.rand(experts, rows, 1, device=device) + 0.5)
            * (torch.rand(experts, 1, 1, device=device) + 0.5)
            * torch.linspace(0.5, 1.5, columns, device=device)
            / columns**0.5
            for rows, columns in ((2 * intermediate, hidden), (hidden, intermediate))
        )

    return make


@pytest.fixture(scope="session")
def packed_layer(dense_layer):
    return lambda format, *shape, **where: tuple(quantize(weight, format) for weight in dense_layer(*shape, **where))


@pytest.fixture(scope="session")
def batch():
    def make(tokens, hidden, experts, top_k, dtype=torch.float32, device="cpu"):
        weights, ids = torch.rand(tokens, experts, device=device).topk(top_k)
        return torch.randn(tokens, hidden, device=device).to(dtype), ids, weights

    return make


@pytest.fixture(scope="session")
def assert_rows_close():
    """Each token's error against its own size, so that one wrong token can't hide in a large batch."""

    def check(found, expected):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[expected.dtype]
        errors, sizes = (found.double() - expected.double()).norm(dim=1), expected.double().norm(dim=1)
        assert (errors <= tolerance * sizes).all(), f"relative errors up to {(errors / sizes.clamp_min(1e-30)).max()}"

    return check
