"""Models and methods, from a name, `file.py:name` or a live object."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedkin import methods, models, trees, usercode
from fedkin.errors import InputError
from fedkin.pick import Pick
from fedkin_pipelines import fingerprint, schema
from fedkin_pipelines.config import as_named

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

    def described(self) -> dict[str, Any]:
        return schema.plain({"name": self.source, **self.options})

    def identity(self) -> list[Any]:
        return [self.name, schema.plain(self.options), self.code]


def _find(source: Any, registry: Any, kind: str) -> tuple[str, Any, str | None]:
    if not isinstance(source, str):
        if not callable(source):
            raise InputError(f'{kind} must be a name, {{name: ..., options}} or "file.py:name", not {source!r:.80}.')
        name = getattr(getattr(source, "func", source), "__name__", kind).strip("<>")
        return name, source, fingerprint.of_code(source)
    if reference := usercode.split_reference(source):
        target = usercode.load(*reference)
        return reference[1], target, fingerprint.hash_of(reference[0].read_bytes().hex(), fingerprint.of_code(target))
    if (kind, source) == ("method", PICK):
        return source, Pick, None
    target = registry.find(source)
    if target.__module__.startswith("fedkin."):
        return source, target, None
    file = Path(str(sys.modules[target.__module__].__file__))
    return source, target, fingerprint.hash_of(file.read_bytes().hex(), fingerprint.of_code(target))


def _method_parts(spec: Any) -> tuple[Any, dict[str, Any]]:
    options = as_named("fedavg" if spec is None else spec)
    source = options.pop("name", "fedavg")
    return (type(source), trees.fields_of(source) | options) if trees.is_record(source) else (source, options)


def method_class(source: Any) -> tuple[str, Any, str | None]:
    if isinstance(source, list):
        raise InputError("method takes one method. To compare several, write sweep.method=[a, b].")
    name, kind, code = _find(source, methods, "method")
    whole = dataclasses.is_dataclass(kind) and all(hasattr(kind, part) for part in ("start", "round", "evaluate"))
    if not whole and kind is not Pick:
        raise InputError(f"The method {name} must be a dataclass with start, round and evaluate.")
    return name, kind, code


def is_pick(spec: Any) -> bool:
    return _method_parts(spec)[0] == PICK


def method_options(spec: Any) -> list[str]:
    return list(schema.settings_of(method_class(_method_parts(spec)[0])[1]))


def method(spec: Any) -> Component:
    source, options = _method_parts(spec)
    name, kind, code = method_class(source)
    settings = schema.settings_of(kind)
    # An option that names a model takes whatever `model` takes.
    settings |= {key: s._replace(kind=Any) for key, s in settings.items() if s.about.get("names") == "model"}
    return Component(name, source, kind, schema.check(settings, options, "method"), code)


def model(spec: Any) -> Component:
    options = as_named(spec)
    source = options.pop("name", "mlp")
    if isinstance(source, nn.Module):
        raise InputError("model takes a factory, such as `lambda shape, classes: Net()`, not a built module.")
    name, factory, code = _find(source, models, "model")
    settings = schema.settings_of(factory, skip=2)
    values = schema.check(settings, options, "model")
    if changed := {key: value for key, value in values.items() if key in options and value != settings[key].default}:
        name += "(" + ", ".join(f"{key}={json.dumps(schema.plain(value))}" for key, value in changed.items()) + ")"
    return Component(name, source, partial(factory, **changed), changed, code)


def slug(text: str) -> str:
    """Safe as one part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:60] or "run"
