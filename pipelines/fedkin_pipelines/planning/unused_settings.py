"""Keys that have no effect on a run. One that has none wherever it stands is an error."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedkin.core import trees
from fedkin.core.conditions import SECTIONS
from fedkin.core.errors import InputError
from fedkin.data.dataset import Dataset
from fedkin.data.sources import SOURCES
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.sections import Config

OF_TABLES = (
    "client",
    "drop",
    "categorical",
    "text",
    "decimal",
    "sheet",
    "dates",
    "rename",
    "recode",
)
WHO_TAKES_PART = {
    "train": ("per_round", "dropout"),
    "time": ("mode", "deadline", "invite", "select", "quorum", "online", "spell", "buffer", "rate"),
    "privacy": ("turns",),
}


class UnusedSetting(NamedTuple):
    reason: str
    given: bool
    """Whether it had another value than its default."""


def settled(
    settings: Mapping[str, schema.Setting], values: Mapping[str, Any], section: str, **reasons: str
) -> tuple[dict[str, Any], dict[str, UnusedSetting]]:
    """The values with the idle ones at their defaults, so that runs which differ only in those are one; and those."""
    for name, other in schema.idle(settings, values).items():
        reasons[name] = (
            f"{section}.{other} is {'null' if values[other] is None else str(values[other]).lower()}"
        )
    idle = {
        f"{section}.{name}": UnusedSetting(why, values[name] != settings[name].default)
        for name, why in reasons.items()
    }
    return {
        **values,
        **{name: settings[name].default for name in reasons if idle[f"{section}.{name}"].given},
    }, idle


def for_data(config: Config, dataset: Dataset) -> tuple[Config, dict[str, UnusedSetting]]:
    source, data = config.data.source, dict[str, str]()
    if not isinstance(dataset.inputs, list) and not dataset.from_table:
        data |= dict.fromkeys(OF_TABLES, "data.source is not a table")
    if dataset.kind != "image":
        data["size"] = "data.source has no images"
    if not (isinstance(source, str) and source in SOURCES):
        data |= dict.fromkeys(("folder", "mirror"), "data.source is not built in")
    else:
        data["label"] = "data.source is built in"
    split = {} if config.split.newcomers else {"newcomer_rounds": "there are no split.newcomers"}
    idle: dict[str, UnusedSetting] = {}
    time = {"spell": "time.online is 1"} if config.time and config.time.online == 1 else {}
    sections = {name: dict[str, str]() for name in ("partition", "train", *SECTIONS)}
    for name, reasons in (sections | {"data": data, "split": split, "time": time}).items():
        if (section := getattr(config, name)) is None:
            continue
        values, found = settled(
            schema.settings_of(type(section)), trees.fields_of(section), name, **reasons
        )
        config, idle = replace(config, **{name: replace(section, **values)}), idle | found
    return config, idle


def for_working_alone(config: Config) -> tuple[Config, dict[str, UnusedSetting]]:
    """Return the config without the keys that keep clients out of rounds, since nothing keeps one from training alone.

    They are no error, so that one config serves `local` and the methods beside it.
    """
    idle: dict[str, UnusedSetting] = {}
    for name, keys in WHO_TAKES_PART.items():
        if (section := getattr(config, name)) is None:
            continue
        settings = schema.settings_of(type(section))
        config = replace(
            config, **{name: replace(section, **{key: settings[key].default for key in keys})}
        )
        idle |= {
            f"{name}.{key}": UnusedSetting("the method works alone", given=False) for key in keys
        }
    return config, idle


def require(runs: Sequence[Mapping[str, UnusedSetting]], keys: Iterable[str] | None = None) -> None:
    """That each of `keys`, or each key that is set, has an effect on one of these runs."""
    for key in runs[0] if keys is None else keys:
        if all(key in idle for idle in runs) and any(idle[key].given for idle in runs):
            raise InputError(f"{key} has no effect, since {runs[0][key].reason}. Remove it.")
