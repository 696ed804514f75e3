"""Users' own models and methods, named as `file.py:name`."""

import functools
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedkin.core import imports, tracebacks
from fedkin.core.errors import InputError, unknown
from fedkin.core.names import OUR_PACKAGES


def split_reference(text: str) -> tuple[Path, str] | None:
    file, _, name = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"{text} names a file, but not what to take from it: write {text}:name.")
    return (Path(file), name) if file.endswith(".py") else None


def load(path: Path, name: str) -> Any:
    """Run the file, once for each content, with its folder on the path so that it can import its neighbours."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    module_name = (
        f"fedkin_user_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]}_{path.stem.replace('.', '_')}"
    )
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))  # not the loader, whose bytecode cache can be stale
        except Exception as error:
            del sys.modules[module_name]
            raise InputError(f"{path} fails to load: {tracebacks.describe(error)}") from error
        finally:
            sys.path.remove(str(path.parent))
    found = vars(sys.modules[module_name])
    if name not in found:
        raise unknown(f"name in {path.name}", name, (key for key in found if not key.startswith("_")))
    return found[name]


@functools.cache
def _installed() -> tuple[str, ...]:
    return (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, site.getusersitepackages())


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
    if name.partition(".")[0] in OUR_PACKAGES or not isinstance(file, str) or not Path(file).is_absolute():
        return False
    return file.endswith(".py") and not file.startswith(_installed()) and "-packages" not in file


def files_of(path: Path) -> list[Path]:
    """All that a job may need: a user's file, and the files beside or below it that it or this process imports."""
    modules = [module for name, module in list(sys.modules.items()) if name != "__main__" and is_users(module)]
    loaded = {Path(file) for module in modules if (file := vars(module).get("__file__"))}
    near = (file for file in loaded if file.is_relative_to(path.parent) and file.is_file())
    return sorted({*imports.closure(path).values(), *near})


def code_of(path: Path, words: Iterable[str] = ()) -> dict[Path, Path]:
    """A user's file and only what it imports, also from a project's root above it, by their places in one folder."""
    above = [folder for entry in sys.path if (folder := Path(entry).resolve()) in path.resolve().parents]
    return imports.closure(path, [folder for folder in above if is_users({"__file__": f"{folder}/_.py"})], words)
