"""Finds the user's files that one of their files imports. It reads their text, and runs nothing."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

NEVER_TRUE = {
    "__name__ == '__main__'",
    "'__main__' == __name__",
    "TYPE_CHECKING",
    "typing.TYPE_CHECKING",
}
"""Conditions that are false whenever fedkin imports a file."""
IMPORTERS = {"import_module", "__import__"}
LISTERS = {"iter_modules", "walk_packages"}
LONGEST_NAME = 200
"""A longer text is no module's name, and the file system might refuse it."""
ModuleName = tuple[str, ...]
"""The parts of a dotted name."""


def closure(path: Path, roots: Sequence[Path] = (), words: Iterable[str] = ()) -> dict[Path, Path]:
    """Return a file and all that it imports, directly or not.

    Args:
        path: The file.
        roots: Further folders that it may import from, after its own.
        words: Texts that it may be given at run time. A module whose name is computed counts if
            that name is made of these and of the importing file's strings.

    Returns:
        Each file, by its path relative to the folder from which it is imported.
    """
    words = set(words)
    files = {Path(path.name): path}
    pending = [Path(path.name)]
    while pending:
        importer = pending.pop()
        for name in _imported_names(files[importer], importer.parent.parts, words):
            for relative, file in _files_of_module(name, [path.parent, *roots]).items():
                if relative not in files:
                    files[relative] = file
                    pending.append(relative)
    return dict(sorted(files.items()))


def within(path: Path, package: str) -> set[Path]:
    """Return a module of a flat package, and the package's files that it needs, directly or not.

    What the package's `__init__.py` imports does not count.
    """
    parts = tuple(package.split("."))
    files = [path, path.with_name("__init__.py")]
    for file in files:  # the list grows as it is walked
        for name in _imported_names(file, parts, set()):
            if name[: len(parts)] != parts or len(name) == len(parts):
                continue
            sibling = path.with_name(f"{name[len(parts)]}.py")
            if file.stem != "__init__" and sibling.is_file() and sibling not in files:
                files.append(sibling)
    return set(files)


def _files_of_module(name: ModuleName, roots: Sequence[Path]) -> dict[Path, Path]:
    """Return the files of a module and of the packages above it, by their relative paths."""
    files = {}
    for depth, part in enumerate(name, 1):
        if not part.isidentifier() or len(part) > LONGEST_NAME:
            break
        stem = Path(*name[:depth])
        located = _locate(stem, roots)
        if located:
            root, relative = located
            files[relative] = root / relative
            is_package = relative.parent == stem
            roots = [root] if is_package else []
    return files


def _locate(stem: Path, roots: Sequence[Path]) -> tuple[Path, Path] | None:
    """Return a module's root and its relative file. As in Python, a package hides a module."""
    for root in roots:
        for relative in (stem / "__init__.py", stem.with_suffix(".py")):
            if (root / relative).is_file():
                return root, relative
    return None


def _reachable_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_TRUE:
        children = node.orelse
    for child in children:
        yield from _reachable_nodes(child)


def _strings_among(nodes: Iterable[ast.AST]) -> set[str]:
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def _imported_names(file: Path, package: ModuleName, words: set[str]) -> Iterator[ModuleName]:
    """Yield the absolute name of every module that a file in `package` may import."""
    try:
        nodes = list(_reachable_nodes(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # then importing it fails too, and says why
        return
    strings = words | _strings_among(nodes)
    for node in nodes:
        for name in _names_in_node(node, file, bool(package), strings):
            level = len(name) - len(name.lstrip("."))
            if level > len(package):
                continue
            parents = package[: len(package) + 1 - level] if level else ()
            yield (*parents, *name[level:].split("."))


def _names_in_node(node: ast.AST, file: Path, in_package: bool, strings: set[str]) -> list[str]:
    """Return the dotted names that one node may import. A relative one begins with its dots."""
    match node:
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module, aliases, level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in aliases]
        case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)):
            if file.stem == "__init__":  # `import *` imports the submodules that it lists
                return [f".{item.value!s}" for item in items if isinstance(item, ast.Constant)]
        case ast.Call(ast.Name(called) | ast.Attribute(attr=called), arguments):
            if called in LISTERS and in_package:
                return [f".{sibling.stem}" for sibling in file.parent.iterdir()]
            if called in IMPORTERS and arguments:
                return _computed_names(arguments[0], strings)
    return []


def _computed_names(argument: ast.expr, strings: set[str]) -> list[str]:
    """Return what a module's computed name may be: a text in it, followed by one of `strings`."""
    starts = _strings_among(ast.walk(argument)) or {""}
    ends = {""} if isinstance(argument, ast.Constant) else strings
    return [start + end for start in starts for end in ends]
