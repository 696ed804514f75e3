"""Small C kernels, compiled on first use for this processor and these sizes, and kept in the user's cache."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.storage import caches

FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")
_allowed = ContextVar("allowed", default=True)
_failures: dict[str, str] = {}


class Strided(NamedTuple):
    """An argument whose strides the kernel has been told."""

    tensor: Tensor


class Indices(NamedTuple):
    """An argument of int64."""

    tensor: Tensor | None


Argument = Tensor | Strided | Indices | int | None


class Kernel:
    def __init__(self, name: str, run: Any) -> None:
        self._name, self._run = name, run
        self.address = ctypes.cast(run, ctypes.c_void_p).value
        """For another kernel to call."""

    def __call__(self, *arguments: Argument) -> None:
        if self._run(*(ctypes.c_void_p(address_of(argument)) for argument in arguments)):
            raise MemoryError(f"The kernel {self._name} ran out of memory.")


def _compiler() -> str:
    """FEDKIN_CC names it, and turns the kernels off if it is empty."""
    return os.environ.get("FEDKIN_CC", "cc")


@contextmanager
def allowed(value: bool) -> Iterator[None]:
    token = _allowed.set(value)
    try:
        yield
    finally:
        _allowed.reset(token)


def why_off() -> str | None:
    """What keeps kernels from serving float32 on this thread's CPU, if anything does."""
    compiler = _compiler()
    if not _exists(compiler):
        return f"there is no C compiler named {compiler}" if compiler else "FEDKIN_CC is empty"
    return (
        "they need one thread for each actor"
        if torch.get_num_threads() > 1
        else _failures.get(compiler)
    )


def suits(*tensors: Tensor | None) -> bool:
    """Whether these tensors may leave torch's usual way: on the CPU, in float32, and with one thread."""
    plain = all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors)
    usable = (
        _allowed.get() and torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")
    )
    return plain and usable


def serves(*tensors: Tensor | None) -> bool:
    return suits(*tensors) and _exists(_compiler())


def kernel(name: str, operands: Sequence[Tensor | None], **macros: int | str) -> Kernel | None:
    """None where the twin must serve."""
    return _compiled(_compiler(), name, *macros.items()) if serves(*operands) else None


@functools.cache
def _exists(compiler: str) -> bool:
    return bool(compiler and shutil.which(compiler))


def address_of(argument: Argument) -> int:
    """A tensor passes as its address alone, so one of another type or layout would be misread without a sign."""
    tensor = argument.tensor if isinstance(argument, Strided | Indices) else argument
    if not isinstance(tensor, Tensor):
        return tensor or 0
    typed = tensor.dtype == (torch.int64 if isinstance(argument, Indices) else torch.float32)
    if not (typed and tensor.is_cpu and (isinstance(argument, Strided) or tensor.is_contiguous())):
        raise TypeError(
            f"A kernel was given {tensor.dtype} on {tensor.device}, with strides {tensor.stride()}."
        )
    return tensor.data_ptr()


@functools.cache
def _toolchain(compiler: str) -> bytes:
    """The compiler's own macros name its version and this processor's features, for a cache that machines may share."""
    line = [compiler, *FLAGS, "-dM", "-E", "-x", "c", os.devnull]
    headers = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.h")))
    return (
        compiler.encode()
        + headers
        + subprocess.run(line, check=True, capture_output=True, timeout=60).stdout
    )


def _library(compiler: str, source: Path, macros: list[str]) -> ctypes.CDLL:
    """From the cache, or else built and left there if the cache can be written."""
    key = hashlib.sha256(
        _toolchain(compiler) + source.read_bytes() + repr([FLAGS, macros]).encode()
    ).hexdigest()
    cache = caches.kernels()
    kept = cache.folder / f"{source.stem}-{key[:32]}.so"
    with suppress(OSError):
        if cache.is_intact(kept):  # loading a damaged library would kill the process
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / kept.name
        subprocess.run(
            [compiler, *FLAGS, *macros, "-o", built, source, "-lm"],
            check=True,
            capture_output=True,
            timeout=60,
        )
        cache.write(kept, built.read_bytes())
        return ctypes.CDLL(str(built))


@functools.cache
def _compiled(compiler: str, name: str, *macros: tuple[str, int | str]) -> Kernel | None:
    try:
        run = _library(
            compiler, Path(__file__).with_name(f"{name}.c"), [f"-D{k}={v}" for k, v in macros]
        ).run
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or type(
            error
        ).__name__
        _failures.setdefault(
            compiler, f"{compiler} could not build {name}.c ({said.splitlines()[0][:160]})"
        )
        return None
    return Kernel(name, run)
