"""The look of a paper's figures, and grids of panels that stay legible with many methods."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import LineStyle, wrapped
from fedkin_pipelines.report.tables.results_grid import axis_name
from fedkin_pipelines.verdict.comparison import Comparison

T = TypeVar("T")

WIDTH = 6.75
"""The inches across two columns of text."""
NARROW_WIDTH = WIDTH * 0.68
MAX_COLUMNS = 4
"""The most panels that stand side by side in one file."""
MAX_METHODS = 28
GRID_COLOUR = "#ebebeb"
STYLE: Any = drawing.STYLE | {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # Publishers refuse the default, which is Type 3.
}

RowStyles = dict[str, LineStyle]
"""The methods in one row of panels, each with its style."""


@dataclass(frozen=True)
class FigureSheet:
    """One figure of a paper."""

    name: str
    """The name of its files, without their suffix."""
    figure: Figure
    caption: str


def _even_chunks(items: Sequence[T], limit: int) -> list[Sequence[T]]:
    """Cut items into the fewest chunks of at most `limit`, which are about equally long."""
    if not items:
        return []
    count = math.ceil(len(items) / limit)
    edges = [math.ceil(len(items) * index / count) for index in range(count + 1)]
    return [items[start:end] for start, end in itertools.pairwise(edges)]


def paginate(name: str, panels: Sequence[T]) -> Iterator[tuple[str, Sequence[T]]]:
    """Yield each file's name and panels. Those that do not fit in `name` go on in `name-2`."""
    for number, chunk in enumerate(_even_chunks(panels, MAX_COLUMNS), start=1):
        yield (name if number == 1 else f"{name}-{number}"), chunk


def styled_rows(names: Sequence[str]) -> list[RowStyles]:
    """Divide methods among rows of panels, with no more in a row than there are colours."""
    chunks = _even_chunks(names, len(drawing.COLOURS))
    return [dict(zip(chunk, drawing.styles())) for chunk in chunks]


def scale_group(comparison: Comparison) -> tuple[str, str]:
    """Return a key that is equal for panels that share their scale: their measure and data."""
    return axis_name(comparison), comparison.runs[0]["data_digest"]


def panel_grid(
    rows: list[RowStyles], columns: Sequence[tuple[Comparison, str]], xlabel: str
) -> tuple[Figure, np.ndarray]:
    """Make a figure of empty panels, in which each row stands under its own legend.

    Args:
        rows: The methods of each row, from `styled_rows`.
        columns: Each column's comparison and title.
        xlabel: The label under the last row.

    Returns:
        The figure, and its panels as an array of axes, [rows, columns].
    """
    width = WIDTH if len(columns) > 1 else 0.62 * WIDTH
    panel_height = 1.3 if len(rows) > 1 else 1.6
    groups = [scale_group(comparison) for comparison, _ in columns]
    figure = Figure(layout="constrained")
    layout = figure.add_gridspec(2 * len(rows), len(columns))
    panels = np.empty((len(rows), len(columns)), object)
    heights = []
    for row, styles in enumerate(rows):
        legend_axes = figure.add_subplot(layout[2 * row, :])
        legend_height = _draw_legend(legend_axes, styles, letters_across=int(15 * width))
        heights += [legend_height, panel_height]
        for column, (comparison, title) in enumerate(columns):
            first_of_group = groups.index(groups[column])
            axes = figure.add_subplot(
                layout[2 * row + 1, column],
                sharex=panels[0, column],
                sharey=panels[0, first_of_group],
            )
            shows_scale = column == 0 or groups[column] != groups[column - 1]
            axes.set(
                title=wrapped(title, 90 // len(columns)) if row == 0 else "",
                ylabel=axis_name(comparison) if shows_scale else "",
                xlabel=xlabel if row == len(rows) - 1 else "",
                axisbelow=True,
            )
            axes.tick_params(labelleft=shows_scale)
            axes.grid(axis="y", color=GRID_COLOUR, lw=0.5)
            panels[row, column] = axes
    layout.set_height_ratios(heights)
    figure.set_size_inches(width, sum(heights) + 0.36 * len(rows) + 0.35)
    return figure, panels


def _draw_legend(axes: Any, styles: RowStyles, letters_across: int) -> float:
    """Fill the axes with a legend, and return the height that it needs in inches."""
    names = [f" {wrapped(name, letters_across - 8)}" for name in styles]
    entry_width = 5 + max(map(len, names))
    columns = max(1, min(len(names), letters_across // entry_width))
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = axes.legend(
        handles, names, loc="center", ncols=columns, columnspacing=1.2, handletextpad=0.2
    )
    legend.set_in_layout(False)
    axes.set_axis_off()
    return 0.155 * math.ceil(len(names) / columns) * drawing.most_lines(names)
