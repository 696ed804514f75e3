"""A config's YAML, and the overrides of the command line."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from fedkin.core.errors import InputError
from fedkin.data.file_types import read_text
from fedkin.data.loading import source_names
from fedkin.data.settings import Partition
from fedkin.hub.base import PREFIX, is_named
from fedkin.participation import profiles
from fedkin.storage.stores import is_uri
from fedkin_pipelines.config.schema import TABLES, idle, settings_of

MAX_CONFIG_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 20, 100_000
GRIDS, AUTO = ("sweep", "tune"), "auto"
SHORT = {
    "data": "source",
    "partition": "kind",
    "faulty": "kind",
    "aggregate": "rule",
    "compress": "kind",
}
COMPARISON = {
    "partition": {"kind": "dirichlet", "clients": 10, "alpha": 0.3},
    "split": {"validation": 0.15},
    "sweep": {"method": ["local", "fedavg", "playerfl", "fedref", "cosmos", "fedprism"]},
}
Raw = dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. Dates stay text, and only true and false are booleans: a column may be called `no`."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            twice = next(key for key in keys if keys.count(key) > 1)
            raise yaml.constructor.ConstructorError(
                None, None, f"the key {twice!r} is given twice", node.start_mark
            )
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern)
        for tag, pattern in found
        if not tag.endswith((":bool", ":timestamp", ":int", ":float"))
    ]
    for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern in {
    "bool": "(?i:true|false)",
    "int": "[-+]?(?:0|[1-9][0-9_]*)",
    "float": r"[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(?i:inf|nan))",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^{_pattern}$"), None)


def parse(text: str, where: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except RecursionError as error:
        raise InputError(f"{where} nests deeper than {MAX_DEPTH} levels.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{where} is not valid YAML: {' '.join(str(error).replace('<unicode string>', where).split())}"
        ) from error
    pending, seen = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        if depth > MAX_DEPTH or (seen := seen + 1) > MAX_VALUES:
            raise InputError(
                f"{where} nests deeper than {MAX_DEPTH} levels, or has more than {MAX_VALUES:,} values."
            )
        if isinstance(item, dict | list):
            pending += [
                (inner, depth + 1) for inner in (item.values() if isinstance(item, dict) else item)
            ]
    return value


def as_named(spec: Any) -> Raw:
    """A model or a method in its long form."""
    return dict(spec) if isinstance(spec, Mapping) else {"name": spec}


def put(tree: Raw, key: str, value: Any) -> Raw:
    """A copy of `tree` with a dotted key set. Sections merge; a model or a method given whole replaces the old one."""
    first, _, rest = key.partition(".")
    old = tree.get(first)
    if first in GRIDS:
        grid = (
            {rest: value}
            if rest
            else {AUTO: True}
            if (first, value) == ("tune", AUTO)
            else value or {}
        )
        if not isinstance(grid, Mapping):
            raise InputError(f"{first} must map keys to lists of values, not {value!r:.80}.")
        return tree | {first: ((old or {}) if grid else {}) | _dotted(grid)}
    if first in ("model", "method"):
        if rest and isinstance(old, list):
            return tree | {first: [as_named(item) | {rest: value} for item in old]}
        return tree | {
            first: ({} if old is None else as_named(old)) | {rest: value} if rest else value
        }
    if rest:
        return tree | {first: put(_section(first, old), rest, value)}
    if first in TABLES and isinstance(
        value, Mapping
    ):  # its keys are users' text, which may hold dots
        return tree | {first: _section(first, old) | _keyed_by_text(value)}
    if first == "source" or not isinstance(value, Mapping):
        short = first in SHORT and value is not None
        return tree | {first: _section(first, old) | _section(first, value) if short else value}
    merged = _section(first, old)
    for inner, item in value.items():
        merged = put(merged, str(inner), item)
    return tree | {first: merged}


def _keyed_by_text(table: Mapping[Any, Any]) -> Raw:
    return {
        "" if key is None else str(key): _keyed_by_text(value)
        if isinstance(value, Mapping)
        else value
        for key, value in table.items()
    }


def _section(name: str, value: Any) -> Raw:
    """`data: digits` and `partition: iid` are short for the section's main key."""
    if isinstance(value, Mapping):
        return dict(value)
    return {SHORT[name]: value} if name in SHORT and value is not None else {}


