"""Describes an error in users' code as text, which can leave an actor and be kept with results."""

import sys
import traceback
from pathlib import Path
from types import FrameType, TracebackType

from fedkin.core.names import OUR_PACKAGES

CALLED_BY_FEDKIN = ("torch", "numpy", "sklearn", "scipy", "transformers")
GENERATED_FILES = ("<string>", "<eval_with_key>")
"""The file names of the code that dataclasses and torch.fx generate."""


def _is_foreign(frame: FrameType) -> bool:
    """Say whether a user has brought a frame's code, in a file, a notebook or a package."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in (*OUR_PACKAGES, *CALLED_BY_FEDKIN) or package in sys.stdlib_module_names:
        return False
    return not frame.f_code.co_filename.startswith(GENERATED_FILES)


def _from_users_code(error: BaseException) -> TracebackType | None:
    """Return the part of the traceback that begins where fedkin called the user's code."""
    entry = error.__traceback__
    while entry is not None and not _is_foreign(entry.tb_frame):
        entry = entry.tb_next
    return entry


def describe(error: BaseException) -> str:
    """Return an error's type and message.

    If it passed through a user's code, the text also has that file and line, and the traceback.
    """
    headline = f"{type(error).__name__}: {error}"
    entry = _from_users_code(error)
    if entry is None:
        return headline

    foreign = [
        (frame.f_code, line) for frame, line in traceback.walk_tb(entry) if _is_foreign(frame)
    ]
    not_installed = [(code, line) for code, line in foreign if "-packages" not in code.co_filename]
    code, line = (not_installed or foreign)[-1]
    origin = f"{Path(code.co_filename).name}, line {line}, in {code.co_name}"
    details = "".join(traceback.format_exception(type(error), error, entry)).rstrip()
    return f"{headline} ({origin})\n{details}"
