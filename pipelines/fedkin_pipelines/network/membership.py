"""`fedkin sites add`, `remove` and `renew`, which change a consortium without new kits for all.

Each writes only the files that change, into the parties' subfolders of the consortium's folder.
A party whose folder has been handed over copies those files over its own.
"""

from collections.abc import Sequence
from pathlib import Path

from fedkin.core.errors import InputError
from fedkin.storage import files
from fedkin_pipelines.network import kits, provision, refusals, register
from fedkin_pipelines.network.kits import Kit
from fedkin_pipelines.network.register import Register
from fedkin_pipelines.network.signing import Signer


def add(folder: Path, site: str, signing: Path | None = None) -> list[Kit]:
    """Write a kit for a new site, and return the kits that changed, with the site's first.

    Args:
        folder: The consortium's folder.
        site: The site's name. If a site of that name was removed, its keys stay refused.
        signing: The folder of the signing key, if that is not in the consortium's folder.

    Raises:
        InputError: If the name is not allowed, or the signing key is not there.
    """
    consortium = Register.read(folder)
    signer = _signer(consortium, signing)
    consortium.sites.append(site)
    provision.check_names(consortium.sites)
    parties = consortium.kits()
    kit = parties[site]
    _require_own_folder(kit)
    serial_numbers = provision.write_kits([kit], signer)
    changed = [kit, _write_list_of_sites(consortium)]
    if kit.flare_name in consortium.refused:
        consortium.refused[kit.flare_name] = serial_numbers[site]
        changed.append(_write_refusals(consortium))
    consortium.write()
    return changed


def remove(folder: Path, site: str) -> list[Kit]:
    """Have the server refuse a site, and return the kits that changed. It needs no signing key.

    Raises:
        InputError: If the consortium has no such site.
    """
    consortium = Register.read(folder)
    _require_known([site], consortium.sites)
    consortium.sites.remove(site)
    consortium.refused[kits.flare_name(site)] = None
    changed = [_write_refusals(consortium), _write_list_of_sites(consortium)]
    consortium.write()
    return changed


def renew(
    folder: Path, names: Sequence[str] | None, signing: Path | None = None, refuse_old: bool = False
) -> list[Kit]:
    """Write new keys and certificates for some parties, and return the kits that changed.

    Args:
        folder: The consortium's folder.
        names: Sites' names, `server` or `admin`. None stands for every party.
        signing: The folder of the signing key, if that is not in the consortium's folder.
        refuse_old: Whether the server is to refuse these parties' earlier certificates.

    Raises:
        InputError: If there is no such party, or the signing key is not there.
    """
    consortium = Register.read(folder)
    signer = _signer(consortium, signing)
    parties = consortium.kits()
    _require_known(names or (), list(parties))
    renewed = {name: parties[name] for name in names or parties}
    if refuse_old and "server" in renewed:
        raise InputError(
            "Sites cannot be made to refuse the server's earlier certificate."
            " If its key was stolen, run `fedkin sites init` again."
        )
    for kit in renewed.values():
        _require_own_folder(kit)
    serial_numbers = provision.write_kits(list(renewed.values()), signer)
    if refuse_old:
        for name, kit in renewed.items():
            consortium.refused[kit.flare_name] = serial_numbers[name]
        consortium.write()
    if refuse_old or "server" in renewed:
        renewed["server"] = _write_refusals(consortium)
    return list(renewed.values())


def _signer(consortium: Register, signing: Path | None) -> Signer:
    if consortium.root is None:
        raise InputError(
            f"{consortium.folder} has no {register.FILE} that names a signing key. Earlier releases"
            " of `fedkin sites init` did not keep that key, and without it no party can be added"
            " or renewed. Run `fedkin sites init` again."
        )
    folder = signing or consortium.folder / provision.SIGNING
    signer = Signer.read(folder)
    if signer.fingerprint != consortium.root:
        raise InputError(f"{folder} holds the signing key of another consortium.")
    return signer


def _require_known(names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{name!r} is not one of {', '.join(map(repr, known))}.")


def _require_own_folder(kit: Kit) -> None:
    """Refuse to write keys over those of another party."""
    files.require_folder(kit.folder)
    if not (kit.folder / kits.KIT).exists():
        return
    present = kits.read(kit.folder, kit.role)
    if (present.name, present.server) != (kit.name, kit.server):
        raise InputError(f"{kit.folder} is the folder of another party. Move it first.")


def _write_list_of_sites(consortium: Register) -> Kit:
    analyst = consortium.kits()["admin"]
    analyst.write()
    return analyst


def _write_refusals(consortium: Register) -> Kit:
    server = consortium.kits()["server"]
    refusals.write(server.folder, consortium.refused)
    return server
