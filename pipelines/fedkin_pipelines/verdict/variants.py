"""Which runs meet the same federation, which are one variant's, and the names of both. No two share a name."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fedkin.core.conditions import SECTIONS
from fedkin.core.roles import Role
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.results.folder import Summary

FEDERATION = ("data.", "partition.", "split.", "metric.", "train.eval_clients.", "faulty.")
IGNORED = (
    "name.",
    "label.",
    "seed.",
    "split.fold.",
    "cluster.",
    "tracking.",
    "method.name.",
    "model.revision.",
)
TUNED, IDLE = "tuned", "without effect"
Settings = dict[str, Any]
UNSAID: Settings = dict.fromkeys((*SECTIONS, "train.eval_clients", "data.pool")) | {
    f"{name}.{key}": setting.default
    for name in SECTIONS
    for key, setting in list(schema.settings_in(Config, name).items())[1:]
    if key != "fraction"
}
"""Values that go without saying, so that a condition adds only its kind and what was set to a name."""


def keys_of(run: Summary) -> Settings:
    """Its config by dotted keys. A model has a name, also where it is a list."""
    flat = schema.flatten(run["config"])
    return (
        flat | {"model.name": text(flat.pop("model"))}
        if isinstance(flat.get("model"), list)
        else flat
    )


def settings(run: Summary, federation: bool, without: Collection[str] = ()) -> Settings:
    """What the user fixed. Seeds of one variant may choose differently, so a tuned value is only said to be tuned."""
    tuned = [*(run.get("grid") or schema.flatten(run["tuned"]))]
    skipped = (*IGNORED, *(f"{key}." for key in (*tuned, *without)))
    flat = {
        k: v for k, v in schema.flatten(run["config"]).items() if not f"{k}.".startswith(skipped)
    }
    flat = {
        k: v
        for k, v in flat.items()
        if v != UNSAID.get(k, UNSAID) or (v is not None and k in run.get("swept", ()))
    }
    flat |= {key: IDLE for key in run.get("idle", ()) if key in flat}
    flat |= {key: TUNED for key in tuned if key not in without}
    return {k: v for k, v in flat.items() if f"{k}.".startswith(FEDERATION) == federation}


def text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return "+".join(map(text, value))
    if isinstance(value, dict) and "name" in value:
        options = [
            f"{key}={text(item)}" for key, item in value.items() if key not in ("name", "revision")
        ]
        return text(value["name"]) + f"({', '.join(options)})" * bool(options)
    return (
        value.rpartition("/")[2]
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False)
    )


def varying(every: Collection[Settings]) -> list[str]:
    """The keys in which those differ on whom they have an effect."""
    keys = dict.fromkeys(key for own in every for key in own)
    return [
        key
        for key in keys
        if len({json.dumps(own.get(key)) for own in every} - {json.dumps(IDLE)}) > 1
    ]


def in_words(own: Mapping[str, Any], keys: Collection[str]) -> list[str]:
    """`key=value`, with as little of each key as tells it from the others."""
    ends = {key: key.removesuffix(".name").rpartition(".")[2] for key in keys}
    count = Counter(ends.values())
    shown = {
        key: end if count[end] == 1 else key
        for key, end in ends.items()
        if own.get(key) not in (None, IDLE)
    }
    return [f"{name}={text(own[key])}" for key, name in shown.items()]


def numbered(names: Iterable[str]) -> list[str]:
    """A name that was there before gets a number."""
    found, times = dict[str, None](), Counter[str]()
    for name in names:
        new = name
        while new in found:
            times[name] += 1
            new = f"{name} #{times[name] + 1}"
        found[new] = None
    return list(found)


@dataclass(eq=False)
class Variant:
    """One method with one set of settings, over its seeds and folds in one federation."""

    runs: list[Summary]
    settings: Settings
    name: str = ""
    said: Collection[str] = ()
    """The keys that its name shows."""

    @property
    def role(self) -> Role:
        return self.runs[0]["role"]

    @property
    def stem(self) -> str:
        return self.runs[0]["config"].get("label") or self.runs[0]["method"]


@dataclass(eq=False)
class FederationRuns:
    """One federation, or the runs in it that share a value of some keys."""

    runs: list[Summary]
    settings: Settings
    variants: list[Variant]
    title: str = ""
    words: Collection[str] = ()
    """The parts of its title."""


def _variants(runs: list[Summary], without: Collection[str]) -> list[Variant]:
    found, times = dict[tuple[str, int], Variant](), Counter[tuple[str, str]]()
    for run in runs:
        own = {"method": run["method"]} | settings(run, False, without)
        own["code"] = None if "model" in run["tuned"] else run.get("code")
        key = json.dumps([own, run["config"].get("label"), run.get("grid") or {}], sort_keys=True)
        times[key, run["partition_digest"]] += 1  # two runs on one split are never one variant's
        found.setdefault((key, times[key, run["partition_digest"]]), Variant([], own)).runs.append(
            run
        )
    return list(found.values())


def _name(every: list[FederationRuns]) -> None:
    """By the keys that set variants of one stem apart in any federation, so that a name holds across them."""
    keys, codes = defaultdict[str, dict[str, None]](dict), set()
    for setting in every:
        rivals = defaultdict[str, list[Settings]](list)
        for variant in setting.variants:
            rivals[variant.stem].append(variant.settings)
        for stem, own in rivals.items():
            keys[stem] |= dict.fromkeys(key for key in varying(own) if key != "code")
            if len({json.dumps(x | {"code": None}, sort_keys=True) for x in own}) < len(own):
                codes.add(stem)  # two live objects may have one name
    for setting in every:
        names = [
            [x.stem, *in_words(x.settings, [*keys[x.stem], *["code"] * (x.stem in codes)])]
            for x in setting.variants
        ]
        for variant, name in zip(setting.variants, numbered(map(" ".join, names))):
            variant.name, variant.said = name, keys[variant.stem]


def _words(setting: FederationRuns, differing: list[str], by: Collection[str]) -> list[str]:
    own, shown = setting.settings, ["data.source", "partition.kind", "partition.clients"]
    kind = own["partition.kind"]
    if kind in ("dirichlet", "quantity") and "partition.alpha" not in by:
        kind, shown = f"{kind} {own['partition.alpha']:g}", [*shown, "partition.alpha"]
    clients = next(
        (
            f"{run['clients']:,} client{'s' * (run['clients'] > 1)}"
            for run in setting.runs
            if run["clients"]
        ),
        None,
    )
    if clients and (scored := own.get("train.eval_clients")) and "train.eval_clients" not in by:
        clients, shown = f"{clients} (up to {scored:,} scored)", [*shown, "train.eval_clients"]
    more = in_words(own, [key for key in dict.fromkeys([*by, *differing]) if key not in shown])
    return list(filter(None, [text(own["data.source"]), kind, clients, *more]))


def grouped(runs: Iterable[Summary], by: Collection[str] = ()) -> list[FederationRuns]:
    """A setting for each federation and each value of the keys `by`. A run without such a key is in all of them."""
    groups, own_keys = (
        defaultdict[str, list[Summary]](list),
        [k for k in by if not f"{k}.".startswith(FEDERATION)],
    )
    for run in runs:
        fixed = settings(run, True, ["data.source"])
        groups[json.dumps([run["data_digest"], run["code_version"], fixed], sort_keys=True)].append(
            run
        )
    found = []
    for group in groups.values():
        parts = [
            (
                group,
                settings(group[0], True)
                | {"numerics": group[0]["code_version"].rpartition("-")[2]},
            )
        ]
        for key in own_keys:
            parts = [
                (part, own | value) for whole, own in parts for part, value in _parted(whole, key)
            ]
        found += [FederationRuns(part, own, _variants(part, own_keys)) for part, own in parts]
    _name(found)
    differing = varying([setting.settings for setting in found])
    for setting in found:
        setting.words = _words(setting, differing, by)
    for setting, title in zip(found, numbered(", ".join(setting.words) for setting in found)):
        setting.title = title
    return found


def value_of(run: Summary, key: str) -> Any:
    """None where it has no such key, or where that is tuned or has no effect. A condition that is off is a value."""
    if (section := key.partition(".")[0]) in SECTIONS and not run["config"].get(section):
        return "none"
    own = settings(run, f"{key}.".startswith(FEDERATION))
    if inner := {
        name.removeprefix(f"{key}."): value
        for name, value in own.items()
        if name.startswith(f"{key}.")
    }:
        return inner
    return None if own.get(key) in (TUNED, IDLE) else own.get(key)


def _parted(runs: list[Summary], key: str) -> list[tuple[list[Summary], Settings]]:
    values = [json.dumps(value_of(run, key)) for run in runs]
    found = [value for value in dict.fromkeys(values) if value != "null"] or ["null"]
    return [
        ([x for x, own in zip(runs, values) if own in (value, "null")], {key: json.loads(value)})
        for value in found
    ]


def telling(runs: list[Summary]) -> list[str]:
    """The keys that were swept or tuned; and those that differ, as they may between folders."""
    named = [key for run in runs for key in (*run.get("swept", ()), *schema.flatten(run["tuned"]))]
    values = defaultdict[str, set[str]](set)
    for key, value in (item for run in runs for item in keys_of(run).items()):
        values[key].add(json.dumps(value))
    found = [*named, *(key for key, own in values.items() if len(own) > 1)]
    keys = dict.fromkeys("model.name" if key == "model" else key for key in found)
    said = ("method", "method.name", "seed", "metric")  # by a run's own figures
    return [
        key
        for key in keys
        if key not in said and (key in named or not f"{key}.".startswith(IGNORED))
    ]


def columns(runs: list[Summary]) -> dict[str, Settings]:
    """By each run's id: its variant, its federation, and its value of each key that tells runs apart."""
    keys, found = telling(runs), {}
    for setting in grouped(runs):
        for variant in setting.variants:
            place = {"variant": variant.name, "federation": setting.title}
            for run in variant.runs:
                flat = keys_of(run) | dict.fromkeys(run.get("idle", ()))
                found[run["id"]] = place | {key: flat.get(key) for key in keys}
    return found
