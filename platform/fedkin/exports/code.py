"""An export's copy of the user's code. It imports its own neighbours, whatever else of their names the process has."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import Tensor, nn

from fedkin.user_code.code_origin import is_users

_SWAPPING = threading.RLock()


class Scope:
    def __init__(self, folder: Path, names: frozenset[str]) -> None:
        self._folder, self._names = str(folder), names
        self._modules: dict[str, ModuleType] = {}

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        named = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        users = [
            name for name in named if is_users(sys.modules[name])
        ]  # first, for a package may ask its parent
        taken = {name: sys.modules.pop(name) for name in users}
        sys.modules.update(modules)
        return taken

    @contextmanager
    def entered(self) -> Iterator[None]:
        with _SWAPPING:
            outer, bytecode = self._swap(self._modules), sys.dont_write_bytecode
            sys.path.insert(0, self._folder)
            sys.path_importer_cache.pop(self._folder, None)
            sys.dont_write_bytecode = True
            try:
                yield
            finally:
                sys.dont_write_bytecode = bytecode
                sys.path.remove(self._folder)
                self._modules = self._swap(outer)


@functools.cache
def _scope(folder: Path, names: frozenset[str], _content: int) -> Scope:
    return Scope(folder, names)


def scope_of(file: Path) -> Scope:
    """The same one for the same code, since `usercode.load` runs a file once."""
    folder = file.parent.resolve()
    found = sorted(folder.rglob("*.py"))
    names = frozenset(path.relative_to(folder).parts[0].removesuffix(".py") for path in found)
    return _scope(folder, names, hash(tuple(path.read_bytes() for path in found)))


class Scoped(nn.Module):
    """A module whose pass may import."""

    def __init__(self, module: nn.Module, scope: Scope) -> None:
        super().__init__()
        self.module, self._scope = module, scope

    def forward(self, x: Tensor) -> Tensor:
        with self._scope.entered():
            return self.module(x)
