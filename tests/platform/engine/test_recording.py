"""The tracer, and what a first round does without."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from fedkin.engine.compile.nodes import name_of
from fedkin.engine.compile.recording import record
from fedkin.engine.refusals import Unstackable

FIRST_ROUNDS = """
import sys
from zoo import *
for name, way in [("dense", "adamw"), ("attention", "momentum, decay"), ("residual", "custom loss")]:
    assert_engines_agree(*ZOO[name], **WAYS[way])
print(*sorted({"torch._dynamo", "sympy"} & sys.modules.keys()))
"""


def test_a_graph_has_whole_operations_and_gives_the_functions_result_on_other_inputs():
    def function(x, weight):
        first, second = F.linear(x, weight, offset).chunk(2, 1)
        return first * second + torch.tensor([1.0, 2.0]) * (1 + first.requires_grad)

    offset, (given, other) = torch.randn(4), ([torch.randn(3, 5), torch.randn(4, 5).requires_grad_()] for _ in "ab")
    traced = record(lambda: function(*given), given)
    assert {"linear", "chunk"} <= set(map(name_of, traced.graph.nodes))
    assert traced(*other).equal(function(*other))


def test_a_value_that_leaves_torch_is_refused():
    x = torch.ones(3)
    with pytest.raises(Unstackable, match="does not follow"):
        record(lambda: x * x.sum().item(), [x])


@pytest.mark.full
def test_training_and_prediction_load_neither_the_compiler_nor_sympy():
    support = str(Path(__file__).parents[2] / "support")
    line = [sys.executable, "-c", f"import sys; sys.path.insert(0, {support!r}){FIRST_ROUNDS}"]
    assert subprocess.run(line, check=True, capture_output=True, text=True).stdout.split() == []
