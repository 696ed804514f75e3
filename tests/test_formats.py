"""Files of every released format open whole. Those in formats/ are never regenerated.

formats/2 was written by the code of commit 49fc063, from made-up rows. Its exports and predictors have format 2, and
its other files format 1. Paths in it were then made relative, and its tokens and its secret were set to zeros.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedkin import load_export
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin.sites.local.budget import Budget
from fedkin.storage.checkpoints import Checkpoints
from fedkin.storage.packs import Unpacker
from fedkin_pipelines import Results
from fedkin_pipelines.config import loading
from fedkin_pipelines.network import kits
from fedkin_pipelines.results.predictors import Predictors
from fedkin_pipelines.site_agent import policy
from fedkin_pipelines.site_agent.journal import Journal
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import ROOT, fedkin, plan

FORMATS = ROOT / "tests/formats"
PREDICTIONS = json.loads((FORMATS / "2/predictions.json").read_text())
"""What the release that wrote each export of formats/2 gave for the first four rows, to six decimals."""


@pytest.fixture
def first(scratch):
    shutil.copytree(FORMATS / "1", ".", dirs_exist_ok=True)


@pytest.fixture
def second(scratch):
    shutil.copytree(FORMATS / "2", ".", dirs_exist_ok=True)


@pytest.fixture(params=sorted(FORMATS.iterdir()), ids=lambda folder: folder.name)
def each(request, scratch):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def assert_predicts(folder, recorded):
    values, _ = load_export(folder).apply("rows.csv")
    np.testing.assert_allclose(values[:4], recorded, rtol=1e-6, atol=1e-5)


def test_results(first):
    assert "fedprism" in fedkin("report", "results").out
    assert Results("results").clients()["client"].to_pylist() == ["east", "north", "west"]
    assert Results("results").rounds()["round"].to_pylist() == [1, 2, 3]


def test_checkpoint(each):
    (run,) = Results("results").runs
    as_it_ran = {key: run["config"][key] for key in ("split", "method")}  # some of their defaults have changed
    setup = plan(loading.read("study.yaml"), as_it_ran).specs[0].setup
    checkpoints, server = Checkpoints(Path("results/runs", run["id"], "checkpoint")), Server(setup, LocalHosts(setup))
    checkpoints.restore(checkpoints.newest(), server)
    figures = server.conclude().figures
    assert figures["digest"] == run["digest"]
    assert figures["loss"] == pytest.approx(run["loss"], abs=1e-5)


def test_export_and_stored_predictors(first):
    Results("results").export("again", client="east")
    for folder in ("export", "again"):
        assert load_export(folder).probabilities("rows.csv")[:2, 0].tolist() == pytest.approx(
            [0.643321, 0.641535], abs=1e-5
        )


@pytest.mark.full
def test_mlflow_model(first):
    served = import_mlflow().pyfunc.load_model("mlflow-model").predict(pd.read_csv("rows.csv"))
    assert served.iloc[:2, 1].tolist() == pytest.approx([0.643321, 0.641535], abs=1e-5)


def test_schedule(first):
    listed = fedkin("schedule", "list", "--store", "schedules").out
    assert listed.startswith("nightly\t0 2 * * *\tEurope/Berlin\tnext 2026-12-26 02:00 CET")
    assert "last finished" in listed


def test_files_of_real_sites(first):
    assert "-0.154 to +0.154" in fedkin("report", "sites/results").out
    assert (kits.read("sites/north", "site").name, policy.read(Path("sites/north")).min_rows) == ("north", 20)
    assert Budget(Path("sites/north/budget.json")).spent() == {(2.0, 1.0): 2}


@pytest.mark.parametrize("name", PREDICTIONS)
def test_exports_of_format_2(name, second):
    assert load_export(f"exports/{name}").about["format"] == 2
    assert_predicts(f"exports/{name}", PREDICTIONS[name])


def test_stored_predictors_of_format_2(second):
    (folder,) = Path("results/runs").iterdir()
    stored = Predictors(folder)
    stored.check()
    assert (stored.index["format"], sorted(stored)) == (2, [0, 1, 2])
    Results("results").export("exports/readout", client="east")  # It also replaces that release's own export.
    assert_predicts("exports/readout", PREDICTIONS["readout"])


@pytest.mark.parametrize("folder", ["results", "sites/results"])
def test_a_report_repeats_the_figures_of_the_stored_verdict(folder, second):
    def verdict():
        return json.loads(Path(folder, "verdict.json").read_text())["federations"]

    (stored,) = verdict()
    assert fedkin("report", folder).status == 0
    (again,) = verdict()
    # Which method is best is left out: that release chose one on test rows, and today none is chosen on them.
    figures = {"methods": ("method", "score", "interval"), "clients": ("client", "rows", "events", "alone", "joined")}
    for table, keys in figures.items():
        for row, expected in zip(again[table], stored[table], strict=True):
            assert [row[key] for key in keys] == pytest.approx([expected[key] for key in keys])


def test_a_sites_own_files(second):
    site = Path("sites/north")
    assert (kits.read(site, "site").name, policy.read(site).min_rows) == ("north", 10)
    work = sorted((site / "work").iterdir())
    assert len(work) == 6
    for path in work:
        assert Unpacker({})(Journal(site).get(path.suffix[1:], path.stem))

    results = Results(site / "results/demo")
    results.export("north", run="fedper", client="north")
    scored = results.predictions("fedper").to_pandas()
    probabilities = load_export("north").probabilities("sites/north.csv")
    np.testing.assert_allclose(probabilities[scored["row"], 1], scored["p_yes"], atol=1e-5)
