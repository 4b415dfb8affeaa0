"""Compiling the C kernels on first use, and doing without them."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from swe2_kernels import fake_quantize
from swe2_kernels.cpu import build


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in a process that has not loaded the kernels."""
    monkeypatch.setenv("SWE2_KERNELS_CACHE", str(tmp_path / "cache"))
    build.library.cache_clear()
    yield tmp_path / "cache"
    build.library.cache_clear()


def assert_falls_back(message):
    weight = torch.tensor([448.0, 17.0]).repeat(1, 1, 8)
    with pytest.warns(RuntimeWarning, match=f"slow torch reference: .*{message}"):
        assert fake_quantize(weight, "fp8")[0, 0, :2].tolist() == [448.0, 16.0]
    with warnings.catch_warnings(action="error"):
        fake_quantize(weight, "nvfp4")


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "no C compiler"), ("false", "failed to build")]
)
def test_without_a_working_compiler_it_warns_once(cache, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    assert_falls_back(message)
    assert not list(cache.glob("*"))


def test_without_avx2_it_warns_once(cache, monkeypatch):
    monkeypatch.setattr(build, "_load_cached", lambda path: SimpleNamespace(swe2_supported=lambda: 0))
    assert_falls_back("lacks AVX2")


def test_on_arm_it_warns_once(cache, monkeypatch):
    monkeypatch.setattr(build.platform, "machine", lambda: "aarch64")
    assert_falls_back("aarch64")


def test_with_an_unusable_cache_it_warns_once(cache):
    cache.write_text("a file, where a folder is needed")
    assert_falls_back("SWE2_KERNELS_CACHE")


@pytest.mark.slow
def test_a_compiler_without_openmp_gives_one_thread(cache, tmp_path, monkeypatch):
    (tmp_path / "cc.sh").write_text('case "$*" in *-fopenmp*) exit 1;; esac; exec cc "$@"')
    monkeypatch.setenv("CC", f"sh {tmp_path / 'cc.sh'}")
    with pytest.warns(RuntimeWarning, match="no OpenMP"):
        assert build.library() is not None


@pytest.mark.slow
def test_ranks_that_start_together_replace_a_broken_file_and_import_only_torch(cache):
    cache.mkdir()
    library = cache / f"kernels-{build._fingerprint()}.so"
    library.write_text("not a library")
    program = """
import sys, warnings
sys.modules.update(dict.fromkeys(["triton", "vllm", "transformers", "trl"]))
import torch, swe2_kernels
warnings.simplefilter("error")
print(swe2_kernels.fake_quantize(torch.full((1, 1, 16), 448.0), "fp8").sum().item())
"""
    environment = os.environ | {"PYTHONPATH": str(build.SOURCES.parents[1])}
    ranks = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment) for _ in "ab"]
    assert [float(rank.communicate()[0]) for rank in ranks] == [16 * 448.0] * 2
    assert list(cache.iterdir()) == [library]
