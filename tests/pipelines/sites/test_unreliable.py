"""Sites that are late, absent or restarted, and a driver that is interrupted."""

import json
from collections import Counter
from unittest import mock

import pytest

from consortium import CLINIC, SHORT, SIMULATED
from fedkin.core.errors import RunError
from fedkin.participation import sampling
from fedkin_pipelines import Results
from fedkin_pipelines.verdict import comparison
from fedkin_pipelines.verdict.joining import JoiningVerdict
from helpers import run


@pytest.fixture
def clinics(four):
    four.rule_all(sums="quorum")
    return four


def once(site, kind, round, fate, skip=0):
    """For one order; `skip` lets so many of that round's pass first."""
    seen = Counter()

    def of(name, head):
        if (name, head["kind"]) == (site, kind) and head["common"]["round"] == round:
            seen[name] += 1
            if seen[name] == skip + 1:
                return fate() if callable(fate) else fate

    return of


def applied(clinics, site):
    return [x["order"] for x in clinics.audit(site) if x["kind"] == "call" and x["outcome"] == "answered"]


@pytest.mark.parametrize(
    ("method", "round", "fate", "skip", "sums"),
    [("ditto", 2, "late", 0, "quorum"), ("playerfl", 1, "lost", 1, "open"), ("cosmos", 2, "late", 1, "open")],
)
@pytest.mark.full
def test_a_site_that_misses_a_call_is_as_one_that_was_not_drawn(clinics, method, round, fate, skip, sums):
    clinics.rule_all(sums=sums)
    settings = CLINIC, SHORT, {"method": method, "data.pool": "pool.csv"}
    clinics.fate = once("west", "call", round, fate, skip)
    real = run(*settings, clinics.keys)
    with mock.patch.object(sampling, "fixed", lambda _, now, __, every: every[:3] if now == round else every):
        (expected,) = run(*settings, SIMULATED, out="simulated").runs
    for name in ("loss", "accuracy", "bytes_up", "bytes_down", "client_steps"):
        assert real.runs[0][name] == pytest.approx(expected[name], rel=1e-5), name
    assert [row["absent"] for row in real.rounds().to_pylist() if row["round"] == round] == [["west"]]
    assert real.clients()["missed_rounds"].to_pylist() == [0, 0, 0, 1]
    assert any("'west' missed 1" in notice for notice in real.runs[0]["notices"])
    assert len(orders := applied(clinics, "north")) == len(set(orders))


