"""Files of every released format open whole. Those in formats/ are never regenerated."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from fedkin import load_export
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin.sites.local.budget import Budget
from fedkin.storage.checkpoints import Checkpoints
from fedkin_pipelines import Results
from fedkin_pipelines.config import loading
from fedkin_pipelines.network import kits
from fedkin_pipelines.site_agent import policy
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import ROOT, fedkin, plan


@pytest.fixture(autouse=True, params=sorted((ROOT / "tests/formats").iterdir()), ids=lambda folder: folder.name)
def released(request, scratch):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def test_results():
    assert "fedprism" in fedkin("report", "results").out
    assert Results("results").clients()["client"].to_pylist() == ["east", "north", "west"]
    assert Results("results").rounds()["round"].to_pylist() == [1, 2, 3]


def test_checkpoint():
    (run,) = Results("results").runs
    as_it_ran = {key: run["config"][key] for key in ("split", "method")}  # some of their defaults have changed
    setup = plan(loading.read("study.yaml"), as_it_ran).specs[0].setup
    checkpoints, server = Checkpoints(Path("results/runs", run["id"], "checkpoint")), Server(setup, LocalHosts(setup))
    checkpoints.restore(checkpoints.newest(), server)
    figures = server.conclude().figures
    assert figures["digest"] == run["digest"]
    assert figures["loss"] == pytest.approx(run["loss"], abs=1e-5)


def test_export_and_stored_predictors():
    Results("results").export("again", client="east")
    for folder in ("export", "again"):
        assert load_export(folder).probabilities("rows.csv")[:2, 0].tolist() == pytest.approx(
            [0.643321, 0.641535], abs=1e-5
        )


def test_mlflow_model():
    served = import_mlflow().pyfunc.load_model("mlflow-model").predict(pd.read_csv("rows.csv"))
    assert served.iloc[:2, 1].tolist() == pytest.approx([0.643321, 0.641535], abs=1e-5)


def test_schedule():
    listed = fedkin("schedule", "list", "--store", "schedules").out
    assert listed.startswith("nightly\t0 2 * * *\tEurope/Berlin\tnext 2026-12-26 02:00 CET")
    assert "last finished" in listed


def test_files_of_real_sites():
    assert "-0.154 to +0.154" in fedkin("report", "sites/results").out
    assert (kits.read("sites/north", "site").name, policy.read(Path("sites/north")).min_rows) == ("north", 20)
    assert Budget(Path("sites/north/budget.json")).spent() == {(2.0, 1.0): 2}
