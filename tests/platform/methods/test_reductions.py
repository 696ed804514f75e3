"""The limits in which one method becomes another, through the command line."""

import pytest
import torch

from fedkin_pipelines.results.predictors import Predictors
from helpers import NARROW, TINY, fedkin_run, plan, run, served, state_of, vector

SAME = {"rtol": 0, "atol": 1e-5}
UNTAUGHT = {"pretrain_epochs": 0}
SETTINGS = {"train.rounds": 7, "train.epochs": 2, "train.eval_every": 0, "split.public": 40}
PAIRS = [
    ({"name": "playerfl", "split": 3}, "fedavg"),
    ({"name": "playerfl", "split": 2}, "fedper"),
    ({"name": "playerfl", "threshold": 1e9}, "fedper"),
    ({"name": "playerfl", "split": 0}, "local"),
    ({"name": "fedref", "lambda_prev": 0, "lambda_ref": 0}, "fedavg"),
    ({"name": "fedref", "kappa": 0}, "fedavg"),
    ({"name": "fedref", "gate": True, "delta": "inf"}, "fedavg"),
    ({"name": "cosmos", "distill_epochs": 0} | UNTAUGHT, "local"),
    ({"name": "fedprism", "mix": [1, 0, 0], "routing": False}, "fedavg"),
    ({"name": "fedprism", "mix": [0, 0, 1], "routing": False}, "local"),
    ({"name": "fedavg-ft", "ft_epochs": 0}, "fedavg"),
    ({"name": "fedprox", "mu": 0}, "fedavg"),
    ({"name": "fedopt", "optimizer": "momentum", "beta1": 0}, "fedavg"),
    ({"name": "fedper", "private_layers": 0}, "fedavg"),
    ({"name": "fedper", "private_layers": ["5"]}, "fedper"),
    ({"name": "fedrep", "head_epochs": 0}, {"name": "fedbabu", "ft_epochs": 0}),
    ({"name": "fedlp", "keep": 1}, "fedavg"),
    ({"name": "ditto", "lam": 0}, "local"),
    ({"name": "perfedavg", "alpha": 0}, "fedavg"),
    ({"name": "fedcluster", "clusters": 1}, "fedavg"),
    ({"name": "ifca", "clusters": 1}, "fedavg"),
    ({"name": "fedclust", "clusters": 1}, "fedavg"),
    ({"name": "fedamp", "mu": 0}, "local"),
    ({"name": "fedala", "eta": 0}, "fedavg"),
    ({"name": "fedmd", "distill_epochs": 0} | UNTAUGHT, "local"),
    ({"name": "comet", "lam": 0} | UNTAUGHT, "local"),
    ({"name": "pfedme", "inner_steps": 1, "lam": 20, "personal_lr": 0.05}, "fedavg"),
]


def named(spec):
    return spec if isinstance(spec, dict) else {"name": spec}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    specs = [named(spec) for pair in PAIRS for spec in pair] + [{"name": "fedprism", "clusters": 2}]
    return fedkin_run(TINY, NARROW, SETTINGS, {"sweep.method": specs}, out=tmp_path_factory.mktemp("swept"))


def found(results, spec):
    return results.find(plan(TINY, NARROW, SETTINGS, {"method": spec}).specs[0].id)


@pytest.mark.parametrize(("one", "other"), PAIRS, ids=str)
def test_reduction(swept, one, other):
    a, b = found(swept, one), found(swept, other)
    if named(one)["name"] == "pfedme":  # it scores the personal models, and the reduction is of the shared one
        assert a["global_accuracy"] == b["global_accuracy"]
        shared = [served(TINY, NARROW, SETTINGS, {"method": spec}).state for spec in (one, other)]
        torch.testing.assert_close(dict(shared[0]), dict(shared[1]), **SAME)
    else:
        torch.testing.assert_close(vector(swept, a["id"]), vector(swept, b["id"]), **SAME)


def test_the_reductions_could_fail(swept):
    a, b, c = (vector(swept, found(swept, name)["id"]) for name in ("fedavg", "fedper", "local"))
    assert min((a - b).abs().max(), (b - c).abs().max(), (a - c).abs().max()) > 1e-2


