"""Opening an export and predicting with it need no private name of torch, so a later torch cannot break them."""

import json
import subprocess
import sys

import numpy as np
import torch
from torch import nn

from fedkin.inspection.cloning import clone
from fedkin.inspection.module_tools import hooks_of
from helpers import ROOT

SAMPLES = ROOT / "tests/formats/2"
WITHOUT_PRIVATE_NAMES = """
import builtins, json, sys, types
import torch

def is_private(name):
    return name.startswith("_") and not name.endswith("__")

class PublicView:
    def __init__(self, module):
        vars(self)["module"] = module

    def __getattr__(self, name):
        if is_private(name):
            raise AttributeError(f"{self.module.__name__} has no {name}")
        value = getattr(self.module, name)
        return PublicView(value) if isinstance(value, types.ModuleType) else value

def guarded_import(name, globals=None, locals=None, fromlist=(), level=0, plain=builtins.__import__):
    # torch needs its private names itself, so they are hidden from fedkin alone.
    if not (globals or {}).get("__name__", "").startswith("fedkin") or name.partition(".")[0] != "torch":
        return plain(name, globals, locals, fromlist, level)
    if any(map(is_private, [*name.split("."), *(fromlist or ())])):
        raise ImportError(f"{name} is hidden")
    return PublicView(plain(name, globals, locals, fromlist, level))

builtins.__import__ = guarded_import
sys.modules["fedkin.engine.torch_internals"] = None

from fedkin import load_export

rows, *folders = sys.argv[1:]
print(json.dumps([load_export(folder).apply(rows)[0][:4].tolist() for folder in folders]))
assert isinstance(sys.modules["fedkin.exports.export"].torch, PublicView)
"""


def test_exports_predict_with_torchs_private_names_hidden():
    recorded = json.loads((SAMPLES / "predictions.json").read_text())
    folders = [SAMPLES / "exports" / name for name in recorded]
    line = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES, SAMPLES / "rows.csv", *folders]
    ended = subprocess.run(line, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    for values, expected in zip(json.loads(ended.stdout), recorded.values(), strict=True):
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-5)


def test_a_copy_keeps_the_hooks_of_its_parameters_and_gains_none():
    def doubled(gradient):
        return 2 * gradient

    layer = nn.Linear(1, 1)
    layer.weight.register_hook(doubled)
    copy = clone(clone(layer))
    copy(torch.ones(1, 1)).backward()
    assert (copy.weight.grad.item(), copy.bias.grad.item()) == (2, 1)
    assert hooks_of(layer.weight) == hooks_of(copy.weight) == {"register_hook": [doubled]}
    assert hooks_of(layer.bias) == hooks_of(copy.bias) == {}
