"""Recurrent layers, stacked, against the eager path."""

import pytest
import torch
from torch import nn

from fedkin.engine import device_policy
from fedkin.engine.kernels import native
from fedkin.engine.runner import Engine
from fedkin.engine.stacked import routing
from grammar import Block
from zoo import RAGGED, SERIES, Net, answers, assert_engines_agree, recur, requests, seq, workspace

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 20, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "lstm without bias": lambda: nn.LSTM(6, 20, bias=False, batch_first=True),
    "projected": lambda: nn.LSTM(6, 20, 2, batch_first=True, proj_size=5),
    "gru": lambda: nn.GRU(6, 20, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "tanh": lambda: nn.RNN(6, 20, 2, batch_first=True),
    "relu": lambda: nn.RNN(6, 20, nonlinearity="relu", bias=False, batch_first=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    monkeypatch.setattr(routing, "verify", lambda *_: None)


def with_states(m, x):
    """The second pass starts from where the first ended, so gradients go through every state."""
    y, states = m.layer(x.flip(1), m.layer(x)[1])
    states = states if isinstance(states, tuple) else (states,)
    return torch.cat([y.flatten(1), *(state.transpose(0, 1).flatten(1) for state in states)], 1)


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_states(name):
    assert_engines_agree(SERIES, lambda: seq(Block(with_states, layer=LAYERS[name]())))


@pytest.mark.parametrize("name", ["lstm", "lstm without bias", "gru"])
def test_without_the_kernel(name, monkeypatch):
    monkeypatch.setenv("FEDKIN_CC", "")
    assert_engines_agree(SERIES, lambda: seq(Block(with_states, layer=LAYERS[name]())))


def test_a_layer_that_takes_the_rows_for_its_steps_is_refused_for_that():
    engine = Engine(workspace(SERIES, lambda: seq(Block(lambda m, x: m.layer(x)[0], layer=nn.LSTM(6, 4))), "auto"))
    answers(engine, requests(engine.space, RAGGED))
    assert ["depends on the other rows of the batch, through lstm" in notice for notice in engine.notices] == [True]


@pytest.mark.parametrize(
    ("width", "has_fast_products", "path"), [(256, False, "eager"), (16, False, "stacked"), (256, True, "stacked")]
)
@pytest.mark.skipif(not native.serves(), reason="needs a C compiler")
def test_auto_leaves_a_wide_lstm_to_torch_where_products_are_slow(width, has_fast_products, path, monkeypatch):
    monkeypatch.setattr(device_policy, "_has_fast_products", lambda: has_fast_products)
    engine = Engine(
        workspace(SERIES, lambda: Net(recur, nn.LSTM(6, width, batch_first=True), nn.Linear(width, 3)), "auto")
    )
    answers(engine, requests(engine.space, [5, 5]))
    assert engine.used == {path}
