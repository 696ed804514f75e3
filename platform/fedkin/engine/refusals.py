"""The reasons for which a request leaves a stacked path."""

import textwrap

import torch


class Unstackable(Exception):
    """Something must run on the eager path. The message is a clause that says why."""


class UnverifiedStack(Unstackable):
    """A stack failed, but the request itself may be at fault. The eager path will tell."""


class MissingTorchInternals(Unstackable):
    """This version of torch lacks a private name, so no model can take a fast path."""

    @property
    def notice(self) -> str:
        """The sentence for the user. It names no model, so that it is shown only once."""
        return f"The stacked engine is off, so training is slower: {self}."


class NotRowWise(BaseException):
    """A custom loss or step wants something that only one client's own batch has.

    This is not an `Exception`, so that an `except Exception` in a method's code lets it pass.
    """


def out_of_memory(error: BaseException) -> bool:
    """Say whether an error means that memory ran out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch's allocator for the CPU raises a plain `RuntimeError`, so only the text can tell.
    phrases = ("allocate memory", "out of memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def first_line(error: BaseException) -> str:
    """Return an error's type and first sentence, shortened to fit into a notice."""
    line = f"{type(error).__name__}: {error}".splitlines()[0]
    sentence = line.partition(". ")[0]
    return textwrap.shorten(sentence, 160, placeholder=" …")
