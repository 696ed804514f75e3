"""`fedkin submit --address slurm`, against a real Slurm."""

import json
import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fedkin import InputError
from fedkin_pipelines import Results
from fedkin_pipelines.deploy import slurm_commands
from helpers import fedkin, finish, run
from namespaces import until
from slurm import running_slurm

SLOW_MODEL = """
import os, time
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        if os.path.exists("slow"):
            time.sleep(0.1)
        return super().forward(x)

def net(shape, classes):
    return Net(shape[0], classes)
"""
OBSERVANT_MODEL = """
import json, os, sys
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            # What is read through os.environ would be given the driver's value.
            seen = {name: os.path.expandvars("$" + name) for name in ("HOME", "RAY_AUTH_TOKEN", "RAY_AUTH_MODE")}
            seen |= {"cores": len(os.sched_getaffinity(0)), "cluster": ray.cluster_resources()}
            with open(os.path.join(SEEN, os.path.expandvars("$SLURMD_NODENAME")), "w") as file:
                json.dump(seen, file)
        return super().forward(x)

def net(shape, classes):
    return Net(shape[0], classes)
"""
STUDY = """
data: {source: rows.csv, label: y}
partition: {kind: iid, clients: 2}
model: model.py:net
method: fedavg
train: {rounds: 3, engine: eager}
tracking: {enabled: false}
"""
SQUEUE = """#!/bin/sh
# The job's time is up from the start, and after a requeue it has all the time that it needs.
if [ -z "$SLURM_RESTART_COUNT" ]; then echo 0:01; else exec {squeue} "$@"; fi
"""


@pytest.fixture(scope="module")
def cluster():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_jobs()


@pytest.fixture(autouse=True)
def study(scratch):
    Path("study.yaml").write_text(STUDY)
    Path("model.py").write_text(SLOW_MODEL)
    Path("rows.csv").write_text("x,y\n" + "".join(f"{row % 7},{row % 3 == 0}\n" for row in range(60)))


def printed():
    return Path("hub.log").read_text()


def processes_of(slurm):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            variables = process.environ()
            if "SLURM_JOB_ID" in variables and variables.get("SLURM_CONF") == slurm.env["SLURM_CONF"]:
                found.append(process)
    return found


def digest_without_slurm(*settings):
    study = {"data": {"source": "rows.csv", "label": "y"}, "partition": {"kind": "iid", "clients": 2}}
    study |= {"model": "model.py:net", "method": "fedavg", "train": {"rounds": 3, "engine": "eager"}}
    return run(study, *settings, out="plain").runs[0]["digest"]


