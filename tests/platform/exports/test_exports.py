import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch import nn

from clusters import BIN, free_port, kill_tree, wait_for
from fedkin import InputError, load_export
from helpers import TINY, fedkin, plan, run

CLIENTS = ["../up", "a b", "=c"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rows = [(CLIENTS[i % 3], i % 10 - 4.5, "xy"[i % 2], "=1+1" if i % 10 > 4 else "well") for i in range(150)]
    pd.DataFrame(rows, columns=["site", "level", "kind", "state"]).to_csv(folder / "rows.csv", index=False)
    data = {"source": folder / "rows.csv", "label": "state", "client": "site"}
    return run({"data": data, "method": "fedprism", "train.rounds": 5}, out=folder / "out").folder


def test_every_client_gets_a_safe_folder_of_safetensors_and_json(trained):
    assert fedkin("export", trained, "--to", "all").status == 0
    assert sorted(load_export(folder).about["client"] for folder in Path("all").iterdir()) == sorted(CLIENTS)
    assert {path.name for path in Path().rglob("*") if path.is_file()} == {
        "README.md",
        "export.json",
        "weights.safetensors",
    }


def test_predict_in_a_fresh_process_without_ray(trained):
    fedkin("export", trained, "--run", "fedprism", "--client", "a b", "--to", "model")
    Path("new.csv").write_text("Kind;other;level\nx;1;4,5\nunseen;2;-4,5\n;3;\n")
    code = "import sys; from fedkin_pipelines import cli; sys.exit(cli.status_of() or 'ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "predict", "model", "new.csv", "--to", "p.csv"], check=True)
    predicted = pd.read_csv("p.csv")
    assert predicted["prediction"].tolist()[:2] == ["'=1+1", "well"]
    assert predicted[["probability_=1+1", "probability_well"]].sum(axis=1).tolist() == pytest.approx([1] * 3, abs=1e-5)


def test_mistakes_are_named_and_lose_nothing(trained):
    fedkin("export", trained, "--client", "a b", "--to", "model")
    Path("mine").mkdir()
    Path("mine/rows.csv").write_text("level\n1\n")
    lines = {
        "Did you mean 'a b'": ["export", trained, "--client", "ab", "--to", "x"],
        "Unknown run": ["export", trained, "--run", "ditto", "--to", "x"],
        "not an export": ["export", trained, "--client", "a b", "--to", "mine"],
        "not a results folder": ["export", "mine", "--to", "x"],
        "rows.csv lacks a column that is needed. Unknown column 'kind'": [
            "predict",
            "model",
            "mine/rows.csv",
            "--to",
            "p.csv",
        ],
        "would be lost": ["predict", "model", "mine/rows.csv", "--to", "mine/rows.csv"],
        "export.json": ["predict", "mine", "mine/rows.csv", "--to", "p.csv"],
    }
    for cause, line in lines.items():
        ended = fedkin(*line)
        assert (ended.status, cause in ended.err) == (2, True), ended.err
    assert Path("mine/rows.csv").read_text() == "level\n1\n"


def test_frozen_weights_are_neither_state_nor_traffic_but_are_exported():
    def net(shape, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 30).requires_grad_(False), nn.ReLU(), nn.Linear(30, classes))

    results = run(TINY, {"model": net, "method": "ditto"})
    assert results.runs[0]["bytes_up"] == results.runs[0]["bytes_down"] == 3 * 4 * 4 * 310
    assert sum(path.stat().st_size for path in results.folder.glob("runs/*/checkpoint/*")) < 4 * 64 * 30 * 4
    results.export("model", client="0")
    with pytest.raises(InputError, match="live Python object"):
        load_export("model")
    population = plan(TINY).specs[0].setup.population
    rows = population.rows(0, "test")
    chances = load_export("model", net).probabilities(population.inputs.stored[rows.index].numpy())
    assert -np.log(chances[range(len(rows)), rows.labels]).mean() == pytest.approx(results.clients()["loss"][0].as_py())


@pytest.mark.full
def test_an_export_is_served_by_mlflow(trained):
    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    env, port = os.environ | {"MLFLOW_TRACKING_URI": uri, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}, free_port()
    line = [BIN / "fedkin", "export", trained, "--client", "a b", "--to", "model", "--mlflow"]
    model = subprocess.check_output(line, env=env, text=True).split("\t")[-1].strip()
    assert not list(Path("mlruns").rglob("*.pkl"))
    rows = [{"level": 4.5, "kind": "x"}, {"level": None, "kind": "y"}]

    def ask():
        body, headers = json.dumps({"dataframe_records": rows}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
        assert server.poll() is None, Path("log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)["predictions"]

    with open("log", "w") as log:
        line = [BIN / "mlflow", "models", "serve", "-m", model, "--env-manager", "local", "--port", str(port)]
        server = subprocess.Popen(line, env=env, stdout=log, stderr=log)
    try:
        answer = wait_for(ask, "the model server")
    finally:
        kill_tree(server)
        server.wait()
    expected = load_export("model").probabilities(pd.DataFrame(rows))
    assert [row["probability_well"] for row in answer] == pytest.approx(expected[:, 1].tolist())
