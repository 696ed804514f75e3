"""report.html, one file that needs no network, and verdict.json."""

from typing import Any

import jinja2
import matplotlib

from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.report import words
from fedkin_pipelines.report.plots import committee, drawing, overview, tradeoffs, views
from fedkin_pipelines.report.tables import summary_tables
from fedkin_pipelines.results import ownership
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.verdict import comparison
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.joining import JoiningVerdict

DRAWN_FEDERATIONS, OPEN_SITES, LISTED_SITES = 12, 20, 1000


def _section(joining: JoiningVerdict, drawn: bool) -> dict[str, Any]:
    contest = joining.contest
    header, *sites = summary_tables.sites(joining, OPEN_SITES)
    for_sites = list(committee.pictures(joining)) if drawn else []
    of_methods = [*overview.pictures(contest), *views.pictures(contest)] if drawn else []
    return {
        "contest": contest,
        "joining": joining,
        "opening": words.opening(joining),
        "sites": [header, *sites[:OPEN_SITES]],
        "more_sites": [header, *sites[OPEN_SITES:LISTED_SITES]],
        "notices": dict.fromkeys(
            notice for run in contest.runs for notice in run.get("notices", ())
        ),
        "committee": for_sites * joining.judged,
        "methods": words.methods(contest),
        "cells": summary_tables.cells(contest),
        "measures": summary_tables.measures(contest),
        "pictures": of_methods + for_sites * (not joining.judged),
        "selected": any(
            run["config"]["train"].get("select") == "validation" for run in contest.runs
        ),
    }


def write(
    results: ResultsFolder, every: list[Comparison] | None = None, folder: Place | None = None
) -> None:
    """`every` is the results' federations, if they are at hand. The files go into the results' folder, or `folder`."""
    folder = folder or results.folder
    every = comparison.federations(results) if every is None else every
    joinings = list(map(JoiningVerdict, every))
    for name in (ownership.VERDICT, ownership.REPORT):
        ownership.check_file(folder / name)
    verdict = {"federations": [joining.described() for joining in joinings]}
    files.write_versioned(folder / ownership.VERDICT, formats.VERDICT, verdict)
    with matplotlib.rc_context(drawing.STYLE):
        sections = [
            _section(joining, place < DRAWN_FEDERATIONS) for place, joining in enumerate(joinings)
        ]
        costs = list(tradeoffs.pictures(every))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        name=results.summary["name"],
        sections=sections,
        tradeoffs=costs,
        ranks=summary_tables.rank_table(every),
        failed=results.failed,
        tuning=summary_tables.tuning(results, every),
        notices=results.summary.get("notices", ()),
    )
    files.write(folder / ownership.REPORT, page)
