"""Compile the C kernels on first use, into the user's cache, so that the wheel stays pure Python."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

SOURCES = Path(__file__).parent
# A fused multiply-add rounds once where the formats round twice, so the compiler may not introduce any.
FLAGS = ("-O3", "-std=c11", "-shared", "-fPIC", "-ffp-contract=off")


class Unavailable(Exception):
    """The C kernels can't run here; the message says why, and what would help."""


@functools.cache
def library() -> ctypes.CDLL | None:
    """The loaded kernels, or None after one warning."""
    try:
        return _load()
    except Unavailable as reason:
        warnings.warn(f"swe2_kernels is using its slow torch reference: {reason}", RuntimeWarning, stacklevel=2)
        return None


def _load() -> ctypes.CDLL:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        raise Unavailable(f"the processor is {platform.machine()}, and the CPU kernels need x86-64 with AVX2.")
    try:
        loaded = _load_cached(_cache_folder() / f"kernels-{_fingerprint()}.so")
    except OSError as error:
        raise Unavailable(
            f"{error}. Set SWE2_KERNELS_CACHE to a folder that you can write to and run from."
        ) from error
    if not loaded.swe2_supported():
        raise Unavailable("this processor lacks AVX2, FMA or F16C, which the CPU kernels need.")
    return loaded


def _load_cached(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        # Not built yet, or built on a host with other system libraries that shares this cache.
        _build(path)
        return ctypes.CDLL(str(path))


def _cache_folder() -> Path:
    if chosen := os.environ.get("SWE2_KERNELS_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "swe2_kernels").absolute()


def _fingerprint() -> str:
    digest = hashlib.sha256(repr((FLAGS, os.environ.get("CC"), platform.system())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    candidates = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    for command in map(shlex.split, candidates):
        if shutil.which(command[0]):
            return command
    raise Unavailable(f"found no C compiler (tried {', '.join(candidates)}). Install gcc, or name one in CC.")


def _build(path: Path) -> None:
    compiler = _compiler()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together each build a copy and rename it into place, so none can load half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        _compile([*compiler, *FLAGS, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(built), "-lm"])
        built.replace(path)


def _compile(command: list[str]) -> None:
    if subprocess.run([*command, "-fopenmp"], capture_output=True).returncode == 0:
        return
    serial = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if serial.returncode:
        raise Unavailable(f"{command[0]} failed to build the CPU kernels. Name gcc in CC.\n{serial.stderr[-1000:]}")
    warnings.warn(
        f"{command[0]} has no OpenMP, so swe2_kernels will use one thread. Name gcc in CC to use them all.",
        RuntimeWarning,
        stacklevel=2,
    )
