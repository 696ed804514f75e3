"""What differs on a cluster's node, on Windows and macOS, and in stores other than S3."""

import ast
import errno
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow.fs
import pytest
from filelock import Timeout

from fedkin import InputError
from fedkin.core.row_file import RowFile
from fedkin.storage import files, leases, memory, stores
from helpers import ROOT

UNIX_ONLY = {"resource", "fcntl", "pwd", "grp", "termios", "pty", "tty", "posix", "syslog", "readline"}


def test_no_file_imports_at_its_top_what_windows_lacks():
    found = []
    for folder in ("platform", "actors", "pipelines", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.parse(path.read_bytes()).body:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                if UNIX_ONLY.intersection([*names, getattr(node, "module", None)]):
                    found.append(path)
    assert found == []


def test_rows_and_memory_without_the_calls_of_unix(monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    monkeypatch.delattr(psutil, "RLIMIT_AS", raising=False)
    monkeypatch.delattr(psutil.Process, "rlimit", raising=False)
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("missing"))
    array = np.arange(60.0).reshape(20, 3)
    np.save("x.npy", array)
    rows = np.array([7, 8, 9, 2, 2, 19, 0])
    assert (RowFile.of(Path("x.npy")).read(rows) == array[rows]).all()
    assert 0 < memory.available() < memory.granted()


@pytest.mark.parametrize(
    ("line", "tree", "name"),
    [("0::/slurm/job/step", "", "memory.max"), ("4:cpu,memory:/slurm/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_tightest_limit_above_the_process_counts(monkeypatch, line, tree, name):
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path("groups"))
    Path("own").write_text(f"9:pids:/other\n{line}\n")
    for group, limit in {"slurm": 900, "slurm/job": 700, "slurm/job/step": "max", "other": 5}.items():
        files.write(Path("groups", tree, group, name), f"{limit}\n")
    assert memory.granted() == 700
    with pytest.raises(InputError, match="would need"):
        memory.require(1 << 25, "The rows", "")


def test_a_slurm_job_without_cgroups_keeps_to_its_memory(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert memory.granted() > 300 << 20
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert memory.granted() == 300 << 20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "200")
    assert memory.granted() == 200 << 20


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)


def test_without_flock_a_live_holder_keeps_the_lock_and_a_dead_one_elsewhere_loses_it(no_flock, monkeypatch):
    path = Path(".lock")
    with files.lock(path).acquire(timeout=0):
        holder = path.read_text()
        with pytest.raises(Timeout):
            files.lock(path).acquire(timeout=0)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
    path.write_text(re.sub("host=.*", "host=another-node", holder).replace("duration=30.0", "duration=0.5"))
    with files.lock(path).acquire(timeout=0):
        assert "another-node" not in path.read_text()


def test_a_command_that_loses_its_lease_is_stopped(no_flock, monkeypatch):
    stopped = threading.Event()
    monkeypatch.setattr(leases._thread, "interrupt_main", stopped.set)
    with files.lock(Path(".lock")):
        Path(".lock").unlink()
        assert stopped.wait(60)


def test_a_file_of_the_users_is_never_taken_for_a_lock():
    Path(".lock").write_text("my notes\n")
    with pytest.raises(InputError, match="not fedkin's"):
        files.lock(Path(".lock"))


@pytest.mark.skipif(not hasattr(pyarrow.fs, "AzureFileSystem"), reason="this pyarrow has no Azure")
@pytest.mark.parametrize(
    "uri",
    ["abfs://account.blob.core.windows.net/box/a/b", "abfs://box@account.dfs.core.windows.net/a/b"],
)
def test_azures_container_may_stand_in_either_place(uri):
    assert stores.place(f"{uri}?credential_kind=anonymous").inner == "box/a/b"  # This sends no request.
    with pytest.raises(InputError, match="no password"):
        stores.place(f"{uri}?tenant_id=a&client_id=b&client_secret=c")


class EmptiesFirst:
    """Opens an object for writing as Azure does, by emptying it, and may be killed right then."""

    type_name = "abfs"

    def __init__(self, can_rename):
        self.disk = pyarrow.fs.LocalFileSystem()
        self.can_rename = can_rename
        self.is_killed = False

    def __getattr__(self, name):
        return getattr(self.disk, name)

    def open_output_stream(self, path, compression):
        Path(path).write_bytes(b"")
        if self.is_killed:
            raise KeyboardInterrupt
        return self.disk.open_output_stream(path, compression=compression)

    def move(self, source, target):
        if not self.can_rename:
            raise NotImplementedError
        self.disk.move(source, target)


@pytest.mark.parametrize("can_rename", [True, False])
def test_a_kill_during_an_upload_leaves_the_old_object(monkeypatch, tmp_path, can_rename):
    fs = EmptiesFirst(can_rename)
    store = SimpleNamespace(fs=fs, root=tmp_path.as_posix(), fences={}, attempt=lambda call: call())
    monkeypatch.setattr(stores, "_open_store", lambda *_: store)
    summary = stores.place("abfs://account/box/summary.json")
    files.write(summary, "first")
    files.write(summary, "second")
    assert os.listdir("box") == ["summary.json"]
    fs.is_killed = True
    with pytest.raises(KeyboardInterrupt):
        files.write(summary, "third")
    assert summary.read_bytes() == b"second"


@pytest.mark.parametrize(("query", "seconds"), [("", 15), ("?scheme=http", 15), ("?retry_limit_seconds=2", 2)])
def test_calls_to_googles_store_fail_soon(query, seconds):
    fs = stores.ObjectStore("gs://anonymous@bucket", query).fs  # This sends no request.
    _, (options,) = fs.__reduce__()
    assert options["retry_time_limit"].total_seconds() == seconds
