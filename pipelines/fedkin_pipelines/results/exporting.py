"""`fedkin export`: which run and clients are meant, and what goes into each client's folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold, slug
from fedkin.exports import adapter, card, handover, onnx_file
from fedkin.exports.export import Export, load_export, serialise
from fedkin.hub.base import is_named
from fedkin.inspection.architecture import Factory
from fedkin.storage import formats
from fedkin.storage.stores import Place
from fedkin.tasks import TASKS
from fedkin_pipelines.planning import fingerprint
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.predictors import Predictors
from fedkin_pipelines.results.tables import read_result, read_table

ALL = "all"


def _run_folder(results: Place, run: str | None) -> Place:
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
        plain = slug(client) == client.replace(" ", "-") and not clash
        return client if plain else f"{slug(client)}-{fingerprint.hash_of(client)[:6]}"

    return list(map(name_of, clients))


def _own(run: Place, task: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    """What each client's manifest says of it alone."""
    metric, found = (
        read_result(run / "result.json", formats.RESULTS, "metric")["metric"],
        dict[str, dict[str, Any]](),
    )
    for row in read_table(run / "clients.parquet").to_pylist():
        own = found[row["client"]] = {
            "score": {"metric": metric, "value": row[metric], "test_rows": row["n_test"]}
        }
        if "epsilon" in row:
            own["epsilon"] = row["epsilon"]
        if task and TASKS[task["name"]].has_flags:
            own["unseen"] = [place for place, count in enumerate(row["label_counts"]) if not count]
        if task and row.get("threshold") is not None:
            own["task"] = task | {"threshold": row["threshold"]}
    return found


def _own_readers(about: dict[str, Any]) -> dict[str, Any]:
    """Its preprocessing, without the tokenizers of other clients' models."""
    how, slots = (
        about["preprocessing"],
        {recipe["options"].get("slot") for recipe in about["models"].values()},
    )
    if len(how.get("readers", ())) < 2:
        return how
    return how | {
        "readers": [reader if slot in slots else None for slot, reader in enumerate(how["readers"])]
    }


@contextmanager
def _draft(
    about: dict[str, Any], weights: bytes, code: dict[str, bytes], model: Factory | None
) -> Iterator[Export]:
    """So that a refusal leaves nothing behind."""
    with tempfile.TemporaryDirectory() as draft:
        handover.place(Path(draft), about, weights, code)
        yield load_export(draft, model)


def _onnx(
    about: dict[str, Any], weights: bytes, code: dict[str, bytes], model: Factory | None
) -> bytes:
    if about["preprocessing"].get("readers") or any(
        is_named(x["name"]) for x in about["models"].values()
    ):
        raise InputError(
            "There is no ONNX file for a pretrained model, nor for next-token. Export without --onnx."
        )
    for name, recipe in about["models"].items():
        if recipe["name"] is None and model is None:
            raise InputError(
                f"The model {name} cannot be exported as ONNX: it, or an option of it, was a live Python object."
                " Give its factory: Results.export(..., onnx=True, model=factory)."
            )
    if any(recipe["name"] is None for recipe in about["readouts"].values()):
        raise InputError(
            f"The method {about['method']} has a readout and was a live object. For ONNX, name it as file.py:Class."
        )
    with _draft(about, weights, code, model) as draft:
        return onnx_file.convert(draft)


def export(
    results: Place,
    run: str | None,
    client: str | None,
    to: Place,
    onnx: bool = False,
    model: Factory | None = None,
) -> dict[str, Place]:
    """One client's predictor into `to`, or every client's into a folder of its own there. Returns the folders."""
    folder = _run_folder(results, run)
    if "sites" in read_result(folder / "result.json", formats.RESULTS):
        raise InputError(
            f"{folder.name} ran on real sites. Each exports its predictor from its own results folder."
        )
    stored = Predictors(folder)
    if client is None or (client == ALL and ALL not in stored.clients):
        names = _folder_names([stored.clients[number] for number in stored])
        targets = {number: to / name for number, name in zip(stored, names)}
    else:
        found = [i for i, name in enumerate(stored.clients) if name == client]
        found = found or [i for i, name in enumerate(stored.clients) if fold(name) == fold(client)]
        if not found:
            raise unknown("client", client, stored.clients)
        if found[0] not in set(stored):
            raise InputError(
                f"The client {client!r} is faulty or not among train.eval_clients, so it has no stored predictor."
            )
        targets = {found[0]: to}
    if onnx:
        onnx_file.import_runtime()
    code = {
        (kind, name): stored.code(x)
        for kind in ("models", "readouts")
        for name, x in stored.about.get(kind, {}).items()
    }

    def files_of(number: int) -> dict[str, bytes]:
        needed = (code[kind, name] for kind, own in stored.recipes(number).items() for name in own)
        return {path: content for own in needed for path, content in own.items()}

    for number, target in targets.items():
        handover.check(target, [card.README, *[onnx_file.ONNX] * onnx, *files_of(number)])
    constants, own = stored.constants(), _own(folder, stored.about.get("task"))
    for number, target in targets.items():
        members, weights = serialise(stored[number], constants)
        about = {
            "run": folder.name,
            "client": stored.clients[number],
            **stored.about,
            "labels": stored.labels(number),
        }
        about |= (
            stored.recipes(number)
            | {"members": members, "score": None}
            | own.get(stored.clients[number], {})
        )
        about["preprocessing"], others, no_adapter = _own_readers(about), files_of(number), None
        has_code = bool(others)
        if not onnx and any(is_named(recipe["name"]) for recipe in about["models"].values()):
            with _draft(about, weights, others, model) as draft:
                others, no_adapter = others | adapter.files_of(draft), adapter.why_none(draft)
        readme = card.render(about, onnx, has_code, no_adapter)
        if onnx:
            others[onnx_file.ONNX] = _onnx(about, weights, others, model)
        handover.place(target, about, weights, others | {card.README: readme.encode()})
    return {stored.clients[number]: target for number, target in sorted(targets.items())}
