"""`fedkin export` and `fedkin predict`."""

import shutil
from pathlib import Path

from fedkin.core.errors import InputError, unknown
from fedkin.data.tabular.cells import fold
from fedkin.exports.export import MANIFEST, write_export
from fedkin_pipelines.planning import components, fingerprint
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.predictors import Predictors

ALL = "all"


def _run_folder(results: Path, run: str | None) -> Path:
    """A run of the last command, or by its whole id any run in the folder."""
    if run and run == Path(run).name and (results / "runs" / run / "result.json").is_file():
        return results / "runs" / run
    found = ResultsFolder(results).find(run)
    if found["status"] != "finished":
        raise InputError(f"The run {found['id']} failed, so it has nothing to export.")
    return results / "runs" / found["id"]


def _folder_names(clients: list[str]) -> list[str]:
    """A client's own name where that is safe on any file system, and else a likeness of it with a hash."""
    taken = [name.casefold() for name in clients]
    clash = len(set(taken)) < len(taken)

    def name_of(client: str) -> str:
        plain = components.slug(client) == client.replace(" ", "-") and not clash
        return client if plain else f"{components.slug(client)}-{fingerprint.hash_of(client)[:6]}"

    return list(map(name_of, clients))


def export(results: Path, run: str | None, client: str | None, to: Path) -> dict[str, Path]:
    """One client's predictor into `to`, or every client's into a folder of its own there. Returns the folders."""
    folder = _run_folder(results, run)
    stored = Predictors(folder)
    if client is None or (client == ALL and ALL not in stored.clients):
        names = _folder_names(stored.clients)
        targets = {number: to / names[number] for number in stored}
    else:
        found = [i for i, name in enumerate(stored.clients) if name == client]
        found = found or [i for i, name in enumerate(stored.clients) if fold(name) == fold(client)]
        if not found:
            raise unknown("client", client, stored.clients)
        targets = {found[0]: to}
    for target in targets.values():
        if target.exists() and not (target.is_dir() and ((target / MANIFEST).exists() or not any(target.iterdir()))):
            raise InputError(f"{target} holds something that is not an export. Choose another --to.")
    constants = stored.constants()
    for number, target in targets.items():
        about = {"run": folder.name, "client": stored.clients[number], **stored.about}
        if (stored.folder / "code").exists():
            shutil.copytree(stored.folder / "code", target / "code", dirs_exist_ok=True)
        write_export(target, stored[number], about, constants)
    return {stored.clients[number]: target for number, target in sorted(targets.items())}
