"""The final predictors of a run on disk, with all that an export needs. Neither the data nor the method is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedkin.api.predictor import Blend, Predictor
from fedkin.core.names import fold
from fedkin.data.tabular.schema import TRAVELS
from fedkin.inspection.handling import tensors_of
from fedkin.storage import files, formats, mirror, packs
from fedkin.storage.checkpoints import NAMES, is_intact, store_pack
from fedkin.storage.stores import Place
from fedkin.user_code import imports, user_files
from fedkin_pipelines.config import schema
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.tables import damaged, read_result

FOLDER, INDEX = "predictors", "index.json"


def _words(options: Any) -> list[str]:
    """The strings among a model's options, which may name modules."""
    if isinstance(options, dict | list):
        return [
            word
            for x in (options.values() if isinstance(options, dict) else options)
            for word in _words(x)
        ]
    return [options] if isinstance(options, str) else []


class PredictorWriter:
    def __init__(self, run: Place, spec: RunSpec) -> None:
        self.folder, self.spec = run / FOLDER, spec
        self.packs: dict[str, list[int]] = {}
        (self.folder / INDEX).unlink(missing_ok=True)
        for path in self.folder.glob("*"):
            if NAMES.fullmatch(path.name):
                path.unlink()

    def add(self, pack: bytes, clients: list[int]) -> None:
        self.packs[store_pack(self.folder, pack)] = clients

    def _recipe(self, part: Component, code: dict[str, str]) -> dict[str, Any]:
        """How to make a model or a method again. Its files are copied, and noted in `code`."""
        source = (
            part.source if isinstance(part.source, str) and schema.is_plain(part.options) else None
        )
        if source and (reference := user_files.split_reference(source)):
            home = Path("code") / str(part.code)[:8]
            for place, file in user_files.code_of(
                reference[0], _words(schema.plain(part.options))
            ).items():
                files.write(self.folder / home / place, content := file.read_bytes())
                code[(home / place).as_posix()] = files.digest(content)
            source = f"{(home / reference[0].name).as_posix()}:{reference[1]}"
        return {"name": source, "options": schema.plain(part.options | part.implied)}

    def close(self) -> None:
        spec, recipes, readouts, constants, code = (
            self.spec,
            dict[str, Any](),
            {},
            {},
            dict[str, str](),
        )
        for owner in spec.members or [spec]:
            setup, reads, key = (
                owner.setup,
                hasattr(owner.setup.method, "readout"),
                owner.id if spec.members else "",
            )
            if reads:
                readouts[key] = self._recipe(owner.method, code) | {
                    "sizes": setup.sizes and setup.sizes._asdict()
                }
            for name, built in setup.models.items():
                fixed = {
                    k: v.detach()
                    for k, v in tensors_of(built.module).items()
                    if k not in built.initial
                }
                if name in setup.dealt:
                    recipe = self._recipe(owner.models[name], code) | {
                        "output": built.logits.in_eval
                    }
                    recipes[name] = (
                        recipes.get(name, {})
                        | recipe
                        | ({"split": asdict(built.split)} if reads else {})
                    )
                    constants[name] = fixed
                elif reads:
                    constants[f"{key}/{name}"] = fixed
        about = {
            "method": spec.method.name,
            "label": spec.config.data.label,
            "labels": spec.setup.task.labels,
            "task": spec.setup.task.described(),
            "preprocessing": spec.federated.preprocessing.described(),
            "reading": _reading(spec),
            "models": recipes,
            "readouts": readouts,
        }
        if privacy := spec.setup.conditions.privacy:
            real = {"on_sites": True} if spec.config.cluster.backend == "sites" else {}
            about["privacy"] = {"unit": privacy.unit, "delta": privacy.delta, **real}
        index = {
            "about": about,
            "clients": spec.setup.population.names,
            "packs": self.packs,
            "code": code,
        }
        index["rare"] = spec.federated.rare
        files.write_versioned(
            self.folder / INDEX,
            formats.PREDICTORS,
            index | {"constants": store_pack(self.folder, packs.pack(all=constants))},
        )


