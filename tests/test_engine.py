"""Every stacked path against the eager one."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedkin import models
from fedkin.architecture import Architecture
from fedkin.engine import native, stacked
from fedkin.engine.dense import LowRank
from fedkin.engine.requests import Predict, Train
from fedkin.engine.runner import Engine, Failure
from fedkin.engine.slots import SlotSum
from fedkin.engine.workspace import Workspace
from fedkin.rows import Inputs, Rows
from fedkin.settings import Training
from fedkin.task import Task
from fedkin.weights import mix

CLASSES, RAGGED = 3, (13, 9, 1, 8)
CLOSE = {"rtol": 1e-3, "atol": 3e-5}  # float32 sums in another order, over a few steps


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def seq(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def residual(x, a, b, head):
    x = F.relu(a(x), inplace=True)
    y = b(x)
    y += x
    return head(torch.cat([F.avg_pool2d(y, 2), F.max_pool2d(x, 2)], 1).view(x.size(0), -1))


def gated(x, conv, gate, head):
    x = conv(x)
    return head((x * gate(x.mean((2, 3))).sigmoid()[:, :, None, None]).amax((2, 3)))


def attend(x, attention, head):
    x = x.transpose(0, 1)
    return head(attention(x, x, x)[0].mean(0))


def frozen_start():
    return seq(
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).requires_grad_(False), nn.ReLU(), nn.Conv2d(3, 2, 3)
    )


IMAGE, SERIES, FLAT = (2, 8, 8), (4, 6), (6,)
ZOO = {
    "dense": (FLAT, lambda: seq(nn.Linear(6, 5, bias=False), nn.Tanh(), nn.Linear(5, 4), nn.GELU())),
    "activations": (
        FLAT,
        lambda: seq(nn.Linear(6, 5), nn.PReLU(), nn.ELU(), nn.SiLU(), nn.LeakyReLU(), nn.Hardswish()),
    ),
    "used twice": (FLAT, lambda: Net(lambda x, a, b: b(a(a(x).relu())), nn.Linear(6, 6), nn.Linear(6, 3))),
    "unused layer": (FLAT, lambda: Net(lambda x, a, _: a(x), nn.Linear(6, 3), nn.Linear(2, 2))),
    "large dense": (FLAT, lambda: seq(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh())),
    "strided, padded": (IMAGE, lambda: seq(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2))),
    "grouped, dilated": (IMAGE, lambda: seq(nn.Conv2d(2, 4, 3, groups=2, dilation=2), nn.AdaptiveAvgPool2d(2))),
    "same, reflected": (
        IMAGE,
        lambda: seq(nn.Conv2d(2, 3, 3, padding="same"), nn.Conv2d(3, 2, 3, 1, 1, padding_mode="reflect")),
    ),
    "transposed": (
        IMAGE,
        lambda: seq(nn.ConvTranspose2d(2, 3, 2, 2), nn.AdaptiveMaxPool2d(3), nn.Upsample(scale_factor=2)),
    ),
    "1-d": (SERIES, lambda: seq(nn.Conv1d(4, 3, 3, padding=1), nn.BatchNorm1d(3), nn.ReLU(), nn.MaxPool1d(2))),
    "residual": (IMAGE, lambda: Net(residual, nn.Conv2d(2, 3, 3, 1, 1), nn.Conv2d(3, 3, 3, 1, 1), nn.Linear(96, 3))),
    "gated": (IMAGE, lambda: Net(gated, nn.Conv2d(2, 4, 3), nn.Linear(4, 4), nn.Linear(4, 3))),
    "layer norm": (SERIES, lambda: seq(nn.Linear(6, 5), nn.LayerNorm(5))),
    "group norm": (IMAGE, lambda: seq(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4))),
    "batch norm": (IMAGE, lambda: seq(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))),
    "flat batch norm": (FLAT, lambda: seq(nn.Linear(6, 5), nn.BatchNorm1d(5))),
    "dropout": (IMAGE, lambda: seq(nn.Conv2d(2, 4, 3), nn.Dropout2d(0.3), nn.Flatten(), nn.Dropout(0.5))),
    "attention": (SERIES, lambda: Net(attend, nn.MultiheadAttention(6, 2, dropout=0.2), nn.Linear(6, 3))),
    "transformer": ("tokens", lambda: models.find("transformer")((7,), CLASSES, width=8, vocabulary=20)),
    "frozen start": (IMAGE, frozen_start),
}


def workspace(shape, build, engine, device="cpu", **train):
    generator = torch.Generator().manual_seed(0)
    if shape == "tokens":
        inputs = Inputs(torch.randint(20, (200, 7), generator=generator) * (torch.arange(7) < 5), "tokens")
    else:
        inputs = Inputs(torch.randn(200, *shape, generator=generator), "image" if len(shape) == 3 else "features")
    model = Architecture("net", lambda *_: build(), inputs.take(np.arange(8)), CLASSES, 0)
    settings = Training(**{"batch": 5, "lr": 0.05, "engine": engine} | train)
    return Workspace({"net": model}, inputs.to(torch.device(device)), Task("classification", CLASSES), settings)


def requests(space, sizes, soft=False, start=lambda w: w, **options):
    model, found = space.models["net"], []
    for client, size in enumerate(sizes):
        rng = np.random.default_rng(client)
        labels = torch.from_numpy(rng.integers(CLASSES, size=(size, *model.output_shape[1:])))
        targets = torch.from_numpy(rng.dirichlet([1] * CLASSES, size)).float() if soft else labels
        given = {key: value(model) if key in ("anchor", "frozen") else value for key, value in options.items()}
        found.append(Train(start(model.initial), Rows(rng.choice(200, size), targets), (0, client), range(2), **given))
    return found


def answers(engine, asked):
    async def ask(request):
        return await request

    return [answer for _, answer in sorted(engine.run(enumerate(map(ask, asked))), key=lambda pair: pair[0])]


def assert_engines_agree(shape, build, sizes=RAGGED, train=None, close=CLOSE, device="cpu", **options):
    found = []
    for name in ("eager", "stacked"):
        engine = Engine(workspace(shape, build, name, device if name == "stacked" else "cpu", **train or {}))
        trained = answers(engine, requests(engine.space, sizes, **options))
        models_ = [result.weights for result in trained] + [trained[0].weights]
        logits = answers(engine, [Predict(w, Rows(np.arange(3 + 11 * i % 190))) for i, w in enumerate(models_)])
        found.append([[[dict(part) for part in r.carry] for r in trained], [r.terms for r in trained], logits])
        assert engine.used == {name}
    torch.testing.assert_close(found[1], found[0], **close)
    initial = engine.space.models["net"].initial
    assert (trained[0].weights - initial).norm() > 5e-4


@pytest.mark.parametrize("name", ZOO)
def test_architectures(name):
    assert_engines_agree(*ZOO[name])


@pytest.mark.parametrize("name", ["lenet", "cnn3", "resnet18", "mobilenetv2", "squeezenet", "vgg16", "unet"])
def test_built_in_models(name):
    narrow = {"width": 4} if name in ("resnet18", "vgg16") else {}
    loose = {"rtol": 2e-2, "atol": 2e-3}  # deep BatchNorm on a few rows magnifies rounding
    build, train = lambda: models.find(name)((1, 12, 12), CLASSES, **narrow), {"lr": 1e-3, "batch": 12}
    if name == "mobilenetv2":
        train["lr"] = 1e-5
    assert_engines_agree((1, 12, 12), build, (12, 9), train, loose)


def two_views(batch, ops):
    other = ops.draw()
    return ops.criterion(ops.forward(ops.augment(batch.x)), batch.y), ops.forward(other.x).square().mean(1)


def lookahead(carry, batch, ops):
    weights, velocity = carry
    velocity = 0.5 * velocity + ops.grad(weights - 0.01 * ops.grad(weights, ops.draw()), batch)
    return weights - ops.lr * velocity.map(lambda v: v / (1 + v.norm())), velocity


WAYS = {
    "momentum, decay": {"train": {"momentum": 0.9, "weight_decay": 0.1}},
    "decay": {"train": {"weight_decay": 0.1}},
    "adam": {"train": {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1, "amsgrad": True}},
    "adamw": {"train": {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1}},
    "proximal": {"mu": 2.0, "anchor": lambda model: model.draw(1)},
    "proximal, momentum": {"mu": 2.0, "anchor": lambda model: model.draw(1).head(), "train": {"momentum": 0.5}},
    "frozen body": {"frozen": lambda model: frozenset(model.initial.body())},
    "frozen head": {"frozen": lambda model: frozenset(model.initial.head())},
    "soft targets": {"soft": True},
    "augmented": {"train": {"augment": True}},
    "full batch": {"train": {"batch": 10_000}},
    "custom loss": {"loss": two_views},
    "custom step": {"step": lookahead, "start": lambda w: (w, w.parameters() * 0)},
}


def normed():
    return seq(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(108, 8), nn.Tanh())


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
    assert {name: bool(x) for name, x in found.items()} == dict.fromkeys(
        ["pooled", "low_rank", "dots", "accumulate"], bool(shutil.which(compiler))
    )


def wide():
    return seq(nn.Linear(100, 90), nn.Tanh(), nn.Linear(90, 90), nn.Tanh())


@settings(max_examples=6)
@given(st.lists(st.integers(1, 10), min_size=30, max_size=40))
def test_low_rank_layers(sizes):
    engine = Engine(workspace((100,), wide, "stacked"))
    (stack,) = stacked.stacks(engine.planner, requests(engine.space, sizes))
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


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, slope: -slope)


UNSTACKABLE = {
    "has its own backward pass": (lambda x, a: Reversed.apply(a(x)), "gradients are not"),
    "mixes rows": (lambda x, a: a(x - x.mean(0)), "depends on more than that row"),
    "branches on data": (lambda x, a: a(x) if x.sum() > 0 else -a(x), "cannot be traced"),
    "draws noise": (lambda x, a: a(x + torch.randn_like(x)), "random numbers"),
}


@pytest.mark.parametrize("name", UNSTACKABLE)
def test_what_cannot_stack_runs_eagerly_and_says_why_once(name):
    function, reason = UNSTACKABLE[name]
    found = {}
    for kind in ("eager", "auto", "stacked"):
        found[kind] = Engine(workspace(FLAT, lambda: Net(function, nn.Linear(6, 3)), kind))
    eager, auto, _ = (answers(found[kind], requests(found[kind].space, RAGGED)) for kind in ("eager", "auto", "auto"))
    assert all((a.weights - b.weights).norm() == 0 for a, b in zip(auto, eager, strict=True))
    assert found["auto"].used == {"eager"}
    assert [reason in notice for notice in found["auto"].notices] == [True]
    with pytest.raises(Failure, match=reason):
        answers(found["stacked"], requests(found["stacked"].space, RAGGED))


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


@pytest.mark.parametrize("way", WAYS)
def test_a_step_never_reads_from_the_device(way):
    """Meta tensors have no values, so a synchronisation or a tensor left on the CPU raises."""
    options = dict(WAYS[way])
    engine = Engine(workspace(IMAGE, normed, "stacked", "meta", **options.pop("train", {})))
    (stack,) = stacked.stacks(engine.planner, requests(engine.space, RAGGED * 30, **options))
    stack.train()
    assert len(stack.requests) == 120
    assert {value.device.type for value in stack.model.values() if torch.is_tensor(value)} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", sorted(ZOO.keys() - {"dropout", "attention", "transformer"}))  # masks differ by device
def test_cuda_agrees_with_the_cpu(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_engines_agree(*ZOO[name], device="cuda")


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
