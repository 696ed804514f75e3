"""A site's policy.yaml. Nothing that the server sends can change it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedkin import methods
from fedkin.core.errors import InputError, unknown
from fedkin.core.options import option
from fedkin.data.file_types import read_text
from fedkin.data.settings import ENOUGH
from fedkin.storage import formats
from fedkin_pipelines.config import loading, schema

FILE = "policy.yaml"
USUAL = (
    "local",
    "fedavg",
    "fedprox",
    "fedavg-ft",
    "fedper",
    "fedrep",
    "ditto",
    "playerfl",
    "fedref",
    "fedprism",
    "cosmos",
)


@dataclass(frozen=True)
class Policy:
    format: int = option(formats.POLICY.version, "The version of this file's format.")
    methods: tuple[str, ...] | Literal["all"] = option(
        USUAL,
        "The methods that may run here, or `all` that are installed. `local` allows `ridge` too.",
    )
    min_rows: int = option(
        20, "The fewest training rows; with split.by, the fewest people.", least=ENOUGH
    )
    epsilon: float | None = option(
        None,
        "ε for one row over all studies. With a number, only runs with privacy.unit=row are served.",
        least=0,
    )
    delta: float = option(1e-5, "δ for that budget.", above=0, below=1)
    keep_days: float = option(
        30, "For how long a run that has stopped can still be continued.", above=0
    )

    def allows(self, method: str) -> bool:
        """Return whether a method may run here. `ridge` counts as `local`, since it too works alone."""
        return (
            self.methods == "all"
            or method in self.methods
            or (method == "ridge" and "local" in self.methods)
        )


def template() -> str:
    lines = ["# This site's rules. They are read anew for every order."]
    for name, setting in schema.settings_of(Policy).items():
        value = setting.default
        shown = (
            f"[{', '.join(value)}]"
            if isinstance(value, tuple)
            else "null"
            if value is None
            else value
        )
        lines += ["", f"# {setting.about['meaning']}", f"{name}: {shown}"]
    return "\n".join(lines) + "\n"


def read(folder: Path) -> Policy:
    if not (path := folder / FILE).is_file():
        raise InputError(f"{path} is missing, and a site serves nothing without it.")
    given = loading.parse(read_text(path)[0], str(path))
    try:
        policy: Policy = schema.build(Policy, given, "policy")
        for name in () if policy.methods == "all" else set(policy.methods) - set(methods.names()):
            raise unknown("method", name, methods.names())
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    formats.POLICY.check(policy.format, str(path))
    return policy
