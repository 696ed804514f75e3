"""Under a budget, ε covers all that leaves a site, or the study is refused."""

import json
from pathlib import Path

import pandas as pd
import pytest

from consortium import CLINIC, SHORT
from fedkin.core.errors import InputError
from fedkin.sites.protocol import wire
from fedkin_pipelines import Results
from helpers import fedkin, keys, plan, run

PRIVATE = {"privacy.epsilon": 2, "data.pool": "pool.csv", "train": {"rounds": 2, "batch": 100}}
BOTH = {"sweep.method": ["local", "fedavg"]}


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({}, "every run must have privacy.unit=row"),
        ({"privacy.epsilon": 2}, "must come from data.pool"),
        (PRIVATE | {"split.stratify": True}, "split.stratify and balanced class_weights cannot"),
        (PRIVATE | {"train.class_weights": "balanced"}, "split.stratify and balanced class_weights cannot"),
        (PRIVATE | {"tune.train.lr": [0.1, 1]}, "nothing can be tuned"),
    ],
)
def test_a_study_that_epsilon_cannot_cover_is_refused(clinics, settings, refusal):
    clinics.rule("north", epsilon=8)
    with pytest.raises(InputError, match=f"'north' refuses: it has a budget of ε = 8.*{refusal}"):
        plan(CLINIC, SHORT, settings, clinics.keys)


def said_in_the_clear(clinics, name):
    """All of a site's answers, without what is random or keyed by its secret."""

    def plain(tree):
        if isinstance(tree, dict):
            return {key: plain(x) for key, x in tree.items() if key not in ("order", "nonce", "digest", "state")}
        return tree

    answers = [(order, wire.decode(answer)) for site, order, answer in clinics.traffic if site == name]
    return [(plain(x.head), b"" if b'"kind":"sum"' in order else x.pack) for order, x in answers]


@pytest.mark.full
def test_only_the_noisy_updates_depend_on_a_sites_rows(clinics):
    clinics.rule("north", epsilon=100)
    study = CLINIC, SHORT, PRIVATE, {"sweep.method": ["local", "fedper"]}, clinics.keys
    assert run(*study, out="first").ok
    first = said_in_the_clear(clinics, "north")
    terms = {term["name"] for head, _ in first if head["ready"] for term in head["ready"]["terms"]}
    assert terms and all("weight" in name or "bias" in name for name in terms)

    table = pd.read_csv(clinics.files["north"])
    table.assign(age=table.age + 500, dose=None, ward="z", ill="yes").to_csv(clinics.files["north"], index=False)
    clinics.traffic.clear()
    assert run(*study, out="second").ok
    assert said_in_the_clear(clinics, "north") == first


@pytest.mark.full
def test_an_epsilon_of_zero_means_that_nothing_left(clinics):
    clinics.rule("north", epsilon=8)
    mixed = run(CLINIC, SHORT, PRIVATE, {"method": "local"}, clinics.keys, out="mixed")
    assert mixed.runs[0]["epsilon"] is None
    told = [(row["epsilon"], row["accuracy"] is not None) for row in mixed.clients().to_pylist()]
    assert told == [(0, False), (None, True), (None, True)]

    clinics.rule_all(epsilon=8)
    ended = fedkin(
        "run", *keys(CLINIC, SHORT, PRIVATE, BOTH, clinics.keys, {"tracking.enabled": False}), "--out", "all"
    )
    assert ended.status == 0, ended.err
    assert [(x["epsilon"], x["accuracy"]) for x in Results("all").runs] == [
        (0, None),
        (pytest.approx(2, abs=0.02), None),
    ]
    page = Path("all/report.html").read_text()
    assert "scores stay there" in page and "Outside ε" not in page
    assert Results(clinics.results("west")).find("fedavg")["accuracy"] is not None
    assert fedkin("report", clinics.results("west")).status == 0


@pytest.mark.full
def test_the_budget_holds_across_studies_and_restarts(clinics):
    clinics.rule("north", epsilon=2.2)
    first = run(CLINIC, SHORT, PRIVATE, BOTH, clinics.keys, out="first")
    assert first.ok and first.find("fedavg")["epsilon"] == pytest.approx(2, abs=0.02)
    ledger = clinics.folder("west") / "budget.json"
    spent = ledger.read_text()
    assert [own["steps"] for own in json.loads(spent)["runs"].values()] == [2]
    clinics.start("north")
    (second,) = run(CLINIC, SHORT, PRIVATE, clinics.keys, out="second").runs
    assert "'north' refuses: its budget is ε = 2.2 at δ = 1e-05 over all studies. It has spent 2," in second["error"]
    assert ledger.read_text() == spent  # no site has paid for a run that another refuses
    assert fedkin("export", clinics.results("north"), "--run", "fedavg", "--client", "north", "--to", "own").status == 0
    assert "seeded" not in (card := Path("own/README.md").read_text()) and "with ε = 2 and" in card


def test_a_call_is_held_against_the_budget_by_itself(clinics):
    clinics.rule("north", epsilon=1.5)
    clinics.fate = lambda site, head: "lost" if (site, head["kind"]) == ("north", "prepare") else None
    (found,) = run(CLINIC, SHORT, PRIVATE, clinics.keys).runs
    assert "'north' refuses: its budget is ε = 1.5" in found["error"]
    assert [x["outcome"] for x in clinics.audit("north") if x["kind"] == "call"] == ["answered", "refused"]


def test_a_budget_that_is_set_during_a_study_stops_its_statistics(clinics):
    plan(CLINIC, SHORT, clinics.keys)
    clinics.rule("north", epsilon=8)
    for order in clinics.orders("north"):
        if order.head["kind"] in ("outline", "moments", "compare"):
            assert "gives no statistic" in clinics.ask("north", order.head)["refusal"]
