"""Why a request leaves a stacked path."""

import textwrap

import torch


class Unstackable(Exception):
    """Says why something must run on the eager path."""


class UnverifiedStack(Unstackable):
    """The request itself may be at fault. The eager path will tell."""


class NotRowWise(BaseException):
    """A custom loss or step wants what only one client's batch has. A method's `except Exception` lets it pass."""


def out_of_memory(error: BaseException) -> bool:
    """torch's allocator for the CPU raises a plain `RuntimeError`."""
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("allocate memory", "out of memory")
    )
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def first_line(error: BaseException) -> str:
    return textwrap.shorten(
        f"{type(error).__name__}: {error}".splitlines()[0].partition(". ")[0], 160, placeholder=" …"
    )
