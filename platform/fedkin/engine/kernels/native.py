"""Compiles and calls the C kernels.

A kernel is compiled on first use, for this processor and for the sizes at hand, and is kept in the
user's cache.
"""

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
COMPILER_TIMEOUT = 60

_allowed = ContextVar("allowed", default=True)
_failures: dict[str, str] = {}
"""For each compiler, its first failure to build a kernel."""


class Strided(NamedTuple):
    """A float32 argument that need not be contiguous, since the kernel knows its strides."""

    tensor: Tensor


class Indices(NamedTuple):
    """A contiguous argument of int64."""

    tensor: Tensor | None


Argument = Tensor | Strided | Indices | int | None
"""A plain tensor must be contiguous float32. None is passed as a null pointer."""


class Kernel:
    """The function `run` of a compiled C file. Its arguments are those of that function."""

    def __init__(self, name: str, run: Any) -> None:
        self._name = name
        self._run = run
        self.address = ctypes.cast(run, ctypes.c_void_p).value
        """The function's address, through which another kernel can call it."""

    def __call__(self, *arguments: Argument) -> None:
        failed = self._run(*(ctypes.c_void_p(address_of(argument)) for argument in arguments))
        if failed:
            raise MemoryError(f"The kernel {self._name} ran out of memory.")


def kernel(name: str, operands: Sequence[Tensor | None], **macros: int | str) -> Kernel | None:
    """Return a compiled kernel, or None where torch must serve instead.

    Args:
        name: The name of the C file, without its suffix.
        operands: The tensors whose type and device decide whether a kernel can serve.
        **macros: The values of the C file's macros. Each combination is compiled once.
    """
    if not serves(*operands):
        return None
    return _compiled(_compiler(), name, *macros.items())


@contextmanager
def allowed(value: bool) -> Iterator[None]:
    """Allow or forbid kernels, and the other ways that leave torch's usual one, in a context."""
    token = _allowed.set(value)
    try:
        yield
    finally:
        _allowed.reset(token)


def suits(*tensors: Tensor | None) -> bool:
    """Say whether tensors may leave torch's usual way: on a CPU, in float32, with one thread."""
    return (
        all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors)
        and _allowed.get()
        and torch.get_num_threads() == 1
        and not torch.is_autocast_enabled("cpu")
    )


def serves(*tensors: Tensor | None) -> bool:
    """Say whether kernels suit these tensors, and there is a compiler to build them."""
    return suits(*tensors) and _exists(_compiler())


def why_off() -> str | None:
    """Return what keeps kernels from serving float32 on this thread's CPU, if anything does."""
    compiler = _compiler()
    if not compiler:
        return "FEDKIN_CC is empty"
    if not _exists(compiler):
        return f"there is no C compiler named {compiler}"
    if torch.get_num_threads() > 1:
        return "they need one thread for each actor"
    return _failures.get(compiler)


def address_of(argument: Argument) -> int:
    """Return the number that a kernel is given for an argument.

    Raises:
        TypeError: If a tensor has the wrong type, device or layout. It is passed as its address
            alone, so the kernel would misread it without a sign.
    """
    tensor = argument.tensor if isinstance(argument, Strided | Indices) else argument
    if not isinstance(tensor, Tensor):
        return tensor or 0
    dtype = torch.int64 if isinstance(argument, Indices) else torch.float32
    has_known_layout = isinstance(argument, Strided) or tensor.is_contiguous()
    if not (tensor.dtype == dtype and tensor.is_cpu and has_known_layout):
        raise TypeError(
            f"A kernel was given {tensor.dtype} on {tensor.device}, with strides {tensor.stride()}."
        )
    return tensor.data_ptr()


def _compiler() -> str:
    """Return the compiler's name. FEDKIN_CC gives it, and turns the kernels off if it is empty."""
    return os.environ.get("FEDKIN_CC", "cc")


@functools.cache
def _exists(compiler: str) -> bool:
    return bool(compiler and shutil.which(compiler))


def _run_compiler(compiler: str, *arguments: str | Path) -> bytes:
    command = [compiler, *FLAGS, *arguments]
    return subprocess.run(command, check=True, capture_output=True, timeout=COMPILER_TIMEOUT).stdout


@functools.cache
def _toolchain(compiler: str) -> bytes:
    """Return all that a library depends on beside its source, for a cache that machines may share.

    The compiler's own macros name its version and this processor's features.
    """
    headers = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.h")))
    compiler_macros = _run_compiler(compiler, "-dM", "-E", "-x", "c", os.devnull)
    return compiler.encode() + headers + compiler_macros


def _library(compiler: str, source: Path, macros: list[str]) -> ctypes.CDLL:
    """Load a library from the cache, or else build it, and cache it if that can be written."""
    recipe = _toolchain(compiler) + source.read_bytes() + repr([FLAGS, macros]).encode()
    digest = hashlib.sha256(recipe).hexdigest()
    cache = caches.kernels()
    cached = cache.folder / f"{source.stem}-{digest[:32]}.so"
    with suppress(OSError):
        if cache.is_intact(cached):  # Loading a damaged library would kill the process.
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / cached.name
        _run_compiler(compiler, *macros, "-o", built, source, "-lm")
        cache.write(cached, built.read_bytes())
        return ctypes.CDLL(str(built))


@functools.cache
def _compiled(compiler: str, name: str, *macros: tuple[str, int | str]) -> Kernel | None:
    source = Path(__file__).with_name(f"{name}.c")
    definitions = [f"-D{macro}={value}" for macro, value in macros]
    try:
        run = _library(compiler, source, definitions).run
    except (OSError, subprocess.SubprocessError) as error:
        _failures.setdefault(compiler, f"{compiler} could not build {name}.c ({_summary(error)})")
        return None
    return Kernel(name, run)


def _summary(error: Exception) -> str:
    """Return the first line of the compiler's complaint, or else the error's type."""
    stderr = getattr(error, "stderr", None) or b""
    text = stderr.decode(errors="replace").strip() or type(error).__name__
    return text.splitlines()[0][:160]
