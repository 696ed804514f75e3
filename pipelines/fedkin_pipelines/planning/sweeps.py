"""From a config with `sweep` to its points, each with the grid that is tuned there."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedkin.core.errors import InputError, unknown
from fedkin.data.settings import Split
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import AUTO, Raw, as_named, put
from fedkin_pipelines.planning import components, grids
from fedkin_pipelines.planning.grids import Grid

MAX_RUNS = 10_000
ONE_FOR_ALL = (
    "name",
    "tracking",
    "cluster.address",
    "cluster.backend",
    "cluster.deadline",
    "cluster.quorum",
    "sweep",
    "retune",
    "baselines",
)
NOT_CROSSED = (*ONE_FOR_ALL, "tune", "search", "label")
NOT_TUNED = (
    *NOT_CROSSED,
    "seed",
    "metric",
    "data",
    "partition",
    "split",
    "cluster",
    "runs",
    "method.name",
    "train.eval_clients",
    "faulty",
    "time.devices",
    *(f"privacy.{x}" for x in ("unit", "epsilon", "noise", "delta")),
)
OPTIONS = {"method": components.method_options, "model": components.model_options}


@dataclass(frozen=True)
class SweepPoint:
    config: Raw
    swept: Raw = field(default_factory=dict)
    """The values that made it, by their dotted keys."""
    item: Raw | None = None
    """Its item of `runs`."""
    grid: Grid = field(default_factory=Grid)

    def with_values(self, values: Raw) -> Raw:
        config = self.config
        for key in _wholes_first(values):
            config = put(config, key, values[key])
        return config


def _wholes_first(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: "." in key)


def _refuse(keys: Iterable[str], refused: tuple[str, ...], where: str) -> None:
    for key in keys:
        if any(f"{key}.".startswith(f"{prefix}.") for prefix in refused) or (where, key) == (
            "tune",
            "method",
        ):
            raise InputError(f"{key} cannot be in `{where}`.")


def _options(raw: Raw) -> Mapping[str, Any]:
    return components.method_options(raw.get("method"))


def _applies(key: str, raw: Raw) -> bool:
    """A method's option applies only to the methods that have it."""
    return not key.startswith("method.") or key == "method.name" or key[7:] in _options(raw)


def _inherited(kind: str, value: Any, base: Raw) -> Raw:
    """The options that the config itself gives to this method or model, or to any."""
    given, own = base.get(kind), as_named(value)
    if not isinstance(given, Mapping) or given.get("name") not in (None, own.get("name")):
        return {}
    return {name: option for name, option in given.items() if name in OPTIONS[kind](own)}


def _set(point: SweepPoint, key: str, value: Any, shared: Raw) -> SweepPoint:
    config = put(point.config, key, value)
    if (
        key in OPTIONS
        and not isinstance(value, list)
        and (inherited := _inherited(key, value, shared))
    ):
        config[key] = inherited | as_named(value)
    own = {} if key.startswith(("tune", "search", "label")) else schema.flatten({key: value})
    return replace(point, config=config, swept=point.swept | own)


def _with_item(point: SweepPoint, item: Any, sweep: Mapping[str, Any], shared: Raw) -> SweepPoint:
    if not isinstance(item, Mapping):
        raise InputError(f"Each item of `runs` must hold keys, not {item!r:.80}.")
    item = {str(key): value for key, value in item.items()}
    _refuse(schema.flatten(item), ONE_FOR_ALL, "sweep.runs")
    if both := {*item, *schema.flatten(item)} & sweep.keys():
        raise InputError(f"{min(both)} is in both `sweep` and an item of its `runs`.")
    for key in _wholes_first(item):
        point = _set(point, key, item[key], shared)
    if components.is_pick(point.config.get("method")):
        _refuse(item, ("tune", "search", "model", "train"), "pick's item of sweep.runs")
    for key in put({}, "tune", item.get("tune"))["tune"].keys() | {
        key[5:] for key in item if key.startswith("tune.")
    }:
        if not _applies(key, point.config):
            raise unknown("key", key, (f"method.{option}" for option in _options(point.config)))
    return replace(point, item=item)


def _crossed(base: Raw, sweep: Mapping[str, list[Any]]) -> Iterable[SweepPoint]:
    for values in itertools.product(*sweep.values()):
        point = SweepPoint(base)
        for key, value in zip(sweep, values):
            if key == "runs":
                point = _with_item(point, value, sweep, base)
            elif _applies(key, point.config):
                point = _set(point, key, value, base)
        split = schema.build(Split, point.config.get("split"), "split")
        folds = range(split.folds) if split.folds and split.fold is None else ()
        yield from [_set(point, "split.fold", fold, base) for fold in folds] or [point]


def _with_grid(point: SweepPoint) -> SweepPoint:
    config = {key: value for key, value in point.config.items() if key != "tune"}
    given = point.config.get("tune") or {}
    _refuse(given, NOT_TUNED, "tune")
    own = (
        {}
        if components.is_pick(config.get("method"))
        else {k: v for k, v in given.items() if _applies(k, config)}
    )
    if both := own.keys() & point.swept.keys():
        raise InputError(
            f"{min(both)} is in both `sweep` and `tune`. To fix it for one item of `runs`, give that item a `tune`"
            " with one value."
        )
    return replace(point, config=config, grid=grids.of(config, own, point.swept))


def _require_few(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"The sweep has {runs:,} runs; the limit for one command is {MAX_RUNS:,}.")


def _require_not_overridden(raw: Raw, points: list[SweepPoint]) -> None:
    for kind in OPTIONS:
        takers = defaultdict[str, list[bool]](list)
        for point in points:
            own = schema.flatten(point.item or {})
            for name in (
                _inherited(kind, point.config.get(kind), raw)
                if isinstance(point.config.get(kind), Mapping)
                else ()
            ):
                takers[f"{kind}.{name}"].append(f"{kind}.{name}" not in own)
        for key in (key for key, takes in takers.items() if not any(takes)):
            raise InputError(
                f"{key} has no effect, since the items of `runs` set their own. Remove it."
            )


def expand(raw: Raw) -> list[SweepPoint]:
    given = raw.get("sweep") or {}
    _refuse(given, NOT_CROSSED, "sweep")
    sweep = {key: grids.listed(given[key], f"sweep.{key}") for key in _wholes_first(given)}
    _require_few(math.prod(map(len, sweep.values())))
    points = list(
        map(
            _with_grid,
            _crossed({key: value for key, value in raw.items() if key != "sweep"}, sweep),
        )
    )
    _require_few(sum(point.grid.trials for point in points))
    known, shared = (
        {name for point in points for name in _options(point.config)},
        as_named(raw.get("method", {})),
    )
    loose = [key[7:] for key in (*sweep, *(raw.get("tune") or ())) if key.startswith("method.")]
    for name in loose + list(shared) * ("name" not in shared):
        if name not in (*known, "name"):
            raise unknown("key", f"method.{name}", (f"method.{option}" for option in sorted(known)))
    _require_not_overridden(raw, points)
    for key in (raw.get("tune") or {}).keys() - {AUTO}:
        if not any(key in point.grid.axes for point in points):
            raise InputError(f"tune.{key} has no effect, since no run is tuned by it. Remove it.")
    return points
