"""A custom loss or step is written for one client."""

import argparse
import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import trials
from fedkin.engine.refusals import NotRowWise
from fedkin.engine.runner import Engine, JobFailure
from fedkin.engine.stacked import routing
from fedkin.engine.stacked.custom import per_client_loss, row_wise
from fedkin.rounds.ledger import Ledger
from helpers import HERE, TINY, fedkin, keys
from zoo import CLASSES, IMAGE, RAGGED, ZOO, answers, assert_engines_agree, normed, requests, workspace

TABLE = torch.arange(9.0).view(3, 3) / 9
BATCH_WIDE = {
    "scalar": lambda batch, ops: F.cross_entropy(ops.forward(batch.x), batch.y),
    "scalar and rows": lambda batch, ops: (
        ops.criterion(z := ops.forward(batch.x), batch.y),
        z.mean(0).square().sum(),
        0.0,
    ),
    "by the length": lambda batch, ops: ops.criterion(ops.forward(batch.x), batch.y) / batch.x.shape[0],
    "by the values": lambda batch, ops: ops.criterion(ops.forward(batch.x), batch.y) * (1 + batch.y.sum().item() % 2),
    **{
        loss.__name__: loss
        for loss in (trials.contrastive, trials.by_class, trials.mixup, trials.two_views, trials.clipping)
    },
}
ROW_WISE = {
    "self-taught": trials.self_taught,
    "table": lambda batch, ops: -(TABLE[batch.y] * ops.forward(batch.x).log_softmax(-1)).sum(-1),
    "one-hot": lambda batch, ops: ((z := ops.forward(batch.x)) - F.one_hot(batch.y, z.shape[1])).square().mean(1),
    "picked": lambda batch, ops: (
        -F.log_softmax(ops.forward(batch.x) @ TABLE, dim=1).gather(1, batch.y.view(-1, 1))[:, 0]
    ),
}


@pytest.mark.parametrize("name", BATCH_WIDE | ROW_WISE)
def test_every_loss_stacks_and_only_batch_wide_ones_run_for_each_client(name, monkeypatch):
    monkeypatch.setattr(routing, "verify", lambda *_: None)
    with mock.patch.object(per_client_loss, "terms", wraps=per_client_loss.terms) as each:
        assert_engines_agree(*ZOO["dropout"], loss=(BATCH_WIDE | ROW_WISE)[name])
    assert each.called == (name in BATCH_WIDE)


