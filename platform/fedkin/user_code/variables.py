"""Sorts the environment variables that users' code reads into those that travel, and the rest."""

import re
from collections.abc import Mapping

SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)|(API|ACCESS|PRIVATE)_?KEY",
    re.IGNORECASE,
)
OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|(OLD)?PWD|HOSTNAME|TERM|LANG|TE?MP|TMPDIR|VIRTUAL_ENV|HF_HOME"
    r"|(LC|LD|DYLD|XDG|SSH|CONDA|CUDA|NVIDIA|OMP|MKL|OPENBLAS|RAY|SLURMD?|FEDKIN)_.*|PYTHON.*"
    r"|.*_(PROXY|CACHE)",
    re.IGNORECASE,
)
"""The variables that describe one machine, and would mislead another."""


def is_secret(name: str) -> bool:
    """Return whether a variable's name says that its value must be in no file, id or log."""
    return bool(SECRET.search(name))


def portable(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of some variables that go to other machines without being asked for."""
    return {
        name: value
        for name, value in variables.items()
        if not is_secret(name) and not OF_THE_MACHINE.fullmatch(name)
    }
