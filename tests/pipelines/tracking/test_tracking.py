"""MLflow, against a real server on loopback."""

import contextlib
import re
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from clusters import BIN, free_port, kill_tree, wait_for
from fedkin.methods.fedavg import FedAvg
from fedkin_pipelines import Results
from fedkin_pipelines.running import command
from fedkin_pipelines.tracking import mlflow_sync, store
from helpers import NARROW, ROOT, TINY, fedkin, keys, plan


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        line = [BIN / "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
        with (self.folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
            self.process = subprocess.Popen(line, cwd=self.folder, stdout=log, stderr=log)
        wait_for(self.answers, "the MLflow server")

    def answers(self):
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=2):
            return True

    def stop(self):
        kill_tree(self.process)
        self.process.wait()


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    running = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    running.start()
    running.client = store.import_mlflow().MlflowClient(running.uri)
    yield running
    running.stop()


def tracked(mlflow_server, name, *settings):
    given = {"name": name, "tracking": {"enabled": True, "uri": mlflow_server.uri}}
    return command.execute(plan(TINY, NARROW, given, *settings), "out", report=name == "family")


def runs_in(client, name):
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


def history(client, run_id, metric):
    return sorted((m.step, m.value) for m in client.get_metric_history(run_id, metric))


def test_a_parent_with_a_child_for_each_run(mlflow_server):
    sweep = {"sweep.runs": [{"method": "cosmos"}, {"method": "ditto", "method.lam": 0.5}, {"train.lr": 1e30}]}
    cosmos, ditto, failed = (results := tracked(mlflow_server, "family", sweep)).runs
    client = mlflow_server.client
    found = {run.info.run_id: run for run in runs_in(client, "family")}
    children = [found.pop(run["mlflow_run_id"]) for run in results.runs]
    (parent,) = found.values()
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    assert [run.info.status for run in (*children, parent)] == ["FINISHED", "FINISHED", "FAILED", "FAILED"]
    assert {a.path for a in client.list_artifacts(parent.info.run_id)} == {
        "report.html",
        "summary.json",
        "verdict.json",
    }
    assert {a.path for a in client.list_artifacts(ditto["mlflow_run_id"])} == {
        "clients.parquet",
        "config.yaml",
        "rounds.parquet",
    }
    assert children[1].data.params["method.lam"] == "0.5"
    assert children[2].data.tags["fedkin.data_digest"] == failed["data_digest"]
    assert history(client, ditto["mlflow_run_id"], "accuracy") == list(
        enumerate(results.rounds("ditto")["accuracy"].to_pylist(), 1)
    )
    phases = children[0].data.metrics
    assert phases["ptc.bytes_up"] * 3 == phases["ifft.bytes_up"] == cosmos["bytes_up"] * 0.75


@dataclass(frozen=True)
class Verbose(FedAvg):
    note: str = ""

    def round(self, fed, shared):
        fed.log(
            {f"m{i}": i for i in range(1500)}, **{"../λ (é)?": 1.0, "../λ (è)?": 2.0, "x" * 300: 3, "nan": float("nan")}
        )
        return super().round(fed, shared)


def test_any_name_or_value_is_safe_to_log(mlflow_server):
    name, note = 'it\'s "odd" / 数据 `x` %', "long\0 " * 1200
    (run,) = tracked(mlflow_server, name, {"method": {"name": Verbose, "note": note}, "train.rounds": 1}).runs
    found = mlflow_server.client.get_run(run["mlflow_run_id"])
    assert found.info.status == "FINISHED"
    assert found.data.metrics["m1499"] == 1499
    assert sorted(value for key, value in found.data.metrics.items() if key[0] in "_x") == [1, 2, 3]
    whole = mlflow_server.client.download_artifacts(run["mlflow_run_id"], "config.yaml", ".")
    assert yaml.safe_load(Path(whole).read_text())["method"]["note"] == note


def test_an_outage_loses_nothing_and_the_same_command_sends_the_rest_once(mlflow_server, capsys, monkeypatch):
    monkeypatch.setattr(mlflow_sync, "SYNC_SECONDS", 0.05)
    update = mlflow_sync.MlflowSync.update

    def stopping(self, entry, **changes):
        update(self, entry, **changes)
        if set(changes.get("rows", ())) == {1, 2}:
            wait_for(lambda: not entry.behind, "round 2 to be sent")
            mlflow_server.stop()

    settings = {"train": {"rounds": 6, "checkpoint_every": 1}}
    with monkeypatch.context() as patch:
        patch.setattr(mlflow_sync.MlflowSync, "update", stopping)
        (run,) = tracked(mlflow_server, "outage", settings).runs
    assert (run["status"], run["mlflow_run_id"]) == ("finished", None)
    assert capsys.readouterr().err.count("is not taking updates") == 1
    mlflow_server.start()
    for _ in range(2):
        (run,) = tracked(mlflow_server, "outage", settings).runs
        assert run["cached"]
        assert [step for step, _ in history(mlflow_server.client, run["mlflow_run_id"], "loss")] == [1, 2, 3, 4, 5, 6]
        assert [found.info.status for found in runs_in(mlflow_server.client, "outage")] == ["FINISHED"] * 2


def test_a_server_that_never_answers_does_not_hold_the_run(monkeypatch):
    monkeypatch.setattr(mlflow_sync, "PATIENCE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        tracking = {
            "tracking.uri": f"http://me:hunter2@127.0.0.1:{silent.getsockname()[1]}",
            "cluster.backend": "inprocess",
        }
        ended = fedkin("run", *keys(TINY, NARROW, tracking), "--out", "out")
    assert (ended.status, Results("out").runs[0]["mlflow_run_id"]) == (0, None)
    assert "hunter2" not in ended.out + ended.err + Path("out/summary.json").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lowers the priority of one thread")
def test_a_mirror_that_computes_for_longer_than_its_patience_is_not_taken_for_an_outage(monkeypatch):
    def busy(self, entry):
        end = time.monotonic() + 1.5 * mlflow_sync.PATIENCE_SECONDS
        while time.monotonic() < end:
            pass
        entry.sent_version = entry.version

    monkeypatch.setattr(mlflow_sync, "PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(mlflow_sync.MlflowSync, "_connect", lambda self: object())
    monkeypatch.setattr(mlflow_sync.MlflowSync, "_send", busy)
    said, entry = [], mlflow_sync.MlflowEntry("key", "name")
    with contextlib.closing(mlflow_sync.MlflowSync("unused", "busy", said.append)) as slow:
        slow.update(entry)
        slow.flush()
    assert (said, slow.down, entry.behind) == ([], False, False)


def test_the_documented_query_rebuilds_the_table_of_a_widened_sweep(mlflow_server, monkeypatch):
    Path("mine.py").write_text("from fedkin.methods.fedavg import FedAvg\n\n\nclass Mine(FedAvg):\n    pass\n")
    for words in (["init"], ["add", "mine.py"], ["-c", "user.name=a", "-c", "user.email=a@b.c", "commit", "-m", "a"]):
        subprocess.run(["git", *words], check=True, capture_output=True)
    tuned = {"split.validation": 0.2, "tune.train.lr": [0.01, 0.3], "sweep.seed": [0, 1]}
    tracked(mlflow_server, "paper", tuned, {"sweep.method": ["mine.py:Mine"]})
    results = Results(tracked(mlflow_server, "paper", tuned, {"sweep.method": ["mine.py:Mine", "ditto"]}).folder)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL)
    (query,) = [block for block in blocks if "search_runs" in block]
    exec(query, found := {})
    own = results.table.to_pandas().pivot_table("accuracy", "variant", "federation")
    assert found["table"].to_dict() == own.to_dict()

    client = mlflow_server.client
    runs = runs_in(client, "paper")
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert sorted(run.data.tags["fedkin.trial"] for run in children) == ["chosen"] * 4 + ["lost"] * 4
    assert len({run.info.run_name for run in children}) == 8
    assert len({frozenset(key for key in run.data.params if "method." not in key) for run in children}) == 1
    mine = client.get_run(results.runs[0]["mlflow_run_id"])
    assert re.fullmatch(r"Mine lr=[\d.]+, seed 0", mine.info.run_name)
    assert mine.data.tags["mlflow.source.git.commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert [x.dataset.name for x in mine.inputs.dataset_inputs] == ["digits"]
    assert [x.path for x in client.list_artifacts(mine.info.run_id, "code/method")] == ["code/method/mine.py"]
