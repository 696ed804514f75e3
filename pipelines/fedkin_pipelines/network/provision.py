"""`fedkin sites init`: makes keys, and a kit for each party of a consortium."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedkin.core.errors import InputError, RunError
from fedkin.core.names import fold, tidy
from fedkin.storage import files
from fedkin_pipelines.network import kits, register
from fedkin_pipelines.network.kits import KEYS, Kit
from fedkin_pipelines.network.register import Register

if TYPE_CHECKING:
    from fedkin_pipelines.network.signing import Signer

DEFAULT_PORT = 8002
MAX_SITES = 100
SIGNING = "signing"
"""The subfolder of a consortium's folder that gets the signing key."""
RESERVED_NAMES = ("server", "admin", SIGNING, register.FILE)
BUILDERS = ("workspace.WorkspaceBuilder", "static_file.StaticFileBuilder")
"""The steps of FLARE's provisioning that write a party's settings and scripts."""
HOST_NAME = re.compile(
    r"(?:[a-z\d](?:[a-z\d-]*[a-z\d])?\.)*[a-z\d](?:[a-z\d-]*[a-z\d])?", re.ASCII | re.IGNORECASE
)
SITE_NAME = re.compile(r"[^./\\-][^/\\]{0,59}")


def init(folder: Path, server: str, sites: Sequence[str]) -> list[Kit]:
    """Write a kit for the server, the analyst and each site, and return them in that order.

    The folder also gets the consortium's register, and the signing key in a subfolder of its own.

    Args:
        folder: An empty or new folder, which gets a subfolder for each party.
        server: The server as the sites reach it: NAME or NAME:PORT.
        sites: The sites' names.

    Raises:
        InputError: If a name is not allowed, or the folder is not empty.
        RunError: If FLARE cannot write its settings.
    """
    all_kits = folders(folder, server, sites)
    kits.require_flare()
    files.require_folder(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(
            f"{folder} is not empty, and keys are never replaced. Choose another folder."
        )
    from fedkin_pipelines.network.signing import Signer  # It needs the `sites` extra.

    signer = Signer.create(folder / SIGNING)
    write_kits(all_kits, signer)
    Register(folder, all_kits[0].server, list(sites), signer.fingerprint).write()
    return all_kits


def folders(folder: Path, server: str, sites: Sequence[str]) -> list[Kit]:
    """Return the kits that `init` would write, without making keys or writing anything."""
    if not 2 <= len(sites) <= MAX_SITES:
        raise InputError(f"Give --site once for each of 2 to {MAX_SITES} sites.")
    check_names(sites)
    host, port = _parse_address(server)
    return list(Register(folder, f"{host}:{port}", list(sites)).kits().values())


def write_kits(parties: Sequence[Kit], signer: "Signer") -> dict[str, int]:
    """Write some parties' descriptions, settings and new keys, and nothing else of their folders.

    Returns:
        The serial number of each party's new certificate, by the party's name.
    """
    serial_numbers = {}
    with tempfile.TemporaryDirectory() as scratch:
        provisioned = _make_settings(Path(scratch), parties)
        for kit in parties:
            kit.folder.mkdir(parents=True, exist_ok=True)
            kit.folder.chmod(0o700)
            for path in (provisioned / kit.flare_name / KEYS).iterdir():
                files.write(kit.folder / KEYS / path.name, path.read_bytes())
            serial_numbers[kit.name] = signer.issue(kit)
            kit.write()
    return serial_numbers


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


def check_names(sites: Sequence[str]) -> None:
    """Raise `InputError` unless these can be the sites of a consortium."""
    if len(sites) > MAX_SITES:
        raise InputError(f"A consortium has at most {MAX_SITES} sites.")
    taken = set(RESERVED_NAMES)
    for name in sites:
        if not SITE_NAME.fullmatch(name) or not name.isprintable() or name != tidy(name):
            raise InputError(
                f"A site's name is also its folder's, so it cannot be {name!r}. It has up to 60"
                " characters and no slash, and begins with no dot, dash or space."
            )
        if fold(name) in taken:
            raise InputError(
                f"The name {name!r} is taken. Each site needs its own,"
                f" and none of {', '.join(RESERVED_NAMES)}."
            )
        taken.add(fold(name))


def _participant(kit: Kit) -> dict[str, Any]:
    """Describe a party to FLARE."""
    details: dict[str, dict[str, Any]] = {
        "server": {"type": "server", "fed_learn_port": _parse_address(kit.server)[1]},
        "admin": {"type": "admin", "role": kits.ANALYSTS_ROLE},
        "site": {"type": "client"},
    }
    return {"name": kit.flare_name, "org": kit.organisation, **details[kit.role]}


def _make_settings(scratch: Path, parties: Sequence[Kit]) -> Path:
    """Run FLARE's provisioning, and return the folder that has a subfolder for each party."""
    server = Kit(scratch, "server", "server", parties[0].server)  # All settings refer to it.
    others = [kit for kit in parties if kit.role != "server"]
    kits.write_json(
        scratch / "project.yml",
        api_version=3,
        name="fedkin",
        participants=[_participant(kit) for kit in (server, *others)],
        builders=[{"path": f"nvflare.lighter.impl.{name}"} for name in BUILDERS],
    )
    command = [sys.executable, "-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "out"]
    ended = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    provisioned = scratch / "out/fedkin/prod_00"
    if ended.returncode or not provisioned.is_dir():
        output = ended.stdout + ended.stderr
        raise RunError(f"FLARE could not write its settings. {output[-1000:]}")
    return provisioned
