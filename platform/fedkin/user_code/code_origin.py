"""Tells a user's own code from fedkin's and from what is installed."""

import functools
import site
import sys
import sysconfig
from pathlib import Path

from fedkin.core.names import OUR_PACKAGES


@functools.cache
def _installed() -> tuple[str, ...]:
    return (
        *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
        site.getusersitepackages(),
    )


def is_installed(file: str) -> bool:
    """Say whether an absolute path lies in Python's own library or in an installed package."""
    return file.startswith(_installed()) or "-packages" in file


def is_users(module: object, fileless: bool = False) -> bool:
    """Whether a module, or a function's globals, is a user's own file or notebook, not fedkin or something installed.

    `fileless` also takes code that has no module here, as a user's has when it arrives in a message.
    """
    about = module if isinstance(module, dict) else getattr(module, "__dict__", {})
    name, file = str(about.get("__name__")), about.get("__file__")
    if file is None:  # a folder without __init__.py has none
        file = next((f"{folder}/__init__.py" for folder in about.get("__path__") or ()), None)
    if name == "__main__" or (fileless and name not in sys.modules):
        return True
    if (
        name.partition(".")[0] in OUR_PACKAGES
        or not isinstance(file, str)
        or not Path(file).is_absolute()
    ):
        return False
    return file.endswith(".py") and not is_installed(file)