MIXING = {
    "mean": lambda z: z.mean(),
    "mean over rows": lambda z: z.mean(-2),
    "softmax over rows": lambda z: z.softmax(0),
    "gram": lambda z: z @ z.T,
    "outer": lambda z: z[:, 0, None] - z[:, 0],
    "a row": lambda z: z[0],
    "a mask": lambda z: z[z > 0],
    "as long as the stack": lambda z: z * torch.ones(6, 3),
    "length": len,
    "shape": lambda z: z.shape[-2],
    "unpacked shape": lambda z: tuple(z.shape),
    "size": lambda z: z.size(0),
    "flat": lambda z: z.view(-1),
    "joined": lambda z: torch.cat([z, z]),
    "reduced loss": lambda z: F.mse_loss(z, z),
    "classes from the rows": lambda z: F.one_hot(z.argmax(1)),
    "written to a constant": lambda z: torch.zeros(3).add_(z),
    "values": lambda z: z.tolist(),
    "truth": lambda z: bool(z),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_whole_stacks_rows_allow_nothing_that_could_tell(name):
    with pytest.raises(NotRowWise):
        MIXING[name](row_wise.guarded(torch.ones(6, 3)))


def test_a_loss_sees_each_real_batch_once_and_nothing_else():
    def loss(batch, ops):
        seen.append(batch.y.tolist())
        return ops.criterion(ops.forward(batch.x), batch.y)

    found = []
    for kind in ("eager", "stacked"):
        engine, seen = Engine(workspace(IMAGE, normed, kind)), []
        answers(engine, requests(engine.space, RAGGED, loss=loss))
        found.append(sorted(seen))
    assert found[0] == found[1]
    assert sum(map(len, found[1])) == 2 * sum(RAGGED)


def trained_with(kind, make, name="loss"):
    engine = Engine(workspace(*ZOO["dense"], kind))
    asked = requests(engine.space, RAGGED)
    for request, code in zip(asked, make(engine.space.models["net"].initial)):
        setattr(request, name, code)
    return [dict(end.weights) for end in answers(engine, asked)], engine


def counting(_):
    return [trials.warming() for _ in RAGGED]


def own_priors(_):
    return [partial(trials.adjusted, TABLE[client % 3]) for client in range(4)]


def one_counter(_):
    return [trials.warming()] * 4


def own_centres(_):
    return [trials.centring() for _ in RAGGED]


@dataclass(slots=True)
class Slotted:
    calls: int = 0


class Keyed(dict):
    calls = 0


def counting_in(new, count):
    def loss(state, batch, ops):
        return ops.criterion(ops.forward(batch.x), batch.y) / count(state)

    return lambda _: [partial(loss, new()) for _ in RAGGED]


def by_attribute(state):
    state.calls = getattr(state, "calls", 0) + 1
    return state.calls


def by_data(state):
    state.data = state.data + 1
    return state


def by_item(state):
    state[0] += 1
    return state[0]


def one_bank(_):
    bank = []

    def loss(batch, ops):
        bank.append(0)
        return ops.criterion(ops.forward(batch.x), batch.y) * (1 + (len(bank) > 8))

    return [loss] * 4


y = pd.Series([0])


def beside_a_global_named_y(_):
    return [lambda batch, ops: ops.criterion(ops.forward(batch.x), batch.y)] * 4


def from_numpy(_):
    return [lambda batch, ops: np.random.rand() * ops.criterion(ops.forward(batch.x), batch.y)] * 4


def uneven(_):
    return [lambda batch, ops: sum(ops.forward(batch.x).square().mean() for _ in range(1 + len(batch.y) % 2))] * 4


def adversarial(_):
    def loss(batch, ops):
        x = batch.x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(ops.criterion(ops.forward(x), batch.y).sum(), x, create_graph=True)
        return ops.criterion(ops.forward(batch.x), batch.y) + slope.square().sum(1)

    return [loss] * 4


@pytest.mark.parametrize(
    ("make", "notice"),
    [
        (counting, None),
        (own_priors, None),
        (own_centres, None),
        (beside_a_global_named_y, None),
        (one_bank, "changes `bank`, which its clients share"),
        (counting_in(Ledger, by_attribute), None),
        (counting_in(Slotted, by_attribute), None),
        (counting_in(Keyed, by_attribute), None),
        (counting_in(lambda: lambda: None, by_attribute), None),
        (counting_in(argparse.Namespace, by_attribute), None),
        (counting_in(lambda: torch.zeros(()), by_data), None),
        (counting_in(lambda: pd.Series([0.0]), by_item), "cannot be put back"),
        (counting_in(lambda: itertools.count(1), next), "cannot be put back"),
        (one_counter, "changes `steps`, which its clients share"),
        (from_numpy, "NumPy's random numbers"),
        (uneven, "in the same way for every client"),
        (adversarial, "gradient through the model's input"),
    ],
)
def test_closures_and_state(make, notice):
    (expected, _), (found, engine) = trained_with("eager", make), trained_with("auto", make)
    torch.testing.assert_close(found, expected)
    assert engine.used == {"eager" if notice else "stacked"}
    assert [notice in said for said in engine.notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    ("step", "used"),
    [
        (lambda anchor, w, batch, ops: anchor - (anchor - w) * 0.9 - ops.lr * ops.grad(w, batch), "stacked"),
        (lambda anchor, w, batch, ops: w | (w.head() - ops.lr * ops.grad(w.head(), batch)), "stacked"),
        (lambda anchor, w, batch, ops: w - ops.grad(w, batch) * (0.1 / (1 + (anchor - w).norm())), "eager"),
        (lambda anchor, w, batch, ops: w - ops.grad(w, batch) * (0.01 * len(batch.y)), "eager"),
        (
            lambda anchor, w, batch, ops: w - ops.grad(w, batch).map(lambda g: 0.1 * g + 0.01 * torch.randn_like(g)),
            "eager",
        ),
    ],
    ids=["closure", "some layers", "norm", "length", "noise"],
)
def test_steps(step, used, monkeypatch):
    def make(initial):
        return [partial(step, initial)] * 4

    monkeypatch.setattr(routing, "verify", lambda *_: None)
    (expected, _), (found, engine) = trained_with("eager", make, "step"), trained_with("auto", make, "step")
    torch.testing.assert_close(found, expected)
    assert engine.used == {used}


def test_a_parameter_of_a_loss_gets_its_gradient():
    def loss(scale, batch, ops):
        return ops.criterion(ops.forward(batch.x), batch.y) + 3 * scale

    for kind in ("eager", "stacked"):
        scales = [torch.nn.Parameter(torch.zeros(())) for _ in RAGGED]
        trained_with(kind, lambda _, scales=scales: [partial(loss, scale) for scale in scales])
        assert [float(scale.grad) for scale in scales] == pytest.approx([3 * steps for steps in (5.2, 3.6, 2, 3.2)])


def test_a_batch_without_a_gradient_takes_no_step_of_momentum(monkeypatch):
    monkeypatch.setattr(routing, "verify", lambda *_: None)
    engines = [Engine(workspace(*ZOO["dense"], kind, momentum=0.9, batch=2)) for kind in ("eager", "auto")]
    found = [answers(engine, requests(engine.space, RAGGED, loss=trials.skipping)) for engine in engines]
    torch.testing.assert_close(*([dict(end.weights) for end in ends] for ends in found))
    assert "no gradient on some batches" in engines[1].notices[0]


@pytest.mark.parametrize("kind", ["eager", "auto", "stacked"])
def test_a_loss_of_another_shape_is_told_so(kind):
    with pytest.raises(JobFailure, match=rf"a scalar, one value for each row.*not shape \(5, {CLASSES}\)"):
        trained_with(kind, lambda _: [lambda batch, ops: ops.forward(batch.x)] * 4)


def test_a_step_says_which_settings_it_ignores_even_from_the_cache():
    line = keys(HERE, TINY, {"method": "perfedavg", "train.momentum": 0.9, "train.weight_decay": 0.1})
    said = "PerFedAvg.step replaces the optimiser, so it trains without train.momentum, train.weight_decay."
    assert [fedkin("run", *line).err.count(said) for _ in range(2)] == [1, 1]
    next(Path("results").glob("*/runs/*/result.json")).unlink()
    assert said in fedkin("run", *line).err
