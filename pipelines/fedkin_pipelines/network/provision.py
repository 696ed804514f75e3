"""`fedkin sites init`: makes keys, and a kit for each party of a consortium."""

import hashlib
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError, RunError
from fedkin.core.names import fold, tidy
from fedkin.storage import files
from fedkin_pipelines.network import kits
from fedkin_pipelines.network.kits import ANALYST, KEYS, Kit

DEFAULT_PORT = 8002
MAX_SITES = 100
BUILDERS = ("workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder")
"""The steps of FLARE's provisioning that fedkin needs."""
HOST_NAME = re.compile(
    r"(?:[a-z\d](?:[a-z\d-]*[a-z\d])?\.)*[a-z\d](?:[a-z\d-]*[a-z\d])?", re.ASCII | re.IGNORECASE
)
SITE_NAME = re.compile(r"[^./\\-][^/\\]{0,59}")


def init(folder: Path, server: str, sites: Sequence[str]) -> list[Kit]:
    """Write a kit for the server, the analyst and each site, and return them in that order.

    The key that signed the others is not kept, so nobody can add a party later.

    Args:
        folder: An empty or new folder, which gets a subfolder for each party.
        server: The server as the sites reach it: NAME or NAME:PORT.
        sites: The sites' names.

    Raises:
        InputError: If a name is not allowed, or the folder is not empty.
        RunError: If FLARE cannot make the keys.
    """
    all_kits = folders(folder, server, sites)
    kits.require_flare()
    files.require_folder(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(
            f"{folder} is not empty, and keys are never replaced. Choose another folder."
        )
    participants = _participants(server, sites)
    with tempfile.TemporaryDirectory() as scratch:
        provisioned = _make_keys(Path(scratch), participants)
        for kit, participant in zip(all_kits, participants):
            kit.folder.mkdir(0o700, parents=True)
            shutil.copytree(provisioned / participant["name"] / KEYS, kit.folder / KEYS)
            kit.write()
    return all_kits


def folders(folder: Path, server: str, sites: Sequence[str]) -> list[Kit]:
    """Return the kits that `init` would write, without making keys or writing anything."""
    _check_names(sites)
    host, port = _parse_address(server)
    address = f"{host}:{port}"
    secret = secrets.token_hex(32)
    flare_names = {name: _flare_name(name) for name in sites}
    return [
        Kit(folder / "server", "server", "server", address),
        Kit(folder / "admin", "admin", "admin", address, flare_names),
        *(Kit(folder / name, "site", name, address, secret=secret) for name in sites),
    ]


def _is_port(text: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,5}", text)) and 0 < int(text) < 65536


def _parse_address(server: str) -> tuple[str, int]:
    host, colon, port = server.partition(":")
    is_host = HOST_NAME.fullmatch(host) and len(host) <= 63
    if not is_host or (colon and not _is_port(port)):
        raise InputError(
            "--server must be NAME or NAME:PORT, with a host's name of up to 63 characters,"
            f" not {server!r}."
        )
    return host, int(port or DEFAULT_PORT)


def _check_names(sites: Sequence[str]) -> None:
    if not 2 <= len(sites) <= MAX_SITES:
        raise InputError(f"Give --site once for each of 2 to {MAX_SITES} sites.")
    taken = {"server", "admin"}
    for name in sites:
        if not SITE_NAME.fullmatch(name) or not name.isprintable() or name != tidy(name):
            raise InputError(
                f"A site's name is also its folder's, so it cannot be {name!r}. It has up to 60"
                " characters and no slash, and begins with no dot, dash or space."
            )
        if fold(name) in taken:
            raise InputError(
                f"The name {name!r} is taken. Each site needs its own, and not `server` or `admin`."
            )
        taken.add(fold(name))


def _flare_name(site: str) -> str:
    """Return a site's name in FLARE, which allows few characters and puts names into scripts."""
    letters = re.sub("[^a-z0-9]+", "", site.lower())
    digest = hashlib.sha256(site.encode()).hexdigest()
    return f"site-{letters[:20]}-{digest[:8]}"


def _participants(server: str, sites: Sequence[str]) -> list[dict[str, Any]]:
    """Describe the parties to FLARE, in the order of their kits."""
    host, port = _parse_address(server)
    participants: list[dict[str, Any]] = [
        {"name": host, "type": "server", "org": "consortium", "fed_learn_port": port},
        {"name": ANALYST, "type": "admin", "org": "consortium", "role": "lead"},
    ]
    for name in map(_flare_name, sites):
        participants.append({"name": name, "type": "client", "org": name.replace("-", "_")})
    return participants


def _make_keys(scratch: Path, participants: list[dict[str, Any]]) -> Path:
    """Run FLARE's provisioning, and return the folder that has a subfolder for each party."""
    kits.write_json(
        scratch / "project.yml",
        api_version=3,
        name="fedkin",
        participants=participants,
        builders=[{"path": f"nvflare.lighter.impl.{name}"} for name in BUILDERS],
    )
    command = [sys.executable, "-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "out"]
    ended = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    provisioned = scratch / "out/fedkin/prod_00"
    if ended.returncode or not provisioned.is_dir():
        raise RunError(f"FLARE could not make the keys. {(ended.stdout + ended.stderr)[-1000:]}")
    return provisioned
