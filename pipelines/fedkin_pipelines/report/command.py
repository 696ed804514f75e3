"""`fedkin report`: from one results folder, or several joined."""

from collections.abc import Callable, Sequence

from fedkin.core.errors import InputError
from fedkin.storage.stores import Place
from fedkin_pipelines.report import figure_folder, page
from fedkin_pipelines.report.tables import paper_table, summary_tables
from fedkin_pipelines.report.tables.results_grid import ResultsGrid
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.verdict import comparison, incentives


def report(
    folders: Sequence[Place],
    form: str,
    by: Sequence[str],
    figures: Place | None,
    say: Callable[[str], None],
) -> str:
    """Returns what to print. The page of joined folders goes beside the figures, since each folder keeps its own."""
    results, joined = ResultsFolder(*folders), len(folders) > 1
    if joined and figures and (figures / SUMMARY).exists():
        raise InputError(
            f"{figures} is a results folder, whose own report would be lost. Choose another --figures."
        )
    if joined:
        incentives.add_incentives(results)
    every = comparison.federations(results)
    for_paper = form in ("latex", "markdown") and bool(every)
    board = ResultsGrid(results, by, every) if by or figures or for_paper else None
    if board and figures:
        figure_folder.write(board, figures, say)
    if figures or not joined:
        page.write(results, every, figures if joined else None)
    for notice in results.summary.get("notices", ()):
        say(notice)
    printed = [paper_table.render(board, form)] if board and (by or for_paper) else []
    return "\n\n".join(printed if by else [*printed, summary_tables.render(results, form, every)])
