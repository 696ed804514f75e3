"""Users' own models and methods, named as `file.py:name`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError, unknown
from fedkin.user_code import imports, user_modules
from fedkin.user_code.code_origin import is_users


def split_reference(text: str) -> tuple[Path, str] | None:
    file, _, name = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"{text} names a file, but not what to take from it: write {text}:name.")
    return (Path(file), name) if file.endswith(".py") else None


def load(path: Path, name: str) -> Any:
    """Take a name from a user's file, as that file and its helpers are now."""
    names = vars(user_modules.current(path))
    if name not in names:
        raise unknown(
            f"name in {path.name}", name, (key for key in names if not key.startswith("_"))
        )
    return names[name]


def files_of(path: Path) -> list[Path]:
    """All that a job may need: a user's file, and the files beside or below it that it or this process imports."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name != "__main__" and is_users(module)
    ]
    loaded = {Path(file) for module in modules if (file := vars(module).get("__file__"))}
    near = (file for file in loaded if file.is_relative_to(path.parent) and file.is_file())
    return sorted({*imports.closure(path).values(), *near})


def code_of(path: Path, words: Iterable[str] = ()) -> dict[Path, Path]:
    """A user's file and only what it imports, also from a project's root above it, by their places in one folder."""
    above = [
        folder for entry in sys.path if (folder := Path(entry).resolve()) in path.resolve().parents
    ]
    return imports.closure(
        path, [folder for folder in above if is_users({"__file__": f"{folder}/_.py"})], words
    )
