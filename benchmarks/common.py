"""Runs a command as its own process tree, and measures it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from fedkin_pipelines import Results

SAMPLE_SECONDS = 1.0


def _memory(process: psutil.Process) -> int:
    """Proportional set size, so that pages shared between processes count once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        try:
            found = member.memory_full_info()
            total += getattr(found, "pss", found.rss)
        except psutil.Error:
            continue
    return total


def _sample(process: psutil.Popen, samples: list[int]) -> None:
    if sys.platform == "linux":  # this thread alone: reading memory maps must not take a core from what is timed
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            samples.append(_memory(process))
        time.sleep(SAMPLE_SECONDS)


def measured(command: list[str], folder: Path) -> tuple[str, list[int]]:
    """The command's output, and its processes' memory each second."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process, samples = psutil.Popen(command, cwd=folder, stdout=out, stderr=log), []
        sampler = threading.Thread(target=_sample, args=(process, samples))
        sampler.start()
        sampler.join()
        out.seek(0)
        log.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
        return out.read(), samples


def fedkin(settings: dict[str, object]) -> tuple[list[dict], list[int]]:
    """The runs of `fedkin run` as a user gets it, on Ray and with tracking on, and its memory."""
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        command = [sys.executable, "-m", "fedkin_pipelines", "run", *overrides, "--out", "out"]
        _, memory = measured(command, Path(scratch))
        results = Results(Path(scratch) / "out")
        return [run | {"history": results.rounds(run["id"]).to_pylist()} for run in results.runs], memory
