"""Alone is the best that a client can do by itself, and the verdict goes by methods' roles."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from fedkin import load_export
from fedkin.api.method import traits_of
from fedkin.methods import _penalised
from fedkin.methods.central import Central
from fedkin.methods.local import Local
from fedkin_pipelines import Results
from fedkin_pipelines.report import words
from fedkin_pipelines.report.tables import summary_tables
from fedkin_pipelines.verdict import comparison
from fedkin_pipelines.verdict.joining import JoiningVerdict
from helpers import HERE, NARROW, TINY, fedkin, keys, run, vector

QUICK = TINY | NARROW | {"train.eval_every": 0}


def joining(results):
    return JoiningVerdict(*comparison.federations(results))


def sites_of(signal, rows=300, sites=4, columns=4):
    """A table of measurements, in which every site has the same signal."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows * sites, columns))
    y = signal(x) + 0.3 * random.normal(size=len(x))
    return {"data": {"source": (x, y, np.arange(len(x)) % sites), "task": "regression"}}


@pytest.mark.parametrize(
    "obstacle",
    [
        {"train.per_round": 1, "train.dropout": 0.5},
        {"train.per_round": 2, "time": {"online": 0.3, "invite": 1.5, "deadline": 0.001}},
        {"train.per_round": 2, "time.mode": "fedasync", "privacy": {"noise": 1, "turns": 1}},
        {"train.per_round": 2, "privacy": {"unit": "client", "noise": 1}},
    ],
    ids=["sampling", "clock", "asynchrony", "client privacy"],
)
def test_nothing_keeps_a_client_from_training_alone(obstacle):
    free = run(QUICK, {"method": "local"}, out="free")
    hindered = run(QUICK, obstacle, {"method": "local"})
    assert vector(hindered).equal(vector(free))


