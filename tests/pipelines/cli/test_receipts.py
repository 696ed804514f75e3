"""A command that is answered from its receipt must give what planning it would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedkin_pipelines import Results
from fedkin_pipelines.cli.command_cache import CommandCache
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import fedkin

CONFIG = """
data: {source: sites, label: y}
model: linear
train: {rounds: 1}
cluster: {backend: inprocess}
tracking: {enabled: false}
"""
COMMAND = "run", "study.yaml", "--out", "out"


def write(site, rows=30):
    Path("sites", f"{site}.csv").write_text("a,y\n" + "".join(f"{row % 7},{row % 2}\n" for row in range(rows)))


@pytest.fixture
def repeats(monkeypatch):
    """Runs the command, and says whether its receipt answered."""
    monkeypatch.setattr("fedkin_pipelines.report.page.DRAWN_FEDERATIONS", 0)
    Path("sites").mkdir()
    write("north"), write("south")
    Path("study.yaml").write_text(CONFIG)
    answers, repeat = [], CommandCache.repeat
    monkeypatch.setattr(CommandCache, "repeat", lambda self: answers.append(repeat(self)) or answers[-1])

    def run(*more):
        assert fedkin(*COMMAND, *more).status == 0
        return answers[-1]

    return run


def test_it_prints_and_writes_what_the_usual_way_does(repeats):
    repeats()
    quick, summary = fedkin(*COMMAND), json.loads(Path("out/summary.json").read_text())
    assert repeats() and summary["runs"][0]["cached"]
    shutil.rmtree("cache/receipts")
    assert fedkin(*COMMAND)[:3] == quick[:3]
    assert json.loads(Path("out/summary.json").read_text()) == summary


def edit_in_place():
    path = Path("sites/north.csv")
    before = path.stat()
    path.write_text(path.read_text().replace("\n0,0", "\n9,0", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "cached"),
    [
        (edit_in_place, False),
        (lambda: write("east"), False),
        (lambda: Path("study.yaml").write_text(CONFIG + "seed: 1"), False),
        (lambda: next(Path("out/runs").glob("*/clients.parquet")).write_bytes(b""), False),
        (lambda: Path("out/report.html").unlink(), True),
    ],
)
def test_any_change_takes_the_usual_way(repeats, change, cached):
    assert [repeats(), repeats()] == [False, True]
    change()
    assert not repeats()
    assert Results("out").runs[0]["cached"] == cached and Path("out/report.html").exists()


@pytest.mark.full
def test_a_users_code_has_no_receipt_and_a_lost_store_is_filled_again(repeats):
    import_mlflow()  # which sets variables that a receipt depends on
    Path("net.py").write_text("from torch import nn\ndef net(shape, classes): return nn.Linear(shape[0], classes)")
    assert [repeats("model=net.py:net"), repeats("model=net.py:net")] == [False, False]
    assert [repeats("tracking.enabled=true"), repeats("tracking.enabled=true")] == [False, True]
    Path("mlflow.db").rename("other.db")
    shutil.copy("other.db", "mlflow.db")
    assert not repeats("tracking.enabled=true")


@pytest.mark.full
def test_a_cached_command_and_a_report_need_no_torch(repeats):
    code = "import sys; from fedkin_pipelines.cli import status_of; sys.exit(status_of() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *COMMAND], capture_output=True)
    for arguments in (COMMAND, ("report", "out")):
        assert (
            "fedavg"
            in subprocess.run(
                [sys.executable, "-c", code, *arguments], capture_output=True, check=True, text=True
            ).stdout
        )
