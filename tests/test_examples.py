import os
import runpy
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import yaml

from fedkin import methods, models
from fedkin.data import loading
from fedkin.hub.libraries import require
from fedkin_pipelines import Results
from helpers import HERE, ROOT, TINY, fedkin, keys, run

EXAMPLES = ROOT / "examples"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_the_custom_model_is_stacked_and_learns():
    (found,) = run(
        {"model": {"name": f"{EXAMPLES}/custom_model.py:residual", "width": 4}, "method": "fedper", "train.rounds": 8}
    ).runs
    assert found["engine"] == "stacked"
    assert found["accuracy"] > 0.7


def test_the_custom_method_keeps_the_whole_contract(head):
    code = (
        f"from fedkin_pipelines import check_method; check_method({str(EXAMPLES / 'custom_method.py:Interpolate')!r})"
    )
    ended = subprocess.run(
        [sys.executable, "-c", code], env=head.env | {"RAY_ADDRESS": head.address}, capture_output=True
    )
    assert ended.returncode == 0, ended.stderr.decode()


def test_the_notebook(head):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=300).execute(env=head.env | {"RAY_ADDRESS": head.address})
    assert [found["accuracy"] > 0.85 and found["actors"] for found in Results("results/notebook").runs] == [3] * 3
    assert notebook.cells[-1].outputs[0]["data"]["text/plain"].startswith("array([[")


@pytest.mark.full
def test_the_pretrained_example():
    """The one test with a real model. It takes it from the Hugging Face cache, which `make test-all` fills."""
    try:
        require("huggingface_hub").hf_hub_download(MINILM, "model.safetensors", local_files_only=True)
    except OSError:
        pytest.skip(f"{MINILM} is not in the Hugging Face cache; `make test-all` downloads it")
    line = [sys.executable, "-m", "fedkin_pipelines", "run", EXAMPLES / "pretrained.yaml", "--out", "out"]
    smaller = {"data.limit": 400, "partition.clients": 2, "train.rounds": 3, "sweep.runs": [{"method": "fedavg"}]}
    subprocess.run([*line, *keys(HERE, smaller)], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    (found,) = Results("out").runs
    assert found["accuracy"] > 0.45  # the commonest class has 0.27
    assert found["bytes_up"] == 3 * 2 * 4 * (6 * 2 * 2 * 8 * 384 + 6 * 385)
    assert sum(path.stat().st_size for path in Path("out/runs").rglob("*")) < found["bytes_up"]


def test_entry_points_add_methods_models_and_data(monkeypatch):
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    points = "[fedkin.methods]\nmine = custom_method:Interpolate\n[fedkin.models]\nnet = custom_model:residual\n"
    Path("plugin-1.dist-info/entry_points.txt").write_text(f"{points}[fedkin.sources]\nours = plugin_rows:ROWS\n")
    Path("plugin_rows.py").write_text("ROWS = [[0.0], [1.0]] * 30, [0, 1] * 30")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.syspath_prepend(EXAMPLES)
    methods.names.cache_clear()
    loading.source_names.cache_clear()
    try:
        assert run(TINY, {"data.source": "ours"}).runs[0]["rows"] == 60
        assert "net" in models.names()
        assert "own_share" in fedkin("methods", "mine").out
        assert run(TINY, {"method": "mine", "model": "net"}).ok
    finally:
        methods.names.cache_clear()
        loading.source_names.cache_clear()


def test_the_deployment_files_hold_valid_commands():
    job, cron = (yaml.safe_load((EXAMPLES / "deploy" / name).read_text()) for name in ("rayjob.yaml", "cronjob.yaml"))
    Path("experiment.yaml").write_text("seed: 1")
    container = cron["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]
    for line in (job["spec"]["entrypoint"].replace(" /work/", " ").split(), container["command"]):
        assert fedkin(*line[1:], "--dry-run").status == 0


def test_pfllibs_draw_gives_the_clients_that_its_readme_lists_for_mnist():
    totals = [6903, 7877, 6990, 7141, 6824, 6313, 6876, 7293, 6825, 6958]
    labels = np.repeat(range(10), totals)
    owners = runpy.run_path(str(EXAMPLES / "papers/pfllib_clients.py"))["owners_of"](labels)
    assert np.bincount(owners)[:4].tolist() == [2630, 499, 1630, 2541]
    assert np.bincount(labels[owners == 0]).tolist() == [140, 890, 0, 0, 1, 319, 0, 29, 1067, 184]
