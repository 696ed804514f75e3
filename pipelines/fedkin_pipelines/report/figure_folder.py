"""The folder that `--figures` names: the table, the figures and their captions. No other file is replaced."""

import io
import re
import warnings
from collections.abc import Callable, Iterator

import matplotlib

from fedkin.core.errors import InputError
from fedkin.storage import files
from fedkin.storage.stores import Place
from fedkin_pipelines.report.plots import learning_curves, ranks, sensitivity, sheets, spread
from fedkin_pipelines.report.plots.sheets import FigureSheet
from fedkin_pipelines.report.tables import paper_table
from fedkin_pipelines.report.tables.markup import in_latex
from fedkin_pipelines.report.tables.results_grid import ResultsGrid

MARK = "Written by fedkin report"
METADATA = {"pdf": {"Creator": MARK, "CreationDate": None}, "svg": {"Creator": MARK, "Date": None}}
STEMS = re.compile(r"(curves-(rounds|bytes)|clients|critical-difference)(-\d+)?")
DRAWN = (learning_curves, sensitivity, spread, ranks)


def _saved(sheet: FigureSheet) -> Iterator[tuple[str, bytes]]:
    for form, metadata in METADATA.items():
        sheet.figure.savefig(file := io.BytesIO(), format=form, metadata=metadata)
        yield f"{sheet.name}.{form}", file.getvalue()


def _float(sheet: FigureSheet, more: str) -> str:
    width = sheet.figure.get_figwidth() / sheets.WIDTH
    picture = rf"\includegraphics[width={width:.2f}\linewidth]{{{sheet.name}.pdf}}"
    caption = rf"\caption{{{in_latex(sheet.caption + more)}}}"
    return "\n".join([r"\begin{figure*}", r"\centering", picture, caption, r"\end{figure*}"])


def _made(board: ResultsGrid, say: Callable[[str], None]) -> dict[str, bytes]:
    made, floats, scored = dict[str, bytes](), list[str](), len(board.best(len(board.rows)))
    some = f" Of {scored:,} variants, the {sheets.METHODS} with the best mean place are drawn."
    with (
        matplotlib.rc_context(sheets.STYLE),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for sheet in (sheet for kind in DRAWN for sheet in kind.figures(board)):
            made.update(_saved(sheet))
            floats.append(_float(sheet, some * (scored > sheets.METHODS)))
    if any("missing from font" in str(warning.message) for warning in caught):
        say(
            "Some names have letters that the figures' font lacks. Give a `label`, or set matplotlib's font.family."
        )
    if "critical-difference.pdf" not in made:
        say(
            f"A critical-difference diagram needs 2 to {sheets.METHODS} methods that have a score in every setting."
        )
    texts = {
        "table.tex": f"% {MARK}. It needs the package booktabs.\n{paper_table.render(board, 'latex')}",
        "table.md": f"<!-- {MARK}. -->\n\n{paper_table.render(board, 'markdown')}",
        "table.csv": paper_table.render(board, "csv"),
        "figures.tex": "\n\n".join([f"% {MARK}. It needs the package graphicx.", *floats]),
    }
    return {name: f"{text}\n".encode() for name, text in texts.items()} | made


def _require_own(path: Place) -> None:
    files.require_regular(path)
    content = path.read_bytes() if path.exists() else b""
    own = (
        content.startswith(b"method,") and b" mark" in content
        if path.suffix == ".csv"
        else MARK.encode() in content
    )
    if content and not own:
        raise InputError(
            f"{path} is not fedkin's, and would be lost. Move it, or choose another folder."
        )


def write(board: ResultsGrid, folder: Place, say: Callable[[str], None]) -> None:
    files.require_folder(folder)
    made = _made(board, say)
    for name in made:
        _require_own(folder / name)
    for name, content in made.items():
        files.write(folder / name, content)
    for path in (
        path for form in METADATA for path in folder.glob(f"*.{form}") if path.name not in made
    ):
        if STEMS.fullmatch(path.stem) and path.is_file() and MARK.encode() in path.read_bytes():
            path.unlink()  # of another table
