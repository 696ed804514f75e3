"""Writes settings as the short words from which variants' and federations' names are built."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

IDLE = "without effect"
"""This replaces the value of a key that has no effect on a run. Names leave such a key out."""


def value_text(value: Any) -> str:
    """Return a setting's value as a name shows it, such as `mlp(widths=[64])` or a file's name."""
    if isinstance(value, str):
        return value.rpartition("/")[2]
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return "+".join(value_text(item) for item in value)
    if isinstance(value, dict) and "name" in value:
        name = value_text(value["name"])
        options = [
            f"{key}={value_text(option)}"
            for key, option in value.items()
            if key not in ("name", "revision")
        ]
        return f"{name}({', '.join(options)})" if options else name
    return json.dumps(value, ensure_ascii=False)


def assignments(settings: Mapping[str, Any], keys: Collection[str]) -> list[str]:
    """Return `key=value` for each of `keys` that is set and has an effect.

    A key is cut to its last part, unless another of the keys ends in the same way.
    """
    endings = {key: key.removesuffix(".name").rpartition(".")[2] for key in keys}
    counts = Counter(endings.values())
    words = []
    for key, ending in endings.items():
        if settings.get(key) not in (None, IDLE):
            name = ending if counts[ending] == 1 else key
            words.append(f"{name}={value_text(settings[key])}")
    return words


def numbered(names: Iterable[str]) -> list[str]:
    """Make names unique, by adding `#2`, `#3` and so on to those that have occurred before."""
    unique_names: dict[str, None] = {}
    repeats = Counter[str]()
    for name in names:
        candidate = name
        while candidate in unique_names:
            repeats[name] += 1
            candidate = f"{name} #{repeats[name] + 1}"
        unique_names[candidate] = None
    return list(unique_names)


def plural(noun: str, count: int) -> str:
    """Return the noun, with an `s` if there is more than one."""
    return f"{noun}s" if count > 1 else noun
