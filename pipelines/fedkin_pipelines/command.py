"""One command from its config to its report."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedkin import files
from fedkin.errors import InputError
from fedkin.method import traits_of
from fedkin.packs import FORMAT
from fedkin_pipelines import backends, components, dag, results
from fedkin_pipelines import config as configs
from fedkin_pipelines.console import Reporter
from fedkin_pipelines.experiment import Experiment
from fedkin_pipelines.jobs import Job
from fedkin_pipelines.report import comparison, page
from fedkin_pipelines.results import Results
from fedkin_pipelines.stages import Stages
from fedkin_pipelines.tracking import Tracker


def run(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
    model: Any = None,
    method: Any = None,
    quiet: bool = False,
) -> Results:
    """Run an experiment, or finish what is missing of it, as `fedkin run` does.

    `config` is a path or a dict, whose keys may be dotted. `data`, `model` and `method` may be live objects, here or
    in the dict; a list of methods is a sweep. Bad input raises `InputError`; a failed run shows in `Results.ok`.
    """
    given = {"data.source": data, "model": model, "sweep.method" if isinstance(method, list) else "method": method}
    raw = configs.read(config, [(key, value) for key, value in given.items() if value is not None])
    return execute(Experiment(raw), out, quiet)


def default_out(name: str) -> Path:
    return Path("results") / components.slug(name)


def dry_run(experiment: Experiment, out: Path) -> str:
    stages = Stages(out, Reporter())
    found = stages.of(experiment.trials)
    if all(job.id in stages.done for job in experiment.trials):
        runs = experiment.runs(stages.done)
        found, needs = stages.of([*experiment.trials, *runs]), tuple(job.id for job in runs)
    else:
        found.append(dag.Stage("tune", "choose", tuple(job.id for job in experiment.trials), False, lambda: None))
        found.append(dag.Stage("train", f"{len(experiment.points)} chosen runs", ("choose",), False, lambda: None))
        needs = (found[-1].id,)
    found.append(dag.Stage("compare", "summary.json", needs, False, lambda: None))
    return dag.outline([*found, dag.Stage("report", "report.html", ("summary.json",), False, lambda: None)])


@contextmanager
def locked(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another command is writing to {out}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write results to {out}: {error.strerror}.") from error
    with lock:
        yield


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """SIGTERM unwinds the command, as Ctrl-C does."""

    def interrupt(*_: Any) -> None:
        received.append(signal.SIGTERM)
        raise KeyboardInterrupt  # the one exception that Ray's blocking calls pass on as it is

    received: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, interrupt) if main else None
    try:
        yield
    except KeyboardInterrupt:
        if received:
            raise SystemExit(128 + received[0]) from None
        raise
    finally:
        if main:
            signal.signal(signal.SIGTERM, before)


def execute(
    experiment: Experiment, out: str | os.PathLike[str] | None, quiet: bool = False, report: bool = True
) -> Results:
    config = experiment.config
    folder = Path(out) if out else default_out(config.name)
    with locked(folder), sigterm_interrupts(), Reporter(quiet) as reporter:
        if (folder / results.SUMMARY).exists():
            Results(folder)  # never write over a later format, or over somebody else's file
        for notice in experiment.notices:
            reporter.note(notice)
        stages, status = Stages(folder, reporter), "FAILED"
        stages.tracker = Tracker(
            config.tracking, config.name, folder, [job.id for job in experiment.jobs], reporter.say
        )
        try:
            runs = _compute(experiment, stages)
            ids = stages.tracker.run_ids()
            summaries = [stages.done[job.id] | {"mlflow_run_id": ids.get(job.id)} for job in runs]
            summary = {
                "format": FORMAT,
                "name": config.name,
                "runs": summaries,
                "tuning": experiment.tuning(stages.done),
            }
            found = publish(folder, summary, report)
            status = "FINISHED" if found.ok else "FAILED"
            return found
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            stages.tracker.close(status)


def publish(folder: Path, summary: dict[str, Any], report: bool = True) -> Results:
    files.write_json(folder / results.SUMMARY, summary)
    found = Results(folder)
    comparison.add_incentives(found)
    files.write_json(folder / results.SUMMARY, found.summary)
    if report:
        page.write(found)
    return found


def _compute(experiment: Experiment, stages: Stages) -> list[Job]:
    """Ray starts only if something is left to train, and once for all of it."""
    stop, teachers = threading.Event(), any(traits_of(job.setup.method).trains_on_server for job in experiment.jobs)
    with ExitStack() as stack:

        def complete(jobs: Sequence[Job]) -> None:
            found, workers = stages.of(jobs), 1
            for job in jobs:
                if stages.done.get(job.id, {}).get("cached"):
                    results.write_config(stages.folder(job), job)
                    stages.tracker.ended(stages.done[job.id])
                    for notice in stages.done[job.id]["notices"]:
                        stages.reporter.note(notice)
            if training := [job for job in jobs if job.id not in stages.done and not job.members]:
                if not hasattr(stages, "backend"):
                    stages.backend = backends.connect(
                        stack, experiment.config.cluster, teachers, stop, stages.reporter.say
                    )
                needs = {(job.config.cluster, len(job.setup.population.names)) for job in training}
                workers = min(len(training), *(stages.backend.side_by_side(*need) for need in needs))
            dag.execute(found, workers, stop)

        complete(experiment.trials)
        runs = experiment.runs(stages.done)
        complete(runs)
    return runs


def adopt(experiment: Experiment, out: Path, summary: dict[str, Any]) -> Results:
    """Publish results that were computed elsewhere, and log those that MLflow does not have yet."""
    config, missing = experiment.config, [run for run in summary["runs"] if not run["mlflow_run_id"]]
    if not missing:
        return publish(out, summary)
    tracker = Tracker(config.tracking, config.name, out, [job.id for job in experiment.jobs], Reporter().say)
    for run in missing:
        tracker.ended(run)
    ids = tracker.run_ids()
    for run in missing:
        run["mlflow_run_id"] = ids[run["id"]]
    found = publish(out, summary)
    tracker.close("FINISHED" if found.ok else "FAILED")
    return found
