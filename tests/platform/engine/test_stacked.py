"""Every stacked path against the eager one."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedkin import models
from fedkin.core.weights import mix
from fedkin.engine import device_policy
from fedkin.engine.kernels.dense import EmbeddingTable, LowRank
from fedkin.engine.runner import Engine
from fedkin.engine.stacked.results import SlotSum
from zoo import (
    CLASSES,
    FLAT,
    IMAGE,
    RAGGED,
    SHARE,
    WAYS,
    ZOO,
    Net,
    answers,
    assert_engines_agree,
    normed,
    requests,
    seq,
    stack_of,
    wide,
    workspace,
)


@pytest.mark.parametrize("name", ZOO)
def test_architectures(name):
    assert_engines_agree(*ZOO[name])


DEEP = {"resnet18": 1e-3, "vgg16": 1e-3, "mobilenetv2": 3e-2}  # BatchNorm on a few rows magnifies rounding


@pytest.mark.parametrize("name", ["lenet", "cnn3", "resnet18", "mobilenetv2", "squeezenet", "vgg16", "unet"])
@pytest.mark.full
def test_built_in_models(name):
    narrow = {"width": 4} if name in ("resnet18", "vgg16") else {}
    build, train = lambda: models.find(name)((1, 12, 12), CLASSES, **narrow), {"lr": 1e-3, "batch": 12}
    if name == "mobilenetv2":
        train["lr"] = 1e-5
    assert_engines_agree((1, 12, 12), build, (12, 9), train, DEEP.get(name, SHARE))


@pytest.mark.parametrize("way", WAYS)
def test_ways_of_training(way):
    assert_engines_agree(IMAGE, normed, **WAYS[way])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 3), st.integers(1, 3))
def test_any_shape_and_ragged_clients(sizes, batch, channels, stride):
    def build():
        return seq(nn.Conv2d(channels, 2 * channels, 3, stride, 1, groups=channels), nn.Tanh(), nn.MaxPool2d(2))

    assert_engines_agree((channels, 7, 9), build, sizes, {"batch": batch})


@settings(max_examples=6)
@given(st.lists(st.integers(1, 10), min_size=30, max_size=40))
def test_low_rank_layers(sizes):
    engine = Engine(workspace((100,), wide, "stacked"))
    stack = stack_of(engine, requests(engine.space, sizes))
    assert sum(isinstance(dense, LowRank) for dense in stack.fused.values()) == 2 or max(sizes) <= 4
    assert_engines_agree((100,), wide, sizes)


@pytest.mark.parametrize(("shape", "build"), [((100,), wide), (IMAGE, normed)])
def test_a_sum_inside_the_stack_equals_the_mean_of_its_clients(shape, build):
    engine = Engine(workspace(shape, build, "stacked"))
    trained = [result.weights for result in answers(engine, requests(engine.space, [3, 10, 7] * 12))][::2]
    total = SlotSum(trained[0].layout)
    for share, weights in enumerate(trained, 1):
        total.add(weights, share)
    total.settle()
    torch.testing.assert_close(dict(total.mean()), dict(mix(trained, range(1, len(trained) + 1))))


@pytest.mark.parametrize("way", ["decay", "proximal", "custom loss"])
def test_a_large_table_is_updated_where_it_was_read(way):
    def build():
        return seq(Net(lambda ids, table: table(ids) * table(ids + 1), nn.Embedding(2000, 4, padding_idx=0)))

    engine = Engine(workspace("tokens", build, "stacked"))
    assert EmbeddingTable in map(type, stack_of(engine, requests(engine.space, RAGGED)).fused.values())
    assert_engines_agree("tokens", build, **WAYS[way])


def test_bfloat16_stays_near_float32():
    found = []
    for precision in ("float32", "bfloat16"):
        engine = Engine(workspace(IMAGE, normed, "stacked", precision=precision))
        found.append(answers(engine, requests(engine.space, RAGGED))[0].weights)
    assert 0 < (found[0] - found[1]).norm() < 0.05 * (found[0] - engine.space.models["net"].initial).norm()


def test_auto_leaves_a_model_that_fills_the_cache_to_the_eager_path():
    engine = Engine(workspace(FLAT, lambda: seq(nn.Linear(6, 1400), nn.Linear(1400, 1400)), "auto"))
    answers(engine, requests(engine.space, [2, 2]))
    assert (engine.used, "too large" in engine.notices[0]) == ({"eager"}, True)


def test_a_step_that_takes_a_norm_is_not_given_other_clients_weights():
    def clipped(weights, batch, ops):
        gradient = ops.grad(weights, batch)
        return weights - gradient / gradient.norm()

    engine = Engine(workspace(*ZOO["dense"], "auto", batch=100))
    asked = requests(engine.space, RAGGED, step=clipped)
    for request in asked:
        request.epochs = range(1)
    assert [(r.weights - asked[0].start).norm() for r in answers(engine, asked)] == pytest.approx([1] * 4)


def test_the_eager_path_is_a_plain_loop():
    engine = Engine(workspace(*ZOO["dense"], "eager", batch=100, momentum=0.9))
    (request,) = requests(engine.space, [20])
    (trained,) = answers(engine, [request])
    module = engine.space.models["net"]._build(0)
    optimizer = torch.optim.SGD(module.parameters(), 0.05, 0.9)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(module(engine.space.inputs.take(request.rows.index)), request.rows.labels).backward()
        optimizer.step()
    torch.testing.assert_close(dict(trained.weights), dict(module.state_dict()))


@pytest.mark.parametrize("name", ["clamped batch norm", "dropout", "lstm", "large dense"])
def test_a_heavy_model_takes_short_batches_without_padding(name, monkeypatch):
    monkeypatch.setattr(device_policy, "CPU_BUDGET", 1)
    monkeypatch.setattr(device_policy, "MANY_ACTIVATIONS", 0)
    engine = Engine(workspace(*ZOO[name], "stacked"))
    assert stack_of(engine, requests(engine.space, [7])).recipe.trims_short_batches
    assert_engines_agree(*ZOO[name], (13, 1, 7))


@pytest.mark.parametrize("compiler", ["cc", ""])
def test_a_large_model_of_convolutions_is_stacked_where_there_are_kernels(compiler, monkeypatch):
    monkeypatch.setenv("FEDKIN_CC", compiler)
    monkeypatch.setattr(device_policy, "LARGE_MODEL", 1000)
    engine = Engine(workspace(*ZOO["minimal filtering"], "auto"))
    answers(engine, requests(engine.space, [5, 2]))
    assert engine.used == {"stacked" if shutil.which(compiler) else "eager"}
