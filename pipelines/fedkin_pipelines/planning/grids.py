"""What is tuned at one point of a sweep: lists of values, ranges, and the grids that methods declare."""

import importlib.util
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedkin.core.conditions import SECTIONS
from fedkin.core.errors import InputError
from fedkin.core.settings import Training
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import AUTO, Raw
from fedkin_pipelines.config.sections import Config, Search
from fedkin_pipelines.planning import components

AUTO_TRIALS, RATE_SPAN, MARGIN = 9, 4, 0.05


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not (0 if self.log else -math.inf) < self.low < self.high < math.inf:
            raise ValueError("low must be below high, and above 0 on a log scale")

    def share(self, value: float) -> float:
        low, at, high = (np.log if self.log else np.array)([self.low, value, self.high])
        return float((at - low) / (high - low))


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[Any] | Range] = field(default_factory=dict)
    settings: dict[str, schema.Setting] = field(default_factory=dict)
    search: Search = field(default_factory=Search)
    auto: bool = False

    @property
    def size(self) -> float:
        return math.prod(
            math.inf if isinstance(axis, Range) else len(axis) for axis in self.axes.values()
        )

    @property
    def trials(self) -> int:
        return int(min(self.size, self.search.trials or (AUTO_TRIALS if self.auto else math.inf)))

    @property
    def sampled(self) -> bool:
        """Whether each trial's values depend on how the earlier ones did."""
        return self.size == math.inf or (self.trials < self.size and not self.auto)

    def candidates(self) -> list[Raw]:
        """All that will be tried. Of a sampled grid, enough to check each listed value and each range's ends."""
        lists = [
            [axis.low, axis.high] if isinstance(axis, Range) else axis
            for axis in self.axes.values()
        ]
        if self.sampled:
            rows = [
                tuple(axis[i % len(axis)] for axis in lists) for i in range(max(map(len, lists)))
            ]
        else:
            rows = list(itertools.product(*lists))
            if self.trials < len(rows):
                rows = [rows[i] for i in _spread(list(map(len, lists)), self.trials)]
        return [dict(zip(self.axes, row)) for row in rows]

    def edge(self, key: str, value: Any) -> str | None:
        """`lowest` or `highest`, if a better value may lie beyond the grid."""
        axis, about = self.axes[key], self.settings[key].about if key in self.settings else {}
        if not isinstance(axis, Range):
            numbers = sorted({x for x in axis if type(x) in (int, float)})
            if len(numbers) < 2 or value not in numbers:
                return None
            ends, near = (numbers[0], numbers[-1]), (value == numbers[0], value == numbers[-1])
        else:
            ends, near = (
                (axis.low, axis.high),
                (axis.share(value) < MARGIN, axis.share(value) > 1 - MARGIN),
            )
        sides = zip(("lowest", "highest"), ("least", "most"), ends, near)
        return next(
            (side for side, bound, end, there in sides if there and end != about.get(bound)), None
        )


def _spread(shape: list[int], count: int) -> list[int]:
    """Places in a grid, one diagonal after another and each from its middle, so that all values come up alike."""
    cells = np.indices(shape).reshape(len(shape), -1)
    along = cells[np.argmax(shape)]
    diagonals = (cells - along) % np.array(shape)[:, None]
    return sorted(np.lexsort([abs(along - (max(shape) - 1) / 2), *diagonals])[:count].tolist())


def listed(values: Any, key: str) -> list[Any]:
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"{key} must be a list with at least one value, not {values!r:.80}.")
    return list(values)


def _declared(config: Raw, fixed: set[str]) -> dict[str, list[Any]]:
    """The method's own grid, for the options that the user has left open and that have an effect."""
    settings, given = (
        components.method_options(config.get("method")),
        components.options_set_in(config.get("method")),
    )
    idle = schema.idle(
        settings, {name: setting.default for name, setting in settings.items()} | given
    )
    declared = {name: list(x.about["tune"]) for name, x in settings.items() if x.about.get("tune")}
    own = {
        f"method.{name}": values for name, values in declared.items() if name not in (*given, *idle)
    }
    return {key: values for key, values in own.items() if key not in fixed}


def _rates(config: Raw, count: int) -> list[float]:
    """Every method gets the same span round the config's rate. One with fewer options of its own gets finer steps."""
    centre = schema.build(Training, config.get("train"), "train").lr
    return [float(f"{centre * RATE_SPAN**x:.3g}") for x in np.linspace(-1, 1, count)]


def of(config: Raw, given: Mapping[str, Any], swept: Mapping[str, Any]) -> Grid:
    search, auto = schema.build(Search, config.get("search"), "search"), given.get(AUTO, False)
    if not isinstance(auto, bool):
        raise InputError(f"tune.auto must be true or false, not {auto!r:.80}.")
    axes: dict[str, list[Any] | Range] = {
        key: schema.build(Range, axis, f"tune.{key}")
        if isinstance(axis, Mapping)
        else listed(axis, f"tune.{key}")
        for key, axis in given.items()
        if key != AUTO
    }
    if auto:
        axes |= _declared(config, {*axes, *swept})
        if "train.lr" not in (*axes, *swept):
            others = Grid(axes).size
            axes = {
                "train.lr": _rates(
                    config, max(3, math.ceil((search.trials or AUTO_TRIALS) / others))
                )
            } | axes
    if not axes:
        return Grid()
    sections = {
        "train": schema.settings_of(Training),
        "method": components.method_options(config.get("method")),
    }
    sections |= {name: schema.settings_in(Config, name) for name in SECTIONS}
    if any(key.startswith("model.") for key in axes):
        sections["model"] = components.model_options(config.get("model"))
    settings = {
        f"{name}.{key}": setting for name, own in sections.items() for key, setting in own.items()
    }
    grid = Grid(axes, settings, search, auto)
    if grid.size == math.inf and not (search.trials or auto):
        raise InputError("A range in `tune` needs search.trials, the number of values to try.")
    if (grid.sampled or search.stop_early) and not importlib.util.find_spec("optuna"):
        raise InputError(
            "Sampling trials and stopping them early need the `search` extra: pip install optuna"
        )
    return grid
