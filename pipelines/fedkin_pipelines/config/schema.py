"""Checks users' settings against a dataclass or a function's signature, and describes them."""

import dataclasses
import functools
import inspect
import math
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import pydantic

from fedkin.core.errors import InputError, unknown

BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    type(None): "null",
}
REQUIRED = inspect.Parameter.empty
TABLES = ("rename", "recode", "class_weights")
"""Settings whose value is a mapping of the user's own, not a section."""


class Setting(NamedTuple):
    kind: Any
    default: Any
    about: Mapping[str, Any]


_hints = functools.lru_cache(256)(typing.get_type_hints)


def settings_of(target: Callable[..., Any], skip: int = 0) -> dict[str, Setting]:
    """A dataclass's fields, or a function's parameters after the first `skip`."""
    try:
        hints = _hints(target.__init__ if skip and isinstance(target, type) else target)  # type: ignore[misc]
    except (NameError, TypeError):
        hints = {}
    if dataclasses.is_dataclass(target) and not skip:
        return {
            f.name: Setting(hints.get(f.name, Any), _default(f), f.metadata)
            for f in dataclasses.fields(target)
            if f.init
        }
    parameters = list(inspect.signature(target).parameters.values())[skip:]
    named = (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return {p.name: Setting(hints.get(p.name, Any), p.default, {}) for p in named}


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def idle(settings: Mapping[str, Setting], values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that have no effect beside these values, each with the one that decides so."""
    found = {}
    for name, setting in settings.items():
        unmet = [
            [key for key in case if values[key] not in case[key]]
            for case in setting.about.get("when", ())
        ]
        if unmet and all(unmet):
            found[name] = unmet[0][0]
    return found


def is_whole(setting: Setting) -> bool:
    kinds = _alternatives(setting.kind)
    return (
        type(setting.default) is int if setting.kind is Any else int in kinds and float not in kinds
    )


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return (
        typing.get_args(kind)
        if typing.get_origin(kind) in (typing.Union, types.UnionType)
        else (kind,)
    )


def section_of(kind: Any) -> Any:
    return next(filter(dataclasses.is_dataclass, _alternatives(kind)), None)


def settings_in(target: Callable[..., Any], section: str) -> dict[str, Setting]:
    return settings_of(section_of(settings_of(target)[section].kind))


def in_words(kind: Any) -> str:
    def word(one: Any) -> str:
        if typing.get_origin(one) is Literal:
            return " or ".join(map(str, typing.get_args(one)))
        if typing.get_origin(one) in (tuple, list):
            items = typing.get_args(one)
            count = f"{len(items)} values" if len(items) > 1 and items[1] is not ... else "values"
            return f"a list of {count}, each {in_words(items[0])}"
        if typing.get_origin(one) is dict:
            return "a mapping" + " of mappings" * (
                typing.get_origin(typing.get_args(one)[1]) is dict
            )
        return WORDS.get(one, getattr(one, "__name__", str(one)))

    return " or ".join(map(word, _alternatives(kind)))


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(
        kind, config={"coerce_numbers_to_str": True, "arbitrary_types_allowed": True}
    )


def _checked(value: Any, setting: Setting, key: str) -> Any:
    kinds = _alternatives(setting.kind)
    if setting.kind is Any or (value is None and type(None) in kinds):
        return value
    if section := section_of(setting.kind):
        return build(section, value, key)
    listed = any(typing.get_origin(kind) is tuple for kind in kinds)
    wordy = any(kind is str or typing.get_origin(kind) is Literal for kind in kinds)
    if (
        listed
        and not wordy
        and (isinstance(value, str) or (len(kinds) == 1 and not isinstance(value, list | tuple)))
    ):
        value = [] if value is None else [value]  # one item needs no brackets
    try:
        if isinstance(value, bool) and bool not in kinds:
            raise ValueError
        checked = _adapter(setting.kind).validate_python(value)
    except ValueError as error:
        raise InputError(f"{key} must be {in_words(setting.kind)}, not {value!r:.80}.") from error
    for number in (
        checked.values()
        if isinstance(checked, dict)
        else checked
        if isinstance(checked, tuple)
        else [checked]
    ):
        if isinstance(number, int | float):
            bounds = [
                (*BOUNDS[name], setting.about[name])
                for name in BOUNDS
                if setting.about.get(name) is not None
            ]
            if isinstance(number, float) and (
                math.isnan(number) or (bounds and math.isinf(number))
            ):
                raise InputError(f"{key} must be a finite number, not {number}.")
            for holds, words, bound in bounds:
                if not holds(number, bound):
                    raise InputError(f"{key} must be {words} {bound:,}, not {number}.")
    return checked


def check(settings: Mapping[str, Setting], given: Any, where: str) -> dict[str, Any]:
    """Every setting's value: the one given, checked, or else its default."""
    given, prefix = {} if given is None else given, f"{where}." if where else ""
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must hold keys ({', '.join(settings)}), not {given!r:.80}.")
    for key in given:
        if key not in settings:
            raise unknown("key", f"{prefix}{key}", (prefix + name for name in settings))
    values = {}
    for name, setting in settings.items():
        if name not in given and setting.default is REQUIRED:
            raise InputError(f"{prefix}{name} has no default; set it.")
        if name in given:
            values[name] = _checked(given[name], setting, prefix + name)
        else:  # 0 and 0.0 must give one run id
            whole = type(setting.default) is int and float in _alternatives(setting.kind)
            values[name] = float(setting.default) if whole else setting.default
    return values


def build(kind: Callable[..., Any], given: Any, where: str) -> Any:
    values = check(settings_of(kind), given, where)
    try:
        return kind(**values)
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from error


def plain(value: Any) -> Any:
    """As YAML and JSON can hold it. A live object becomes a short description."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def is_plain(value: Any) -> bool:
    """Whether `plain` loses nothing of it."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return all(map(is_plain, value)) if isinstance(value, list | tuple) else plain(value) is value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and key not in TABLES:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
