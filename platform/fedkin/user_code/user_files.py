"""Loads users' own models and methods, which a config names as `file.py:name`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError, unknown
from fedkin.user_code import imports, user_modules
from fedkin.user_code.code_origin import is_users, is_users_folder


def split_reference(text: str) -> tuple[Path, str] | None:
    """Return the file and the name in `file.py:name`, or None if the text names no file.

    Raises:
        InputError: It names a file, but nothing in that file.
    """
    file, _, name = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"{text} names a file, but not what to take from it: write {text}:name.")
    return (Path(file), name) if file.endswith(".py") else None


def load(path: Path, name: str) -> Any:
    """Return what a user's file calls `name`, as that file and its helpers are now.

    Raises:
        InputError: The file cannot be run, or has no such name.
    """
    namespace = vars(user_modules.current(path))
    if name not in namespace:
        public_names = (key for key in namespace if not key.startswith("_"))
        raise unknown(f"name in {path.name}", name, public_names)
    return namespace[name]


def files_of(path: Path) -> list[Path]:
    """Return all that a submitted job may need of a user's file.

    That is the file, and the files beside or below it that it or this process has imported.
    """
    needed = set(imports.closure(path).values())
    for name, module in list(sys.modules.items()):
        if name == "__main__" or not is_users(module) or not vars(module).get("__file__"):
            continue
        file = Path(vars(module)["__file__"])
        if file.is_relative_to(path.parent) and file.is_file():
            needed.add(file)
    return sorted(needed)


def code_of(path: Path, words: Iterable[str] = ()) -> dict[Path, Path]:
    """Return a user's file and only what it imports, also from a project's root above it.

    Args:
        path: The file.
        words: Texts that it is given at run time, and that may name modules.

    Returns:
        Each file, by the relative path under which one folder could hold them all.
    """
    import_path = [Path(entry).resolve() for entry in sys.path]
    parents = path.resolve().parents
    roots = [folder for folder in import_path if folder in parents and is_users_folder(folder)]
    return imports.closure(path, roots, words)
