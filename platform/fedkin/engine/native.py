"""Small C kernels, compiled on first use for this processor and these sizes. Each has a twin in torch."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

Kernel = Callable[..., None]


def _compiler() -> str:
    """FEDKIN_CC names it, and turns the kernels off if it is empty."""
    return os.environ.get("FEDKIN_CC", "cc")


def serves(like: Tensor) -> bool:
    """Whether kernels may take this tensor: on the CPU, in float32, with one thread, and with a compiler."""
    plain = like.device.type == "cpu" and like.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and torch.get_num_threads() == 1 and _exists(_compiler())


def kernel(name: str, like: Tensor, **macros: int | str) -> Kernel | None:
    """None where the twin must serve."""
    return _compiled(_compiler(), name, *macros.items()) if serves(like) else None


@functools.cache
def _exists(compiler: str) -> bool:
    return bool(compiler and shutil.which(compiler))


@functools.cache
def _compiled(compiler: str, name: str, *macros: tuple[str, int | str]) -> Kernel | None:
    source = Path(__file__).with_name("kernels") / f"{name}.c"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", *(f"-D{k}={v}" for k, v in macros)]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            library = f"{scratch}/{name}.so"
            subprocess.run([compiler, *flags, "-o", library, source], check=True, capture_output=True, timeout=60)
            run = ctypes.CDLL(library).run
    except (OSError, subprocess.SubprocessError):
        return None

    def call(*arguments: Tensor | int | None) -> None:
        """A tensor passes as its address, so the kernel must know its strides."""
        if run(*(ctypes.c_void_p(x.data_ptr() if isinstance(x, Tensor) else x) for x in arguments)):
            raise MemoryError(f"The kernel {name} ran out of memory.")

    return call
