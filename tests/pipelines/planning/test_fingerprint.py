"""A run's id follows everything that its numbers follow, and nothing else."""

import argparse
import collections
import enum
import importlib
import random
import re
import sys
import threading
import types
from dataclasses import dataclass, make_dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedkin.core.settings import Training
from fedkin.methods.fedavg import FedAvg
from fedkin_pipelines.backends import simulated_data
from fedkin_pipelines.planning import fingerprint
from fedkin_pipelines.verdict import comparison
from helpers import NARROW, TINY, plan, run


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


VALUES = {
    "namespace": lambda n: argparse.Namespace(dropout=n),
    "simple namespace": lambda n: types.SimpleNamespace(inner=types.SimpleNamespace(n=n)),
    "slots": Slotted,
    "frame": lambda n: pd.DataFrame({"a": [1, n], "b": ["x", "y"]}),
    "deque": lambda n: collections.deque([n]),
    "default dict": lambda n: collections.defaultdict(partial(int, n)),
    "decimal": Decimal,
    "pattern": lambda n: re.compile("a" * n),
    "enum": lambda n: enum.Enum("Kind", "a b")(n),
    "numpy number": np.float32,
    "generator's state": np.random.default_rng,
    "dtype": lambda n: (torch.float16, torch.float32)[n - 1],
    "array of text": lambda n: np.array(["a", str(n)]),
    "module": lambda n: nn.Dropout(n / 10),
    "bound method": lambda n: {"a": n}.get,
    "which is repeated": lambda n: [*(both := [[1], [2]]), both[n - 1]],
    "wrapped": lambda n: torch.no_grad()(lambda: n),
    "an operator": lambda n: type("Scale", (), {"__mul__": lambda self, x: x * n}),
    "metaclass": lambda n: type("Meta", (type,), {"n": n})("Kind", (), {}),
    "an installed function": lambda n: (torch.relu, torch.tanh)[n - 1],
}


@pytest.mark.parametrize("name", VALUES)
def test_a_reached_value_is_hashed_by_content_whatever_its_class(name):
    def reaching(value):
        return fingerprint.of_value(lambda: value)

    assert reaching(VALUES[name](1)) == reaching(VALUES[name](1)) != reaching(VALUES[name](2))


def test_variables_of_the_environment_and_imports_inside_functions(monkeypatch):
    def net():
        import os

        import rates

        return rates.RATE, (lambda name: os.environ[f"MY_{name.upper()}"])("width")

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = []
    for rate, width, other in ("111", "112", "211", "121"):
        Path("rates.py").write_text(f"RATE = {rate}")
        monkeypatch.setenv("MY_WIDTH", width)
        monkeypatch.setenv("OTHER", other)
        found.append(fingerprint.of_value(net))
        del sys.modules["rates"]
    assert [found.index(digest) for digest in found] == [0, 0, 2, 3]


