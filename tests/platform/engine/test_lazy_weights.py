"""A custom step's deferred arithmetic gives what plain weights give."""

from functools import partial

import pytest
import torch

from fedkin.core.threads import threads
from fedkin.core.weights import Layout, Weights
from fedkin.engine.kernels import native
from fedkin.engine.stacked.custom import lazy_weights
from fedkin.engine.stacked.custom.lazy_weights import StackedWeights

LAYOUT = Layout("any", (), frozenset({"count"}))
STACKED = partial(StackedWeights, width=3, device=torch.device("cpu"))
FORMULAS = {
    "proximal": lambda a, b, c, d, e: a - 0.01 * (b + 15 * (a - c)),
    "quotient": lambda a, b, c, d, e: -(a * b) / (c * c + 1),
    "fewer keys on the left": lambda a, b, c, d, e: (b.without(["bias"]) - a) * 2,
    "five operands": lambda a, b, c, d, e: a + b - c + d - e,
    "long": lambda a, b, c, d, e: sum((a * 0.001 for _ in range(1500)), b),
    "mapped": lambda a, b, c, d, e: (a - 2 * b).map(torch.sign) * c + d,
}


def operands(kind, rearranged):
    generator, rows = torch.Generator().manual_seed(0), lazy_weights.LARGE_TENSOR // 12 + 1
    for number in range(5):
        matrix = torch.randn(3, rows, 5, generator=generator)
        matrix = matrix.mT.contiguous().mT if number in rearranged else matrix
        bias = torch.randn(3, 7, generator=generator)
        yield kind({"matrix": matrix, "bias": bias, "count": torch.full((3,), number)}, LAYOUT)


@pytest.mark.parametrize("rearranged", [(), (1,), range(5)], ids=["plain", "mixed strides", "transposed"])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_gives_the_plain_result(name, rearranged):
    with threads(1):
        got = FORMULAS[name](*operands(STACKED, rearranged))._tensors
    torch.testing.assert_close(got, dict(FORMULAS[name](*operands(Weights, rearranged))), rtol=1e-4, atol=1e-4)


def test_a_large_tensor_is_swept_once(monkeypatch):
    swept, stepwise = [], lazy_weights._stepwise
    monkeypatch.setattr(lazy_weights, "_stepwise", lambda formula, keys: swept.extend(keys) or stepwise(formula, keys))
    with threads(1):
        if not native.serves(torch.zeros(1)):
            pytest.skip("no C compiler")
        assert len(FORMULAS["proximal"](*operands(STACKED, ()))) == 3
    assert set(swept) == {"bias"}
