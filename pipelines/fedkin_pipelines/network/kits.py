"""The folder that each party of a consortium holds."""

import importlib.util
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from fedkin.core.errors import InputError
from fedkin.storage import files, formats

KIT, KEYS, LOG = "kit.json", "startup", "flare.log"
ANALYST = "analyst@fedkin.invalid"
Role = Literal["server", "site", "admin"]
WHOSE = {"server": "the server's", "site": "a site's", "admin": "the analyst's"}


@dataclass(frozen=True)
class Kit:
    folder: Path
    role: Role
    name: str
    server: str
    sites: dict[str, str] = field(default_factory=dict)
    """The analyst's: each site's name, and the one that FLARE knows it by."""
    secret: str = ""
    """A site's: what all sites make their masks from."""

    def write(self) -> None:
        about = {key: value for key, value in asdict(self).items() if key != "folder"}
        files.write_versioned(self.folder / KIT, formats.KIT, about)
        (self.folder / KIT).chmod(0o600)


def read(folder: str | Path, role: Role) -> Kit:
    folder = Path(folder).expanduser().absolute()
    if not (folder / KIT).is_file():
        raise InputError(
            f"{folder} is not {WHOSE[role]} folder from `fedkin sites init`: it has no {KIT}."
        )
    about = files.read_versioned(
        folder / KIT, formats.KIT, "role", "name", "server", "sites", "secret"
    )
    if about["role"] != role:
        raise InputError(
            f"{folder} is {WHOSE.get(about['role'], 'another')} folder, and {WHOSE[role]} is needed."
        )
    return Kit(folder, role, about["name"], about["server"], about["sites"], about["secret"])


def require_flare() -> None:
    if importlib.util.find_spec("nvflare") is None:
        raise InputError(
            "Real sites need the `sites` extra: pip install '.[sites]' in a clone, or 'nvflare==2.9.*'"
        )


def write_json(path: Path, **content: object) -> None:
    files.write(path, json.dumps(content, indent=1))
