"""How the score is spread over the clients."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from fedkin_pipelines.report.plots import sheets
from fedkin_pipelines.report.plots.drawing import wrapped
from fedkin_pipelines.report.plots.sheets import FigureSheet
from fedkin_pipelines.report.tables.results_grid import ResultsGrid, axis_name, scale
from fedkin_pipelines.verdict.incentives import column

WHISKERS = (5, 95)


def figures(board: ResultsGrid) -> Iterator[FigureSheet]:
    styles = {
        name: style
        for row in sheets.looks(board.best(sheets.METHODS))
        for name, style in row.items()
    }
    names = [wrapped(name, 36) for name in styles]
    height = 0.8 + len(names) * (
        0.06 + 0.11 * max((1 + name.count("\n") for name in names), default=0)
    )
    titles = board.headings if board.columns[1:] else [board.common]
    columns = [own for own in zip(board.columns, titles, board.cells) if own[0].personal]
    for name, shown in sheets.files("clients", columns):
        figure = Figure((sheets.WIDTH * (1 if shown[1:] else 0.68), height), layout="constrained")
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, (contest, title, cells) in zip(panels, shown):
            for place, method in (
                (place, method) for place, method in enumerate(styles) if method in cells
            ):
                scores = np.concatenate(
                    [column(board.results, run, contest.metric) for run in cells[method].runs]
                )
                scores, colour = scores[~np.isnan(scores)] * scale(contest), styles[method]["color"]
                low, first, median, third, high = np.percentile(
                    scores, [WHISKERS[0], 25, 50, 75, WHISKERS[1]]
                )
                axes.hlines([place] * 2, [low, first], [high, third], color=colour, lw=[0.8, 5])
                axes.plot(median, place, "o", color="white", mec="black", mew=0.6, ms=3.5)
            axes.set(title=wrapped(title, 80 // len(shown)), xlabel=axis_name(contest))
            axes.grid(axis="x", color="#ebebeb", lw=0.5)
            axes.set_axisbelow(True)
        panels[0].set_yticks(range(len(names)), names)
        panels[0].set_ylim(len(names) - 0.4, -0.6)
        caption = (
            f"The clients' own test scores, each client once in each of {board.splits()}. Dots are medians; bars hold"
            f" the middle half of the clients, and lines the middle {WHISKERS[1] - WHISKERS[0]}%."
        )
        yield FigureSheet(name, figure, caption)
