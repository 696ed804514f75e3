"""Runs a command as its own process tree, and measures it."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from fedkin_pipelines import Results

SAMPLE_SECONDS, TURNS = 1.0, 3
DRIVERS = Path(__file__).with_name("drivers")
Meter = Callable[[psutil.Process], int]


def medians(turn: Callable[[], Sequence[float]], turns: int = TURNS) -> list[float]:
    """Of each figure that a turn gives."""
    return list(map(statistics.median, zip(*(turn() for _ in range(turns)))))


def resident_memory(process: psutil.Process) -> int:
    """Every process's own and inherited pages, and mapped files once. Walking page tables would slow what is timed."""
    found = []
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            found.append(member.memory_info())
    shared = [getattr(info, "shared", 0) for info in found]
    return sum(info.rss for info in found) - sum(shared) + max(shared, default=0)


def measured(command: list[str], folder: Path, meter: Meter = resident_memory) -> tuple[str, list[int]]:
    """The command's output, and its processes' memory each second."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process, samples = psutil.Popen(command, cwd=folder, stdout=out, stderr=log), []
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                samples.append(meter(process))
            time.sleep(SAMPLE_SECONDS)
        out.seek(0)
        log.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
        return out.read(), samples


def peer(python: str, driver: str, *arguments: str) -> tuple[float, float, int]:
    """A driver's seconds a round, its accuracy, and its peak memory."""
    output, memory = measured([python, "-B", str(DRIVERS / driver), *arguments], DRIVERS)
    found = json.loads(next(line for line in output.splitlines() if line.startswith('{"s_per_round"')))
    return found["s_per_round"], found["accuracy"], max(memory)


def settings_for(work) -> dict[str, object]:
    """One of the peers' workloads as a config."""
    train = {"rounds": work.rounds, "per_round": work.per_round, "batch": work.batch, "lr": work.lr, "eval_every": 0}
    partition = {"kind": "iid", "clients": work.clients}
    return {
        "data.source": "fashion-mnist",
        "partition": partition,
        "split.test": 0,
        "model": work.model,
        "train": train,
    }


def fedkin(settings: dict[str, object], meter: Meter = resident_memory) -> tuple[list[dict], list[int]]:
    """The runs of `fedkin run` as a user gets it, on Ray and with tracking on, and its memory."""
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        command = [sys.executable, "-m", "fedkin_pipelines", "run", *overrides, "--out", "out"]
        began, (_, memory) = time.time(), measured(command, Path(scratch), meter)
        results = Results(Path(scratch) / "out")
        times = {"began": began, "ended": time.time()}
        return [run | times | {"history": results.rounds(run["id"]).to_pylist()} for run in results.runs], memory
