"""The pictures for those who decide whether to join: each site's gain, and what the predictions rest on."""

from collections.abc import Iterator

import numpy as np

from fedkin_pipelines.report.plots import curves
from fedkin_pipelines.report.plots.drawing import COLOURS, Picture, canvas, picture, short
from fedkin_pipelines.results.folder import IMPORTANCE
from fedkin_pipelines.results.tables import read_table
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.joining import HARMS, PAYS, UNCLEAR, JoiningVerdict

SITES, COLUMNS = 30, 20
LOOKS = {PAYS: (COLOURS[0], "s"), UNCLEAR: ("#777777", "o"), HARMS: (COLOURS[1], "v")}


def pictures(joining: JoiningVerdict) -> Iterator[Picture]:
    yield from _forest(joining)
    if joining.contest.scored:
        yield from curves.pictures(joining)
        yield from _importance(joining.contest)


def _forest(joining: JoiningVerdict) -> Iterator[Picture]:
    judged, contest = [site for site in joining.sites if site.low is not None], joining.contest
    if not judged:
        return
    sites = sorted(
        sorted(judged, key=lambda site: -site.rows)[:SITES], key=lambda site: -(site.gain or 0)
    )
    figure, axes = canvas(height=max(3.4, 0.17 * len(sites) + 1))
    axes.axvline(0, color="black", lw=0.8)
    for answer, (colour, marker) in LOOKS.items():
        if own := [
            (place, x.gain, x.low, x.high) for place, x in enumerate(sites) if x.answer == answer
        ]:
            places, gains, lows, highs = zip(*own)
            axes.hlines(places, lows, highs, color=colour, lw=1.4)
            axes.plot(gains, places, marker, color=colour, ms=5, label=answer)
    axes.set_yticks(
        range(len(sites)), [f"{short(site.client, 22)} ({site.rows:,})" for site in sites]
    )
    change = f"{'gain' if contest.sign > 0 else 'fall'} in {contest.measure.words}"
    axes.set(xlabel=f"{change}\n← better alone | better joined →", ylim=(len(sites) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=3)
    some = f" These are the {SITES} largest of {len(judged):,} sites." * (len(judged) > SITES)
    caption = f"Each site, with its rows. A line is a 95% interval; one that crosses 0 leaves the answer unclear.{some}"
    yield picture(figure, "What each site gains by joining", caption)
    if len(judged) > SITES:
        yield _all_gains(joining, change)


def _all_gains(joining: JoiningVerdict, change: str) -> Picture:
    gains = {
        a: [x.gain for x in joining.sites if x.answer == a and x.gain is not None] for a in LOOKS
    }
    figure, axes = canvas()
    colours = [colour for colour, _ in LOOKS.values()]
    axes.hist(
        list(gains.values()),
        25,
        stacked=True,
        color=colours,
        label=list(gains),
        histtype="stepfilled",
    )
    axes.axvline(0, color="black", lw=0.8)
    axes.set(xlabel=change, ylabel="sites")
    figure.legend(loc="outside upper right", ncols=3)
    return picture(figure, "The gains of all sites", "A small site's gain varies widely by chance.")


def _importance(contest: Comparison) -> Iterator[Picture]:
    path = contest.results.path(contest.leader.runs[0]["id"], IMPORTANCE)
    if not path.exists():
        return
    rows = [row for row in read_table(path).to_pylist() if row["importance"] is not None]
    if not (shown := sorted(rows, key=lambda row: -row["importance"])[:COLUMNS]):
        return
    figure, axes = canvas(height=max(3.4, 0.17 * len(shown) + 0.8))
    axes.barh(np.arange(len(shown)), [row["importance"] for row in shown], color=COLOURS[0])
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(shown)), [short(row["column"], 24) for row in shown])
    change = f"{'fall' if contest.sign > 0 else 'rise'} in {contest.measure.words}"
    axes.set(xlabel=f"{change} when the column is shuffled", ylim=(len(shown) - 0.4, -0.6))
    some = f" These are the first {COLUMNS} of {len(rows)}." * (len(rows) > COLUMNS)
    caption = (
        f"Permutation importance under {contest.leader.label}, on one split's test rows. It shows what the model uses,"
        f" not what causes the outcome; columns that say the same thing hide each other.{some}"
    )
    yield picture(figure, "Which inputs the predictions rest on", caption)