def _reading(spec: RunSpec) -> dict[str, Any]:
    """How training's files were read, as far as it bears on the inputs."""
    reading = {key: getattr(spec.config.data, key) for key in TRAVELS}
    inputs = {fold(column["name"]) for column in spec.federated.preprocessing.columns}
    rename = {old: new for old, new in (reading["rename"] or {}).items() if fold(new) in inputs}
    recode = {
        name: changes for name, changes in (reading["recode"] or {}).items() if fold(name) in inputs
    }
    return reading | {"rename": rename, "recode": recode}


class Predictors:
    def __init__(self, run: Place) -> None:
        self.folder = run / FOLDER
        if not (self.folder / INDEX).exists():
            raise files.Unreadable(
                f"{run} has no stored predictors. Run it with train.keep_predictors=true."
            )
        self.index = read_result(
            self.folder / INDEX, formats.PREDICTORS, "about", "clients", "packs", "constants"
        )
        self.clients: list[str] = self.index["clients"]
        self.about: dict[str, Any] = self.index["about"]
        self._unpack = packs.Unpacker({}, [Predictor, Blend])
        self._pack_of = {
            client: name for name, held in self.index["packs"].items() for client in held
        }
        self._open: dict[str, dict[str, Any]] = {}

    def _check_pack(self, name: str) -> None:
        if not is_intact(self.folder / name):
            raise damaged(self.folder / name)

    def _check_code(self) -> None:
        for name, digest in self.index.get("code", {}).items():
            if (
                not (self.folder / name).is_file()
                or files.digest((self.folder / name).read_bytes()) != digest
            ):
                raise damaged(self.folder / name)

    def check(self) -> None:
        """Raises `Unreadable` unless every file is as it was written."""
        self._check_code()
        for name in (*self.index["packs"], self.index["constants"]):
            self._check_pack(name)

    def recipes(self, client: int) -> dict[str, dict[str, Any]]:
        """Those of `about`'s `models` and `readouts` that a client's predictor needs."""
        predictor = self[client]
        readouts = [member.method for member in predictor.members if member.context is not None]
        return {
            "models": {
                own.layout.model: self.about["models"][own.layout.model] for own in predictor.models
            },
            "readouts": {key: self.about["readouts"][key] for key in readouts},
        }

    def code(self, recipe: dict[str, Any]) -> dict[str, bytes]:
        """A model's or method's file and what it imports, by their paths. Earlier releases stored more than that."""
        if not (reference := user_files.split_reference(recipe["name"] or "")):
            return {}
        self._check_code()
        if not (self.folder / reference[0]).is_file():
            raise damaged(self.folder / reference[0])
        found = imports.closure(
            mirror.local(self.folder / reference[0].parent) / reference[0].name,
            words=_words(recipe["options"]),
        )
        return {
            (reference[0].parent / place).as_posix(): file.read_bytes()
            for place, file in found.items()
        }

    def _read(self, name: str) -> dict[str, Any]:
        if name not in self._open:
            self._check_pack(name)
            self._open = dict(list(self._open.items())[-7:]) | {
                name: self._unpack((self.folder / name).read_bytes())
            }
        return self._open[name]

    def labels(self, client: int) -> list[str]:
        """The classes' names, less those that stem from a few rows of other clients."""
        rare, name = self.index.get("rare", {}), self.clients[client]
        labels = enumerate(self.about["labels"])
        return [
            label if name in rare.get(label, [name]) else f"(withheld {number})"
            for number, label in labels
        ]

    def constants(self) -> dict[str, Any]:
        return self._read(self.index["constants"])["all"]

    def __getitem__(self, client: int) -> Predictor | Blend:
        return self._read(self._pack_of[client])[str(client)]

    def __iter__(self) -> Iterator[int]:
        """The clients, in the order that reads each pack once."""
        return iter(self._pack_of)
