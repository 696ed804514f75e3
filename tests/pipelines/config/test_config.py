"""Configs, overrides and bad input."""

import subprocess
import sys
from pathlib import Path

import pytest

from fedkin import methods
from fedkin_actors import startup
from fedkin_pipelines import backends
from fedkin_pipelines.config import loading
from helpers import fedkin, plan

BAD = {
    "train.round=3": "Unknown key 'train.round'. Did you mean 'train.rounds'?",
    "trian.rounds=3": "Did you mean 'train'?",
    "method=fedavgg": "Did you mean 'fedavg'?",
    "method=ditto method.lambda=1": "Did you mean 'method.lam'?",
    "method.lam=1": "Unknown key 'method.lam'",
    "data.source=digit": "Did you mean 'digits'?",
    "data.source=gone.csv": "gone.csv does not exist",
    "model=resnet": "Unknown model",
    "model=gone.py:net": "Cannot read",
    "model=[mlp,lenet]": "These can: comet, cosmos, fd, fedct, fedgen",
    "model.width=3": "Did you mean 'model.widths'?",
    "partition.clients=500": "Lower partition.clients",
    "partition.kind=natural": "Set data.client",
    "partition.kind=groups partition.groups=11": "at most 10",
    "partition.kind=pathological partition.clients=2": "cannot share out 10 classes",
    "train.lr=-1": "train.lr must be above 0",
    "train.lr=.nan": "must be a finite number",
    "train.rounds=many": "train.rounds must be a whole number",
    "train.rounds=true": "train.rounds must be a whole number",
    "train.engine=fast": "auto or stacked or eager",
    "train.per_round=21": "20 clients take part",
    "train=3": "train must hold keys",
    "split.test=0.6 split.validation=0.5": "leave rows to train on",
    "method=cosmos split.public=0": "needs a public pool",
    "method=fedprism method.mix=[1,1,1]": "must sum to 1",
    "method=playerfl method.split=4": "mlp has 3 layers",
    "method=playerfl model.widths=[]": "at least 2 layers",
    "method=fedper method.private_layers=[head]": "Known: 1, 3, 5",
    "method=pick split.validation=0.1": "blends the other methods",
    "tune.train.lr=[0.1,0.2]": "set split.validation",
    "tune.seed=[0,1]": "cannot be in `tune`",
    "sweep.seed=3": "must be a list",
    f"sweep.seed={list(range(101))} sweep.train.batch={list(range(1, 101))}".replace(
        ", ", ","
    ): "the limit for one command",
    "train.lr=[1": "not valid YAML",
    "gone.yaml": "Cannot read gone.yaml",
    "cluster.address=http://127.0.0.1:1": "fedkin submit",
}


@pytest.mark.parametrize("arguments", BAD, ids=lambda text: text[:50])
def test_bad_input_exits_2_before_ray_starts(arguments, monkeypatch):
    monkeypatch.setattr(startup, "connected", lambda _: pytest.fail("Ray was started"))
    ended = fedkin("run", *arguments.split(), "tracking.enabled=false")
    assert (ended.status, ended.out) == (2, "")
    assert BAD[arguments] in ended.err
    assert "Traceback" not in ended.err


FILES = {
    "given twice": "train: {rounds: 1}\ntrain: {lr: 1}\n",
    "nests deeper": "a: " + "[" * 3000 + "]" * 3000,
    "more than 100,000 values": "a0: &a0 [1, 1]\n"
    + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)),
    "not valid YAML": "name: !!python/object/apply:os.getcwd []\n",
    "is not a config": "just words\n",
}


@pytest.mark.parametrize("cause", FILES)
def test_bad_config_files(cause):
    Path("c.yaml").write_text(FILES[cause])
    ended = fedkin("run", "c.yaml")
    assert (ended.status, cause in ended.err) == (2, True)


def specs(*arguments):
    return backends.plan(loading.read(*loading.split_arguments(arguments))).specs


def test_a_config_is_read_however_it_was_saved_and_overrides_win():
    Path("there").mkdir()
    Path("there/t.csv").write_text("x,no\n" + "1,a\n2,b\n" * 20)
    content = "data: {source: t.csv, label: no}\r\npartition: iid\r\ntrain: {lr: 1e-3}\r\nsweep: {seed: [0, 1]}\r\n"
    Path("there/study.yaml").write_bytes(content.encode("utf-16"))
    first, second = specs("there/study.yaml")
    assert (first.config.name, first.config.train.lr, second.config.seed) == ("study", 0.001, 1)
    (only,) = specs("there/study.yaml", "seed=5", "method.lam=0.5", "method=ditto", "train.rounds=2")
    assert (only.config.seed, only.setup.method.lam, only.config.train.lr) == (5, 0.5, 0.001)


def test_an_option_in_a_sweep_goes_to_the_methods_that_have_it():
    found = specs("sweep.method=[local,ditto,fedprox]", "sweep.method.lam=[1,2]", "method.mu=3")
    described = {spec.id: spec.method.described() for spec in found}.values()
    assert list(described) == [
        {"name": "local", "passes": None},
        *({"name": "ditto", "lam": lam} for lam in (1, 2)),
        {"name": "fedprox", "mu": 3},
    ]


def test_only_what_changes_a_result_changes_a_runs_id():
    same = [
        {},
        {"name": "x", "cluster.actors": 3, "tracking.uri": "x"},
        {"train.momentum": 0, "model.widths": [200, 200]},
    ]
    other = [{"seed": 1}, {"train.lr": 0.1}, {"model.widths": [9]}, {"partition.alpha": 1}, {"split.test": 0.3}]
    assert len({plan(settings).specs[0].id for settings in same}) == 1
    assert len({plan(settings).specs[0].id for settings in same + other}) == 6


def test_methods_are_listed_and_described():
    assert [line.split()[0] for line in fedkin("methods").out.splitlines()] == list(methods.names())
    described = fedkin("methods", "ditto").out
    assert "lam = 0.1" in described
    assert "Li et al., 2021" in described
    assert fedkin("methods", "dito").status == 2


def test_help_needs_none_of_the_heavy_libraries():
    code = "import sys; from fedkin_pipelines import cli; cli.status_of(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "schedule" in loaded
    assert {"torch", "ray", "mlflow", "numpy"}.isdisjoint(loaded)
