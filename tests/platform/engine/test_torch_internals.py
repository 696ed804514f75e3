"""Without one of torch's private names, fedkin trains eagerly and says so once."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fedkin.core.rows import Rows
from fedkin.engine import device_policy
from fedkin.engine.requests import DpSgdSettings, Predict
from fedkin.engine.runner import Engine, JobFailure
from zoo import RAGGED, ZOO, answers, requests, workspace

ROOT = Path(__file__).parents[3]
INTERNALS = "fedkin.engine.torch_internals"
NAMES = [
    "torch._foreach_add",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._is_any_autocast_enabled",
    "torch._C._ForceDispatchKeyGuard",
    "torch._C._functorch._add_batch_dim",
    "torch._functorch.vmap.lazy_load_decompositions",
    "torch._ops.OpOverload",
    "torch.nn.modules.module._global_backward_hooks",
    "torch.utils._pytree.tree_map_only",
    "torch.utils._python_dispatch.TorchDispatchMode",
]


@pytest.fixture
def hide(monkeypatch):
    """Hide a name while fedkin checks for it. torch itself needs some of them afterwards."""

    def check_without(name):
        owner, _, attribute = name.rpartition(".")
        with monkeypatch.context() as patch:
            patch.delattr(importlib.import_module(owner), attribute)
            patch.delitem(sys.modules, INTERNALS, raising=False)
            device_policy._missing_torch_internal.cache_clear()
            assert not device_policy.has_torch_internals()

    yield check_without
    device_policy._missing_torch_internal.cache_clear()


def results_of(engine):
    """Train, train under DP-SGD and predict, and return all the numbers."""
    trained = answers(engine, requests(engine.space, RAGGED))
    trained += answers(engine, requests(engine.space, RAGGED, private=DpSgdSettings(1.0, 0.5)))
    logits = answers(engine, [Predict(trained[0].weights, Rows(np.arange(9)))])
    return torch.cat([*(result.weights.vector() for result in trained), logits[0].flatten()])


@pytest.mark.parametrize("name", NAMES)
def test_without_a_name_everything_runs_eagerly_with_one_notice(name, hide):
    expected = results_of(Engine(workspace(*ZOO["dense"], "eager")))
    hide(name)
    engine = Engine(workspace(*ZOO["dense"], "auto"))
    assert results_of(engine).equal(expected)
    assert engine.used == {"eager"}
    (notice,) = engine.notices
    assert notice.startswith("The stacked engine is off")
    assert name.rpartition(".")[2] in notice


def test_a_run_that_demands_stacks_is_told_why_it_cannot_have_them(hide):
    hide(NAMES[0])
    engine = Engine(workspace(*ZOO["dense"], "stacked"))
    with pytest.raises(JobFailure, match=r"lacks a private name.*Use auto"):
        answers(engine, requests(engine.space, RAGGED))


FRESH_PROCESS = f"""
import sys, torch
del torch._C._ForceDispatchKeyGuard, torch._C._functorch._add_batch_dim, torch._foreach_div
import fedkin.methods.fedavg, fedkin.runtime.host, fedkin.runtime.server
from fedkin import load_export
from fedkin.engine import device_policy
from zoo import *
for kind in ("eager", "auto"):
    engine = Engine(workspace(IMAGE, normed, kind))
    for way in ("proximal", "custom loss", "custom step"):
        answers(engine, requests(engine.space, RAGGED, **WAYS[way]))
    checks = device_policy._missing_torch_internal.cache_info().misses
    print(*engine.used, len(engine.notices), checks, {INTERNALS!r} in sys.modules)
"""


@pytest.mark.full
def test_a_process_that_never_had_the_names_imports_fedkin_and_trains():
    support = str(ROOT / "tests/support")
    line = [sys.executable, "-c", f"import sys; sys.path.insert(0, {support!r}){FRESH_PROCESS}"]
    printed = subprocess.check_output(line, text=True)
    assert printed.splitlines() == ["eager 0 0 False", "eager 1 1 False"]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_one_module_imports_private_names_of_torch():
    """ruff's rule SLF does the same for private attributes."""
    importers = {
        path.name
        for package in ("platform", "actors", "pipelines")
        for path in (ROOT / package).rglob("*.py")
        if any(name.startswith("torch.") and "._" in name for name in imported_names(path))
    }
    assert importers == {"torch_internals.py"}
