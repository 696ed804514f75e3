"""Each headline method's own view. A view appears for any method that logs the diagnostics it draws."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import COLOURS, HEAT, Picture, canvas, picture, short
from fedkin_pipelines.verdict.comparison import Comparison

Rows = list[dict[str, Any]]


def pictures(federation: Comparison) -> Iterator[Picture]:
    """One for each method: of its best settings, under the first seed."""
    firsts = {
        contender.runs[0]["method"]: contender for contender in reversed(federation.contenders)
    }
    for contender in reversed(firsts.values()):
        rows = federation.results.rounds(contender.runs[0]["id"]).to_pylist()
        for needed, view in VIEWS.items():
            if logged := [row for row in rows if all(row.get(name) is not None for name in needed)]:
                yield view(contender.label, logged, federation.score)


def _sensitivity(label: str, rows: Rows, _: str) -> Picture:
    row, (figure, axes) = rows[0], canvas()
    layers = np.arange(1, len(row["sensitivity"]) + 1)
    axes.plot(layers, row["sensitivity"], "o-", color=COLOURS[0])
    axes.axvline(
        row["split"] + 0.5, color=COLOURS[1], ls="--", label=f"cut after layer {row['split']}"
    )
    axes.set(xlabel="layer", ylabel="cumulative sensitivity F", ylim=(0, None))
    drawing.whole_numbers(axes.xaxis)
    if len(layers) <= 10 and not all(name.isdigit() for name in row["layer_names"]):
        axes.set_xticks(
            layers, [short(name, 14) for name in row["layer_names"]], rotation=30, ha="right"
        )
    axes.legend()
    fallback = " No jump passed the threshold, so the measured cut is the fallback." * bool(
        row["fallback"]
    )
    caption = f"The layers left of the cut are shared: {row['shared_fraction']:.0%} of the parameters.{fallback}"
    return picture(figure, f"{label}: sensitivity by layer", caption)


def _distances(label: str, rows: Rows, _: str) -> Picture:
    row, (figure, axes) = rows[0], canvas()
    distances = np.array(row["distances"])
    clusters = np.array(row["membership"][: len(distances)])
    order = np.argsort(clusters, kind="stable")
    image = axes.imshow(distances[np.ix_(order, order)], cmap=HEAT, vmin=0, interpolation="none")
    figure.colorbar(image, label="distance between predictions")
    for edge in np.flatnonzero(np.diff(clusters[order]))[:30] + 0.5:
        axes.axhline(edge, color="white", lw=1)
        axes.axvline(edge, color="white", lw=1)
    axes.set(xlabel="clients, by cluster", xticks=[], yticks=[])
    shown = f" The first {len(distances)} clients are drawn." * (
        len(distances) < len(row["membership"])
    )
    caption = (
        f"{row['clusters']} cluster(s) at radius {row['radius']:.3f}; white lines part them.{shown}"
    )
    return picture(figure, f"{label}: distances and clusters", caption)


def _memberships(label: str, rows: Rows, _: str) -> Picture:
    pi = np.array([row["pi"] for row in rows])  # [rounds, clients, clusters]
    order, shown = np.argsort(pi[-1].argmax(1), kind="stable"), min(pi.shape[2], 6)
    figure, panels = canvas(shown)
    extent = (rows[0]["round"] - 0.5, rows[-1]["round"] + 0.5, pi.shape[1], 0)
    for k, axes in enumerate(np.atleast_1d(panels)):
        image = axes.imshow(
            pi[:, order, k].T,
            aspect="auto",
            cmap=HEAT,
            vmin=0,
            vmax=1,
            interpolation="none",
            extent=extent,
        )
        axes.set(
            title=f"cluster {k}",
            xlabel="round",
            yticks=[],
            ylabel="" if k else "clients, by last cluster",
        )
        drawing.whole_numbers(axes.xaxis)
    figure.colorbar(image, label="membership π")
    return picture(
        figure, f"{label}: memberships over time", f"A line for each of {pi.shape[1]} clients."
    )


def _drift(label: str, rows: Rows, score: str) -> Picture:
    panels = {
        "norm of the change": {
            "client_drift": "clients",
            "server_drift": "server",
            "correction": "correction",
        },
        "mean fall from the best so far": {"forgetting": "clients", "class_forgetting": "classes"},
    }
    figure, both = canvas(2)
    for axes, (measure, series) in zip(both, panels.items()):
        for (name, text), style in zip(series.items(), drawing.styles()):
            known = {row["round"]: row[name] for row in rows if row.get(name) is not None}
            axes.plot(
                list(known),
                list(known.values()),
                label=text,
                ms=4,
                markevery=max(1, len(known) // 6),
                **style,
            )
        axes.set(xlabel="round", ylabel=measure, ylim=(0, None))
        axes.legend()
        drawing.whole_numbers(axes.xaxis)
    caption = f"How far models move in a round, and how much of their best {score} clients and classes have lost."
    return picture(figure, f"{label}: drift and forgetting", caption)


VIEWS = {
    ("sensitivity", "split", "layer_names", "fallback", "shared_fraction"): _sensitivity,
    ("distances", "membership", "radius", "clusters"): _distances,
    ("pi", "private_share"): _memberships,
    ("correction", "cost_reference"): _drift,
}
