"""A method that a package installs at the sites is held to what a simulation holds it to."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import consortium
from consortium import CLINIC, SHORT, SIMULATED, Consortium
from fedkin import InputError, methods
from helpers import run
from unruly import Tidy, Unruly


@pytest.fixture
def sites(monkeypatch):
    return Consortium(monkeypatch, consortium.parted(consortium.patients(), "clinic"))


def install(monkeypatch, method):
    monkeypatch.setattr(methods, "names", lambda: ("installed",))
    monkeypatch.setattr(methods, "find", lambda name: method)


def test_it_draws_and_writes_in_place_as_in_a_simulation(sites, monkeypatch):
    simulated = run(CLINIC, SHORT, SIMULATED, {"method": Tidy}, out="simulated").runs[0]
    install(monkeypatch, Unruly)
    real = run(CLINIC, SHORT, sites.keys, {"method": "installed"}).runs[0]
    assert real["loss"] == pytest.approx(simulated["loss"], rel=1e-5)


def test_one_whose_clients_read_a_file_is_refused(sites, monkeypatch):
    @dataclass(frozen=True)
    class Reading(Tidy):
        async def update(self, client, shared, offset):
            client.send(shared * float(Path("rate.txt").read_text()))

    Path("rate.txt").write_text("1")
    install(monkeypatch, Reading)
    with pytest.raises(InputError, match=r"installed cannot run on real sites.*reads a file"):
        run(CLINIC, SHORT, sites.keys, {"method": "installed"})