@pytest.mark.parametrize("line", ["import loose.rates; loose.rates.RATE", "from packed import rates; rates.RATE"])
def test_modules_in_folders(line, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    space, found = {"__name__": "__main__"}, set()
    exec(f"def net(): {line}", space)
    for rate in "12":
        for folder in map(Path, ("loose", "packed")):
            folder.mkdir(exist_ok=True)
            (folder / "rates.py").write_text(f"RATE = {rate}")
        Path("packed/__init__.py").touch()
        importlib.invalidate_caches()
        found.add(fingerprint.of_value(space["net"]))
        for name in [name for name in sys.modules if name.partition(".")[0] in ("loose", "packed")]:
            del sys.modules[name]
    assert len(found) == 2


def test_the_global_generators_state_is_no_part_of_an_id():
    before = fingerprint.of_value([random.shuffle, np.random.permutation])
    random.random(), np.random.random()
    assert fingerprint.of_value([random.shuffle, np.random.permutation]) == before


def test_arguments_and_patches_in_installed_modules(monkeypatch):
    def net():
        return sys.argv[1], torch.relu

    found = {fingerprint.of_value(net)}
    for patch in ((sys, "argv", ["run", "2"]), (torch, "relu", lambda x: x), (torch, "relu", lambda x: 2 * x)):
        monkeypatch.setattr(*patch)
        found.add(fingerprint.of_value(net))
    assert len(found) == 4


def linear(shape, classes, act=None):
    layer = nn.Linear(64, classes)
    layer.register_forward_hook(lambda *_: None)
    return nn.Sequential(nn.Flatten(), act or nn.Identity(), layer)


@dataclass(frozen=True)
class Shaped(FedAvg):
    shape: Any = None


def ids(*settings):
    return [spec.id for spec in plan(TINY, *settings).specs]


def test_options_are_hashed_by_content():
    slopes = [{"name": linear, "act": nn.LeakyReLU(slope)} for slope in (0.1, 0.2)]
    shapes = [Shaped(shape) for shape in (np.zeros(2), np.ones(2), lambda: 1, lambda: 2)]
    for sweep in ({"sweep.model": slopes, "method": "fedavg"}, {"sweep.method": shapes}):
        assert len(set(ids(sweep))) == len(next(iter(sweep.values())))
        assert ids(sweep) == ids(sweep)


def test_live_models_with_one_name_are_two_contenders():
    nets = [partial(linear, act=nn.LeakyReLU(slope)) for slope in (0.1, 0.2)]
    results = run(TINY, {"method": "fedavg", "train.rounds": 0, "sweep": {"model": nets, "seed": [0, 1]}})
    contenders = comparison.federations(results)[0].contenders
    assert [len(contender.runs) for contender in contenders] == [2, 2]
    assert contenders[0].label != contenders[1].label


def test_what_a_factory_reads_from_a_file_counts():
    def net(shape, classes):
        return linear(shape, classes, nn.Dropout(float(Path("rate").read_text())))

    found = []
    for rate in ("0.1", "0.1", "0.2"):
        Path("rate").write_text(rate)
        found += ids({"model": net})
    assert found[0] == found[1] != found[2]


def test_a_run_that_cannot_be_hashed_is_never_cached():
    settings = TINY | NARROW | {"method": Shaped(threading.Lock()), "train.rounds": 1}
    assert [run(settings).runs[0]["cached"] for _ in range(2)] == [False, False]
    assert "Shaped reaches a lock, which cannot be hashed" in plan(settings).notices[0]


SOURCE = """
{doc}
from dataclasses import dataclass
from fedkin.methods.fedavg import FedAvg
from helper import scale  {comment}

@dataclass(frozen=True)
class Mine(FedAvg):
    {doc}
    def round(self, fed, shared):
        {doc}
        class Inner:
            {doc}
            pass
        {comment}
        return scale(super().round(fed, shared)) if fed.round else None
"""
HELPER = "{doc}\ndef scale(w):\n    {doc}\n    return w * {factor}  {comment}\n"


def test_a_comment_or_docstring_changes_no_id():
    found = []
    for doc, comment, factor in (("", "", 1), ('"""Some\nwords."""', "# more", 1), ('"Others."', "", 1), ("", "#", 2)):
        Path("mine.py").write_text(SOURCE.format(doc=doc, comment=comment))
        Path("helper.py").write_text(HELPER.format(doc=doc, comment=comment, factor=factor))
        found += ids({"method": "mine.py:Mine"})
        del sys.modules["helper"]
    assert [found.index(name) for name in found] == [0, 0, 0, 3]


def test_a_release_changes_ids_only_with_its_numerics(monkeypatch):
    (spec,) = plan(TINY, {"method": "fedavg"}).specs
    later = make_dataclass("Training", [("new_setting", int, 0)], bases=(Training,), frozen=True)
    assert replace(spec, config=replace(spec.config, train=later(rounds=3))).id == spec.id
    assert replace(spec, config=replace(spec.config, train=later(rounds=3, new_setting=1))).id != spec.id
    monkeypatch.setattr(simulated_data, "NUMERICS", simulated_data.NUMERICS + 1)
    assert ids({"method": "fedavg"}) != [spec.id]


def test_where_python_3_14_keeps_annotations_does_not_count():
    plain = type("Method", (), {"rate": 1})
    annotated = type("Method", (), {"rate": 1, "__annotate_func__": lambda _: {}, "__annotations_cache__": {}})
    assert fingerprint._attributes(annotated) == fingerprint._attributes(plain) == {"rate": 1}
