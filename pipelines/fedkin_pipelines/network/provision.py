"""`fedkin sites init`: keys and a folder for each party."""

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

PORT, MOST_SITES = 8002, 100
BUILDERS = ("workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder")
HOST = re.compile(
    r"(?:[a-z\d](?:[a-z\d-]*[a-z\d])?\.)*[a-z\d](?:[a-z\d-]*[a-z\d])?", re.ASCII | re.IGNORECASE
)


def _address(server: str) -> tuple[str, int]:
    host, colon, port = server.partition(":")
    if (
        not HOST.fullmatch(host)
        or len(host) > 63
        or (colon and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536))
    ):
        raise InputError(
            f"--server must be NAME or NAME:PORT, with a host's name of up to 63 characters, not {server!r}."
        )
    return host, int(port or PORT)


def _check_names(sites: Sequence[str]) -> None:
    if not 2 <= len(sites) <= MOST_SITES:
        raise InputError(f"Give --site once for each of 2 to {MOST_SITES} sites.")
    taken = {"server", "admin"}
    for name in sites:
        if (
            not re.fullmatch(r"[^./\\-][^/\\]{0,59}", name)
            or not name.isprintable()
            or name != tidy(name)
        ):
            raise InputError(
                f"A site's name is also its folder's, so it cannot be {name!r}. It has up to 60 characters and no"
                " slash, and begins with no dot, dash or space."
            )
        if fold(name) in taken:
            raise InputError(
                f"The name {name!r} is taken. Each site needs its own, and not `server` or `admin`."
            )
        taken.add(fold(name))


def _known_as(name: str) -> str:
    """FLARE takes few characters, and puts names into scripts."""
    return f"site-{re.sub('[^a-z0-9]+', '', name.lower())[:20]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def folders(folder: Path, server: str, sites: Sequence[str]) -> list[Kit]:
    """What each party's folder says of it, not yet written."""
    _check_names(sites)
    address, secret = "{}:{}".format(*_address(server)), secrets.token_hex(32)
    return [
        Kit(folder / "server", "server", "server", address),
        Kit(folder / "admin", "admin", "admin", address, {name: _known_as(name) for name in sites}),
        *(Kit(folder / name, "site", name, address, secret=secret) for name in sites),
    ]


def init(folder: Path, server: str, sites: Sequence[str]) -> list[Kit]:
    """The key that signed the others is not kept, so nobody can add a party later."""
    every, (host, port) = folders(folder, server, sites), _address(server)
    kits.require_flare()
    files.require_folder(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(
            f"{folder} is not empty, and keys are never replaced. Choose another folder."
        )
    parties: list[dict[str, Any]] = [
        {"name": host, "type": "server", "org": "consortium", "fed_learn_port": port},
        {"name": ANALYST, "type": "admin", "org": "consortium", "role": "lead"},
        *(
            {"name": _known_as(name), "type": "client", "org": _known_as(name).replace("-", "_")}
            for name in sites
        ),
    ]
    builders = [{"path": f"nvflare.lighter.impl.{name}"} for name in BUILDERS]
    with tempfile.TemporaryDirectory() as scratch:
        kits.write_json(
            Path(scratch, "project.yml"),
            api_version=3,
            name="fedkin",
            participants=parties,
            builders=builders,
        )
        line = [sys.executable, "-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "made"]
        ended = subprocess.run(line, cwd=scratch, capture_output=True, text=True)
        if ended.returncode or not (made := Path(scratch, "made/fedkin/prod_00")).is_dir():
            raise RunError(
                f"FLARE could not make the keys. {(ended.stdout + ended.stderr)[-1000:]}"
            )
        for kit, party in zip(every, parties):
            kit.folder.mkdir(0o700, parents=True)
            shutil.copytree(made / party["name"] / KEYS, kit.folder / KEYS)
            kit.write()
    return every
