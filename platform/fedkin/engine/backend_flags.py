"""torch's global switches for a GPU's arithmetic, which the engine sets while it computes.

`torch.backends.cudnn.flags` cannot serve: it raises once anybody has set an `fp32_precision`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch.backends import cuda, cudnn


@contextmanager
def _set(holder: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


@contextmanager
def _tf32(library: Any, operations: list[Any], allowed: bool) -> Iterator[None]:
    """Set both of torch's switches for TF32 alike, so that a model may read or set either.

    Args:
        library: What has the older switch, `allow_tf32`.
        operations: What has the newer one, `fp32_precision`.
        allowed: Whether float32 products may be rounded to TF32.
    """
    precisions = [operation.fp32_precision for operation in operations]
    was_allowed = "tf32" in precisions
    with suppress(RuntimeError):  # Reading it raises if the two switches disagree.
        was_allowed = library.allow_tf32
    library.allow_tf32 = allowed
    for operation in operations:
        operation.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        library.allow_tf32 = was_allowed
        for operation, precision in zip(operations, precisions):
            operation.fp32_precision = precision


@contextmanager
def repeatable(tf32: bool) -> Iterator[None]:
    """Have a GPU give the same bits each time, and round products to TF32 only if `tf32` is set.

    Left to itself, cuDNN rounds to TF32, and may add in another order in every call.
    """
    with ExitStack() as flags:
        flags.enter_context(_set(cudnn, "enabled", True))
        flags.enter_context(_set(cudnn, "benchmark", False))
        flags.enter_context(_set(cudnn, "deterministic", True))
        flags.enter_context(_tf32(cuda.matmul, [cuda.matmul], tf32))
        flags.enter_context(_tf32(cudnn, [cudnn.conv, cudnn.rnn], tf32))  # type: ignore[attr-defined]
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off, whose recurrent layers have no gradient in eval mode."""
    with _set(cudnn, "enabled", False):
        yield
