"""Gives fedkin's own code a name where it is not a release's, as in a clone that someone edits.

`make release` runs this file, which records the present code as released.
"""

import hashlib
import importlib.util
import time
from collections.abc import Iterable
from pathlib import Path

from fedkin.core import IMPORTED_AT
from fedkin.user_code import imports, opened_files

LIBRARY = Path(__file__).parents[1]
RELEASED = Path(__file__).with_name("released.txt")
SUFFIXES = (".py", ".c", ".h")
PARTS_OF_THE_DRIVER = ("backends", "config", "planning", "running", "site_agent")
"""The driver's other parts only show results."""


def _sources(folder: Path, label: str) -> dict[str, Path]:
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix in SUFFIXES and not file.name.startswith(".")
    ]
    return {f"{label}/{file.relative_to(folder).as_posix()}": file for file in files}


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _all_sources() -> dict[str, Path]:
    """Return every file that can bear on a run's numbers, by a name that installations share."""
    sources = _sources(LIBRARY, "fedkin")
    actors = _folder_of("fedkin_actors")
    if actors:
        sources |= _sources(actors, "fedkin_actors")
    driver = _folder_of("fedkin_pipelines")
    if driver:
        for part in PARTS_OF_THE_DRIVER:
            sources |= _sources(driver / part, f"fedkin_pipelines/{part}")
    return sources


def _digest(sources: dict[str, Path]) -> str:
    digests = sorted((name, opened_files.digest_of(file)) for name, file in sources.items())
    return hashlib.sha256(ascii(digests).encode()).hexdigest()[:16]


def _were_edited_since_import(files: Iterable[Path]) -> bool:
    return any(IMPORTED_AT < file.stat().st_mtime <= time.time() for file in files if file.exists())


class LibraryCode:
    """fedkin's source files, as they are when this object is made. A release's code has no name."""

    def __init__(self) -> None:
        self._sources = _all_sources()
        self.is_stale = _were_edited_since_import(self._sources.values())
        """Whether this process may still be running what the files held before."""
        released = RELEASED.read_text().strip() if RELEASED.exists() else None
        self.is_released = not self.is_stale and _digest(self._sources) == released

    def of_files(self) -> str | None:
        """Return a name for all of the files, by which two installations can be compared."""
        return None if self.is_released else _digest(self._sources)

    def of_folder(self, folder: str) -> str | None:
        """Return a name for the code that this process runs from one of the library's folders."""
        prefix = f"fedkin/{folder}/"
        inside = {name: file for name, file in self._sources.items() if name.startswith(prefix)}
        return self._name(inside)

    def of_method(self, module: str) -> str | None:
        """Return a name for the code that runs the method in a module.

        An edit to one built-in method leaves the names of the others as they were.
        """
        if self.is_released or not module.startswith("fedkin.methods."):
            return self._name(self._sources)
        methods = LIBRARY / "methods"
        used = imports.within(methods / f"{module.rpartition('.')[2]}.py", "fedkin.methods")
        unused = {file for file in methods.glob("*.py") if file not in used}
        needed = {name: file for name, file in self._sources.items() if file not in unused}
        return self._name(needed)

    def _name(self, sources: dict[str, Path]) -> str | None:
        if self.is_released:
            return None
        return f"{_digest(sources)}+{IMPORTED_AT}" if self.is_stale else _digest(sources)


if __name__ == "__main__":
    RELEASED.write_text(f"{_digest(_all_sources())}\n")
