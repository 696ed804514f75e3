"""Tells a user's own code from fedkin's and from what is installed."""

import functools
import site
import sys
import sysconfig
from pathlib import Path

from fedkin.core.names import OUR_PACKAGES


@functools.cache
def _installation_folders() -> tuple[str, ...]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
    return (*folders, site.getusersitepackages())


def is_installed(file: str) -> bool:
    """Say whether an absolute path lies in Python's own library or in an installed package."""
    return file.startswith(_installation_folders()) or "-packages" in file


def is_users(module: object, fileless: bool = False) -> bool:
    """Say whether code is a user's own file or notebook, and neither fedkin's nor installed.

    Args:
        module: A module, or a function's globals.
        fileless: Whether to count code that has no module in this process, as a user's code has
            none when it arrives in a message.
    """
    namespace = module if isinstance(module, dict) else getattr(module, "__dict__", {})
    name = str(namespace.get("__name__"))
    file = namespace.get("__file__")
    if file is None:  # a package without __init__.py has only its folders
        file = next((f"{folder}/__init__.py" for folder in namespace.get("__path__") or ()), None)
    if name == "__main__":
        return True
    if fileless and name not in sys.modules:
        # A library may run a file of its own without importing it, as MLflow's migrations do.
        return not (isinstance(file, str) and is_installed(file))
    if name.partition(".")[0] in OUR_PACKAGES or not isinstance(file, str):
        return False
    return Path(file).is_absolute() and file.endswith(".py") and not is_installed(file)


def is_users_class(kind: type) -> bool:
    """Say whether a user has written a class, even if it arrived in a message."""
    return is_users(sys.modules.get(kind.__module__), fileless=True)


def is_users_folder(folder: Path) -> bool:
    """Say whether the modules in a folder, given by its absolute path, would be a user's own."""
    return is_users({"__file__": str(folder / "module.py")})
