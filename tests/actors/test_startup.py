"""`fedkin run` with no arguments, on the Ray that it starts itself."""

import contextlib
import ipaddress
import os
import time
from pathlib import Path

import psutil
import pytest

from clusters import is_alive, wait_for
from fedkin_pipelines import Results
from fedkin_pipelines.tracking.mlflow_sync import tracking_uri
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import TINY, finish, keys, run, spawn


def is_loopback(address):
    found = ipaddress.ip_address(address.ip)
    return (getattr(found, "ipv4_mapped", None) or found).is_loopback


@pytest.mark.full
def test_the_default_comparison(monkeypatch):
    for name in ("home", "100% odd? folder"):
        Path(name).mkdir()
    home = Path("home").absolute()
    monkeypatch.chdir("100% odd? folder")
    process, seen, addresses = spawn("run", env=os.environ | {"HOME": str(home)}), set(), set()
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                seen.add(member)
                sockets = [s for s in member.net_connections("tcp") if s.status != psutil.CONN_CLOSE]
                addresses |= {address for s in sockets for address in (s.laddr, s.raddr) if address}
        time.sleep(1)
    log = finish(process)
    assert "Results: results/demo" in log
    assert "mlflow ui" in log
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    wait_for(lambda: not any(map(is_alive, seen)), "Ray's processes to end", 10)
    assert not list(home.glob("*ray*"))

    runs, client = Results("results/demo").runs, import_mlflow().MlflowClient(tracking_uri(None))
    assert [own["method"] for own in runs] == ["local", "fedavg", "playerfl", "fedref", "cosmos", "fedprism"]
    assert sorted(path.name for path in Path("..").iterdir()) == ["100% odd? folder", "cache", "home"]
    for own in runs:
        assert own["accuracy"] > 0.7
        assert own["actors"] == 1  # digits are a small federation
        assert own["engine"] == "stacked"
        assert client.get_run(own["mlflow_run_id"]).info.status == "FINISHED"


@pytest.mark.full
def test_forked_actors_give_the_figures_of_one_process_and_die_with_a_killed_driver():
    settings = TINY, {"method": "fedper", "train.engine": "eager", "tracking.enabled": False, "cluster.actors": 2}
    process = spawn("run", *keys(*settings, {"train.rounds": 10**6, "train.checkpoint_every": 2}), "--out", "out")
    wait_for(lambda: list(Path("out").glob("runs/*/checkpoint/round-*.json")), "a checkpoint", 120)
    members = psutil.Process(process.pid).children(recursive=True)
    assert sum(member.cmdline()[0].startswith("ray::ClientActor") for member in members) == 2
    process.kill()
    process.wait()
    wait_for(lambda: not any(map(is_alive, members)), "Ray's processes to end", 20)
    finish(spawn("run", *keys(*settings), "--out", "ray"))
    assert Results("ray").runs[0]["digest"] == run(*settings, out="here").runs[0]["digest"]
