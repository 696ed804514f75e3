"""One command from its config to its report."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from fedkin.api.method import traits_of
from fedkin.core.errors import InputError
from fedkin.core.names import slug
from fedkin.storage import claims, files, formats
from fedkin.storage.stores import Given, Place, StorePath, place
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.report import page, words
from fedkin_pipelines.results import ownership
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.results.runs import variant, write_config
from fedkin_pipelines.running import backends, baselines, dag, importance
from fedkin_pipelines.running.console import Reporter
from fedkin_pipelines.running.stages import Stages
from fedkin_pipelines.tracking.tracker import Tracker
from fedkin_pipelines.verdict import comparison, incentives


def default_out(name: str) -> Path:
    return Path("results") / slug(name)


def _stored_trials(experiment: Experiment, stages: Stages) -> tuple[list[RunSpec], bool]:
    """The trials as far as the folder's runs lead, and whether that is to their end."""
    trials: list[RunSpec] = []
    for batch in experiment.trials(stages.done):
        stages.of(batch)
        trials += batch
        if not all(spec.id in stages.done for spec in batch):
            return trials, False
    return trials, True


def dry_run(experiment: Experiment, out: Place) -> str:
    ownership.check(out)
    stages = Stages(out, Reporter())
    trials, tuned = _stored_trials(experiment, stages)
    runs = experiment.runs(stages.done) if tuned else experiment.untuned()
    found, needs = stages.of([*trials, *runs]), tuple(spec.id for spec in runs)
    if not tuned:
        needs += ("chosen runs",)
        found.append(
            dag.Stage("tune", "choose", tuple(spec.id for spec in trials), False, lambda: None)
        )
        found.append(dag.Stage("train", "chosen runs", ("choose",), False, lambda: None))
    if tuned and all(spec.id in stages.done for spec in runs):
        added = baselines.plan(experiment, runs, stages.done)
        found = stages.of([*trials, *runs, *added])
        needs += tuple(spec.id for spec in added)
    elif baselines.are_wanted(experiment.specs):
        found.append(dag.Stage("baselines", "as needed", needs, False, lambda: None))
        needs += ("baselines",)
    found.append(dag.Stage("compare", "summary.json", needs, False, lambda: None))
    return dag.outline(
        [*found, dag.Stage("report", "report.html", ("summary.json",), False, lambda: None)]
    )


@contextmanager
def locked(out: Place) -> Iterator[None]:
    """The folder for this command alone, unless writing to it would replace what is not fedkin's."""
    if isinstance(out, StorePath):
        ownership.check(out)
        with claims.claimed(out, Reporter().say):
            yield
        return
    try:
        ownership.check(out)
        out.mkdir(parents=True, exist_ok=True)
        lock = files.lock(out / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"Another command is writing to {out}. Wait for it, or choose another --out."
        ) from error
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
    experiment: Experiment, out: Given | None, quiet: bool = False, report: bool = True
) -> ResultsFolder:
    config = experiment.config
    folder = place(out) if out else default_out(config.name)
    with sigterm_interrupts(), locked(folder), Reporter(quiet) as reporter:
        for notice in experiment.notices:
            reporter.note(notice)
        stages, status = Stages(folder, reporter), "FAILED"
        stages.tracker = Tracker(experiment, folder, reporter.say)
        try:
            runs, added = _compute(experiment, stages)
            reported = [stages.done[spec.id] | variant(spec) for spec in runs]
            summary: dict[str, Any] = {
                "name": config.name,
                "runs": reported,
                "baselines": [stages.done[spec.id] | variant(spec) for spec in added],
                "tuning": experiment.tuning(stages.done),
                "notices": [
                    *experiment.fairness,
                    *experiment.doubts(stages.done),
                    *words.stopped_early(reported),
                ],
            }
            for notice in summary["notices"]:
                reporter.note(notice)
            stages.tracker.conclude(summary)
            found = publish(folder, summary, runs, report)
            status = "FINISHED" if found.ok else "FAILED"
            return found
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            stages.tracker.close(status)


def publish(
    folder: Place, summary: dict[str, Any], runs: Sequence[RunSpec] = (), report: bool = True
) -> ResultsFolder:
    ownership.check_file(folder / SUMMARY)
    files.write_versioned(folder / SUMMARY, formats.RESULTS, summary)
    found = ResultsFolder(folder)
    incentives.add_incentives(found)
    files.write_versioned(folder / SUMMARY, formats.RESULTS, found.summary)
    if report:
        every = comparison.federations(found)
        leaders = [
            contest.leader.runs[0]["id"]
            for contest in every[: page.DRAWN_FEDERATIONS]
            if contest.scored
        ]
        for spec in (spec for spec in runs if spec.id in leaders):
            importance.ensure(spec, folder / "runs" / spec.id)
        page.write(found, every)
    return found


def _compute(experiment: Experiment, stages: Stages) -> tuple[list[RunSpec], list[RunSpec]]:
    """Complete and return the command's runs, and their baselines.

    Ray starts only if something is left to train, and once for all of it.
    """
    stop, teachers = (
        threading.Event(),
        any(traits_of(spec.setup.method).trains_on_server for spec in experiment.specs),
    )
    with ExitStack() as stack:
        if experiment.link:
            from fedkin_pipelines.running.on_sites import OnSites

            stack.callback(experiment.link.carrier.close)
            stages.backend = sites = OnSites(experiment.link, stages.out)

        def complete(specs: Sequence[RunSpec]) -> None:
            before = set(stages.done)
            found, workers = stages.of(specs), 1
            for spec in (spec for spec in specs if spec.id in stages.done):
                if spec.id not in before or stages.done[spec.id]["config"] != spec.resolved():
                    write_config(stages.folder(spec), spec)
                if spec.id not in before:
                    stages.tracker.ended(stages.done[spec.id])
                    for notice in stages.done[spec.id]["notices"]:
                        stages.reporter.note(notice)
            if training := [
                spec for spec in specs if spec.id not in stages.done and not spec.members
            ]:
                if not hasattr(stages, "backend"):
                    stages.backend = backends.connect(
                        stack, experiment.config.cluster, teachers, stop, stages.reporter.say
                    )
                needs = {
                    (x.config.cluster, x.partition_key, x.setup.dealt, x.setup.train.epochs): x
                    for x in training
                }
                workers = min(
                    len(training),
                    *(
                        stages.backend.side_by_side(x.config.cluster, x.setup)
                        for x in needs.values()
                    ),
                )
            dag.execute(found, workers, stop)

        for trials in experiment.trials(stages.done):
            complete(trials)
        runs = experiment.runs(stages.done)
        complete(runs)
        added = baselines.plan(experiment, runs, stages.done)
        complete(added)
        if experiment.link:
            sites.gather([*runs, *added], stages.done, stages.reporter.note)
    return runs, added


def adopt(experiment: Experiment, out: Place, summary: dict[str, Any]) -> ResultsFolder:
    """Publish results that were computed elsewhere, and log those that MLflow does not have yet."""
    if all(run["mlflow_run_id"] for run in summary["runs"]):
        return publish(out, summary)
    stages, tracker = Stages(out, Reporter()), Tracker(experiment, out, Reporter().say)
    _stored_trials(experiment, stages)
    for run in (stages.done | {run["id"]: run for run in summary["runs"]}).values():
        tracker.ended(run)
    tracker.conclude(summary)
    found = publish(out, summary)
    tracker.close("FINISHED" if found.ok else "FAILED")
    return found
