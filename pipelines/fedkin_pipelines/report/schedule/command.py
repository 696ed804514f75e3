"""The work of `fedkin report` on a schedule's folder: its page, and the tables to print."""

from collections.abc import Callable
from datetime import datetime

import matplotlib
import matplotlib.dates
import numpy as np

from fedkin.storage import files
from fedkin.storage.stores import Place
from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.schedule.firings import firings_in
from fedkin_pipelines.report.schedule.history import History
from fedkin_pipelines.report.schedule.shifts import score_estimate
from fedkin_pipelines.report.tables import markup
from fedkin_pipelines.report.templates import template
from fedkin_pipelines.results import ownership

DRAWN_CLIENTS = 24
"""Clients after this many get no picture."""
WORD_COLUMNS = ("client", "what", "firing (UTC)", "status", "method", "registered")


def is_schedule(folder: Place) -> bool:
    """Say whether a folder holds a schedule's firings, and is no results folder itself."""
    return not (folder / ownership.SUMMARY).exists() and bool(firings_in(folder))


def report(folder: Place, form: str, notify: Callable[[str], None]) -> str:
    """Write report.html into a schedule's folder, and return the text to print.

    Args:
        folder: The schedule's folder.
        form: `text`, `markdown` or `latex` for the findings, or `csv` for every client's scores.
        notify: A function that shows a notice to the user.
    """
    history = History(folder)
    ownership.check_file(folder / ownership.REPORT)
    files.write(folder / ownership.REPORT, _page(history), private=True)
    for notice in history.notices():
        notify(notice)
    if form == "csv":
        return markup.comma_separated(history.score_table())
    tables = {"Shifts": history.shift_table()} if history.shifts else {}
    tables["Firings"] = history.firing_table()
    sentences = list(history.findings().values())
    if form == "text":
        parts = [markup.aligned(title, rows, WORD_COLUMNS) for title, rows in tables.items()]
        parts.append(f"Report:  {folder / ownership.REPORT}")
    else:
        parts = [markup.FORMS[form](title, rows) for title, rows in tables.items()]
        sentences = list(map(markup.in_latex if form == "latex" else markup.in_markdown, sentences))
    return "\n\n".join(["\n".join(sentences), *parts])


def _page(history: History) -> str:
    clients = history.clients
    with matplotlib.rc_context(drawing.STYLE):
        pictures = [_picture(history, client) for client in clients[:DRAWN_CLIENTS]]
    return template("schedule/page.html").render(
        history=history, pictures=pictures, undrawn=len(clients) - len(pictures)
    )


def _picture(history: History, client: str) -> drawing.Picture:
    """Draw one client's score over the firings. One that lacks the client leaves a gap."""
    times = [datetime.fromisoformat(firing.label) for firing in history.scored]
    values = np.full(len(times), np.nan)
    margins = np.full(len(times), np.nan)
    for place, scores in enumerate(history.scored.values()):
        if client in scores["clients"]:
            estimate = score_estimate(scores["clients"][client])
            values[place] = estimate.mean
            margins[place] = estimate.margin()
    margins[np.isinf(margins)] = np.nan
    low = values - margins
    high = values + margins
    if history.latest["is_share"]:
        low = low.clip(0, 1)
        high = high.clip(0, 1)

    kinds = dict.fromkeys(shift.kind for shift in history.shifts if shift.client == client)
    colour = drawing.COLOURS[1] if kinds else drawing.COLOURS[0]
    figure, axes = drawing.canvas(height=2.2)
    axes.vlines(times, low, high, color=colour, alpha=0.35, linewidth=2)
    axes.plot(times, values, color=colour, marker="o", markersize=4)
    locator = matplotlib.dates.AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
    axes.set_ylabel(drawing.wrapped(history.latest["metric_words"]))
    if history.latest["is_share"]:
        axes.set_ylim(-0.03, 1.03)
    caption = f"Its {' and its '.join(kinds)} shifted beyond the noise." if kinds else ""
    return drawing.picture(figure, client, caption)
