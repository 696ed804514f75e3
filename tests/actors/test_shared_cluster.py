"""A cluster that others use too, and whose nodes have another release."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clusters import Cluster, kill_tree, named, wait_for
from fedkin.user_code import variables
from fedkin_actors import this_machine
from fedkin_pipelines import Results
from fedkin_pipelines.deploy import archive
from fedkin_pipelines.planning import fingerprint
from helpers import ROOT, TINY, finish, keys, run, spawn

UNTRACKED = {"tracking.enabled": False}
PACED = """
import os, time
from dataclasses import dataclass
from fedkin.methods.fedavg import FedAvg

AT_IMPORT = os.environ.get("STUDY_ARM", "unset")

@dataclass(frozen=True)
class Paced(FedAvg):
    def round(self, fed, shared):
        if not os.path.exists(FOLDER + "/hurry"):
            time.sleep(0.5)
        fed.log(seen=[os.environ.get(name, "unset")[:5] for name in ("STUDY_RATE", "MY_TOKEN", "OUR_TOKEN")])
        fed.log(arm=[AT_IMPORT])
        return super().round(fed, shared)
"""
COLLEAGUE = """
import os, ray, sys, time
from ray.util.placement_group import placement_group
ray.init(sys.argv[1], logging_level="ERROR")
assert placement_group([{"CPU": 1}]).wait(120)
open("held", "w").close()
time.sleep(600)
"""
LONG = TINY | {"method": "paced.py:Paced", "train": {"rounds": 400, "eval_every": 0, "engine": "eager"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its nodes have a fedkin whose FedAvg learns nothing."""
    older = tmp_path_factory.mktemp("older")
    shutil.copytree(ROOT / "platform/fedkin", older / "fedkin")
    with (older / "fedkin/methods/fedavg.py").open("a") as file:
        file.write("\nFedAvg.round = lambda self, fed, shared: shared\n")
    with Cluster() as cluster:
        cluster.start_head(cpus=2, dashboard=True, env={"PYTHONPATH": str(older)})
        yield cluster


@pytest.fixture
def paced():
    Path("paced.py").write_text(PACED.replace("FOLDER", repr(os.getcwd())))


@pytest.fixture
def start(cluster):
    """Starts a command whose output goes to NAME.log, and ends it after the test."""
    started = []

    def start(name, *line, **environment):
        with Path(f"{name}.log").open("a") as log:
            line = [sys.executable, *map(str, line)]
            started.append(subprocess.Popen(line, env=cluster.env | environment, stdout=log, stderr=log))
        return started[-1]

    yield start
    for process in started:
        kill_tree(process)
        process.wait()


def log(name):
    return Path(f"{name}.log").read_text()


def running(cluster, out, *settings):
    return (
        "-m",
        "fedkin_pipelines",
        "run",
        *keys(UNTRACKED, {"cluster.address": cluster.address}, *settings),
        "--out",
        out,
    )


def until_logged(name, words, process):
    wait_for(lambda: words in log(name) or process.poll() is not None, repr(words), 240)
    assert words in log(name), log(name)


@pytest.mark.full
def test_a_run_starts_on_what_is_free_grows_and_shares_with_a_second_user(cluster, start, paced):
    colleague = start("colleague", "-c", COLLEAGUE, cluster.address)
    wait_for(Path("held").exists, "the colleague")
    secrets = {"STUDY_RATE": "0.3", "MY_TOKEN": "mine-secret", "OUR_TOKEN": "ours-secret"}
    stacked = {"train.engine": "auto", "cluster": {"secrets": ["OUR_TOKEN"], "wait": 1}}
    first = start("first", *running(cluster, "first", LONG, stacked), **secrets)
    wait_for(lambda: [*Path("first").glob("runs/*/checkpoint/round-*")] or first.poll() is not None, "a round")
    assert len(named(cluster.nodes[0], "ray::ClientActor")) == 1, log("first")
    colleague.kill()
    until_logged("first", "It had 1 actor(s) and now has 2, so its sums will round differently", first)

    sweep = TINY | {"sweep.seed": [0, 1], "cluster.wait": 1, "train.engine": "eager"}
    assert start("second", *running(cluster, "second", sweep)).wait(240) == 0, log("second")
    assert first.poll() is None and "It had 2 actor(s) and now has 1" in log("first")
    Path("hurry").touch()
    assert first.wait(240) == 0, log("first")

    assert [x["digest"] for x in Results("second").runs] == [x["digest"] for x in run(sweep, out="here").runs]
    assert Results("first").rounds()["seen"][-1].as_py() == ["0.3", "unset", "ours-"]
    assert "may read MY_TOKEN, which the actors do not get" in log("first")
    written = [path for folder in (Path("first"), cluster.folder) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in written if re.search(b"mine-secret|ours-secret", path.read_bytes())]


@pytest.mark.full
def test_a_sweep_grows_an_empty_cluster_and_gives_its_nodes_back(paced):
    sweep = LONG | UNTRACKED | {"sweep.seed": [0, 1, 2], "train": LONG["train"] | {"rounds": 30}}
    with Cluster() as cluster:
        file = cluster.start_autoscaling({"CPU": 1}, most=2)
        head = cluster.nodes[0]
        placement = {"cluster": {"address": cluster.address, "file": file}}
        command = spawn("run", *keys(sweep, placement), "--out", "out", env=cluster.env)
        wait_for(lambda: len(named(head, "ray::ClientActor")) == 2 or command.poll() is not None, "two actors", 240)
        assert len(named(head, "raylet")) == 3, Path("log").read_text()
        Path("hurry").touch()
        finish(command)
        wait_for(lambda: len(named(head, "raylet")) == 1, "the workers to go")
    assert [x["digest"] for x in Results("out").runs] == [x["digest"] for x in run(sweep, out="here").runs]


