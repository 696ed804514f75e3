"""`train.select`, and options that are tuned without training again."""

from dataclasses import dataclass

import pytest
import torch

from fedkin import load_export
from fedkin.methods.fedavg import FedAvg
from fedkin.runtime.server import Server
from fedkin_pipelines import Results
from fedkin_pipelines.api.contract import Contract
from helpers import NARROW, TINY, finish, keys, plan, run, spawn, vector

JUMPY = TINY | NARROW | {"split.validation": 0.2, "train.rounds": 9, "train.lr": 0.8, "train.per_round": 2}
SELECT = {"train.select": "validation"}


def best(results, name=None):
    rows = results.rounds(name).to_pylist()
    return max(rows, key=lambda row: (row["validation_accuracy"], -row["validation_loss"]))


@pytest.mark.parametrize("every", [0, 1, 4])
@pytest.mark.parametrize(("method", "engine"), [("fedavg", "auto"), ("ditto", "eager"), ("fedavg-ft", "auto")])
@pytest.mark.full
def test_the_best_round_is_reported_and_exported(method, engine, every):
    settings = JUMPY | {"method": method, "train.engine": engine, "train.checkpoint_every": every or None}
    selected, last = run(settings, SELECT), run(settings, out="last")
    found, row = selected.runs[0], best(last)
    assert found["selected_round"] == row["round"] < 9
    assert (found["accuracy"], found["bytes_up"]) == (row["accuracy"], last.runs[0]["bytes_up"])
    assert selected.rounds()["accuracy"] == last.rounds()["accuracy"]
    short = run(settings, {"train.rounds": row["round"]}, out="short")
    assert torch.equal(vector(selected), vector(short))
    assert selected.predictions() == short.predictions()
    population = plan(settings).specs[0].setup.population
    rows, model = population.rows(0, "test"), load_export(selected.export("models")["0"])
    guesses = model.probabilities(population.inputs.stored[rows.index].numpy()).argmax(1)
    assert (guesses == rows.labels.numpy()).mean() == selected.clients()["accuracy"][0].as_py()


def test_a_longer_run_selects_among_all_its_rounds():
    whole = run(JUMPY, SELECT, {"train.rounds": 12}, out="whole")
    for rounds in (3, 9, 12):
        resumed = run(JUMPY, SELECT, {"train.rounds": rounds})
    assert resumed.runs[0]["selected_round"] == whole.runs[0]["selected_round"]
    assert torch.equal(vector(resumed), vector(whole))


def test_rounds_before_a_drift_are_not_selected():
    results = run(JUMPY, SELECT, {"train.lr": 0.2, "partition.drift": {"kind": "relabel", "at": 9}})
    assert results.runs[0]["selected_round"] == 9 != best(results)["round"]


def test_options_of_evaluation_are_tuned_in_one_training(monkeypatch):
    steps, advance = [], Server.advance
    settings = JUMPY | {"method": "fedavg-ft", "train.lr": 0.2}
    alone = [run(settings, SELECT, {"method.ft_epochs": n}, out=str(n)) for n in (1, 2, 4)]
    monkeypatch.setattr(Server, "advance", lambda self, last, _: steps.append(last) or advance(self, last, 1e9))
    run(settings, {"tune.method.ft_epochs": [1, 2, 4]}, out="tuned")
    assert steps == [9]
    shared = run(settings, SELECT, {"sweep.method.ft_epochs": [1, 2, 4]})
    for found, own in zip(shared.runs, alone):
        assert [found[key] for key in ("id", "digest", "selected_round", "accuracy", "bytes_up", "client_steps")] == [
            own.runs[0][key] for key in ("id", "digest", "selected_round", "accuracy", "bytes_up", "client_steps")
        ]
        assert shared.rounds(found["id"])["loss"] == own.rounds()["loss"]


def test_the_contract_catches_an_option_that_is_wrongly_said_to_act_after_training(tmp_path):
    @dataclass(frozen=True)
    class Wrong(FedAvg):
        factor: float = 1.0
        after_training = ("factor",)

        def round(self, fed, shared):
            return FedAvg.round(self, fed, shared) * self.factor

    with pytest.raises(AssertionError, match="changes the training"):
        Contract(Wrong, tmp_path).shares_training()


def test_through_ray(head):
    settings = JUMPY | SELECT | {"method": "fedavg-ft", "train.engine": "eager", "sweep.method.ft_epochs": [1, 2]}
    ray = {"cluster.address": head.address, "cluster.actors": 2, "tracking.enabled": False}
    process = spawn("run", *keys(settings, ray), "--out", "ray", env=head.env)
    here = run(settings)
    finish(process)
    assert min(found["selected_round"] for found in here.runs) < 9
    for found in here.runs:
        assert torch.equal(vector(here, found["id"]), vector(Results("ray"), found["id"]))
