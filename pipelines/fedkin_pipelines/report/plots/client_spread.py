"""Draws a paper's box plots of how the score is spread over the clients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedkin_pipelines.report.plots import sheets
from fedkin_pipelines.report.plots.drawing import most_lines, wrapped
from fedkin_pipelines.report.plots.sheets import FigureSheet
from fedkin_pipelines.report.tables.results_grid import ResultsGrid, axis_name, display_scale
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.incentives import client_values

LOW_PERCENTILE = 5
HIGH_PERCENTILE = 95


def figures(grid: ResultsGrid) -> Iterator[FigureSheet]:
    """Yield figures with a panel for each column of the grid in which clients have scores."""
    rows = sheets.styled_rows(grid.best_rows(sheets.MAX_METHODS))
    colours = {method: style["color"] for styles in rows for method, style in styles.items()}
    names = [wrapped(method, 36) for method in colours]
    height = 0.8 + len(names) * (0.06 + 0.11 * most_lines(names))
    columns = [
        (comparison, title, cells)
        for comparison, title, cells in zip(grid.columns, grid.panel_titles, grid.cells)
        if comparison.has_client_scores
    ]
    caption = (
        f"The clients' own test scores, each client once in each of {grid.describe_splits()}."
        " Dots are medians; bars hold the middle half of the clients,"
        f" and lines the middle {HIGH_PERCENTILE - LOW_PERCENTILE}%."
    )
    for file_name, shown in sheets.paginate("clients", columns):
        width = sheets.WIDTH if len(shown) > 1 else sheets.NARROW_WIDTH
        figure = Figure((width, height), layout="constrained")
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, (comparison, title, cells) in zip(panels, shown):
            for row, (method, colour) in enumerate(colours.items()):
                if method in cells:
                    _draw_box(axes, row, _client_scores(comparison, cells[method]), colour)
            axes.set(title=wrapped(title, 80 // len(shown)), xlabel=axis_name(comparison))
            axes.grid(axis="x", color=sheets.GRID_COLOUR, lw=0.5)
            axes.set_axisbelow(True)
        panels[0].set_yticks(range(len(names)), names)
        panels[0].set_ylim(len(names) - 0.4, -0.6)
        yield FigureSheet(file_name, figure, caption)


def _client_scores(comparison: Comparison, contender: Contender) -> np.ndarray:
    by_run = [client_values(comparison.results, run, comparison.metric) for run in contender.runs]
    scores = np.concatenate(by_run)
    return scores[~np.isnan(scores)] * display_scale(comparison)


def _draw_box(axes: Any, row: int, scores: np.ndarray, colour: str) -> None:
    low, q1, median, q3, high = np.percentile(scores, [LOW_PERCENTILE, 25, 50, 75, HIGH_PERCENTILE])
    axes.hlines([row, row], [low, q1], [high, q3], color=colour, lw=[0.8, 5])
    axes.plot(median, row, "o", color="white", mec="black", mew=0.6, ms=3.5)
