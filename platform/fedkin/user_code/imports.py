"""The files of a user's that one of their files imports. They are found in its text, and nothing is run."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

NEVER_TRUE = {
    "__name__ == '__main__'",
    "'__main__' == __name__",
    "TYPE_CHECKING",
    "typing.TYPE_CHECKING",
}
IMPORTERS, LISTERS = {"import_module", "__import__"}, {"iter_modules", "walk_packages"}
Name = tuple[str, ...]


def closure(path: Path, roots: Sequence[Path] = (), words: Iterable[str] = ()) -> dict[Path, Path]:
    """`path` and all that it imports from its own folder or from `roots`, by their places on an import path.

    A module whose name is computed counts if the name is made of the importing file's strings and of `words`.
    """
    found, pending, words = {Path(path.name): path}, [Path(path.name)], set(words)
    while pending:
        place = pending.pop()
        for name in _imported(found[place], place.parent.parts, words):
            for new, file in _files(name, [path.parent, *roots]).items():
                if new not in found:
                    found[new] = file
                    pending.append(new)
    return dict(sorted(found.items()))


def within(path: Path, package: str) -> set[Path]:
    """`path`, which lies in a flat package, and the modules of that package that it imports, directly or not."""
    parts = tuple(package.split("."))
    files = [path, path.with_name("__init__.py")]
    for file in files:
        for name in _imported(file, parts, set()):
            if name[: len(parts)] != parts or len(name) == len(parts):
                continue
            sibling = path.with_name(f"{name[len(parts)]}.py")
            if file.stem != "__init__" and sibling.is_file() and sibling not in files:
                files.append(sibling)
    return set(files)


def _files(name: Name, roots: Sequence[Path]) -> dict[Path, Path]:
    """A module and the packages above it. As in Python, a package hides a module of its name."""
    found = {}
    for end in range(1, len(name) + 1):
        if not name[end - 1].isidentifier() or len(name[end - 1]) > 200:
            break
        stem = Path(*name[:end])
        options = (
            (place, root)
            for root in roots
            for place in (stem / "__init__.py", stem.with_suffix(".py"))
        )
        if first := next(
            ((place, root) for place, root in options if (root / place).is_file()), None
        ):
            place, root = first
            found[place], roots = root / place, [root] if place.parent == stem else []
    return found


def _reached(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    skipped = isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_TRUE
    for child in node.orelse if skipped else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _reached(child)


def _imported(file: Path, package: Name, words: set[str]) -> Iterator[Name]:
    try:
        nodes = list(_reached(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # then importing it fails too, and says why
        return
    strings = words | {
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    names: list[str] = []
    for node in nodes:
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                names += [
                    "." * level + (f"{module}." if module else "") + alias.name for alias in aliases
                ]
            case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)) if (
                file.stem == "__init__"
            ):
                names += [f".{item.value!s}" for item in items if isinstance(item, ast.Constant)]
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called)) if (
                called in LISTERS and package
            ):
                names += [f".{other.stem}" for other in file.parent.iterdir()]
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called), [first, *_]) if (
                called in IMPORTERS
            ):
                own = {
                    x.value
                    for x in ast.walk(first)
                    if isinstance(x, ast.Constant) and isinstance(x.value, str)
                }
                ends = {""} if isinstance(first, ast.Constant) else strings
                names += [start + end for start in own or {""} for end in ends]
    for name in names:
        level = len(name) - len(name.lstrip("."))
        if level <= len(package):
            yield (
                *(package[: len(package) + 1 - level] if level else ()),
                *name[level:].split("."),
            )
