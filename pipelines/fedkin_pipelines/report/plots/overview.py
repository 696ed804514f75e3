"""The pictures that compare all methods of a federation."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import FuncFormatter, NullFormatter

from fedkin_pipelines.report.number_formats import size
from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import (
    COLOURS,
    GREY,
    Picture,
    canvas,
    picture,
    short,
    wrapped,
)
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.incentives import Counterparts, column

DOTS, MAP_ROWS, NAMED = 60, 400, 40


def pictures(federation: Comparison) -> Iterator[Picture]:
    if federation.scored:
        yield from _curves(federation)
        if (
            federation.leader.mean("bytes_up") is not None
        ):  # a real site's own results have no costs
            yield _costs(federation)
        yield from _gains(federation)
    if (federation.task.counts_labels) and "sites" not in federation.runs[0]:
        yield _label_map(federation)


def _curve(federation: Comparison, contender: Contender) -> tuple[list[int], list[float]]:
    points: dict[int, list[float]] = {}
    for run in contender.runs:
        table = federation.results.rounds(run["id"])
        for round, score in zip(table["round"].to_pylist(), table[federation.score].to_pylist()):
            if score is not None:
                points.setdefault(round, []).append(score)
    return list(points), [float(np.mean(scores)) for scores in points.values()]


def _highlighted(federation: Comparison) -> dict[Contender, dict[str, str]]:
    """The first few and `local`; more colours than that cannot be told apart."""
    alone = [c for c in federation.scored if c.role == "alone"][:1]
    chosen = [c for c in federation.scored if c not in alone][: len(COLOURS) - 1]
    return dict(zip(chosen, drawing.styles())) | {
        c: {"color": COLOURS[-1], "marker": "X"} for c in alone
    }


def _curves(federation: Comparison) -> Iterator[Picture]:
    curves = {contender: _curve(federation, contender) for contender in federation.scored}
    if all(len(rounds) < 2 for rounds, _ in curves.values()):
        return
    (figure, axes), chosen = canvas(height=3.8), _highlighted(federation)
    lines = {}
    for contender, (rounds, scores) in curves.items():
        if contender in chosen:
            every = max(1, len(rounds) // 8)
            (lines[contender],) = axes.plot(
                rounds, scores, markevery=every, markersize=4, lw=1.4, **chosen[contender]
            )
        else:
            axes.plot(rounds, scores, color=GREY, lw=0.7, zorder=1)
    axes.set(xlabel="round", ylabel=federation.score.replace("_", " "))
    drawing.whole_numbers(axes.xaxis)
    names = [f" {wrapped(c.label, 80)}" for c in lines]
    figure.legend(
        list(lines.values()),
        names,
        loc="outside lower center",
        ncols=max(1, 80 // max(map(len, names)) - 1),
    )
    rest = " The other methods are grey." * (len(chosen) < len(curves))
    yield picture(
        figure,
        "Learning curves",
        f"The test score after each evaluated round, averaged over seeds.{rest}",
    )


def _height(names: list[str]) -> float:
    return len(names) * (0.05 + 0.14 * max(1 + name.count("\n") for name in names))


def _some(federation: Comparison) -> str:
    return f" These are the first {NAMED} of {len(federation.scored):,}." * (
        len(federation.scored) > NAMED
    )


def _costs(federation: Comparison) -> Picture:
    chosen, scored = _highlighted(federation), federation.scored[:NAMED]
    figure, axes = canvas(height=max(3.4, _height([wrapped(c.label) for c in scored])))
    sent = [c.traffic for c in scored if c.traffic] or [1000.0]
    floor = 10 ** np.floor(np.log10(min(sent)) - 0.5)  # where no traffic is drawn
    for place, contender in enumerate(scored):
        at = (contender.traffic or floor, contender.mean(federation.score))
        axes.errorbar(
            *at,
            contender.interval,
            ms=6,
            lw=0.8,
            **chosen.get(contender, {"color": "#777", "marker": "."}),
        )
        label = (1.03, 1 - (place + 0.5) / len(scored))
        line = {"arrowstyle": "-", "color": "#d0d0d0", "lw": 0.6, "relpos": (0, 0.5)}
        axes.annotate(
            wrapped(contender.label),
            at,
            label,
            textcoords="axes fraction",
            va="center",
            arrowprops=line,
            zorder=1,
        )
    axes.set(xscale="log", xlabel="bytes up and down", ylabel=federation.score.replace("_", " "))
    axes.set_xlim(floor / 1.5, max(sent) * 2)
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda x, _: "none" if x <= floor * 1.01 else size(x))
    )
    axes.xaxis.set_minor_formatter(NullFormatter())
    return picture(
        figure,
        "Score against traffic",
        f"{'Up' if federation.sign > 0 else 'Down'} and to the left is better. Bars are 95% intervals."
        + _some(federation),
    )


def _gains(federation: Comparison) -> Iterator[Picture]:
    results, gains = federation.results, {}
    alone = Counterparts(run for run in federation.runs if run["role"] == "alone")
    for contender in federation.scored[:NAMED] if federation.personal else ():
        pairs = [(run, local) for run in contender.runs if (local := alone.of(run))]
        if pairs and contender.role != "alone":
            found = np.concatenate(
                [
                    column(results, a, federation.metric) - column(results, b, federation.metric)
                    for a, b in pairs
                ]
            )
            if not np.isnan(found).all():
                gains[wrapped(contender.label)] = federation.sign * found[~np.isnan(found)]
    if not gains:
        return
    figure, axes = canvas(height=max(3.4, _height(list(gains)) + 0.8))
    axes.axvline(0, color="black", lw=0.8)
    for place, values in enumerate(gains.values()):
        if len(values) <= DOTS:
            axes.plot(
                values,
                place + np.linspace(-0.2, 0.2, len(values)),
                "o",
                ms=3,
                alpha=0.6,
                color=COLOURS[0],
            )
        else:
            low, first, third, high = np.percentile(values, [5, 25, 75, 95])
            axes.hlines([place] * 2, [low, first], [high, third], color=COLOURS[0], lw=[1, 5])
        axes.plot(values.mean(), place, "D", ms=5, color=COLOURS[4], mec="black")
    axes.set_yticks(range(len(gains)), list(gains))
    axes.set(
        xlabel=f"{'gain' if federation.sign > 0 else 'fall'} in {federation.measure.words} from training alone",
        ylim=(len(gains) - 0.5, -0.5),
    )
    many = max(map(len, gains.values())) > DOTS
    marks = (
        "Bars hold the middle half of clients and lines the middle 90%"
        if many
        else "A dot is a client in one split"
    )
    yield picture(
        figure,
        "Each client's gain over local",
        f"{marks}; the diamond is the mean.{_some(federation)}",
    )


def _label_map(federation: Comparison) -> Picture:
    run = federation.runs[0]
    table = federation.results.clients(run["id"])
    counts = np.array(table["label_counts"].to_pylist(), float)
    totals = (
        counts.sum(1, keepdims=True)
        if federation.task.has_classes
        else table["n_train"].to_numpy()[:, None]
    )
    shares, many = counts / totals, len(counts) > 30
    if many:
        order = np.lexsort((shares.max(1), shares.argmax(1)))
        shares = np.stack(
            [part.mean(0) for part in np.array_split(shares[order], min(MAP_ROWS, len(shares)))]
        )
    figure, axes = canvas()
    extent = (-0.5, counts.shape[1] - 0.5, len(counts) - 0.5, -0.5)
    image = axes.imshow(
        shares, aspect="auto", cmap=drawing.HEAT, vmin=0, interpolation="none", extent=extent
    )
    figure.colorbar(image, label="share of the client's training rows")
    axes.set(
        xlabel="class", ylabel="clients, sorted by their commonest class" if many else "client"
    )
    if not many:
        axes.set_yticks(
            range(len(counts)),
            [short(name, 20) for name in table["client"].to_pylist()],
            fontsize=8,
        )
    if len(run["labels"]) <= 20:
        slant = {"rotation": 40, "ha": "right"} if max(map(len, run["labels"])) > 3 else {}
        axes.set_xticks(
            range(counts.shape[1]), [short(name, 14) for name in run["labels"]], **slant
        )
    return picture(figure, "Who holds which labels", f"The partition of seed {run['seed']}.")
