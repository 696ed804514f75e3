"""Sorts the environment variables that users' code reads into those that travel, and the rest."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

SECRET_NAME = re.compile(
    r"(^|_)(SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?)(_|$)|(API|ACCESS|PRIVATE)_?KEY"
    r"|_(KEY|PASS|PWD|AUTH)$",
    re.IGNORECASE,
)
NAMES_A_TOKEN = re.compile(r"(^|_)TOKEN(_|$)", re.IGNORECASE)
MAY_BE_ABOUT_TEXT = re.compile(r"(^|_)(TOKEN_|(PAD|BOS|EOS|UNK|SEP|CLS|MASK)_TOKEN$)", re.I)
"""A name such as `TOKEN_DIM` or `PAD_TOKEN`, in which a token may be a piece of text."""
SHORTEST_TOKEN = 16
"""A credential that a machine has made has at least so many characters."""
PASSWORD_IN_URL = re.compile(r"(://[^/:@\s]*):[^/\s]*@")
PLAIN_SETTING = re.compile(r"[\w.,+<>|\[\] -]{0,15}")
"""A number or a short word, which is neither a path nor a machine's key."""
OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|(OLD)?PWD|HOSTNAME|TERM|LANG|TE?MP|TMPDIR|VIRTUAL_ENV|HF_HOME"
    r"|(LC|LD|DYLD|XDG|SSH|CONDA|CUDA|NVIDIA|OMP|MKL|OPENBLAS|RAY|SLURMD?|FEDKIN)_.*|PYTHON.*"
    r"|.*_(PROXY|CACHE)",
    re.IGNORECASE,
)
"""The variables that describe one machine, and would mislead another."""


def _is_named_as_secret(name: str, value: str) -> bool:
    if SECRET_NAME.search(name):
        return True
    is_about_text = MAY_BE_ABOUT_TEXT.search(name) and len(value) < SHORTEST_TOKEN
    return bool(NAMES_A_TOKEN.search(name)) and not is_about_text


def secret_names(variables: Mapping[str, str]) -> list[str]:
    """Return the names of those variables whose values must be in no file, id or log."""
    return [
        name
        for name, value in variables.items()
        if _is_named_as_secret(name, value) or PASSWORD_IN_URL.search(value)
    ]


def for_ids(variables: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return what of some variables belongs in a run's id. A URL counts without its password."""
    return [
        (name, PASSWORD_IN_URL.sub(r"\1@", value))
        for name, value in variables
        if not _is_named_as_secret(name, value)
    ]


def portable(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of some variables that go to other machines without being asked for."""
    secrets = secret_names(variables)
    return {
        name: value
        for name, value in variables.items()
        if name not in secrets and not OF_THE_MACHINE.fullmatch(name)
    }


def for_exports(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of some variables that are safe to hand to others with a model."""
    return {
        name: value for name, value in portable(variables).items() if PLAIN_SETTING.fullmatch(value)
    }


def quoted_in(files: Iterable[Path]) -> dict[str, str]:
    """Return the variables of this process whose names stand in quotes in some source files."""
    source = b"\n".join(file.read_bytes() for file in files)
    words = {word.decode() for word in re.findall(rb"""["'](\w+)["']""", source)}
    return {name: os.environ[name] for name in sorted(words) if name in os.environ}


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables, and give them their earlier values back afterwards."""
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
