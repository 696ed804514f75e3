"""A site's results folders: one for each study, as of a federation with one client. They never leave it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkin.api.predictor import Blend, Predictor
from fedkin.core.names import slug
from fedkin.runtime.outcome import FinalScores, RunOutcome
from fedkin.sites.protocol.wire import SiteRefusal
from fedkin.storage import files, formats, packs
from fedkin.tasks.scores import ClientMetrics, Scores
from fedkin_pipelines.results import ownership, runs
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.results.predictors import PredictorWriter
from fedkin_pipelines.site_agent.runtime import SiteRuntime

RESULTS = "results"
WITH_THE_ANALYST = ("bytes_up", "bytes_down", "seconds", "seconds_per_round")
ALONE = "These are one site's own results. The rounds, the traffic and the comparison of sites are with the analyst."


def folder_of(site: Path, study: str) -> Path:
    return site / RESULTS / slug(study)


def _run_folder(results: Path, run: str) -> Path:
    if not ownership.STAGE.fullmatch(run) or run != Path(run).name:
        raise SiteRefusal("the order names no run")
    return results / "runs" / run


def write(
    site: Path,
    own: SiteRuntime,
    name: str,
    round: int,
    marks: ClientMetrics,
    predictor: Predictor | Blend | None,
    more: dict[str, Any],
) -> None:
    """`more` are further figures of the run."""
    spec, client = own.spec, own.client
    results, population = folder_of(site, spec.config.name), spec.setup.population
    shares = {part: every.of_clients([client]) for part, every in population.shares.items()}
    population = replace(population, names=[own.rows.site], shares=shares)
    spec = replace(
        spec,
        setup=replace(spec.setup, population=population, dealt=(spec.setup.model_of(client).name,)),
    )
    scores, folder = Scores(spec.setup.task, {0: marks}), _run_folder(results, name)
    row, more = (
        {"round": round, "seconds": 0.0} | scores.figures(),
        more | dict.fromkeys(WITH_THE_ANALYST),
    )
    outcome = RunOutcome.of(spec.setup, [row], [FinalScores(round, scores)], [], more, [ALONE])
    outcome.clients[0] |= {key: more[key] for key in more.keys() & {"epsilon"}}
    ownership.check(results)
    runs.write_config(folder, own.spec)
    if predictor is not None:
        (writer := PredictorWriter(folder, spec)).add(packs.pack(**{"0": predictor}), [0])
        writer.close()
    _summarise(
        results,
        spec.config.name,
        _listed(results) | {name: runs.write_run(folder, spec, outcome) | {"id": name}},
    )
    files.write_versioned(folder / "about.json", formats.RESULTS, _listed(results)[name])


def _listed(results: Path) -> dict[str, dict[str, Any]]:
    try:
        summary = files.read_versioned(results / SUMMARY, formats.RESULTS, "runs")
    except files.Unreadable:
        return {}
    return {run["id"]: run for run in (*summary["runs"], *summary.get("baselines", ()))}


def _summarise(results: Path, name: str, listed: Mapping[str, Any]) -> None:
    runs = [run for run in listed.values() if not run.get("baseline")]
    baselines = [run for run in listed.values() if run.get("baseline")]
    summary = {"name": name, "runs": runs, "baselines": baselines, "tuning": [], "notices": []}
    files.write_versioned(results / SUMMARY, formats.RESULTS, summary)


def _about(results: Path, run: str) -> dict[str, Any] | None:
    """A run as a summary has it."""
    try:
        found = files.read_versioned(
            _run_folder(results, run) / "about.json", formats.RESULTS, "id"
        )
    except files.Unreadable:
        return None
    return {key: value for key, value in found.items() if key != "format"}


def report(site: Path, study: str, reported: Mapping[str, Mapping[str, Any]]) -> None:
    """List the runs that the analyst's command reports, without the trials that led to them."""
    results, listed = folder_of(site, study), {}
    for name, variant in reported.items():
        if run := _about(results, name):
            run["config"]["label"] = variant.get("label")
            listed[name] = run | {
                key: variant[key]
                for key in ("swept", "tuned", "grid", "idle", "baseline", "own_passes")
            }
            if variant.get(
                "unserved"
            ):  # so that the site's own verdict does not take it for joining
                listed[name]["bytes_down"] = 0
    if listed:
        _summarise(results, study, listed)
