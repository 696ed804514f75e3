"""Small C kernels, compiled on first use for this processor and these sizes. Each has a twin in torch."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

Kernel = Callable[..., None]
_allowed = ContextVar("allowed", default=True)
_failures: dict[str, str] = {}


class Strided(NamedTuple):
    """An argument whose strides the kernel has been told."""

    tensor: Tensor


class Indices(NamedTuple):
    """An argument of int64."""

    tensor: Tensor | None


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
    return "they need one thread for each actor" if torch.get_num_threads() > 1 else _failures.get(compiler)


def serves(*tensors: Tensor | None) -> bool:
    """Whether kernels may take these tensors: on the CPU, in float32, with one thread, and with a compiler."""
    plain = all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors)
    usable = _allowed.get() and torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")
    return plain and usable and _exists(_compiler())


def kernel(name: str, operands: Sequence[Tensor | None], **macros: int | str) -> Kernel | None:
    """None where the twin must serve."""
    return _compiled(_compiler(), name, *macros.items()) if serves(*operands) else None


@functools.cache
def _exists(compiler: str) -> bool:
    return bool(compiler and shutil.which(compiler))


def _address(argument: Tensor | Strided | Indices | int | None) -> ctypes.c_void_p:
    """A tensor passes as its address alone, so one of another type or layout would be misread without a sign."""
    tensor = argument.tensor if isinstance(argument, Strided | Indices) else argument
    if not isinstance(tensor, Tensor):
        return ctypes.c_void_p(tensor)
    typed = tensor.dtype == (torch.int64 if isinstance(argument, Indices) else torch.float32)
    if not (typed and tensor.is_cpu and (isinstance(argument, Strided) or tensor.is_contiguous())):
        raise TypeError(f"A kernel was given {tensor.dtype} on {tensor.device}, with strides {tensor.stride()}.")
    return ctypes.c_void_p(tensor.data_ptr())


@functools.cache
def _compiled(compiler: str, name: str, *macros: tuple[str, int | str]) -> Kernel | None:
    source = Path(__file__).with_name("kernels") / f"{name}.c"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", *(f"-D{k}={v}" for k, v in macros)]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            library = f"{scratch}/{name}.so"
            subprocess.run([compiler, *flags, "-o", library, source], check=True, capture_output=True, timeout=60)
            run = ctypes.CDLL(library).run
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or type(error).__name__
        _failures.setdefault(compiler, f"{compiler} could not build {name}.c ({said.splitlines()[0][:160]})")
        return None

    def call(*arguments: Tensor | Strided | Indices | int | None) -> None:
        if run(*map(_address, arguments)):
            raise MemoryError(f"The kernel {name} ran out of memory.")

    return call
