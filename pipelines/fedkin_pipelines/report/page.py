"""report.html: one file that needs no network."""

import jinja2
import matplotlib

from fedkin.storage import files
from fedkin_pipelines.report import comparison, drawing, overview, tables, verdict, views
from fedkin_pipelines.results import ownership
from fedkin_pipelines.results.folder import ResultsFolder

DRAWN_FEDERATIONS = 12


def write(results: ResultsFolder) -> None:
    every = comparison.federations(results)
    with matplotlib.rc_context(drawing.STYLE):
        sections = [
            {
                "title": federation.title,
                "verdict": verdict.verdict(federation),
                "cells": tables.cells(federation),
                "seeds": max(len(contender.runs) for contender in federation.contenders),
                "on_validation": federation.on_validation,
                "pictures": [*overview.pictures(federation), *views.pictures(federation)] if drawn else [],
            }
            for drawn, federation in ((place < DRAWN_FEDERATIONS, found) for place, found in enumerate(every))
        ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        name=results.summary["name"],
        sections=sections,
        ranks=tables.rank_table(every),
        failed=[run for run in results.runs if run["status"] != "finished"],
        notices=dict.fromkeys(notice for run in results.runs for notice in run.get("notices", ())),
        tuning=results.summary["tuning"],
    )
    ownership.check_file(results.folder / ownership.REPORT)
    files.write(results.folder / ownership.REPORT, page)
