"""Hashes of a user's code and of the values that it reaches, so that a changed run is never served a stale result."""

import ast
import builtins
import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from fedkin.core.names import OUR_PACKAGES
from fedkin.storage import packs
from fedkin.user_code import bytecode, opened_files
from fedkin.user_code.code_origin import is_users
from fedkin.user_code.snapshot import SHARED_GENERATORS

# What a class or a module holds that no run depends on. Pickling adds `__slotnames__`.
INCIDENTAL = {
    "__doc__",
    "__module__",
    "__qualname__",
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__annotations__",
}
INCIDENTAL |= {
    "__dataclass_fields__",
    "__dataclass_params__",
    "__slotnames__",
    "__orig_bases__",
    "_abc_impl",
}
CACHED_FUNCTION = type(functools.cache(int))
UNSEEN_READS = (".safetensors", ".parquet", ".feather", ".arrow", ".h5", ".hdf5", ".onnx", ".nc")
"""Compiled libraries open such files by themselves, so the record of opened files misses them."""
DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Unhashable(Exception):
    """Names a value that has no content to hash, such as a lock or an open file."""


def hash_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def of_file(path: Path) -> str:
    """A Python file, less its comments, docstrings and layout."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            node.body = [line for line in body if not _is_idle(line)]  # type: ignore[attr-defined]
    return hash_of(ast.dump(tree))


def _is_idle(line: ast.stmt) -> bool:
    return isinstance(line, ast.Pass) or (
        isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    )


def of_value(value: Any, package: str | None = None) -> str:
    """By content, with all the user's code and values that it reaches. An installed `package` counts as the user's."""
    try:
        walk = _Walk(package)
        return hash_of(walk(value), walk.environment(), walk.named_files())
    except RecursionError as error:
        raise Unhashable("a value that is nested too deeply") from error


def _instructions(code: types.CodeType) -> Iterator[Any]:
    """Bytecode without what docstrings and line breaks put into it."""
    parsed = dis.Bytecode(code)
    every = [step for step in parsed if step.opname not in ("NOP", "EXTENDED_ARG")]
    idle = {
        place
        for place, step in enumerate(every)
        if step.opname == "STORE_NAME" and step.argval in INCIDENTAL
    }
    kept = [step for place, step in enumerate(every) if idle.isdisjoint((place, place + 1))]
    offsets = np.array([step.offset for step in kept])
    for step in kept:
        jumps = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
        named = step.opcode in dis.hasconst or step.opcode in dis.hasname
        value = code.co_consts[step.arg] if step.opcode in dis.hasconst else step.argval  # type: ignore[index]
        yield (
            step.opname,
            int(offsets.searchsorted(step.argval)) if jumps else value if named else step.arg,
        )
    for entry in parsed.exception_entries:  # type: ignore[attr-defined]
        yield offsets.searchsorted([entry.start, entry.end, entry.target]).tolist()


@functools.cache
def _of_code(code: types.CodeType) -> str:
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return hash_of(_Walk(None).each(arguments, *_instructions(code)))


class _Walk:
    def __init__(self, package: str | None) -> None:
        self.package = package
        self.words: set[str] = set()
        self.folders: set[str] = set()
        self.reads_environment = False
        self._seen: dict[int, tuple[str, Any]] = {}

    def __call__(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self.words.update([value] * isinstance(value, str))
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = "a cycle", value  # held, so that its id is not reused
            self._seen[id(value)] = hash_of(type(value).__name__, self._content(value)), value
        return self._seen[id(value)][0]

    def each(self, *items: Any) -> list[str]:
        return list(map(self, items))

    def _is_users(self, space: Any) -> bool:
        name = (space if isinstance(space, dict) else getattr(space, "__dict__", {})).get(
            "__name__"
        )
        return is_users(space, fileless=True) or str(name).partition(".")[0] == self.package

    def _content(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return self.each(*value)
        if type(value) in (dict, types.MappingProxyType):
            return self.each(*value.items())
        if type(value) in (set, frozenset):
            return sorted(self.each(*value))
        if isinstance(value, torch.Tensor):
            hooks = list((value._backward_hooks or {}).values())
            return [
                packs.digest(value.detach().to_dense().cpu()),
                *self.each(value.requires_grad, hooks, vars(value)),
            ]
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            plain = (
                self(value.tolist())
                if value.dtype.hasobject
                else hashlib.sha256(value.tobytes()).hexdigest()
            )
            return [str(value.dtype), value.shape, plain]
        if isinstance(
            value, torch.nn.Module
        ):  # hooks are filed under numbers that count all hooks of the process
            state = {
                k: list(x.values()) if "_hooks" in k and isinstance(x, dict) else x
                for k, x in vars(value).items()
            }
            return self.each(type(value), state)
        if isinstance(value, PurePath):
            return self(str(value))
        if isinstance(value, (RemovableHandle, *DESCRIPTORS)):
            return None
        return self._code(value) or self._object(value)

    def _code(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _of_code(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType):
            own = {key: x for key, x in vars(value).items() if not key.startswith("__")}
            return (
                self.each(own)
                if self._is_users(value)
                else _installed(value.__name__, value.__name__)
            )
        if isinstance(value, type):
            if not self._is_users(sys.modules.get(value.__module__)):
                return _installed(value.__module__, value.__qualname__)
            return self.each(
                value.__name__,
                type(value),
                value.__bases__,
                {k: x for k, x in vars(value).items() if k not in INCIDENTAL},
            )
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            return self.each(value.__func__, getattr(value, "__self__", None))
        if isinstance(value, property):
            return self.each(value.fget, value.fset)
        if isinstance(value, CACHED_FUNCTION) and self._is_users(
            getattr(value.__wrapped__, "__globals__", None)
        ):
            value.cache_clear()  # it may remember a file, which this command must be seen to read
        if isinstance(value, (functools.cached_property, CACHED_FUNCTION)):
            return self.each(getattr(value, "func", None) or value.__wrapped__)  # type: ignore[union-attr]
        if isinstance(value, torch.jit.ScriptFunction):
            constants = [
                node.output().toIValue()
                for node in value.graph.nodes()
                if node.kind() == "prim::Constant"
            ]
            return self.each(value.code, constants)
        return self.each(value()) if isinstance(value, weakref.ref) else None

    def _function(self, function: types.FunctionType) -> Any:
        code, space, cells = function.__code__, function.__globals__, []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                cells.append(cell.cell_contents)
        if not self._is_users(space):  # its cells may hold a function of the user's that it wraps
            return [_installed(space["__name__"], code.co_qualname), self(cells)]
        names, read = bytecode.names(code), bytecode.operands(code, *bytecode.READS)
        by_name = (
            read & {"globals", "eval"} or "__subclasses__" in names or {"sys", "modules"} <= names
        )
        read = frozenset(space) if by_name else read
        known = vars(builtins) | space
        reached = {
            name: known[name]
            for name in sorted(read)
            if name in known and not name.startswith("__")
        }
        if "__file__" in bytecode.operands(
            code, *bytecode.READS
        ):  # in another folder, it reads other files
            reached["__file__"] = space.get("__file__")
        words = bytecode.operands(code, "LOAD_CONST")
        by_text = sorted(words) if names & {"import_module", "__import__"} else []
        imported = self._imported([*bytecode.imports(code), *by_text], space.get("__package__"))
        modules = [
            module for module in (*reached.values(), *cells) if isinstance(module, types.ModuleType)
        ]
        held = [
            vars(module).get(name)
            for module in modules
            for name in sorted(names)
            if not name.startswith("__")
        ]
        self.words |= words
        self.folders.add(os.path.dirname(code.co_filename))
        self.reads_environment |= bool(names & {"environ", "getenv"})
        own = {key: value for key, value in vars(function).items() if key not in INCIDENTAL}
        defaults = function.__defaults__, function.__kwdefaults__
        return self.each(
            code, defaults, own, cells, reached, imported, list(filter(self._is_set, held))
        )

    def _is_set(self, value: Any) -> bool:
        """Whether something in an installed module may be the user's doing: a setting, `sys.argv` or a patch."""
        if isinstance(value, types.FunctionType):
            return self._is_users(value.__globals__)
        return isinstance(value, bool | int | float | str) or value is sys.argv

    def named_files(self) -> list[tuple[str, str]]:
        """The files of `UNSEEN_READS` that a text names, here, beside the code or in a folder that is named."""
        names = sorted(word for word in self.words if word.endswith(UNSEEN_READS))
        if not names:
            return []
        folders = {"", *self.folders, *filter(os.path.isdir, self.words)}
        paths = [(name, os.path.join(folder, name)) for name in names for folder in folders]
        return sorted(
            {(name, opened_files.digest_of(path)) for name, path in paths if os.path.isfile(path)}
        )

    def environment(self) -> list[tuple[str, str]]:
        """The variables whose names the code has, whole or up to an underscore."""
        words = {word.upper().strip("_") for word in self.words if self.reads_environment} - {""}
        return [
            (name, value)
            for name, value in sorted(os.environ.items() if words else ())
            if any(
                f"{name.upper()}_".startswith(f"{word}_") or name.upper().endswith(f"_{word}")
                for word in words
            )
        ]

    @staticmethod
    def _imported(names: Iterable[str], package: str | None) -> list[Any]:
        """The user's own modules that a function imports when it runs."""
        found = []
        for name in names:
            with suppress(ImportError, ValueError, AttributeError):
                name = importlib.util.resolve_name(name, package)
                top = importlib.util.find_spec(name.partition(".")[0])
                if top and is_users(
                    {
                        "__name__": top.name,
                        "__file__": top.origin,
                        "__path__": top.submodule_search_locations,
                    }
                ):
                    found.append(importlib.import_module(name))
        return found

    def _object(self, value: Any) -> Any:
        """As pickle would take it apart."""
        if value is os.environ:
            self.reads_environment = True
            return "environ"
        if any(
            value is shared for shared in (*SHARED_GENERATORS.values(), torch.default_generator)
        ):
            return "seeded by fedkin"
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise Unhashable(f"a {type(value).__name__}") from error
        if isinstance(parts, str):
            return _installed(getattr(value, "__module__", None) or type(value).__module__, parts)
        return self.each(type(value), *parts[:3], *(list(items or ()) for items in parts[3:5]))


def _installed(module: str, name: str) -> list[str]:
    """Something installed is known by its package's version. fedkin's is `NUMERICS`, and its files may move."""
    package = module.partition(".")[0]
    if package in OUR_PACKAGES:
        return [package, name.rpartition(".")[2] if name == module else name]
    return [module, name, _version(package)]


@functools.cache
def _version(package: str) -> str:
    if package in sys.stdlib_module_names:
        return ""
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return str(
        getattr(sys.modules.get(package), "__version__", "")
    )  # it is installed under another name
