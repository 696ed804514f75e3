"""The heart hospitals over FLARE, each in a network namespace of its own and under the default policy."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import consortium
import namespaces
from consortium import HEART, HOSPITALS, SHORT, SIMULATED, SUMMED
from fedkin_pipelines import Results
from helpers import fedkin, keys, run
from namespaces import HUB, Network, until

STUDY = (
    HEART,
    SHORT,
    {"sweep.method": SUMMED, "train": {"rounds": 2, "eval_every": 0}},
)
REAL = {"cluster": {"backend": "sites", "address": "ours/admin"}, "tracking.enabled": False}
KNOCK = """
import socket, ssl, sys
context = ssl.create_default_context(cafile="ours/Hungary/startup/rootCA.pem")
context.check_hostname = False
context.load_cert_chain(*(f"{sys.argv[2]}/startup/client.{kind}" for kind in ("crt", "key")))
with context.wrap_socket(socket.create_connection((sys.argv[1], 8002), 60)) as line:
    line.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    sys.exit(not line.recv(4))
"""


def audit(site):
    path = Path("ours", site, "audit.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def log(machine):
    return Path(f"{machine}.log").read_text()


@pytest.mark.full
def test_four_hospitals_give_the_simulated_figures_through_kills(heart):
    pytest.importorskip("nvflare")
    if reason := namespaces.why_not():
        pytest.skip(reason)
    files = consortium.hospitals(heart)
    for folder in ("ours", "foreign"):
        assert fedkin("sites", "init", folder, "--server", HUB, *(f"--site={name}" for name in files)).status == 0

    with Network() as network:

        def join(site):
            return network.fedkin(site, "sites", "join", f"ours/{site}", "--data", files[site])

        def serve():
            return network.fedkin("hub", "sites", "serve", "ours/server")

        def drive():
            return network.fedkin("analyst", "run", *keys(*STUDY, REAL), "--out", "real")

        def kill_during(method, process):
            def reached():
                assert driver.poll() is None, log("analyst")
                return any((x["kind"], x.get("method")) == ("call", method) for x in audit("Hungary"))

            until(reached, method)
            process.kill()
            process.wait()

        server, sites = serve(), {site: join(site) for site in HOSPITALS}
        until(lambda: all("Connected" in log(site) for site in HOSPITALS), "the sites")
        driver = drive()
        assert network.fedkin("viewer", "sites", "status", "ours/admin").wait(120) == 0
        assert log("viewer").splitlines() == [f"{site}\tconnected" for site in HOSPITALS]

        for kit, refused in {"ours/Hungary": False, "foreign/Hungary": True}.items():
            line = [*network.inside("viewer"), sys.executable, "-c", KNOCK, HUB, kit]
            assert bool(subprocess.run(line, capture_output=True).returncode) == refused

        for site in HOSPITALS:
            until(lambda site=site: "waits for you" in log(site), "the study")
            assert fedkin("sites", "approve", f"ours/{site}").status == 0

        kill_during("fedper", sites["Hungary"])
        listening = {name: network.shell(name, "ss -Hltnu").splitlines() for name in network.machines}
        assert {(name, line.split()[4].rpartition(":")[2]) for name in listening for line in listening[name]} == {
            ("hub", "8002")
        }
        join("Hungary")
        kill_during("ditto", server)
        serve()
        kill_during("fedref", driver)
        assert drive().wait(400) == 0, log("analyst")

    assert "The site 'Hungary' is back" in log("analyst") and "broke off" in log("analyst")
    simulated = run(*STUDY, SIMULATED, out="simulated")
    for found, expected in zip(Results("real").runs, simulated.runs, strict=True):
        for name in ("accuracy", "loss", "macro_f1", "worst_accuracy", "global_accuracy", "bytes_up", "bytes_down"):
            assert found[name] == (expected[name] and pytest.approx(expected[name], rel=1e-4)), (found["method"], name)
    for site in HOSPITALS:
        applied = [
            (x["method"], x["function"], x["round"])
            for x in audit(site)
            if (x["kind"], x["outcome"]) == ("call", "answered")
        ]
        assert len(applied) == len(set(applied)) == 11
    assert fedkin("export", "ours/VA Long Beach/results/demo", "--run", "fedper", "--to", "model").status == 0
    assert fedkin("predict", "model/VA Long Beach", files["VA Long Beach"], "--to", "own.csv").status == 0