def test_under_the_quorum_a_run_waits_then_stops_and_later_goes_on(clinics):
    settings = CLINIC, SHORT, {"method": "fedper", "cluster.quorum": 4}
    clinics.fate = once("west", "call", 2, "late")
    (waited,) = run(*settings, clinics.keys, {"cluster.wait": 600}, out="waited").runs
    assert [x["outcome"] for x in clinics.audit("west") if x.get("round") == 2][:2] == ["answered", "repeated"]

    def leave():
        clinics.fate = lambda site, _: "lost" if site == "west" else None
        return "lost"

    clinics.fate = once("west", "call", 2, leave)
    assert "from 'west' within cluster.wait, and the quorum is 4 of 4" in run(*settings, clinics.keys).runs[0]["error"]
    clinics.fate = lambda *_: None
    assert run(*settings, clinics.keys).runs[0]["digest"] == waited["digest"]


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.full
def test_restarts_apply_no_order_twice(clinics, every):
    """Under privacy, where an order that was applied again would have new noise, and cost more."""

    def interrupt():
        raise KeyboardInterrupt

    settings = (
        CLINIC,
        SHORT,
        {"method": "ditto", "privacy.noise": 2, "train.batch": 100, "train.checkpoint_every": every},
    )
    clinics.fate = once("west", "call", 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(*settings, clinics.keys)
    for name in clinics.sites:
        clinics.start(name)
    assert run(*settings, clinics.keys).ok
    for name in clinics.sites:
        (account,) = json.loads((clinics.kits[name].folder / "budget.json").read_text())["runs"].values()
        assert (len(applied(clinics, name)), account["steps"]) == (3, 6)
    assert [x["round"] for x in clinics.audit("north") if x["outcome"] == "repeated"] == (
        [3] if every == 1 else [1, 2, 3]
    )


def test_a_late_answer_counts_towards_epsilon(clinics):
    settings = CLINIC, SHORT, {"privacy.noise": 2, "train.batch": 100}
    clinics.fate = once("west", "call", 2, "late")
    assert len(set(run(*settings, clinics.keys).clients()["epsilon"].to_pylist())) == 1


@pytest.mark.full
def test_a_study_ends_without_a_site_that_has_gone_and_is_completed_when_it_is_back(clinics):
    def leave():
        clinics.fate = lambda site, _: "lost" if site == "west" else None
        return "lost"

    def intervals(results):
        return [site.low is not None for site in JoiningVerdict(*comparison.federations(results)).sites]

    settings = CLINIC, SHORT, {"sweep.method": ["fedper", "local"]}
    clinics.fate = once("west", "score", 2, leave)
    for results in (run(*settings, clinics.keys), run(*settings, clinics.keys)):  # the second begins without it
        *others, west = results.clients("fedper").to_pylist()
        assert results.ok and west["accuracy"] is None and results.find("fedper")["unscored_sites"] == ["west"]
        hits = sum(row["accuracy"] * row["n_test"] for row in others)
        assert results.find("fedper")["accuracy"] == pytest.approx(hits / sum(row["n_test"] for row in others))
        assert intervals(results) == [True, True, True, False] and results.find("local")["clients"] == 4
    clinics.fate = lambda *_: None
    results = run(*settings, clinics.keys)
    assert results.clients("fedper")["missed_rounds"].to_pylist() == [0, 0, 0, 1]
    assert (
        Results(clinics.results("west")).find("fedper")["accuracy"] == results.clients("fedper")["accuracy"][3].as_py()
    )
    assert intervals(results) == [True] * 4
    simulated = run(*settings, SIMULATED, out="simulated")
    for alone in ("local", "ridge"):  # it has made up every round
        assert results.find(alone)["loss"] == pytest.approx(simulated.find(alone)["loss"], rel=1e-5)
    assert all(own.interval for own in comparison.federations(results)[0].scored)


@pytest.mark.parametrize(("round", "fate"), [(2, "late"), (2, "lost"), (3, "lost")])
def test_a_site_makes_up_the_rounds_of_local_that_it_missed(clinics, round, fate):
    settings = CLINIC, SHORT, {"method": "local"}
    clinics.fate = once("west", "call", round, fate)
    real = run(*settings, clinics.keys)
    (expected,) = run(*settings, SIMULATED, out="simulated").runs
    for name in ("loss", "client_steps", "own_passes"):
        assert real.runs[0][name] == pytest.approx(expected[name], rel=1e-5), name
    assert real.clients()["missed_rounds"].to_pylist() == [0] * 4


@pytest.mark.full
def test_a_policy_that_allows_local_allows_its_ridge_fit_and_the_site_sees_it(clinics):
    clinics.rule("west", methods=["local", "fedavg"], min_rows=10)
    results = run(CLINIC, SHORT, clinics.keys, {"sweep.method": ["local", "fedavg"]})
    assert results.ok
    (at_site,) = JoiningVerdict(*comparison.federations(Results(clinics.results("west")))).sites
    at_analyst = JoiningVerdict(*comparison.federations(results)).sites[3]
    assert (at_site.alone_method, at_site.alone) == ("ridge", pytest.approx(at_analyst.alone))


def test_under_the_default_policy_a_study_waits_for_every_site(four):
    def leave():
        four.fate = lambda site, _: "lost" if site == "west" else None
        return "lost"

    four.fate = once("west", "call", 2, leave)
    assert (
        "from 'west' within cluster.wait, and a site's policy says `sums: all`"
        in run(CLINIC, SHORT, four.keys).runs[0]["error"]
    )
    with pytest.raises(RunError, match="no answer came from 'west'"):  # nor does another study begin
        run(CLINIC, SHORT, {"train.lr": 0.1}, four.keys)
    four.fate = lambda *_: None
    (expected,) = run(CLINIC, SHORT, SIMULATED, out="simulated").runs
    assert run(CLINIC, SHORT, four.keys).runs[0]["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_a_site_that_is_absent_from_the_start_has_no_part(clinics):
    clinics.fate = lambda site, _: "lost" if site == "north" else None
    (found,) = run(CLINIC, SHORT, clinics.keys).runs
    assert found["sites"] == ["east", "south & <b>", "west"]
    assert any("'north' did not answer at the start" in notice for notice in found["notices"])


def test_state_that_a_site_has_lost_is_not_made_up(clinics):
    settings = CLINIC, SHORT, {"method": "ditto"}
    run(*settings, clinics.keys)
    for path in clinics.kits["west"].folder.glob("work/*.state"):
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert (
        "'west' refuses: it no longer holds the state"
        in run(*settings, clinics.keys, {"train.rounds": 4}).runs[0]["error"]
    )
