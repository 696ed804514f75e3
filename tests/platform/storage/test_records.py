"""A checkpoint's dataclasses come back as the classes that they were."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from fedkin import InputError
from fedkin.methods import fedopt, fedref
from fedkin.storage import formats, packs, records
from helpers import NARROW, TINY, run


@dataclass(frozen=True)
class State:
    history: list
    reference: None = None
    loss: float | None = None


class Composed(fedopt.FedOpt):
    pass


STATES = [State([1]), fedref.State([2]), fedopt.State(3, 4, 5)]


def test_namesakes_are_told_apart_even_with_the_same_fields():
    assert packs.Unpacker({}, records.reachable_from(Composed()))(packs.pack(all=STATES))["all"] == STATES


def test_a_pack_that_names_no_homes_is_read_by_its_fields():
    packer = packs.Packer()
    packer.add("all", STATES[::2])
    packer.entries = json.loads(json.dumps(packer.entries).replace('"home"', '"ignored"'))
    assert packs.Unpacker({}, records.reachable_from(Composed()))(packer.pack())["all"] == STATES[::2]


METHOD = """
from dataclasses import dataclass
import theirs
from fedkin.methods.fedavg import FedAvg

@dataclass(frozen=True)
class State:
    value: object
    def factor(self): return 1.0

@dataclass(frozen=True)
class Mine(FedAvg):
    def start(self, fed): return State(theirs.State(fed.initial_weights()))
    def round(self, fed, state):
        return State(theirs.State(FedAvg.round(self, fed, state.value.value) * state.factor() * state.value.factor()))
    def evaluate(self, fed, state): return FedAvg.evaluate(self, fed, state.value.value)
"""


def test_a_users_namesakes_resume_after_a_comment_has_changed(monkeypatch):
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    Path("theirs.py").write_text(
        METHOD.split("@dataclass(frozen=True)\nclass Mine")[0].replace("import theirs", "").replace("1.0", "0.9")
    )
    Path("mine.py").write_text(METHOD)
    settings = TINY | NARROW | {"method": "mine.py:Mine"}
    short, straight = run(settings, {"train.rounds": 1}), run(settings, out="straight")
    Path("mine.py").write_text(METHOD + "# a comment")
    resumed = run(settings)
    assert resumed.rounds()["timestamp"][0] == short.rounds()["timestamp"][0]
    assert resumed.runs[0]["digest"] == straight.runs[0]["digest"]


def test_a_format_reads_its_earlier_versions_and_no_later_one():
    for found in (1, 2):
        formats.Format(2).check(found, "It")
    with pytest.raises(InputError, match="It has format 3"):
        formats.Format(2).check(3, "It")
