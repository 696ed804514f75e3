"""Runs a command as its own process tree, and measures it."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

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


def measured(command: list[str], folder: Path) -> tuple[str, list[int]]:
    """The command's output, and its processes' memory each second."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process, samples = psutil.Popen(command, cwd=folder, stdout=out, stderr=log), []
        while process.poll() is None:
            try:
                samples.append(_memory(process))
            except psutil.Error:
                continue
            time.sleep(SAMPLE_SECONDS)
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
        return json.loads((Path(scratch) / "out/summary.json").read_text())["runs"], memory
