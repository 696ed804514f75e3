"""Writes verdict.json, and report.html, which is one file that needs no network."""

from typing import Any

import matplotlib

from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.report import words
from fedkin_pipelines.report.plots import drawing, for_sites, method_views, overview, tradeoffs
from fedkin_pipelines.report.tables import summary_tables
from fedkin_pipelines.report.templates import template
from fedkin_pipelines.results import ownership
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.verdict.comparison import Comparison, federations
from fedkin_pipelines.verdict.joining import JoiningVerdict

DRAWN_FEDERATIONS = 12
"""Federations after this many get tables, but no pictures."""
OPEN_SITES = 20
"""The number of sites that are in view before the reader unfolds the rest."""
LISTED_SITES = 1000


def write(
    results: ResultsFolder,
    comparisons: list[Comparison] | None = None,
    folder: Place | None = None,
) -> None:
    """Write verdict.json and report.html.

    Args:
        results: The runs to report.
        comparisons: The results' federations, if they are at hand.
        folder: Where the files go, which by default is the results' folder.
    """
    folder = folder or results.folder
    if comparisons is None:
        comparisons = federations(results)
    verdicts = [JoiningVerdict(comparison) for comparison in comparisons]
    for name in (ownership.VERDICT, ownership.REPORT):
        ownership.check_file(folder / name)
    content = {"federations": [verdict.described() for verdict in verdicts]}
    files.write_versioned(folder / ownership.VERDICT, formats.VERDICT, content)
    files.write(folder / ownership.REPORT, _render(results, verdicts))


def _render(results: ResultsFolder, verdicts: list[JoiningVerdict]) -> str:
    comparisons = [verdict.comparison for verdict in verdicts]
    with matplotlib.rc_context(drawing.STYLE):
        sections = [
            _section(verdict, with_pictures=index < DRAWN_FEDERATIONS)
            for index, verdict in enumerate(verdicts)
        ]
        tradeoff_pictures = list(tradeoffs.pictures(comparisons))
    return template("page.html").render(
        name=results.summary["name"],
        sections=sections,
        tradeoffs=tradeoff_pictures,
        ranks=summary_tables.rank_table(comparisons),
        failed=results.failed,
        tuning=summary_tables.tuning_table(results, comparisons),
        notices=results.summary.get("notices", ()),
    )


def _section(verdict: JoiningVerdict, with_pictures: bool) -> dict[str, Any]:
    """Return what the template shows of one federation."""
    comparison = verdict.comparison
    header, *sites = summary_tables.site_table(verdict, OPEN_SITES)
    site_pictures: list[drawing.Picture] = []
    method_pictures: list[drawing.Picture] = []
    if with_pictures:
        site_pictures += for_sites.pictures(verdict)
        method_pictures += overview.pictures(comparison)
        method_pictures += method_views.pictures(comparison)
    if not verdict.judged:  # Without a verdict on joining, the sites' pictures are details too.
        method_pictures += site_pictures
        site_pictures = []
    notices = (notice for run in comparison.runs for notice in run.get("notices", ()))
    return {
        "comparison": comparison,
        "verdict": verdict,
        "opening": words.opening(verdict),
        "sites": [header, *sites[:OPEN_SITES]],
        "more_sites": [header, *sites[OPEN_SITES:LISTED_SITES]],
        "notices": dict.fromkeys(notices),
        "site_pictures": site_pictures,
        "methods": words.methods(comparison),
        "method_table": summary_tables.method_table(comparison),
        "measure_table": summary_tables.measure_table(comparison),
        "method_pictures": method_pictures,
        "selects_round": any(
            run["config"]["train"].get("select") == "validation" for run in comparison.runs
        ),
    }
