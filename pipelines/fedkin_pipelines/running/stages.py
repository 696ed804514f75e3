"""The stages of a command's runs, and the work of each."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fedkin.api.method import traits_of
from fedkin.core.errors import InputError, RunError
from fedkin.core.names import slug
from fedkin.runtime.outcome import RunOutcome
from fedkin.storage.checkpoints import Checkpoints
from fedkin.storage.stores import Place, StoreLost
from fedkin.user_code import opened_files
from fedkin_pipelines.planning import fingerprint
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results import runs
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.running import blending
from fedkin_pipelines.running.backends import Backend
from fedkin_pipelines.running.console import Reporter
from fedkin_pipelines.running.dag import Stage
from fedkin_pipelines.running.driver import Driver
from fedkin_pipelines.running.feature_cache import FeatureCache
from fedkin_pipelines.tracking.tracker import Tracker


class Stages:
    def __init__(self, out: Place, reporter: Reporter) -> None:
        self.out, self.reporter = out, reporter
        self.done: dict[str, Summary] = {}
        self.tracker: Tracker
        self.backend: Backend
        self._fronts = FeatureCache(reporter.say)
        self._failed: dict[str, str] = {}
        """The errors of stages that runs share."""

    def folder(self, spec: RunSpec) -> Place:
        return self.out / "runs" / spec.id

    def of(self, specs: Sequence[RunSpec]) -> list[Stage]:
        """In order, each once. Runs that are stored already go into `done`."""
        stages, alike = list[Stage](), defaultdict[tuple[str, int], dict[str, RunSpec]](dict)
        for spec in specs:
            alike[spec.training, spec.config.train.rounds][spec.lineage] = spec
        for spec in sorted(specs, key=lambda spec: bool(spec.members)):
            if spec.id not in self.done and (run := runs.cached_run(self.folder(spec), spec)):
                self.done[spec.id] = run
            data, partition = f"data-{spec.data_key[:10]}", f"partition-{spec.partition_key[:10]}"
            stages += [
                Stage("data", data, (), False),
                Stage("partition", partition, (data,), False),
            ]
            cached, needs = (
                spec.id in self.done,
                tuple(member.id for member in spec.members) or (partition,),
            )
            names = traits_of(spec.setup.method).stages
            if names and spec.start_stage:
                stored = bool(
                    Checkpoints(self.out / "stages" / spec.start_stage / "checkpoint").newest()
                )
                work = None if stored or cached else partial(self._start, spec)
                stages.append(Stage(names[0], spec.start_stage, needs, stored or cached, work))
                needs = (spec.start_stage,)
            kind = "pick" if spec.members else names[1] if names else "train"
            if len(variants := alike[spec.training, spec.config.train.rounds]) > 1:
                lineage = f"{slug(spec.method.name)}-{fingerprint.hash_of(sorted(variants))[:10]}"
                work = (
                    None
                    if cached
                    else partial(self._train, list(variants.values()), lineage, needs)
                )
                stages.append(
                    Stage(
                        kind,
                        shared := f"{lineage}-r{spec.config.train.rounds}",
                        needs,
                        cached,
                        work,
                    )
                )
                kind, needs = "evaluate", (shared,)
            elif spec.twin and (first := replace(spec, twin=0).id) not in self.done:
                needs = (first,)
            stages.append(
                Stage(
                    kind,
                    spec.id,
                    needs,
                    cached,
                    None if cached else partial(self._run, spec, needs),
                )
            )
        merged: dict[str, Stage] = {}
        for stage in stages:
            if stage.id not in merged or stage.work:
                merged[stage.id] = stage
        return list(merged.values())

    def _driver(self, spec: RunSpec, folder: Place) -> Driver:
        run = runs.describe(spec)

        def progress(done: int, rows: list[Summary]) -> None:
            self.reporter.progress(folder.name, done, spec.config.train.rounds)
            if folder == self.folder(spec):
                self.tracker.rounds(run, rows)

        progress(0, [])
        return Driver(
            replace(spec, setup=self._fronts.ready(spec.setup)),
            self.backend,
            folder,
            self.reporter.say,
            progress,
        )

    def _shared(self, name: str, needs: Sequence[str], work: Callable[[], None]) -> None:
        if error := self._error_before(needs) or _error_of(work):
            self._failed[name] = error
        self.reporter.end(name, "failed" if error else "done")

    def _error_before(self, needs: Sequence[str]) -> str | None:
        return next(filter(None, map(self._failed.get, needs)), None)

    def _relatives(self, folder: Place, lineage: str, needs: Sequence[str]) -> list[Place]:
        """The folders whose checkpoints a stage may go on from."""
        found = {
            *folder.parent.glob(f"{lineage}-r*"),
            *(self.out / "stages" / name for name in needs),
        }
        return sorted(found - {folder}, key=str)

    def _start(self, spec: RunSpec) -> None:
        name = str(spec.start_stage)
        self._shared(name, (), lambda: self._driver(spec, self.out / "stages" / name).start())

    def _train(self, variants: list[RunSpec], lineage: str, needs: Sequence[str]) -> None:
        """The rounds of runs that differ only in what acts after training. Each is evaluated on the way."""
        first = variants[0]
        folder = self.out / "stages" / f"{lineage}-r{first.config.train.rounds}"
        setup = replace(first.setup, variants=tuple(spec.setup.method for spec in variants))
        driver = self._driver(replace(first, setup=setup), folder)
        self._shared(
            folder.name, needs, partial(driver.train, self._relatives(folder, lineage, needs))
        )

    def _outcome(self, spec: RunSpec, needs: Sequence[str]) -> RunOutcome:
        if spec.members:
            return blending.blend(spec, self.out / "runs", self.done)
        starts = [*needs, *filter(None, [spec.start_stage])]
        return self._driver(spec, self.folder(spec)).finish(
            self._relatives(self.folder(spec), spec.lineage, starts)
        )

    def _with_members_files(self, spec: RunSpec) -> RunSpec:
        """A blend depends on every file that the runs in it have read."""
        read = dict(spec.opened_files)
        for member in spec.members:
            opened_files.merge(read, self.done[member.id].get("opened_files", {}))
        return replace(spec, opened_files=read)

    def _run(self, spec: RunSpec, needs: Sequence[str]) -> None:
        def work() -> None:
            runs.retire_outdated(self.folder(spec))
            runs.write_config(self.folder(spec), spec)
            outcome = self._outcome(spec, needs)
            for notice in outcome.notices:
                self.reporter.note(notice)
            self.done[spec.id] = runs.write_run(
                self.folder(spec), self._with_members_files(spec), outcome
            )

        if error := self._error_before(needs) or _error_of(work):
            self.done[spec.id] = runs.describe(spec) | {"error": error}
        run = self.done[spec.id]
        self.tracker.ended(run)
        if error:
            self.reporter.end(spec.id, f"failed. {error}")
        else:
            self.reporter.end(
                spec.id,
                f"{run['rounds']} round{'s' * (run['rounds'] != 1)} in {run['seconds']:.1f} s",
            )


def _error_of(work: Callable[[], None]) -> str | None:
    """A run that fails does not stop the others. Bad input, a lost store and interruptions do."""
    try:
        work()
    except (InputError, StoreLost):
        raise
    except (RunError, OSError) as error:
        return str(error)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None