def test_fedprisms_expert_is_local(swept):
    expert = vector(swept, found(swept, {"name": "fedprism", "clusters": 2})["id"], model=1)
    torch.testing.assert_close(expert, vector(swept, found(swept, "local")["id"]), **SAME)


def test_traffic_is_what_would_cross_the_wire(swept):
    layers, calls = [4 * (64 * 16 + 16), 4 * (16 * 16 + 16), 4 * (16 * 10 + 10)], 4 * 7
    whole, body, labels = sum(layers), sum(layers[:2]), 40 * 10 * 2

    def traffic(spec):
        return found(swept, spec)["bytes_up"], found(swept, spec)["bytes_down"]

    assert traffic("local") == (0, 0)
    assert traffic("fedavg") == traffic({"name": "fedprism", "clusters": 2}) == (calls * whole, calls * whole)
    assert traffic("fedper") == (calls * body, calls * body)
    assert traffic(PAIRS[2][0]) == (calls * body + 4 * 3 * 8, (calls - 4) * body + 4 * (whole + 4))
    assert traffic(PAIRS[4][0]) == (calls * (whole + 4), calls * whole)
    assert traffic(PAIRS[7][0]) == ((calls + 4) * labels, (calls + 4) * labels)
    assert traffic(PAIRS[9][0])[1] == 0
    assert found(swept, PAIRS[4][0])["client_steps"] == found(swept, "fedavg")["client_steps"] > 0


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"partition.clients": 1}, ["local", "fedavg", "central"]),
        ({"train.batch": 1000}, ["fedavg", "central"]),
        ({"split.public": 0}, [{"name": "fedct"} | UNTAUGHT, "local"]),
        ({"train.epochs": 2, "train.momentum": 0.9}, [{"name": "playerfl", "threshold": 1e9}, "fedper"]),
    ],
    ids=str,
)
def test_reductions_that_need_their_own_federation(settings, names):
    results = fedkin_run(TINY, NARROW, settings, {"sweep.method": names})
    for other in results.runs[1:]:
        torch.testing.assert_close(vector(results, results.runs[0]["id"]), vector(results, other["id"]), **SAME)


def test_dittos_shared_model_is_fedavgs():
    ditto, fedavg = (served(TINY, NARROW, {"method": name}).state for name in ("ditto", "fedavg"))
    torch.testing.assert_close(dict(ditto), dict(fedavg), **SAME)


def test_pfedme_can_score_the_copy_that_it_uploads():
    paper, uploaded = (
        served(TINY, NARROW, {"partition.clients": 1, "method": {"name": "pfedme"} | options})
        for options in ({}, {"scored": "local"})
    )
    torch.testing.assert_close(dict(uploaded.state), dict(paper.state), rtol=0, atol=0)
    torch.testing.assert_close(dict(state_of(uploaded, 0)["own"]), dict(uploaded.state), **SAME)
    assert (state_of(paper, 0)["own"] - paper.state).vector().abs().max() > 1e-3


def test_playerfl_keeps_the_layers_above_the_cut_at_home():
    server = served(TINY, NARROW, {"method": "playerfl"})
    cut = server.record.rows[0]["split"]
    assert list(server.state) == list(server.fed.initial_weights().first(cut))
    assert set(state_of(server, 0)["private"]) == set(server.fed.initial_weights().body(0)) - set(server.state)
    control = served(TINY, NARROW, {"method": "playerfl-random"}).record.rows[0]
    assert control["measured_split"] == cut
    assert {control["split"], cut} == {1, 2}


def test_cosmos_through_its_stored_stage_equals_one_loop():
    results = run(TINY, NARROW, {"method": "cosmos"})
    assert len(list((results.folder / "stages").glob("ptc-*"))) == 1
    assert results.runs[0]["digest"] == served(TINY, NARROW, {"method": "cosmos"}).conclude().figures["digest"]
    assert Predictors(results.folder / "runs" / results.runs[0]["id"])[0].cluster is not None