@pytest.mark.full
def test_ray_across_two_nodes_keeps_to_its_grant_and_leaves_nothing(slurm):
    out = Path("it's 100%j $(touch hacked)")
    Path("seen").mkdir()
    Path("model.py").write_text(f"SEEN = {os.path.abspath('seen')!r}{OBSERVANT_MODEL}")
    long_folder = Path("t" * 80).absolute()
    long_folder.mkdir()
    options = "--nodes=2 --ntasks-per-node=1 --gpus-per-node=1 --mem=3000 --comment 'a; touch hacked'"
    settings = ["cluster.actors=2", "cluster.gpus_per_actor=0", "cluster.address=127.0.0.1:1"]
    job = slurm.submit("study.yaml", *settings, "--sbatch", options, "--out", out, env={"TMPDIR": str(long_folder)})
    until(lambda: "Ray runs on" in printed() or job.poll() is not None, "Ray")
    words = [word for process in processes_of(slurm) for word in process.cmdline()]
    folders = {os.path.dirname(word.partition("=")[2]) for word in words if word.startswith("--temp-dir=")}
    modes = [stat.S_IMODE(os.stat(folder).st_mode) for folder in folders]
    log = finish(job, log="hub.log")

    assert "Ray runs on n1, n2" in log and "Results: " in log
    assert Results(out).runs[0]["digest"] == digest_without_slurm()
    first, second = (json.loads(Path("seen", node).read_text()) for node in ("n1", "n2"))
    for seen in (first, second):
        assert (seen["cores"], seen["HOME"], seen["RAY_AUTH_MODE"]) == (1, str(Path.home()), "token")
        assert (seen["cluster"]["CPU"], seen["cluster"]["GPU"]) == (2, 2)
        assert seen["cluster"]["object_store_memory"] <= 2 * 0.3 * (3000 << 20)
    token = first["RAY_AUTH_TOKEN"]
    assert len(token) == 64 and token not in " ".join(words)
    assert not any(token.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert modes == [0o700, 0o700]
    assert stat.S_IMODE(next(out.glob("slurm/*/log.txt")).parent.stat().st_mode) == 0o700
    assert not any(map(os.path.exists, [*folders, "hacked"]))
    until(lambda: not processes_of(slurm), "the job's processes to end", 30)


@pytest.mark.full
def test_a_job_near_its_time_limit_is_requeued_and_resumes(slurm):
    """Slurm's shortest limit is a minute, so here `squeue` tells the job a shorter one."""
    Path("slow").touch()
    Path("bin").mkdir()
    Path("bin/squeue").write_text(SQUEUE.format(squeue=shutil.which("squeue")))
    Path("bin/squeue").chmod(0o755)
    path = {"PATH": f"{os.path.abspath('bin')}:{os.environ['PATH']}"}
    job = slurm.submit("study.yaml", "cluster.backend=inprocess", "train.rounds=40", "--out", "out", env=path)
    until(lambda: "(BeginTime)" in printed() or job.poll() is not None, "the requeue")
    Path("slow").unlink()
    slurm.call("scontrol", "update", f"JobId={slurm.jobs()[0]}", "StartTime=now")  # It is held for two minutes.
    log = finish(job, log="hub.log")
    assert re.search(r"near its time limit.*resumes with 1 core.*after round [1-9]", log, re.DOTALL), log
    assert Results("out").runs[0]["digest"] == digest_without_slurm({"train.rounds": 40})


@pytest.mark.full
def test_a_queued_job_is_followed_again_and_cancelled_with_its_command(slurm, monkeypatch):
    arguments = ["study.yaml", "--sbatch", "--hold", "--out", "out"]
    lost = slurm.submit(*arguments)
    until(lambda: "waits in the queue (JobHeldUser)" in printed(), "the job")
    lost.kill()
    again = slurm.submit(*arguments)
    until(lambda: "Following Slurm job" in printed(), "the same job")
    assert len(slurm.jobs()) == 1

    call = slurm_commands.call
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    monkeypatch.setattr(slurm_commands, "call", lambda *line: call(*slurm.network.inside("hub"), *line))
    refused = {
        "with other settings": [*arguments, "seed=1"],
        "did not take the job.*partition": ["study.yaml", "--sbatch", "-p none", "--out", "other"],
    }
    for cause, line in refused.items():
        ended = fedkin("submit", "--address", "slurm", *line)
        assert (ended.status, bool(re.search(cause, ended.err))) == (2, True), ended.err

    again.terminate()
    assert "Cancelled Slurm job" in finish(again, 143, log="hub.log")
    assert slurm.jobs() == []


@pytest.mark.parametrize("text", ["--out=x", "-o x", "--array=1-3", "--wrap ls", "job.sh", "--nodes=2 job.sh", "-J 'a"])
def test_options_that_are_refused(text):
    with pytest.raises(InputError, match="--sbatch"):
        slurm_commands.sbatch_options(text)


def test_what_slurm_prints_is_read(monkeypatch):
    assert slurm_commands.sbatch_options("-N 2 --wait-all-nodes=1 -J 'a b'")[-1] == "a b"
    for text, seconds in {"0:59": 59, "2:00:01": 7201, "1-00:01:00": 86460, "UNLIMITED": float("inf")}.items():
        monkeypatch.setattr(slurm_commands, "call", lambda *_, text=text: text)
        assert slurm_commands.seconds_left("1") == seconds
    monkeypatch.setattr(slurm_commands, "call", lambda *_: "a\nb\nc")
    assert slurm_commands.cores_by_node("a,b,c", "16(x2),4") == {"a": 16, "b": 16, "c": 4}


def test_without_slurm_nothing_is_written(monkeypatch):
    monkeypatch.setenv("PATH", "")
    ended = fedkin("submit", "study.yaml", "--address", "slurm")
    assert (ended.status, "login node" in ended.err, Path("results").exists()) == (2, True, False)
    assert fedkin("submit", "study.yaml", "--address", "http://127.0.0.1:1", "--sbatch", "-N2").status == 2
