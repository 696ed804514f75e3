"""Runs an export's copy of a user's code.

That copy imports its own neighbours, even if the process has other modules of the same names.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import Tensor, nn

from fedkin.user_code.code_origin import is_users
from fedkin.user_code.variables import environment

_SWAPPING = threading.RLock()


class ImportScope:
    """A folder of code, whose modules are in `sys.modules` only while the scope is entered."""

    def __init__(self, folder: Path, top_level_names: frozenset[str]) -> None:
        self._folder = str(folder)
        self._top_level_names = top_level_names
        self._imported: dict[str, ModuleType] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Let a block import from the folder, without writing bytecode into it."""
        with _SWAPPING:
            outer_modules = self._swap(self._imported)
            dont_write_bytecode = sys.dont_write_bytecode
            sys.path.insert(0, self._folder)
            sys.path_importer_cache.pop(self._folder, None)
            sys.dont_write_bytecode = True
            try:
                yield
            finally:
                sys.dont_write_bytecode = dont_write_bytecode
                sys.path.remove(self._folder)
                self._imported = self._swap(outer_modules)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Put `modules` in the place of the user's modules of the folder's names. Return those."""
        # All are tested before any is removed, since a package may ask its parent for its path.
        names = [
            name
            for name in list(sys.modules)
            if name.partition(".")[0] in self._top_level_names and is_users(sys.modules[name])
        ]
        removed = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return removed


@functools.cache
def _shared_scope(folder: Path, names: frozenset[str], _content_hash: int) -> ImportScope:
    return ImportScope(folder, names)


def scope_of(file: Path) -> ImportScope:
    """Return the scope of a file's folder.

    The same code always gets the same scope, since `user_files.load` runs a file only once.
    """
    folder = file.parent.resolve()
    sources = sorted(folder.rglob("*.py"))
    names = frozenset(path.relative_to(folder).parts[0].removesuffix(".py") for path in sources)
    return _shared_scope(folder, names, hash(tuple(path.read_bytes() for path in sources)))


class ScopedModule(nn.Module):
    """Wraps a module whose forward pass may import its neighbours, and read these variables."""

    def __init__(self, module: nn.Module, scope: ImportScope, variables: dict[str, str]) -> None:
        super().__init__()
        self.module = module
        self._scope = scope
        self._variables = variables

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module inside its scope."""
        with self._scope.entered(), environment(**self._variables):
            return self.module(x)
