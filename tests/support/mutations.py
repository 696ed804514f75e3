"""Damages recorded messages, and gives them to the readers at a site and at the analyst.

`choose(n)` gives a number below n. A test draws it from a seed, and the fuzzer from its input.
"""

import contextlib
import copy
import json
import shutil

import safetensors.torch
import torch

import consortium
from consortium import CLINIC, SHORT
from fedkin.core.errors import InputError, RunError
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Oddities, Outline, Survey
from fedkin.sites.protocol.messages import CallReply, ScoreReply, decode_reply
from fedkin.sites.protocol.study import Decision, Introduction
from fedkin.sites.protocol.sums import Roster
from fedkin_pipelines.verdict.sums import EvidenceReply
from helpers import plan, run

STUDY = CLINIC, SHORT, {"method": "playerfl", "train.rounds": 1, "model.widths": [4, 4]}
ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 10**7, 10**30, 0.5, -1e308),
    *("", "x", "north", "../../x", "0" * 64, "\ud800", "x" * 5000),
    *([], [[]], [None], [1, 2, 3], ["north"] * 3, {}, {"x": None}, {"low": 1}),
]


def places(tree):
    """Each container in a tree of JSON, with each of its keys."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from places(tree[key])


def damage_tree(tree, choose):
    found = list(places(tree))
    container, key = found[choose(len(found))]
    how = choose(5)
    if how == 0:
        del container[key]
    elif how == 1:
        other, other_key = found[choose(len(found))]
        container[key] = copy.deepcopy(other[other_key])
    elif how == 2 and isinstance(container, list):
        container.append(copy.deepcopy(container[key]))
    else:
        container[key] = copy.deepcopy(ODD_VALUES[choose(len(ODD_VALUES))])


def damage_bytes(data, choose):
    place = choose(len(data))
    if choose(3) == 0:
        return data[:place]
    return data[:place] + bytes([choose(256)]) + data[place + choose(2) :]


def damage_pack(pack, choose):
    if choose(3) == 0 or b"structure" not in pack:
        return damage_bytes(pack, choose)
    tensors = safetensors.torch.load(pack)
    if choose(2):
        structure = json.loads(bytes(tensors["structure"].numpy()))
        damage_tree(structure, choose)
        tensors["structure"] = torch.tensor(list(json.dumps(structure).encode()), dtype=torch.uint8)
    else:
        name = sorted(tensors)[choose(len(tensors))]
        odd = [torch.zeros(0), torch.ones(3, 3), tensors[name] * torch.inf, tensors[name].bool(), tensors[name] * 1e30]
        tensors[name] = odd[choose(len(odd))]
    return safetensors.torch.save(tensors)


def damaged(message, choose):
    line, _, pack = message.partition(b"\n")
    how = choose(10)
    if how == 0:
        return damage_bytes(message, choose)
    if how < 4 and pack:
        return line + b"\n" + damage_pack(pack, choose)
    head = json.loads(line)
    damage_tree(head, choose)
    return json.dumps(head).encode() + b"\n" + pack


class Readers:
    """Three sites that have served one study, whose traffic is what gets damaged."""

    def __init__(self, monkeypatch):
        self.sites = consortium.Consortium(monkeypatch, consortium.parted(consortium.patients(), "clinic"))
        assert run(*STUDY, self.sites.keys).ok
        self.orders = [order for site, order, _ in self.sites.traffic if site == "north"]
        self.answers = [(order, answer) for site, order, answer in self.sites.traffic if site == "north"]
        self.setup = plan(*STUDY, self.sites.keys).specs[0].setup

    def at_site(self, choose):
        """A damaged order must get an answer or a refusal."""
        order = damaged(self.orders[choose(len(self.orders))], choose)
        pin = self.sites.folder("north") / "pinned.json"
        pinned = pin.read_bytes()
        head = wire.decode(self.sites.running["north"].answer(order)).head
        assert pin.read_bytes() == pinned
        if "answer" not in head and "refusal" not in head:
            raise AssertionError((self.sites.folder("north") / "errors.log").read_text().split(head["order"])[-1])

    def one_answer(self, choose):
        """A damaged answer must be read, or be turned down with one of fedkin's own errors."""
        order, answer = self.answers[choose(len(self.answers))]
        with contextlib.suppress(RunError):
            reply = decode_reply("north", order, damaged(answer, choose))
            if reply.ready:
                Roster({"north": reply.ready}, 1).terms()
            for kind in (Introduction, Decision, Survey, Outline, Oddities, CallReply, ScoreReply, EvidenceReply):
                with contextlib.suppress(RunError):
                    reply.typed(kind)
            wire.unpack(reply.pack, self.setup)

    def at_analyst(self, choose):
        """A study with one damaged answer must finish, or end with one of fedkin's own errors."""
        agent = self.sites.running["north"]
        honest = agent.answer
        remaining = choose(len(self.orders))

        def answer(order):
            nonlocal remaining
            remaining -= 1
            return damaged(honest(order), choose) if remaining == -1 else honest(order)

        agent.answer = answer
        self.sites.traffic.clear()
        for folder in ("damaged", self.sites.folder("admin") / "answers"):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            (result,) = run(*STUDY, self.sites.keys, out="damaged").runs
            assert "Error" not in (result["error"] or ""), result["error"]
        except (InputError, RunError):
            pass
        finally:
            del agent.answer