def _dotted(grid: Mapping[str, Any], prefix: str = "") -> Raw:
    flat: Raw = {}
    for key, value in grid.items():
        section = isinstance(value, Mapping) and not value.keys() & {"low", "high"}
        flat |= _dotted(value, f"{prefix}{key}.") if section else {f"{prefix}{key}": value}
    return flat


def map_paths(key: str, value: Any, change: Any, home: Path | None = None) -> Any:
    """`value`, which stands at the dotted `key`, with `change(path)` in place of every path in it.

    `hf:NAME` is a path if it looks like one, or is a folder in `home`.
    """
    key = key.partition(".")[2] if key.partition(".")[0] in GRIDS else key
    key = "" if key == "runs" else key
    if isinstance(value, Mapping) and key != "data.source":
        return {
            name: map_paths(f"{key}.{name}".lstrip("."), item, change, home)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [map_paths(key, item, change, home) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if is_uri(text):
        return text
    (file, _, name), is_source = text.rpartition(":"), key in ("data", "data.source")
    if is_named(text) and (is_source or key.startswith(("model", "method"))):
        name = text.removeprefix(PREFIX)
        is_folder = name.startswith(("/", ".", "~")) or (home and (home / name).is_dir())
        return f"{PREFIX}{change(Path(name))}" if is_folder else text
    if file.endswith(".py") and (is_source or key.startswith(("model", "method"))):
        return f"{change(Path(file))}:{name}"
    is_table = key == "time.devices" and text not in profiles.BUILT_IN
    is_path = (
        key in ("data.folder", "data.pool", "cluster.file")
        or is_table
        or (is_source and text not in source_names())
    )
    return str(change(Path(text))) if is_path else text


def _anchored(key: str, value: Any, folder: Path) -> Any:
    return map_paths(key, value, lambda path: os.path.abspath(folder / path.expanduser()), folder)


def read(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Sequence[tuple[str, Any]] = (),
) -> Raw:
    """The settings that were given, not yet checked, with every path absolute."""
    given: Any = COMPARISON if source is None and not overrides else source or {}
    folder, raw = Path.cwd(), dict[str, Any]()
    if not isinstance(given, Mapping):
        path = Path(given)
        if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(
                f"{path} is larger than the {MAX_CONFIG_BYTES:,} bytes that a config may have."
            )
        given, folder, raw = (
            parse(read_text(path)[0], path.name),
            path.absolute().parent,
            {"name": path.stem},
        )
        if not isinstance(given, dict):
            raise InputError(
                f"{path} is not a config: it must hold keys such as data, method and train."
            )
    for key, value in given.items():
        raw = put(raw, str(key), _anchored(str(key), value, folder))
    cluster = _section("cluster", raw.get("cluster"))
    if dict(overrides).get("cluster.backend", cluster.get("backend")) == "sites" and cluster.get(
        "address"
    ):
        raw = put(
            raw, "cluster.address", _anchored("cluster.file", cluster["address"], folder)
        )  # it is a folder
    fresh = {key.partition(".")[2] for key, _ in overrides if key.startswith(GRIDS)}
    kinds = [
        put({}, key, value).get("partition")
        for key, value in overrides
        if key.startswith("partition")
    ]
    for kind in (own["kind"] for own in kinds if isinstance(own, dict) and own.get("kind")):
        unused = idle(
            settings_of(Partition), {"kind": kind}
        )  # another kind replaces the file's, with its keys
        raw["partition"] = {
            k: v for k, v in _section("partition", raw.get("partition")).items() if k not in unused
        }
    for key, value in overrides:
        for grid in filter(
            raw.get, GRIDS
        ):  # a value on the command line wins over the file's list for that key
            raw[grid] = {
                name: values for name, values in raw[grid].items() if name != key or name in fresh
            }
        if (
            key == "method"
            and isinstance(value, str)
            and "name" not in as_named(raw.get("method", ""))
        ):
            key = "method.name"  # its options came first
        raw = put(raw, key, _anchored(key, value, Path.cwd()))
    return raw


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, list[tuple[str, Any]]]:
    """[CONFIG.yaml] [KEY=VALUE ...]."""
    path, overrides = None, []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if (
            equals
            and re.fullmatch(r"[\w.]+|(data\.re(name|code)|train\.class_weights)\..+", key)
            and not os.path.isfile(argument)
        ):
            overrides.append(
                (key, text if text in (",", ".") else parse(text, f"The value of {key}"))
            )
        elif path is None:
            path = argument
        else:
            raise InputError(
                f"Expected KEY=VALUE, not {argument!r}; the config is already {path!r}."
            )
    return path, overrides
