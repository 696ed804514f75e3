"""Whole steps inside one kernel, against the eager path."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedkin.core.rows import Inputs, Rows
from fedkin.engine.kernels import chain
from fedkin.engine.requests import Predict
from fedkin.engine.runner import Engine, JobFailure
from fedkin.engine.stacked import routing
from fedkin.engine.stacked.route import Route
from zoo import FLAT, IMAGE, RAGGED, WAYS, Net, answers, assert_engines_agree, requests, seq, workspace

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
CHAINED = {"decay", "proximal", "frozen body", "frozen head", "full batch", "short batches dropped"}
CHAINED |= {"short batches at full weight"}


def dense():
    return seq(nn.Linear(6, 70), nn.ReLU(), nn.Linear(70, 5, bias=False))


def pooled():
    return seq(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 9), nn.ReLU())


def is_chained(space, **options):
    return bool(Engine(space).router.path(requests(space, RAGGED, **options), Route()).chain)


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    monkeypatch.setattr(routing, "verify", lambda *_: None)


@pytest.mark.parametrize("way", WAYS)
def test_it_takes_plain_sgd_on_the_tasks_loss_and_nothing_else(way):
    options = dict(WAYS[way])
    space = workspace(IMAGE, pooled, "stacked", **options.pop("train", {}))
    assert is_chained(space, **options) == (way in CHAINED)
    if way in CHAINED:
        assert_engines_agree(IMAGE, pooled, **WAYS[way])


@pytest.mark.parametrize("change", [{"focal": 2.0}, {"class_weights": (1.0, 2.0, 3.0)}])
def test_another_criterion_is_not_taken_for_cross_entropy(change):
    space = workspace(FLAT, dense, "stacked")
    assert is_chained(space) and not is_chained(replace(space, task=replace(space.task, **change)))


NO_CHAINS = {
    "used twice": lambda: Net(lambda x, a, b: b(a(a(x))), nn.Linear(6, 6), nn.Linear(6, 3)),
    "skipped over": lambda: Net(lambda x, a, b: b(a(x) + x), nn.Linear(6, 6), nn.Linear(6, 3)),
    "dropout": lambda: seq(nn.Linear(6, 6), nn.Dropout()),
    "constant": lambda: seq(nn.Linear(6, 6).requires_grad_(False)),
    "relu first": lambda: seq(nn.ReLU()),
}


@pytest.mark.parametrize("name", NO_CHAINS)
def test_what_is_no_chain(name):
    assert not is_chained(workspace(FLAT, NO_CHAINS[name], "stacked"))


@settings(max_examples=12)
@given(st.lists(st.integers(1, 140), min_size=2, max_size=3), st.integers(1, 23))
def test_any_widths_and_batch(widths, batch):
    def build():
        return seq(*(nn.LazyLinear(width) for width in widths[1:]))

    assert_engines_agree((widths[0],), build, (27, 9, 1), {"batch": batch, "lr": 0.01})


@pytest.mark.parametrize(("dtype", "turned"), [(torch.uint8, False), (torch.uint8, True), (torch.float16, False)])
def test_rows_are_read_as_the_inputs_give_them(dtype, turned, monkeypatch):
    monkeypatch.setattr(chain, "INPUT_FLOATS", 1000)
    stored, found = (torch.rand(200, *IMAGE) * (255 if dtype == torch.uint8 else 1)).to(dtype), []
    inputs = Inputs(stored, "image", torch.arange(200) % 4 if turned else None)
    for kind in ("eager", "stacked"):
        engine = Engine(replace(workspace(IMAGE, pooled, kind), inputs=inputs))
        ends = [end.weights for end in answers(engine, requests(engine.space, RAGGED))]
        found.append((list(map(dict, ends)), answers(engine, [Predict(end, Rows(np.arange(90))) for end in ends])))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_that_is_no_class_fails_as_in_torch(label):
    engine = Engine(workspace(FLAT, dense, "auto"))
    asked = requests(engine.space, RAGGED)
    asked[1].rows.labels[0] = label
    with pytest.raises(JobFailure, match="IndexError") as failure:
        answers(engine, asked)
    assert failure.value.owner == 1


def test_weights_that_overflow_in_the_last_step_are_not_finite():
    engine = Engine(workspace(FLAT, dense, "auto", batch=100, lr=1e39))
    asked = [replace(request, epochs=range(1)) for request in requests(engine.space, RAGGED)]
    stack = engine.router.path(asked, Route()).stack(asked)
    stack.train()
    assert [(np.isfinite(end.loss), end.finite) for end in stack.results()] == [(True, False)] * len(asked)


def test_a_tensor_of_another_shape_is_never_read():
    engine = Engine(workspace(FLAT, dense, "auto"))
    weights = engine.space.models["net"].initial.map(lambda value: torch.zeros(2, 2))
    with pytest.raises(JobFailure, match="size"):
        answers(engine, [Predict(weights, Rows(np.arange(3)))])