def test_only_scored_clients_train_alone():
    everyone, two = (run(QUICK, {"method": "local", "train.eval_clients": count}) for count in (None, 2))
    scored = two.clients().to_pylist()
    assert two.runs[0]["client_steps"] == 3 * sum(-(-row["n_train"] // 10) for row in scored)
    assert all(row in everyone.clients().to_pylist() for row in scored)


def test_pick_blends_local_under_a_clock_that_local_ignores():
    settings = {"sweep.method": ["local", "fedavg", "pick"], "split.validation": 0.2, "time.online": 0.5}
    assert len(run(QUICK, settings).find("pick")["blends"]) == 2


@pytest.mark.parametrize(
    ("method", "passes"),
    [
        ({"name": "local", "passes": 1.5}, 5),
        ("fedavg", 3),
        ({"name": "fedavg-ft", "ft_epochs": 4}, 3 + 4),
        ("ditto", 2 * 3),
        ("fml", 2 * 3),
        ("pfedhn", 3),
        ({"name": "fedct", "pretrain_epochs": 5}, 5 + 3),
        ({"name": "fedmd", "pretrain_epochs": 2}, 2 + 3),
    ],
    ids=str,
)
def test_a_run_counts_its_passes_through_a_clients_own_rows(method, passes):
    (found,) = run(QUICK, {"method": method, "train.eval_every": 1}).runs
    assert found["own_passes"] == pytest.approx(passes)


def test_pretraining_is_not_credited_to_joining():
    idle = {"name": "fedmd", "distill_epochs": 0, "pretrain_epochs": 12}
    settings = QUICK, {"data.limit": 1200, "partition.alpha": 5, "sweep.method": ["local", idle]}
    assert joining(run(*settings, {"baselines": False})).count("pays") == 4
    results = run(*settings)
    assert [found["method"] for found in results.runs] == ["local", "fedmd"]
    assert results.find("local-longer")["own_passes"] == 15
    assert joining(results).count("pays") == 0
    assert "not shown to beat local-longer, which each site can run alone" in summary_tables.render(results, "text")
    assert "Working alone (local-longer) scores" in fedkin("report", "out", "--format", "latex").out


def test_newcomers_get_as_many_passes_alone():
    settings = {"sweep.method": ["local", "fedmd"], "split": {"newcomers": 1, "newcomer_rounds": 1}}
    results = run(QUICK, settings)
    assert results.baselines[0]["newcomer_own_passes"] == results.find("fedmd")["newcomer_own_passes"] == 6


def test_no_baseline_is_added_that_is_not_needed():
    assert not run(QUICK, {"sweep.method": ["local", "fedavg"]}).baselines
    assert not run(QUICK, {"sweep.method": ["ditto", "fedavg"]}).baselines
    listed = {"sweep.method": ["local", "ridge", "fedavg"], "train.rounds": 1}
    assert not run(NARROW, sites_of(lambda x: x[:, 0], 30), listed).baselines


def test_a_network_that_learns_too_slowly_alone_does_not_make_joining_pay():
    slow = {"sweep.runs": [{"method": "local", "train.lr": 1e-4}, {"method": "fedavg"}], "train.rounds": 4}
    settings = NARROW, sites_of(lambda x: x @ [1, 2, 0, 0]), slow
    assert joining(run(*settings, {"baselines": False})).count("pays") == 4
    results = run(*settings)
    verdict = joining(results)
    assert verdict.count("pays") == 0
    assert {site.alone_method for site in verdict.sites} == {"ridge"}
    assert [site.alone for site in verdict.sites] == pytest.approx([0.3] * 4, abs=0.05)
    results.export("model", "ridge", "0")
    assert load_export("model").predict(np.eye(4)) == pytest.approx([1, 2, 0, 0], abs=0.1)


def test_a_rate_that_suits_nobody_is_not_blamed_on_joining():
    settings = {"sweep.method": ["local", "fedavg"], "train.lr": 1e-4, "train.rounds": 2}
    results = run(NARROW, sites_of(lambda x: x @ [1, 2, 0, 0]), settings)
    for site in joining(results).sites:
        assert site.gain < -1
        assert site.high == pytest.approx(0, abs=0.01)  # `local` is as bad
    assert "Working alone by ridge beats it beyond the noise" in summary_tables.render(results, "text")


@pytest.mark.parametrize(("validation", "stands"), [(0.15, "local"), (0, "ridge")])
def test_joining_must_beat_a_network_alone_where_no_line_fits(validation, stands):
    settings = {"sweep.method": ["local", "fedavg"], "split.validation": validation, "train.rounds": 8}
    results = run(NARROW, sites_of(lambda x: 2 * abs(x[:, 0]), 600, 2, 1), settings)
    scores = dict(zip(*results.clients("local").select(["client", "rmse"]).to_pydict().values()))
    for site in joining(results).sites:
        assert site.alone_method == stands
        assert site.low < scores[site.client] - site.joined


def test_without_its_baseline_there_is_no_answer(monkeypatch):
    monkeypatch.setattr(_penalised, "fit", None)
    results = run(NARROW, sites_of(lambda x: x[:, 0], 40), {"sweep.method": ["local", "fedavg"], "train.rounds": 1})
    assert not results.ok
    assert {(site.low, site.answer) for site in joining(results).sites} == {(None, "unclear")}
    assert "working alone has failed" in summary_tables.render(results, "text")


def test_a_dry_run_shows_the_baselines():
    line = ["run", *keys(HERE, QUICK, {"sweep.method": ["local", "ditto"]}), "--out", "out", "--dry-run"]
    assert "baselines" in fedkin(*line).out
    (baseline,) = run(QUICK, {"sweep.method": ["local", "ditto"]}).baselines
    assert [baseline["id"], "cached"] in [row.split()[1:3] for row in fedkin(*line).out.splitlines()]


@dataclass(frozen=True)
class Solo(Local):
    pass


@dataclass(frozen=True)
class Everything(Central):
    pass


@dataclass(frozen=True)
class Told(Local):
    def round(self, fed, state):
        fed.call(lambda client, weights: None, fed.sample(), fed.initial_weights())


def test_the_verdict_reads_roles():
    settings = {"sweep.method": [Solo, "fedavg", Everything, "pick"], "split.validation": 0.2}
    results = run(QUICK, settings)
    assert [found["role"] for found in results.runs] == ["alone", "federated", "pooled", "pooled"]
    assert {(site.alone_method, site.method) for site in joining(results).sites} == {("Solo", "fedavg")}


def test_a_method_that_sends_its_clients_something_is_not_alone():
    @dataclass(frozen=True)
    class Claims(Told):
        role = "alone"

    assert traits_of(Told).role == "federated"
    assert "role is `alone` sent its clients something" in run(QUICK, {"method": Claims}).runs[0]["error"]


def test_results_that_were_written_without_roles_get_them():
    run(QUICK, {"sweep.method": ["local", "fedavg", "central", "pick"], "split.validation": 0.2})
    summary = json.loads(Path("out/summary.json").read_text())
    roles = [found.pop("role") for found in summary["runs"]]
    del summary["baselines"]
    Path("out/summary.json").write_text(json.dumps(summary))
    assert [found["role"] for found in Results("out").runs] == roles


def test_natural_clients_have_validation_rows_unless_told_otherwise():
    def rows(settings):
        return run(settings, NARROW, {"train.rounds": 0}).clients()["n_validation"].to_pylist()

    table = sites_of(lambda x: x[:, 0], 100)
    assert rows(table) == [15] * 4
    assert rows(table | {"split.test": 0.9}) == [5] * 4
    assert rows(table | {"split.validation": 0}) == rows(TINY) == [0] * 4


@pytest.mark.parametrize(("rate", "rising"), [(0.0005, True), (0.05, False)])
def test_a_run_that_was_still_improving_names_the_key_to_raise(rate, rising):
    results = run(sites_of(lambda x: x[:, 0], 100), {"model": "linear", "train.lr": rate})
    assert results.runs[0]["still_rising"] is rising
    assert any("train.rounds" in notice for notice in results.summary["notices"]) is rising


def test_the_terminal_gives_every_warning_of_the_pages_first_box():
    random = np.random.default_rng(0)
    rare = random.normal(size=(400, 3)), 1 * (random.random(400) < 0.1), np.arange(400) % 2
    results = run({"data.source": rare, "model": "linear", "sweep.method": ["local", "fedper"], "train.rounds": 2})
    printed = summary_tables.render(results, "text")
    box = words.opening(joining(results))
    assert box["Answer"] in printed and "no site receives anything" in printed
    assert box["Against guessing"] in printed and "set metric to auroc" in printed
    assert "best on validation rows" in printed
