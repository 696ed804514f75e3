"""What a function's code names, its inner functions included."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

READS = ("LOAD_GLOBAL", "LOAD_NAME")
WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_inner(inner)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [
        step
        for part in _with_inner(code)
        for step in dis.get_instructions(part)
        if step.opname != "EXTENDED_ARG"
    ]


@functools.cache
def names(code: CodeType) -> frozenset[str]:
    """Globals and attributes."""
    return frozenset(name for part in _with_inner(code) for name in part.co_names)


@functools.cache
def operands(code: CodeType, *operations: str) -> frozenset[str]:
    """The names or texts that these operations take."""
    return frozenset(
        step.argval
        for step in _steps(code)
        if step.opname in operations and isinstance(step.argval, str)
    )


@functools.cache
def imports(code: CodeType) -> list[str]:
    """The modules that it may import. A relative one begins with its dots."""
    found, steps = [], _steps(code)
    for level, members, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            module = "." * level.argval + step.argval
            found += [
                module,
                *(f"{module}{'.' * bool(step.argval)}{name}" for name in members.argval or ()),
            ]
    return found


@functools.cache
def looked_at(code: CodeType) -> frozenset[str]:
    """The variables from outside that it reads, other than to record something: `seen[key] = value`, `calls += 1`."""
    steps = _steps(code)
    return frozenset(
        step.argval
        for place, step in enumerate(steps)
        if step.opname in (*READS, "LOAD_DEREF")
        and not _only_records(step.argval, steps[place + 1 :])
    )


def _only_records(name: str, following: list[dis.Instruction]) -> bool:
    """Say whether the steps after a variable's load only compute a value, and then store it in that variable."""
    above = 0  # the values on the stack that lie over the variable
    for step, after in itertools.pairwise(following):
        if above == 0 and step.opname in ("LOAD_METHOD", "LOAD_ATTR", "COPY"):
            return False
        above += dis.stack_effect(step.opcode, step.arg)
        if above <= 0:
            is_stored = after.opname in ("STORE_GLOBAL", "STORE_DEREF") and after.argval == name
            return above == 0 and step.opname == "BINARY_OP" and is_stored
        if after.opname == "STORE_SUBSCR":
            return above == 1 or (above == 2 and step.opname == "SWAP")
    return False


@functools.cache
def only_added_to(code: CodeType) -> frozenset[str]:
    """The variables from outside whose every use is a call of `append`, `extend` or `add`."""
    uses: dict[str, bool] = {}
    for step, following in itertools.pairwise(_steps(code)):
        if step.opname in (*READS, "LOAD_DEREF"):
            adds = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in (
                "append",
                "extend",
                "add",
            )
            uses[step.argval] = adds and uses.get(step.argval, True)
    return frozenset(name for name, adds in uses.items() if adds)