@pytest.mark.full
def test_submit_attaches_again_and_each_folder_has_its_own_on_the_head(cluster, start, paced):
    settings = LONG | {"cluster.backend": "inprocess"}
    line = "-m", "fedkin_pipelines", "submit", *keys(UNTRACKED, settings), "--address", cluster.url, "--out", "out"
    dropped = start("dropped", *line, STUDY_RATE="0.3", STUDY_ARM="b", MY_TOKEN="mine-secret")
    on_head = cluster.folder / "fedkin-results"
    wait_for(lambda: [*on_head.glob("*/runs/*/checkpoint/round-*")] or dropped.poll() is not None, "a round")
    assert dropped.poll() is None, log("dropped")
    dropped.kill()
    again = start("again", *line, STUDY_RATE="0.3", STUDY_ARM="b", MY_TOKEN="mine-secret")
    until_logged("again", "Attaching to the job", again)
    Path("hurry").touch()
    assert again.wait(240) == 0, log("again")
    assert Results("out").rounds()["seen"][-1].as_py()[:2] == ["0.3", "unset"]
    assert Results("out").rounds()["arm"][-1].as_py() == ["b"]
    assert "Your code may read MY_TOKEN. A job is sent no secrets" in log("again")
    assert Results("out").runs[0]["loss"] == pytest.approx(run(settings, out="here").runs[0]["loss"])
    (folder,) = on_head.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700 and re.fullmatch("demo-[0-9a-f]{32}", folder.name)


def test_the_head_removes_only_its_own_folders_and_only_after_thirty_days(monkeypatch):
    monkeypatch.setenv("FEDKIN_RESULTS", "head")
    old, in_use, foreign = (Path("head", name) for name in (f"a-{'0' * 32}", f"b-{'1' * 32}", "my notes"))
    for folder in (old, in_use, foreign):
        (folder / "runs/x/checkpoint").mkdir(parents=True)
        os.utime(folder, (0, 0))
        if folder != in_use:
            os.utime(folder / "runs/x/checkpoint", (0, 0))
    archive.make_folder(f"c-{'2' * 32}")
    assert [folder.exists() for folder in (old, in_use, foreign)] == [False, True, True]


def test_a_secret_is_in_no_id_and_a_machines_variable_does_not_travel(monkeypatch):
    def reads():
        return [os.environ.get(name) for name in ("HF_TOKEN", "MAX_TOKENS", "CUDA_VISIBLE_DEVICES")]

    hashes = []
    for token, most in (("a", "5"), ("b", "5"), ("b", "6")):
        for name, value in {"HF_TOKEN": token, "MAX_TOKENS": most, "CUDA_VISIBLE_DEVICES": ""}.items():
            monkeypatch.setenv(name, value)
        hashes.append(fingerprint.of_value(reads))
    assert hashes[0] == hashes[1] != hashes[2]
    assert variables.portable(fingerprint.variables_read(reads)) == {"MAX_TOKENS": "6"}


@pytest.mark.parametrize(
    ("name", "value", "travels"),
    [
        ("TOKEN_SCALE", "0.05", True),
        ("PAD_TOKEN", "<pad>", True),
        ("TOKENIZER", "sentence-transformers/all-MiniLM-L6-v2", True),
        ("MIRROR", "https://example.org:8080/a@b", True),
        ("TOKEN_HF", "made-up-and-long-enough", False),
        ("HF_TOKEN", "a", False),
        ("PASSWORD_DB", "1234", False),
        ("VENDOR_KEY", "abc", False),
        ("DATABASE_URL", "postgresql://anna:made-up@127.0.0.1/heart", False),
    ],
)
def test_a_setting_travels_and_a_secret_does_not(name, value, travels):
    assert (variables.portable({name: value}) == {name: value}) == travels


def test_a_url_is_in_an_id_without_its_password():
    assert variables.for_ids([("DB", "pg://anna:made-up@host/heart")]) == [("DB", "pg://anna@host/heart")]


def test_the_embedded_ray_keeps_to_a_slurm_allocation(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert this_machine.ray_options() == {"num_cpus": 8, "num_gpus": 0, "object_store_memory": 80 << 20}
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert this_machine.ray_options().keys() == {"num_cpus", "object_store_memory"}
    assert this_machine.granted_cores() == 4


THREADS = """
import json, sys, threading
import fedkin_pipelines
settings = json.loads(sys.argv[1])
ended = []
def run(out, more):
    ended.append(fedkin_pipelines.run(settings | more, out, quiet=True).ok)
first = threading.Thread(target=run, args=("first", {"train": {"rounds": 1}}))
second = threading.Thread(target=run, args=("second", {"train": {"rounds": 6}}))
for step in (first.start, second.start, first.join, second.join):
    step()
sys.exit(ended != [True, True])
"""


@pytest.mark.full
def test_two_threads_share_one_ray_under_a_long_tmpdir_and_leave_no_folder(paced):
    scratch = Path("scratch/batch-system/some.user/job_12345678/tmp").absolute()
    scratch.mkdir(parents=True)
    line = [sys.executable, "-c", THREADS, json.dumps(LONG | UNTRACKED)]
    process = subprocess.Popen(line, env=os.environ | {"TMPDIR": str(scratch)})

    def own_folders():
        markers = Path("/tmp").glob("fedkin-ray-*/driver")
        return [path.parent for path in markers if path.exists() and path.read_text().endswith(f" {process.pid}")]

    (folder,) = wait_for(own_folders, "Ray's folder")
    assert folder.stat().st_mode & 0o777 == 0o700
    assert process.wait(240) == 0
    assert not folder.exists()
