"""The final score against the values of each swept key."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedkin.core.names import slug
from fedkin_pipelines.report.plots import sheets
from fedkin_pipelines.report.plots.drawing import wrapped
from fedkin_pipelines.report.plots.sheets import FigureSheet, kind
from fedkin_pipelines.report.tables.results_grid import ResultsGrid, axis_name, is_share, scale
from fedkin_pipelines.verdict import variants
from fedkin_pipelines.verdict.comparison import Comparison

TICKS, LOG_FROM = 8, 8


def _keys(board: ResultsGrid) -> list[str]:
    """Those in which one method has several values."""
    runs, found = board.results.runs, {}
    for key in dict.fromkeys([*board.by, *variants.telling(runs)]):
        values = defaultdict[str, set[str]](set)
        for run in runs:
            values[run["method"]] |= {json.dumps(variants.value_of(run, key))} - {"null"}
        found[key] = key != "split.fold" and max(map(len, values.values())) > 1
    return [key for key, varies in found.items() if varies]


def _panels(board: ResultsGrid, key: str) -> list[list[tuple[Any, Comparison]]]:
    """Settings that differ only in this key, each with its value."""

    def is_own(name: str) -> bool:
        return f"{name}.".startswith(f"{key}.")

    others = [
        x
        for x in variants.varying([contest.setting.settings for contest in board.columns])
        if not is_own(x)
    ]
    panels = defaultdict[str, list[tuple[Any, Comparison]]](list)
    for contest in board.columns:
        value = next(
            (x for run in contest.runs if (x := variants.value_of(run, key)) is not None), None
        )
        if value is not None and contest.scored:
            rest = [axis_name(contest), *map(contest.setting.settings.get, others)]
            panels[json.dumps(rest)].append((value, contest))
    return [own for own in panels.values() if len(own) > 1]


def _place(axes: Any, values: list[Any]) -> np.ndarray | None:
    """Sets the horizontal axis. Returns the places of numbers, and None for names."""
    names = [wrapped(variants.text(value), 16) for value in values]
    if not all(type(value) in (int, float) for value in values):
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 24 else {}
        axes.set_xticks(range(len(values)), names, **slant)
        axes.set_xlim(-0.5, len(values) - 0.5)
        return None
    axes.set_xscale("log" if 0 < LOG_FROM * min(values) <= max(values) else "linear")
    if len(values) <= TICKS:
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.minorticks_off()
    return np.array(values, float)


def _draw(
    column: Any, rows: list[dict[str, dict[str, Any]]], panel: list[tuple[Any, Comparison]]
) -> None:
    if all(type(value) in (int, float) for value, _ in panel):
        panel = sorted(panel, key=lambda pair: pair[0])
    numbers = _place(column[-1], [value for value, _ in panel])
    points = defaultdict[str, list[Any]](list)
    for place, (_, contest) in enumerate(panel):
        for own in contest.scored:
            points[own.label].append(
                (place, *np.array([own.mean(own.score), own.interval], float) * scale(contest))
            )
    for axes, row in zip(column, rows):
        for shift, name in zip((np.arange(len(row)) - (len(row) - 1) / 2) / len(row), row):
            if name not in points:
                continue
            places, means, intervals = np.array(points[name]).T
            if numbers is None:
                axes.errorbar(
                    places + 0.6 * shift, means, intervals, ls="", elinewidth=0.6, **row[name]
                )
            else:
                x = numbers[places.astype(int)]
                axes.plot(x, means, **row[name])
                axes.fill_between(
                    x,
                    means - intervals,
                    means + intervals,
                    color=row[name]["color"],
                    alpha=0.1,
                    lw=0,
                )


def _limits(panels: list[Comparison]) -> tuple[float, float] | None:
    """A few wide intervals may run off the panel, so that they do not flatten the rest."""
    found = np.array(
        [[x.mean(x.score), x.interval or 0] for own in panels for x in own.scored]
    ) * scale(panels[0])
    low, high = found[:, 0].min(), found[:, 0].max()
    room = 1.2 * np.quantile(found[:, 1], 0.8) + 0.05 * (high - low)
    bounds = (-1, 101) if is_share(panels[0]) else (-np.inf, np.inf)
    return (max(low - room, bounds[0]), min(high + room, bounds[1])) if room else None


def figures(whole: ResultsGrid) -> Iterator[FigureSheet]:
    keys = _keys(whole)
    for key, stem in zip(keys, variants.numbered(f"sensitivity-{slug(key)}" for key in keys)):
        board = whole if key in whole.by else ResultsGrid(whole.results, [*whole.by, key])
        rows = sheets.looks(board.best(sheets.METHODS))
        for name, shown in sheets.files(stem, _panels(board, key)):
            words = [
                [x for x in own[0][1].setting.words if all(x in c.setting.words for _, c in own)]
                for own in shown
            ]
            titles = [
                [x for x in own if len(words) == 1 or not all(x in y for y in words)]
                for own in words
            ]
            columns = [(panel[0][1], ", ".join(title)) for panel, title in zip(shown, titles)]
            figure, panels = sheets.grid(rows, columns, key.removesuffix(".name"))
            for column, panel in zip(panels.T, shown):
                _draw(column, rows, panel)
                column[0].set_ylim(
                    _limits([x for own in shown for _, x in own if kind(x) == kind(panel[0][1])])
                )
            caption = f"Test score against {key}: means over {board.splits()}, with 95% confidence intervals."
            yield FigureSheet(name, figure, caption)
