"""Reads from a function's bytecode which names it uses and how, its inner functions included."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

READS = ("LOAD_GLOBAL", "LOAD_NAME")
"""The operations that read a global."""
WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")
"""The operations that change a global."""
OUTER_READS = (*READS, "LOAD_DEREF")
"""The operations that read a global or a variable of a closure."""
ATTRIBUTE_READS = ("LOAD_METHOD", "LOAD_ATTR")
ADDING_METHODS = ("append", "extend", "add")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_inner(inner)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [
        step
        for part in _with_inner(code)
        for step in dis.get_instructions(part)
        if step.opname != "EXTENDED_ARG"
    ]


@functools.cache
def names(code: CodeType) -> frozenset[str]:
    """Return the names of all globals and attributes that the code uses."""
    return frozenset(name for part in _with_inner(code) for name in part.co_names)


@functools.cache
def operands(code: CodeType, *operations: str) -> frozenset[str]:
    """Return the names or texts that these operations take in the code."""
    return frozenset(
        step.argval
        for step in _instructions(code)
        if step.opname in operations and isinstance(step.argval, str)
    )


@functools.cache
def texts(code: CodeType) -> frozenset[str]:
    """Return the texts that are written in the code, also inside tuples and sets."""
    found = set()
    constants = [step.argval for step in _instructions(code) if step.opname == "LOAD_CONST"]
    while constants:
        constant = constants.pop()
        if isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, str):
            found.add(constant)
    return frozenset(found)


@functools.cache
def imports(code: CodeType) -> list[str]:
    """Return the modules that the code may import. A relative name begins with its dots."""
    modules = []
    steps = _instructions(code)
    # An import is three steps: load its level, load the members that it takes, and import.
    for level, members, step in zip(steps, steps[1:], steps[2:]):
        if step.opname != "IMPORT_NAME":
            continue
        module = "." * level.argval + step.argval
        prefix = f"{module}." if step.argval else module
        modules.append(module)
        modules += [prefix + member for member in members.argval or ()]
    return modules


@functools.cache
def looked_at(code: CodeType) -> frozenset[str]:
    """Return the outer variables that the code reads for more than to record something in them.

    `seen[key] = value` and `calls += 1` only record.
    """
    steps = _instructions(code)
    return frozenset(
        step.argval
        for position, step in enumerate(steps)
        if step.opname in OUTER_READS and not _only_records(step.argval, steps[position + 1 :])
    )


def _only_records(name: str, following: list[dis.Instruction]) -> bool:
    """Say whether the steps after a variable's load only compute a value and store it there."""
    above = 0  # the values on the stack that lie over the variable
    for step, after in itertools.pairwise(following):
        if above == 0 and step.opname in (*ATTRIBUTE_READS, "COPY"):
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
    """Return the outer variables whose every use is a call of `append`, `extend` or `add`."""
    added_to = set()
    used_otherwise = set()
    for step, after in itertools.pairwise(_instructions(code)):
        if step.opname not in OUTER_READS:
            continue
        if after.opname in ATTRIBUTE_READS and after.argval in ADDING_METHODS:
            added_to.add(step.argval)
        else:
            used_otherwise.add(step.argval)
    return frozenset(added_to - used_otherwise)
