"""The driver's side of one run: it resumes, advances, checkpoints, and starts again when an actor is lost."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fedkin.core.errors import RunError, WorkerLost
from fedkin.runtime.outcome import RunOutcome, best_round
from fedkin.runtime.server import Server
from fedkin.storage.checkpoints import Checkpoints
from fedkin.storage.stores import Place
from fedkin.user_code import opened_files
from fedkin.user_code.opened_files import Digests
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.ownership import SELECTED
from fedkin_pipelines.results.predictors import PredictorWriter
from fedkin_pipelines.running.backends import Backend

REPORT_SECONDS, CHECKPOINT_SHARE, CHECKPOINT_SECONDS = 0.5, 0.05, 2.0


@dataclass
class Driver:
    spec: RunSpec
    backend: Backend
    folder: Place
    say: Callable[[str], None]
    progress: Callable[[int, list[dict[str, Any]]], None]
    hosts: int | None = None
    saved: int = -1
    """The round of the newest checkpoint."""
    replays: int | None = None
    """The round up to which it repeats a run, to get that round's models."""

    @property
    def last(self) -> int:
        return self.spec.config.train.rounds if self.replays is None else self.replays

    def start(self) -> None:
        """Only the method's `start`, kept as a checkpoint of round 0."""
        self._persist(
            lambda server, checkpoints: self.saved < 0 and self._save(server, checkpoints, 0), []
        )

    def train(self, relatives: list[Place]) -> None:
        """Only the rounds. `relatives` are folders whose checkpoints this run may go on from."""
        self._persist(self._rounds, relatives)

    def finish(self, relatives: list[Place]) -> RunOutcome:
        """The rounds and the last evaluation. A selected round is reached again from the last checkpoint before it."""
        outcome = self._persist(self._conclude, relatives)
        if (best := outcome.figures["selected_round"]) == self.last:
            return outcome
        kept = [
            path
            for folder in (self.folder, *relatives)
            for path in (folder, *folder.glob(f"{SELECTED}/*"))
        ]
        return outcome.with_models_of(
            replace(self, replays=best, progress=lambda *_: None).finish(kept)
        )

    def _persist(self, work: Callable[[Server, Checkpoints], Any], relatives: list[Place]) -> Any:
        settings, losses, reached = self.spec.config.cluster, 0, -1
        while True:
            checkpoints = (
                Checkpoints(self.folder / "checkpoint") if self.replays is None else self._kept(0)
            )
            manifest = checkpoints.newest(self.say, up_to=self.last) or self._inherit(
                checkpoints, relatives
            )
            self.saved = manifest.round if manifest else -1
            try:
                with self.backend.lease(
                    settings, self.spec.setup, manifest.hosts if manifest else self.hosts
                ) as leased:
                    server, self.hosts = leased
                    if manifest is None:
                        server.begin()
                    else:
                        checkpoints.restore(manifest, server)
                        opened_files.merge(self.spec.opened_files, manifest.opened_files)
                        self._tell_resumed(manifest.round, manifest.hosts)
                    return work(server, checkpoints)
            except WorkerLost as error:
                losses, reached = (1 if self.saved > reached else losses + 1), self.saved
                if losses > settings.retries:
                    raise RunError(
                        f"Actors were lost {losses} time(s) without progress. The last: {error}"
                    ) from error
                self.say(
                    f"{self.folder.name} lost an actor, and goes on from its last checkpoint. {error}"
                )

    def _tell_resumed(self, round: int, hosts: int) -> None:
        if round and self.replays is None:
            self.say(f"{self.folder.name} resumes after round {round}.")
        if hosts != self.hosts and self.spec.config.train.engine != "eager":
            self.say(
                f"It had {hosts} actor(s) and now has {self.hosts}, so its sums will round differently."
            )

    def _inherit(self, checkpoints: Checkpoints, relatives: list[Place]) -> Any:
        others = [Checkpoints(folder / "checkpoint") for folder in relatives]
        found = [
            (manifest, other) for other in others if (manifest := other.newest(up_to=self.last))
        ]
        if not found:
            return None
        manifest, other = max(found, key=lambda pair: pair[0].round)
        checkpoints.adopt(other, manifest)
        return manifest

    def _save(self, server: Server, checkpoints: Checkpoints, round: int) -> float:
        """Returns when the next one is due."""
        began = time.monotonic()
        checkpoints.save(server, self.hosts or 1, self._files_read(server))
        self.saved, now = round, time.monotonic()
        return now + max(CHECKPOINT_SECONDS, (now - began) / CHECKPOINT_SHARE)

    def _files_read(self, server: Server) -> Digests:
        """Return the files that the run's code has read, here or in the command's other runs, which may keep them."""
        if self.spec.setup.users_packages:
            opened_files.merge(self.spec.opened_files, server.files_read())
        return dict(self.spec.opened_files)

    def _kept(self, variant: int) -> Checkpoints:
        return Checkpoints(self.folder / SELECTED / str(variant) / "checkpoint")

    def _keep_for(self, best: list[int], checkpoints: Checkpoints) -> None:
        """Before a new checkpoint is taken: keep the last one for each variant whose best round follows it."""
        for place, round in enumerate(best):
            if checkpoints.latest and checkpoints.latest.round <= round and self.replays is None:
                self._kept(place).adopt(checkpoints, checkpoints.latest)

    def _rounds(self, server: Server, checkpoints: Checkpoints) -> None:
        rounds, every = self.last, self.spec.config.train.checkpoint_every
        done, due = max(self.saved, 0), time.monotonic() + CHECKPOINT_SECONDS
        while done < rounds:
            step = server.advance(
                min(rounds, (done // every + 1) * every) if every else rounds, REPORT_SECONDS
            )
            done = step.round
            for notice in step.notices:
                self.say(f"Note: {notice}")
            if done == rounds or (done % every == 0 if every else time.monotonic() >= due):
                self._keep_for(step.best, checkpoints)
                due = self._save(server, checkpoints, done)
            self.progress(done, step.rows)
        if self.saved < rounds:
            self._save(server, checkpoints, rounds)

    def _conclude(self, server: Server, checkpoints: Checkpoints) -> RunOutcome:
        self._rounds(server, checkpoints)
        outcome = server.conclude()
        self._files_read(server)
        selects = self.spec.config.train.select == "validation" and self.replays is None
        best = best_round(self.spec.setup, outcome.rounds) if selects else self.last
        if self.spec.config.train.keep_predictors and best == self.last:
            writer = PredictorWriter(self.folder, self.spec)
            for host in range(self.hosts or 1):
                while found := server.predictors(host):
                    writer.add(*found)
            writer.close()
        on_ray = self.spec.config.cluster.backend == "ray"
        return replace(
            outcome,
            figures=outcome.figures
            | {"actors": self.hosts if on_ray else 0, "selected_round": best},
        )
