"""The look that all of the report's pictures share."""

import base64
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedkin_pipelines.report.tables.markup import one_line

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers and labels repeat what colour says.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
GREY, HEAT = "#b8b8b8", "cividis"
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedkin",
}


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    uri: str


def styles() -> Iterator[dict[str, Any]]:
    return (
        {"color": colour, "marker": marker}
        for colour, marker in itertools.cycle(zip(COLOURS, MARKERS))
    )


def canvas(columns: int = 1, height: float = 3.4) -> tuple[Figure, Any]:
    figure = Figure((5.6, height), layout="constrained")
    return figure, figure.subplots(1, columns)


def whole_numbers(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(integer=True, nbins="auto", min_n_ticks=1))


def short(text: str, most: int = 28) -> str:
    text = one_line(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def wrapped(text: str, width: int = 30) -> str:
    """On several lines. Nothing is cut, so that variants' names stay different."""
    return textwrap.fill(one_line(text), width, break_on_hyphens=False)


def picture(figure: Figure, title: str, caption: str) -> Picture:
    file = io.BytesIO()
    with warnings.catch_warnings(
        action="ignore"
    ):  # the browser draws the text, so missing glyphs do not matter
        figure.savefig(
            file,
            format="svg",
            metadata={"Date": None, "Creator": None, "Type": None, "Format": None},
        )
    return Picture(
        title, caption, f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    )
