"""Models and methods, from a name, `file.py:name` or a live object."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedkin import methods, models
from fedkin.core import trees
from fedkin.core.errors import InputError
from fedkin.core.names import OUR_PACKAGES
from fedkin.hub.base import PREFIX, Base, is_named
from fedkin.models.pretrained import Options
from fedkin.runtime.pick import Pick
from fedkin.user_code import user_files
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import as_named
from fedkin_pipelines.planning import fingerprint

PICK = "pick"


@dataclass(frozen=True, eq=False)
class Component:
    name: str
    """Short and free of paths, as results show it."""
    source: Any
    """As the config gave it."""
    target: Callable[..., Any]
    options: dict[str, Any]
    code: str | None
    """A hash, unless it is part of the library."""
    unhashable: str | None = None
    """What its code reaches that has no content to hash."""
    base: Base | None = None
    """Of a pretrained model."""
    implied: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Further options, which the run settles."""

    def described(self) -> dict[str, Any]:
        return schema.plain({"name": self.source, **self.options})

    @property
    def package(self) -> str:
        """The package, or the user's file, that its code comes from."""
        target = self.target
        while isinstance(target, partial):
            target = target.func
        return str(getattr(target, "__module__", "")).partition(".")[0]

    def identity(self) -> list[Any]:
        return [self.name, hash_options(self.options | self.implied), self.code]


def hashed(value: Any, package: str | None = None) -> tuple[str, str | None]:
    """A hash by content; or, with the reason, a stand-in that holds only for this very object."""
    try:
        return fingerprint.of_value(value, package), None
    except fingerprint.Unhashable as reason:
        return fingerprint.hash_of(id(value)), str(reason)


def hash_options(options: Mapping[str, Any]) -> str:
    return fingerprint.hash_of({name: hashed(value)[0] for name, value in options.items()})


def changed(values: Mapping[str, Any], settings: Mapping[str, schema.Setting]) -> dict[str, Any]:
    """The values that are not their setting's default. A release that adds a setting thus changes no id."""

    def is_default(value: Any, default: Any) -> bool:
        return value is default or hashed(value)[0] == hashed(default)[0]

    return {
        k: x
        for k, x in values.items()
        if k not in settings or not is_default(x, settings[k].default)
    }


def _find(source: Any, registry: Any, kind: str) -> tuple[str, Any]:
    if not isinstance(source, str):
        if not callable(source):
            raise InputError(
                f'{kind} must be a name, {{name: ..., options}} or "file.py:name", not {source!r:.80}.'
            )
        return getattr(getattr(source, "func", source), "__name__", kind).strip("<>"), source
    if reference := user_files.split_reference(source):
        return reference[1], user_files.load(*reference)
    return source, Pick if (kind, source) == ("method", PICK) else registry.find(source)


def _code(source: Any, target: Any) -> tuple[str | None, str | None]:
    """A file counts whole, since its top level may do anything."""
    reference = user_files.split_reference(source) if isinstance(source, str) else None
    package = (
        "fedkin" if is_named(source) else str(getattr(target, "__module__", "")).partition(".")[0]
    )
    if isinstance(source, str) and not reference and package in OUR_PACKAGES:
        return None, None
    code, unhashable = hashed(
        target, package if isinstance(source, str) and not reference else None
    )
    return fingerprint.hash_of(reference and fingerprint.of_file(reference[0]), code), unhashable


def _method_parts(spec: Any) -> tuple[Any, dict[str, Any]]:
    options = as_named("fedavg" if spec is None else spec)
    source = options.pop("name", "fedavg")
    return (
        (type(source), trees.fields_of(source) | options)
        if trees.is_record(source)
        else (source, options)
    )


def method_class(source: Any) -> tuple[str, Any]:
    if isinstance(source, list):
        raise InputError("method takes one method. To compare several, write sweep.method=[a, b].")
    name, kind = _find(source, methods, "method")
    whole = dataclasses.is_dataclass(kind) and all(
        hasattr(kind, part) for part in ("start", "round", "evaluate")
    )
    if not whole and kind is not Pick:
        raise InputError(f"The method {name} must be a dataclass with start, round and evaluate.")
    return name, kind


def is_pick(spec: Any) -> bool:
    return _method_parts(spec)[0] == PICK


def method_options(spec: Any) -> dict[str, schema.Setting]:
    return schema.settings_of(method_class(_method_parts(spec)[0])[1])


def given_options(spec: Any) -> dict[str, Any]:
    return _method_parts(spec)[1]


def model_options(spec: Any) -> dict[str, schema.Setting]:
    first = spec[0] if isinstance(spec, list | tuple) and spec else spec
    return _model_settings(
        source := as_named(first).get("name") or "mlp", _find(source, models, "model")[1]
    )


def _model_settings(source: Any, factory: Any) -> dict[str, schema.Setting]:
    return schema.settings_of(Options) if is_named(source) else schema.settings_of(factory, skip=2)


Hashes = dict[object, Any]
"""The code that a command has met, with its hash. What it changes by running, and an edit meanwhile, do not count."""


def _known_code(
    kind: str, source: Any, target: Any, known: Hashes
) -> tuple[Any, str | None, str | None]:
    """Return the target as the command first met it, its hash, and what it reaches that cannot be hashed."""
    key = (kind, source if isinstance(source, str) else id(source))
    if key not in known:
        known[key] = (target, *_code(source, target))
    return known[key]


def method(spec: Any, known: Hashes) -> Component:
    source, options = _method_parts(spec)
    name, kind = method_class(source)
    kind, code, unhashable = _known_code("method", source, kind, known)
    settings = schema.settings_of(kind)
    # An option that names a model takes whatever `model` takes.
    settings |= {
        key: s._replace(kind=Any) for key, s in settings.items() if s.about.get("names") == "model"
    }
    return Component(
        name, source, kind, schema.check(settings, options, "method"), code, unhashable
    )


def model(spec: Any, known: Hashes) -> Component:
    options = as_named(spec)
    source = options.pop("name", "mlp")
    if isinstance(source, nn.Module):
        raise InputError(
            "model takes a factory, such as `lambda shape, classes: Net()`, not a built module."
        )
    name, factory = _find(source, models, "model")
    factory, code, unhashable = _known_code("model", source, factory, known)
    settings, base = _model_settings(source, factory), None
    values = schema.check(settings, options, "model")
    if is_named(source):
        base, values["revision"] = _base(source, values["revision"], known), None
        name = PREFIX + Path(base.name).name if base.is_folder else name
    given = changed(values, settings)
    for key, other in schema.idle(settings, values).items():
        if key in given:
            raise InputError(
                f"model.{key} has no effect, since model.{other} is {values[other]}. Remove it."
            )
    if given:
        name += (
            "("
            + ", ".join(f"{key}={json.dumps(schema.plain(value))}" for key, value in given.items())
            + ")"
        )
    given |= {"revision": base.revision} if base else {}
    return Component(name, source, partial(factory, **given), given, code, unhashable, base)


def _base(source: str, revision: str | None, known: dict[object, Any]) -> Base:
    """The hub is asked once in a command."""
    if (source, revision) not in known:
        known[source, revision] = Base.found(source, revision)
    return known[source, revision]
