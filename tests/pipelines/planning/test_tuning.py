"""Grids, searches, labels, and keys without effect."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedkin import InputError
from fedkin_pipelines.backends import simulated
from fedkin_pipelines.verdict import comparison
from helpers import NARROW, ON_ANY_MODEL, TINY, fedkin, light, plan, run

TUNED = TINY | NARROW | {"split.validation": 0.2, "train.eval_every": 0, "train.batch": 32}
RANGE = {"tune": {"train.lr": {"low": 3e-3, "high": 3, "log": True}}, "search.trials": 10, "train.rounds": 4}


def tried(results, method):
    return [trial["values"] for trial in results.summary["tuning"] if trial["method"] == method]


def names(results):
    return [contender.label for contender in comparison.federations(results)[0].listed]


def test_each_method_has_its_own_grid():
    ditto = {"method": "ditto", "tune": {"method.lam": [0.01, 1.0]}}
    prox = {"method": "fedprox", "tune": {"train.lr": [0.3]}}
    results = run(TUNED, {"tune.train.lr": [0.1, 0.2], "sweep.runs": [ditto, prox, {"method": "fedavg"}]})
    assert tried(results, "ditto") == [{"train.lr": a, "method.lam": b} for a in (0.1, 0.2) for b in (0.01, 1.0)]
    assert tried(results, "fedavg") == [{"train.lr": 0.1}, {"train.lr": 0.2}]
    assert results.find("fedprox")["config"]["train"]["lr"] == 0.3
    best = max((t for t in results.summary["tuning"] if t["method"] == "ditto"), key=lambda t: t["validation"])
    assert results.find("ditto")["validation_accuracy"] == best["validation"]


@pytest.mark.parametrize("trials", [None, 4])
@pytest.mark.full
def test_auto_gives_every_method_the_same_number_of_different_trials(trials):
    every = {"sweep.method": list(map(light, ON_ANY_MODEL)), "tune": "auto", "search.trials": trials}
    searches = plan(TUNED, every).searches
    assert [len(own.candidates) for own in searches] == [trials or 9] * len(ON_ANY_MODEL)
    assert sum(len(own.grid.axes) > 1 for own in searches) > 45


@pytest.mark.parametrize("trials", [2, 3, 6])
def test_few_trials_are_spread_over_the_grid(trials):
    (search,) = plan(TUNED, {"method": "ditto", "tune": "auto", "search.trials": trials}).searches
    for key, axis in search.grid.axes.items():
        times = [sum(spec.tuned[key] == value for spec in search.candidates) for value in axis]
        assert max(times) - min(times) <= 1


def test_a_swept_model_keeps_the_options_that_the_config_gives_it():
    specs = plan(TUNED, {"sweep.model": ["mlp", "linear"]}).specs
    assert [spec.resolved()["model"] for spec in specs] == [NARROW["model"], {"name": "linear"}]


def test_a_round_that_is_not_reached_is_told():
    notices = plan(TUNED, {"partition.drift.at": 4, "method": "cfl", "train.layer_study": [1]}).notices
    assert [notice.partition(" is ")[0] for notice in notices if "not reach" in notice] == [
        "partition.drift.at",
        "cfl's method.warmup",
    ]


def test_each_live_data_set_chooses_for_itself():
    sets = [(np.random.default_rng(seed).normal(size=(200, 3)), np.arange(200) % 2) for seed in range(2)]
    assert len(plan(TUNED, {"sweep.data.source": sets, "tune.train.lr": [0.1, 0.2]}).searches) == 2


def test_auto_leaves_alone_what_the_user_has_set():
    (search,) = plan(TUNED, {"method": {"name": "ditto", "lam": 0.7}, "tune": "auto"}).searches
    assert {spec.setup.method.lam for spec in search.candidates} == {0.7}


def test_no_scored_row_takes_part_in_a_choice_unless_that_is_asked_for_and_said():
    sweep = {"tune.train.lr": [0.01, 0.1, 0.3], "sweep.seed": [0, 1]}
    results = run(TUNED, sweep)
    assert [(t["seed"], t["id"]) for t in results.summary["tuning"] if t["chosen"]] == [
        (found["seed"], found["id"]) for found in results.runs
    ]
    assert not any("retune" in notice for notice in results.summary["notices"])
    first, second = (own.candidates[0] for own in plan(TUNED, sweep).searches)
    chose = first.federated.origins[first.setup.population.shares["validation"].index]
    share = np.isin(second.federated.origins[second.setup.population.shares["test"].index], chose).mean()
    assert f"up to {share:.0%} of a seed's test" in run(TUNED, sweep, {"retune": False}).summary["notices"][-1]


@pytest.mark.parametrize(("rates", "edge"), [([1e-4, 0.01, 0.3], "highest train.lr"), ([1e-4, 0.3, 1e30], None)])
def test_a_choice_on_the_edge_of_its_grid_is_told(rates, edge):
    notices = run(TUNED, {"tune.train.lr": rates}).summary["notices"]
    assert [edge in notice for notice in notices] == [True] * bool(edge)


@pytest.mark.parametrize("stop_early", [False, True])
@pytest.mark.full
def test_a_search_repeats_and_resumes(stop_early, monkeypatch):
    settings = TUNED | RANGE | {"search.stop_early": stop_early, "train.batch": 6}
    whole = run(settings, out="whole").summary["tuning"]
    assert len({trial["values"]["train.lr"] for trial in whole}) == 10
    stopped = [trial for trial in whole if trial["stopped"]]
    assert bool(stopped) == stop_early
    assert all(trial["rounds"] < 4 and not trial["chosen"] for trial in stopped)

    shutil.copytree("whole", "cut")
    for trial in whole[5:]:
        for folder in Path("cut/runs").glob(trial["id"].rpartition("-r")[0] + "*"):
            shutil.rmtree(folder)
    assert run(settings, out="cut").summary["tuning"] == whole
    with monkeypatch.context() as patch:
        patch.setattr(simulated, "connect", None)  # nothing is left to train
        assert run(settings, out="cut").summary["tuning"] == whole
    (chosen,) = (trial for trial in whole if trial["chosen"])
    plain = run(TUNED, {"train.rounds": 4, "train.batch": 6}, chosen["values"]).runs[0]
    assert (plain["id"], plain["validation_accuracy"]) == (chosen["id"], chosen["validation"])


def test_a_method_that_needs_a_pool_says_what_it_does_to_the_others():
    (notice,) = plan(TINY, {"sweep.method": ["fedavg", "fedmd"]}).fairness
    rows = int(re.search(r"split\.public=(\d+)", notice)[1])
    both, alone = (plan(TINY, {"sweep.method": x, "split.public": rows}) for x in (["fedavg", "fedmd"], ["fedavg"]))
    assert both.specs[0].id == alone.specs[0].id
    assert both.fairness == plan(TINY, {"method": "fedmd"}).fairness == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"partition.kind": "iid"}, "partition.alpha has no effect"),
        ({"partition.classes": 3}, "partition.classes has no effect"),
        ({"split.folds": 3, "split.test": 0.5}, "split.test has no effect"),
        ({"data.drop": ["x"]}, "data.drop has no effect"),
        ({"method": "fedopt", "method.optimizer": "momentum", "method.tau": 0.5}, "method.tau has no effect"),
        ({"method": "fedref", "method.delta": 0.1}, "method.delta has no effect"),
        ({"train.optimizer": "adam", "train.momentum": 0.9}, "train.momentum has no effect"),
        ({"data.label": "y"}, "data.label has no effect"),
        ({"method.lam": 2, "sweep.runs": [{"method": {"name": "ditto", "lam": 1}}]}, "method.lam has no effect"),
        ({"method": "ccvr", "train.select": "validation", "train.eval_every": 1}, "cannot choose a round for ccvr"),
        ({"search.trials": 4}, "search has no effect"),
        ({"retune": False}, "retune has no effect"),
        ({"sweep.runs": [{"method": "fedavg", "method.lam": 1}, {"method": "ditto"}]}, "method.lam"),
        ({"sweep.runs": [{"method": "fedavg", "tune": {"method.lam": [1, 2]}}, {"method": "ditto"}]}, "method.lam"),
        ({"sweep.runs": [{"name": "x"}]}, "name cannot be in"),
        ({"sweep.runs": [{"label": "A"}, {"label": "A", "method": "local"}]}, "have the label 'A'"),
        ({"tune.train.lr": {"low": 0.1, "high": 1}}, "needs search.trials"),
        ({"train.select": "validation", "train.eval_every": 0}, "set train.eval_every"),
    ],
)
def test_what_cannot_act_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        plan(TUNED, settings)


def test_a_key_that_acts_on_some_runs_does_not_multiply_the_others():
    experiment = plan(TINY, {"sweep": {"partition.kind": ["iid", "dirichlet"], "partition.alpha": [0.2, 0.5]}})
    assert len(experiment.runs({})) == 3
    experiment = plan(TINY, {"sweep": {"train.optimizer": ["sgd", "adam"], "train.momentum": [0, 0.9]}})
    assert len(experiment.runs({})) == 3


def test_another_partition_on_the_command_line_replaces_the_files():
    Path("c.yaml").write_text("partition: {kind: dirichlet, alpha: 0.3, clients: 5}")
    assert "5 clients" in fedkin("data", "c.yaml", "partition.kind=iid").out


def test_no_two_variants_share_a_name_even_if_they_come_to_the_same_settings():
    items = [{"method": "fedavg"}, {"label": "Tuned", "tune": {"train.lr": [1e-5, 0.2]}}]
    items += [{"method": "ditto", "label": "D"}, {"method": "local", "label": "fedavg"}]
    results = run(TUNED, {"train.lr": 0.2, "sweep.runs": items, "sweep.method.lam": [0.1, 1.0]})
    assert names(results) == ["fedavg method=fedavg", "Tuned", "D lam=0.1", "D lam=1.0", "fedavg method=local"]
    assert results.runs[0]["digest"] == results.runs[1]["digest"]
    assert results.table["variant"].to_pylist() == names(results)
    assert results.table["method.lam"].to_pylist() == [None, None, 0.1, 1.0, None]
    assert results.table["train.lr"].to_pylist() == [0.2] * 5
