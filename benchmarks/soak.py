"""Kills an actor, the driver, a node or the head at seeded moments, and checks that nothing is lost.

Usage: soak.py [KILLS]. It starts a Ray of two nodes and an S3 server (seaweedfs) on loopback, as the tests do.
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from clusters import Cluster, is_alive, kill_tree, named, wait_for
from fedkin.storage.stores import place
from fedkin_pipelines import Results
from s3 import CREDENTIALS, S3

RUN = ["method=ditto", "partition.clients=8", "cluster.actors=2", "model.widths=[32]", "tracking.enabled=false"]
RUN += ["train={rounds: 150, per_round: 4, dropout: 0.1, eval_every: 10, checkpoint_every: 2}", "cluster.retries=50"]
VICTIMS = {"ray::ClientActor": 10, "ray::ServerActor": 7, "node": 3, "driver": 2, "head": 2}
LINGER_SECONDS = 90


class Study:
    """One run, on a cluster that is replaced as it dies."""

    def __init__(self, uri: str, log: Path) -> None:
        self.uri, self.log = uri, log
        self.start_cluster()

    def start_cluster(self) -> None:
        self.cluster = Cluster()
        self.cluster.start_head(cpus=1)
        self.cluster.start_worker(cpus=1)
        self.start_driver()

    def start_driver(self) -> None:
        line = [sys.executable, "-m", "fedkin_pipelines", "run", *RUN, f"cluster.address={self.cluster.address}"]
        with self.log.open("a") as log:
            options = {"cwd": self.log.parent, "env": self.cluster.env, "stdout": log, "stderr": log}
            self.driver = subprocess.Popen([*line, "--out", self.uri], **options)

    def actors(self, title: str) -> list[psutil.Process]:
        return [actor for node in self.cluster.nodes if node.poll() is None for actor in named(node, title)]

    def wait_for_moment(self, rng: random.Random) -> None:
        """Mostly a moment in training, checkpoints included; sometimes one in starting or recovering."""

        def saved() -> set[object]:
            return set(place(self.uri).rglob("round-*.json"))

        before, early = saved(), rng.random() < 0.3
        while not early and self.driver.poll() is None and saved() <= before:
            time.sleep(0.2)
        time.sleep(rng.uniform(0, 4 if early else 0.3))

    def kill(self, victim: str, rng: random.Random) -> bool:
        if victim.startswith("ray::"):
            with contextlib.suppress(psutil.Error, IndexError):
                rng.choice(self.actors(victim)).kill()
                return True
            return False
        if victim == "node":
            kill_tree(self.cluster.nodes[-1])
            self.cluster.start_worker(cpus=1)
            return True
        orphans = self.actors("ray::ClientActor")
        self.driver.kill()
        self.driver.wait()
        if victim == "head":  # the driver ran there, and only the store is left
            self.cluster.__exit__()
        self.start_cluster() if victim == "head" else self.start_driver()
        wait_for(lambda: not any(map(is_alive, orphans)), "a dead driver's actors to end", LINGER_SECONDS)
        return True

    def ending(self) -> tuple:
        with self.cluster:
            if self.driver.wait():
                sys.exit(f"The run failed:\n{self.log.read_text()[-3000:]}")
        results = Results(self.uri)
        return results.runs[0]["digest"], results.rounds().select(["round", "accuracy", "bytes_up"]).to_pylist()


def soak(kills: int, store: S3, folder: Path) -> None:
    expected, rng = Study(store.uri("calm"), folder / "calm.log").ending(), random.Random(0)
    done, runs = dict.fromkeys(VICTIMS, 0), 0
    while sum(done.values()) < kills:
        study = Study(store.uri(f"run{(runs := runs + 1)}"), folder / f"{runs}.log")
        while sum(done.values()) < kills and study.driver.poll() is None:
            study.wait_for_moment(rng)
            (victim,) = rng.choices(list(VICTIMS), list(VICTIMS.values()))
            done[victim] += study.driver.poll() is None and study.kill(victim, rng)
        if study.ending() != expected:
            sys.exit(f"Run {runs} ended differently after these kills: {done}")
        print(f"{done} in {runs} run(s): the same digest and history each time.", flush=True)


if __name__ == "__main__":
    os.environ.update(CREDENTIALS)
    with tempfile.TemporaryDirectory() as scratch, S3() as server:
        soak(int(sys.argv[1]) if sys.argv[1:] else 200, server, Path(scratch))
