"""The stages of a command's runs, and the work of each."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from fedkin.checkpoint import Checkpoints
from fedkin.errors import InputError, RunError
from fedkin.method import traits_of
from fedkin.outcome import Outcome
from fedkin_pipelines import blending, results
from fedkin_pipelines.backends import Backend
from fedkin_pipelines.console import Reporter
from fedkin_pipelines.dag import Stage
from fedkin_pipelines.jobs import Job
from fedkin_pipelines.results import Summary
from fedkin_pipelines.tracking import Tracker
from fedkin_pipelines.training import Driver


class Stages:
    def __init__(self, out: Path, reporter: Reporter) -> None:
        self.out, self.reporter = out, reporter
        self.done: dict[str, Summary] = {}
        self.tracker: Tracker
        self.backend: Backend
        self._failed_starts: dict[str, str] = {}

    def folder(self, job: Job) -> Path:
        return self.out / "runs" / job.id

    def of(self, jobs: Sequence[Job]) -> list[Stage]:
        """In order, each once. Runs that are stored already go into `done`."""
        stages: list[Stage] = []
        for job in sorted(jobs, key=lambda job: bool(job.members)):
            if job.id not in self.done and (run := results.cached_run(self.folder(job), job)):
                self.done[job.id] = run
            data, partition = f"data-{job.data_key[:10]}", f"partition-{job.partition_key[:10]}"
            stages += [Stage("data", data, (), False), Stage("partition", partition, (data,), False)]
            cached, needs = job.id in self.done, tuple(member.id for member in job.members) or (partition,)
            names = traits_of(job.setup.method).stages
            if names and job.start_stage:
                stored = bool(Checkpoints(self.out / "stages" / job.start_stage / "checkpoint").newest())
                work = None if stored or cached else partial(self._start, job)
                stages.append(Stage(names[0], job.start_stage, needs, stored or cached, work))
                needs = (job.start_stage,)
            kind = "pick" if job.members else names[1] if names else "train"
            stages.append(Stage(kind, job.id, needs, cached, None if cached else partial(self._run, job)))
        merged: dict[str, Stage] = {}
        for stage in stages:
            if stage.id not in merged or stage.work:
                merged[stage.id] = stage
        return list(merged.values())

    def _driver(self, job: Job, folder: Path) -> Driver:
        run = results.describe(job)

        def progress(done: int, rows: list[Summary]) -> None:
            self.reporter.progress(job.id, done, job.config.train.rounds)
            self.tracker.rounds(run, rows)

        progress(0, [])
        return Driver(job, self.backend, folder, self.reporter.say, progress)

    def _start(self, job: Job) -> None:
        name = str(job.start_stage)
        if error := _error_of(self._driver(job, self.out / "stages" / name).start):
            self._failed_starts[name] = error
        self.reporter.say(f"{name}: {'failed' if error else 'done'}")

    def _outcome(self, job: Job) -> Outcome:
        if job.members:
            return blending.blend(job, self.out / "runs", self.done)
        relatives = [path for path in self.folder(job).parent.iterdir() if path.name.startswith(f"{job.lineage}-r")]
        relatives += [self.out / "stages" / job.start_stage] if job.start_stage else []
        return self._driver(job, self.folder(job)).train(sorted(set(relatives) - {self.folder(job)}))

    def _run(self, job: Job) -> None:
        def work() -> None:
            results.write_config(self.folder(job), job)
            outcome = self._outcome(job)
            for notice in outcome.notices:
                self.reporter.note(notice)
            self.done[job.id] = results.write_run(self.folder(job), job, outcome)

        if error := self._failed_starts.get(str(job.start_stage)) or _error_of(work):
            self.done[job.id] = results.describe(job) | {"error": error}
        run = self.done[job.id]
        self.tracker.ended(run)
        self.reporter.end(job.id, f"failed. {error}" if error else f"{run['rounds']} rounds in {run['seconds']:.1f} s")


def _error_of(work: Callable[[], None]) -> str | None:
    """A run that fails does not stop the others. Bad input and interruptions do."""
    try:
        work()
    except InputError:
        raise
    except (RunError, OSError) as error:
        return str(error)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None
