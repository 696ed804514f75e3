"""Every stacked path against the eager one."""

import os
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedkin import models
from fedkin.engine import native, pooled, rules, spectral
from fedkin.engine.dense import LowRank
from fedkin.engine.runner import Engine
from fedkin.engine.slots import SlotSum
from fedkin.weights import mix
from zoo import (
    CLASSES,
    FLAT,
    IMAGE,
    RAGGED,
    SHARE,
    WAYS,
    ZOO,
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


@settings(max_examples=12)
@given(st.integers(1, 21), st.integers(1, 5), st.integers(1, 2), st.integers(0, 2), st.booleans(), st.booleans())
def test_pooled_convolutions(channels, size, stride, padding, overlapping, bias):
    def build():
        pool = nn.MaxPool2d(3, 2, ceil_mode=True) if overlapping else nn.MaxPool2d(2)
        middle = nn.Conv2d(channels, 3, (size, 3), stride, (padding, 1), bias=bias)
        return seq(nn.Conv2d(1, channels, 3), nn.MaxPool2d(2), nn.Tanh(), middle, nn.ReLU(), pool)

    assert_engines_agree((1, 22, 18), build, (7, 3))


@settings(max_examples=10)
@given(st.sampled_from([3, 9, 32, 50]), st.sampled_from([(2, 2), (1, 3), (3, 2), (4, 4)]), st.integers(1, 9))
def test_the_fused_forward_pass_has_torchs_values_and_nans(outputs, window, clients):
    torch.manual_seed(0)
    x, weight = rules.to_maps(torch.randn(clients, 2, 11, 11, 14)), torch.randn(clients, outputs, 11, 3, 3)
    x[0, 0, 4, 5] = torch.nan
    given = rules.Pass([2] * clients, 2), x, weight, torch.randn(clients, outputs), [1, 1], [1, 0], [1, 1], 1
    expected = nn.functional.max_pool2d(rules.convolution(torch.conv2d, 3)(*given), window)
    found = pooled.pooled_convolution(*given, pool=(window, [], [0], [1], False), shape=expected.shape[2:])
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@settings(max_examples=40)
@given(
    *[st.tuples(st.integers(*limits), st.integers(*limits)) for limits in ((1, 9), (1, 6), (0, 4))], st.integers(1, 3)
)
def test_spectral_convolutions_have_torchs_values_and_gradients(sides, window, padding, clients):
    sides = [max(side, size - 2 * pad) for side, size, pad in zip(sides, window, padding)]
    torch.manual_seed(0)
    given = (
        rules.to_maps(torch.randn(clients, 3, 2, *sides)),
        torch.randn(clients, 5, 2, *window),
        torch.randn(clients, 5),
    )
    x, weight, bias = given = [part.requires_grad_() for part in given]
    expected = F.conv2d(x, weight.flatten(0, 1), bias.flatten(), padding=padding, groups=clients)
    with mock.patch.dict(os.environ, FEDKIN_CC=""):  # every size would be compiled anew
        found, slope = spectral.convolution(*given, padding), torch.randn_like(expected)
        both = [(y, *torch.autograd.grad(y, given, slope)) for y in (found, expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def test_only_large_plain_convolutions_are_spectral():
    def pays(rows=128, inputs=64, window=5, stride=1, dilation=1, groups=1):
        x, weight = torch.empty(rows, inputs * groups, 14, 14), torch.empty(1, 128, inputs, window, window)
        return spectral.pays(x, weight, [stride], [window // 2], [dilation], groups)

    assert pays() == bool(shutil.which("cc"))
    others = {"rows": 4, "inputs": 60, "window": 1, "stride": 2, "dilation": 2, "groups": 2}
    assert [name for name, value in others.items() if pays(**{name: value})] == []


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler", ""])
def test_kernels_are_used_with_a_compiler_and_not_missed_without(compiler, monkeypatch):
    found, kernel = {}, native.kernel
    monkeypatch.setenv("FEDKIN_CC", compiler)
    monkeypatch.setattr(
        native, "kernel", lambda name, *a, **k: found.update({name: kernel(name, *a, **k)}) or found[name]
    )
    assert_engines_agree(*ZOO["strided, padded"])
    assert_engines_agree((100,), wide, [10, 7, 3] * 10)
    assert_engines_agree(*ZOO["large dense"], train={"batch": 10})
    monkeypatch.setattr(spectral, "LEAST_GAIN", 0)
    assert_engines_agree((16, 5, 7), lambda: seq(nn.Conv2d(16, 64, (3, 5), padding=(1, 2)), nn.Tanh()), (9, 4))
    every = {"pooled_forward", "pooled_backward", "low_rank", "dots", "accumulate", "products"}
    assert {name for name, built in found.items() if built} == (every if shutil.which(compiler) else set())


@settings(max_examples=6)
@given(st.lists(st.integers(1, 10), min_size=30, max_size=40))
def test_low_rank_layers(sizes):
    engine = Engine(workspace((100,), wide, "stacked"))
    stack = stack_of(engine, requests(engine.space, sizes))
    assert sum(isinstance(dense, LowRank) for dense in stack.dense.values()) == 2 or max(sizes) <= 4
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
