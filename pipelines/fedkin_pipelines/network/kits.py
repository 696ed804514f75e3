"""A kit is the folder that each party of a consortium holds, with its keys and its description."""

import hashlib
import importlib.util
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from fedkin.core.errors import InputError
from fedkin.storage import files, formats

# What a kit's folder holds.
KIT = "kit.json"
KEYS = "startup"
LOG = "flare.log"
ROOT = "rootCA.pem"

ANALYST = "analyst@fedkin.invalid"
"""The analyst's name in FLARE, which must look like an email address."""
ANALYSTS_ROLE = "lead"

Role = Literal["server", "site", "admin"]
OWNERS = {"server": "the server's", "site": "a site's", "admin": "the analyst's"}


@dataclass(frozen=True)
class Kit:
    """What a party's folder says of it.

    Attributes:
        folder: The folder.
        role: Which kind of party it is. The analyst's role is `admin`.
        name: The party's name.
        server: The server's address, as host:port.
        sites: In the analyst's kit, each site's name and the one that FLARE knows it by.
    """

    folder: Path
    role: Role
    name: str
    server: str
    sites: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """The party as a message names it."""
        titles = {"server": "the server", "admin": "the analyst", "site": f"the site {self.name!r}"}
        return titles[self.role]

    @property
    def flare_name(self) -> str:
        """The name in the party's certificate, by which FLARE knows it."""
        if self.role == "server":
            return self.server.rpartition(":")[0]
        return ANALYST if self.role == "admin" else flare_name(self.name)

    @property
    def organisation(self) -> str:
        """The party's organisation in FLARE. Each site is one of its own."""
        return self.flare_name.replace("-", "_") if self.role == "site" else "consortium"

    @property
    def key_file(self) -> Path:
        """The party's private key for TLS."""
        return self.folder / KEYS / ("server.key" if self.role == "server" else "client.key")

    @property
    def certificate_file(self) -> Path:
        """The certificate of that key."""
        return self.key_file.with_suffix(".crt")

    @property
    def root_file(self) -> Path:
        """The certificate of the consortium's signing key."""
        return self.folder / KEYS / ROOT

    def write(self) -> None:
        """Write the description into the folder, for its owner alone to read."""
        content = asdict(self)
        del content["folder"]
        files.write_versioned(self.folder / KIT, formats.KIT, content)
        (self.folder / KIT).chmod(0o600)


def read(folder: str | Path, role: Role) -> Kit:
    """Return the kit in a folder, or raise `InputError` if it holds none of this role."""
    folder = Path(folder).expanduser().absolute()
    if not (folder / KIT).is_file():
        raise InputError(
            f"{folder} is not {OWNERS[role]} folder from `fedkin sites init`: it has no {KIT}."
        )
    required = ("role", "name", "server", "sites")
    content = files.read_versioned(folder / KIT, formats.KIT, *required)
    if content["role"] != role:
        owner = OWNERS.get(content["role"], "another")
        raise InputError(f"{folder} is {owner} folder, and {OWNERS[role]} is needed.")
    return Kit(folder, **{key: content[key] for key in required})


def flare_name(site: str) -> str:
    """Return a site's name in FLARE, which allows few characters and puts names into scripts."""
    letters = re.sub("[^a-z0-9]+", "", site.lower())
    digest = hashlib.sha256(site.encode()).hexdigest()
    return f"site-{letters[:20]}-{digest[:8]}"


def require_flare() -> None:
    """Raise `InputError` unless FLARE is installed."""
    if importlib.util.find_spec("nvflare") is None:
        raise InputError(
            "Real sites need the `sites` extra:"
            " pip install '.[sites]' in a clone, or 'nvflare==2.9.*'"
        )


def write_json(path: Path, **content: object) -> None:
    """Write one of FLARE's files of settings."""
    files.write(path, json.dumps(content, indent=1))
