"""Kills the driver or an actor at seeded random moments, and checks that nothing is lost. Usage: soak.py [KILLS]"""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from fedkin_pipelines import Results

RUN = ["method=fedprism", "partition.clients=8", "cluster.actors=2", "model.widths=[32]"]
RUN += ["train={rounds: 300, per_round: 4, dropout: 0.1, eval_every: 10, checkpoint_every: 2}"]
VICTIMS = {"driver": 3, "ray::ClientActor": 4, "ray::ServerActor": 3}
LINGER_SECONDS = 90


def start(out: Path) -> psutil.Popen:
    with out.with_suffix(".log").open("a") as log:
        line = [sys.executable, "-m", "fedkin_pipelines", "run", *RUN, "--out", str(out)]
        return psutil.Popen(line, cwd=out.parent, stdout=log, stderr=subprocess.STDOUT)


def ending(process: psutil.Popen, out: Path) -> tuple:
    if process.wait():
        sys.exit(f"The run failed:\n{out.with_suffix('.log').read_text()[-3000:]}")
    results = Results(out)
    return results.runs[0]["digest"], results.rounds().select(["round", "accuracy", "bytes_up"]).to_pylist()


def family(process: psutil.Process, title: str = "") -> list[psutil.Process]:
    found = []
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * "".join(child.cmdline()).startswith(title)
    return found


def has_stayed(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_moment(process: psutil.Popen, out: Path, rng: random.Random) -> None:
    """Mostly a moment in training, checkpoints included; sometimes one in starting or recovering."""

    def saved() -> set[Path]:
        return set(out.glob("runs/*/checkpoint/round-*.json"))

    before, early = saved(), rng.random() < 0.2
    while not early and process.poll() is None and saved() <= before:
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 10 if early else 0.5))


def soak(kills: int, folder: Path) -> None:
    expected, rng = ending(start(folder / "calm"), folder / "calm"), random.Random(0)
    done, runs, orphans = dict.fromkeys(VICTIMS, 0), 0, []
    while sum(done.values()) < kills:
        runs += 1
        out = folder / f"run{runs}"
        process = start(out)
        while sum(done.values()) < kills and process.poll() is None:
            wait_for_moment(process, out, rng)
            (victim,) = rng.choices(list(VICTIMS), list(VICTIMS.values()))
            targets = [process] * (process.poll() is None) if victim == "driver" else family(process, victim)
            if targets:
                orphans += [(child, time.monotonic()) for child in family(process) if victim == "driver"]
                with contextlib.suppress(psutil.Error):
                    rng.choice(targets).kill()
                    done[victim] += 1
                if victim == "driver":
                    process.wait()
                    process = start(out)
        if ending(process, out) != expected:
            sys.exit(f"Run {runs} ended differently after these kills: {done}")
    for child, since in orphans:
        while has_stayed(child):
            if time.monotonic() - since > LINGER_SECONDS:
                sys.exit(f"Process {child.pid} outlived its driver by {LINGER_SECONDS} s.")
            time.sleep(0.5)
    print(f"{done} in {runs} run(s): the same digest and history each time, and no process left.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        soak(int(sys.argv[1]) if sys.argv[1:] else 50, Path(scratch))
