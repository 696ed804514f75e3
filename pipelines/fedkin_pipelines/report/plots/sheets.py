"""The look of figure files, and grids of panels that stay legible with many methods and settings."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import wrapped
from fedkin_pipelines.report.tables.results_grid import axis_name
from fedkin_pipelines.verdict.comparison import Comparison

T = TypeVar("T")
WIDTH, COLUMNS, METHODS = 6.75, 4, 28
"""Inches across two columns of text; and the most settings and methods in one file."""
STYLE: Any = drawing.STYLE | {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


@dataclass(frozen=True)
class FigureSheet:
    name: str
    figure: Figure
    caption: str


def parts(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """The fewest runs of at most so many, about equally long."""
    count = math.ceil(len(items) / most)
    ends = [math.ceil(len(items) * place / count) for place in range(count + 1)] if count else []
    return [items[start:end] for start, end in itertools.pairwise(ends)]


def files(name: str, panels: Sequence[T]) -> Iterator[tuple[str, Sequence[T]]]:
    """Panels that do not fit side by side go on in `name-2`."""
    for place, own in enumerate(parts(panels, COLUMNS)):
        yield name + f"-{place + 1}" * (place > 0), own


def looks(names: Sequence[str]) -> list[dict[str, dict[str, Any]]]:
    """For each row of panels, its methods with their styles: no more than there are colours."""
    return [dict(zip(own, drawing.styles())) for own in parts(names, len(drawing.COLOURS))]


def kind(contest: Comparison) -> tuple[str, str]:
    """Panels of one kind share their scale."""
    return axis_name(contest), contest.runs[0]["data_digest"]


def _legend(axes: Any, row: dict[str, dict[str, Any]], letters: int) -> float:
    """Fills `axes` with it, and returns the inches that it needs."""
    names = [f" {wrapped(name, letters - 8)}" for name in row]
    across = max(1, min(len(names), letters // (5 + max(map(len, names)))))
    handles = [Line2D([], [], **style) for style in row.values()]
    legend = axes.legend(
        handles, names, loc="center", ncols=across, columnspacing=1.2, handletextpad=0.2
    )
    legend.set_in_layout(False)
    axes.set_axis_off()
    return 0.155 * math.ceil(len(names) / across) * max(1 + name.count("\n") for name in names)


def grid(
    rows: list[dict[str, dict[str, Any]]], columns: Sequence[tuple[Comparison, str]], xlabel: str
) -> tuple[Figure, np.ndarray]:
    """A row of panels for each of `looks`, under its legend, and a column for each setting with its title."""
    width, heights = WIDTH if columns[1:] else 0.62 * WIDTH, []
    figure, panels = Figure(layout="constrained"), np.empty((len(rows), len(columns)), object)
    places = figure.add_gridspec(2 * len(rows), len(columns))
    kinds = [kind(contest) for contest, _ in columns]
    for y, row in enumerate(rows):
        heights += [
            _legend(figure.add_subplot(places[2 * y, :]), row, int(15 * width)),
            1.3 if rows[1:] else 1.6,
        ]
        for x, (_, title) in enumerate(columns):
            axes = figure.add_subplot(
                places[2 * y + 1, x], sharex=panels[0, x], sharey=panels[0, kinds.index(kinds[x])]
            )
            panels[y, x], first = axes, not x or kinds[x] != kinds[x - 1]
            axes.set(
                title="" if y else wrapped(title, 90 // len(columns)), ylabel=kinds[x][0] * first
            )
            axes.set(xlabel=xlabel * (y == len(rows) - 1), axisbelow=True)
            axes.tick_params(labelleft=first)
            axes.grid(axis="y", color="#ebebeb", lw=0.5)
    places.set_height_ratios(heights)
    figure.set_size_inches(width, sum(heights) + 0.36 * len(rows) + 0.35)
    return figure, panels
