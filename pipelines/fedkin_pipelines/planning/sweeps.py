"""From a config with `sweep` and `tune` to the configs of single runs."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from fedkin.core.errors import InputError, unknown
from fedkin.data.settings import Split
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import GRIDS, Raw, as_named, put
from fedkin_pipelines.planning import components

MAX_RUNS = 10_000
ONE_FOR_ALL = ("name", "tracking", "cluster.address", "cluster.backend", "sweep", "tune", "retune")
NOT_TUNED = ("seed", "metric", "data", "partition", "split", "cluster")


def _grid(raw: Raw, name: str) -> dict[str, list[Any]]:
    grid = {key: list(v) if isinstance(v, tuple | range) else v for key, v in (raw.get(name) or {}).items()}
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{name}.{key} must be a list with at least one value, not {values!r:.80}.")
        refused = ONE_FOR_ALL + (NOT_TUNED if name == "tune" else ())
        if any(f"{key}.".startswith(f"{prefix}.") for prefix in refused) or (name, key) == ("tune", "method"):
            raise InputError(f"{key} cannot be in `{name}`.")
    return dict(sorted(grid.items(), key=lambda item: "." in item[0]))  # wholes before their parts


def _options(raw: Raw) -> list[str]:
    return components.method_options(raw.get("method"))


def _crossed(raw: Raw, grid: Mapping[str, list[Any]], shared: Raw) -> list[tuple[Raw, Raw]]:
    """Each config with the values that made it. A method's option applies only to the methods that have it."""
    found = []
    for values in itertools.product(*grid.values()):
        config, chosen = raw, Raw()
        for key, value in zip(grid, values):
            if key.startswith("method.") and key != "method.name" and key[7:] not in _options(config):
                continue
            if key == "runs":  # each value sets several keys together
                if not isinstance(value, Mapping):
                    raise InputError(f"Each item of `runs` must hold keys, not {value!r:.80}.")
                config = functools.reduce(lambda tree, item: put(tree, *item), value.items(), config)
                chosen |= value
                continue
            config, chosen[key] = put(config, key, value), value
            if key == "method":
                own = as_named(value)
                same = shared.get("name") in (None, own.get("name"))
                config["method"] = {k: v for k, v in shared.items() if same and k in _options(config)} | own
        found.append((config, chosen))
    return found


def _folds(raw: Raw) -> list[Raw]:
    split = schema.build(Split, raw.get("split"), "split")
    return (
        [put(raw, "split.fold", fold) for fold in range(split.folds)] if split.folds and split.fold is None else [raw]
    )


def _require_few(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"The sweep has {runs:,} runs; the limit for one command is {MAX_RUNS:,}.")


def expand(raw: Raw) -> list[list[tuple[Raw, Raw]]]:
    """For each point of the sweep, its candidates: a config, and the values that `tune` gave it."""
    sweep, tune = _grid(raw, "sweep"), _grid(raw, "tune")
    _require_few(math.prod(map(len, [*sweep.values(), *tune.values()])))
    if both := sweep.keys() & tune.keys():
        raise InputError(f"{min(both)} is in both `sweep` and `tune`.")
    base = {key: value for key, value in raw.items() if key not in GRIDS}
    shared = as_named(base.get("method", {}))
    points = [fold for config, _ in _crossed(base, sweep, shared) for fold in _folds(config)]
    _require_few(len(points) * math.prod(map(len, tune.values())))
    known = sorted({name for config in points for name in _options(config)})
    loose = [key[7:] for key in (*sweep, *tune) if key.startswith("method.")] + list(shared) * ("name" not in shared)
    for name in loose:
        if name not in (*known, "name"):
            raise unknown("key", f"method.{name}", (f"method.{option}" for option in known))
    return [_crossed(config, {} if components.is_pick(config.get("method")) else tune, {}) for config in points]
