"""Models and ways of training, and the comparison of the engine's paths on them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedkin import models
from fedkin.core.rows import Inputs, Rows
from fedkin.core.settings import Training
from fedkin.engine.requests import Predict, Train
from fedkin.engine.runner import Engine
from fedkin.engine.stacked.route import Route
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.tasks.classification import Classification

CLASSES, RAGGED = 3, (13, 9, 1, 8)
OFFSETS = torch.tensor([0.5, 0.0, -0.5])
SHARE = 2e-4  # of an update: float32 sums in another order, over a few steps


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


def recur(x, layer, head):
    return head(layer(x)[0][:, -1])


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
    "clamped batch norm": (
        IMAGE,
        lambda: seq(nn.Conv2d(2, 20, 3), nn.BatchNorm2d(20), nn.Hardtanh(-1, 0.5), nn.BatchNorm2d(20), nn.ReLU()),
    ),
    "minimal filtering": (IMAGE, lambda: seq(nn.Conv2d(2, 64, 1), nn.Tanh(), nn.Conv2d(64, 64, 3, padding=1))),
    "lstm": (SERIES, lambda: Net(recur, nn.LSTM(6, 20, 2, batch_first=True, dropout=0.3), nn.Linear(20, 3))),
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
    return Workspace(
        {"net": model}, inputs.to(torch.device(device)), Classification(tuple(map(str, range(CLASSES)))), settings
    )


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


def assert_near(found, expected, start, share):
    """Within a share of the change from `start`, and of what storing it in float32 may cost."""
    gap, change = (found.double() - expected).norm(), (expected.double() - start).norm()
    assert gap <= share * change + 3e-7 * expected.double().norm(), f"{gap:.2g} off, after a change of {change:.2g}"


def assert_engines_agree(shape, build, sizes=RAGGED, train=None, share=SHARE, devices=("cpu", "cpu"), **options):
    """The fastest stacked path, with no step down, gives the eager one's updates, losses and logits."""
    engines = [Engine(workspace(shape, build, *pair, **train or {})) for pair in zip(("eager", "stacked"), devices)]
    asked = [requests(engine.space, sizes, **options) for engine in engines]
    expected, found = map(answers, engines, asked)
    for request, own, other in zip(asked[0], expected, found, strict=True):
        assert other.terms == pytest.approx(own.terms, rel=share)
        for start, end, stacked in zip(request.carry, own.carry, other.carry, strict=True):
            assert end.keys() == stacked.keys()
            for layer in end.layout.layers:
                for keys in (set(layer.keys) - end.layout.buffers, set(layer.keys) & end.layout.buffers):
                    if keys & end.keys():
                        assert_near(*(_joined(weights, keys) for weights in (stacked, end, start)), share)
    assert (expected[0].weights - asked[0][0].carry[0]).norm() > 5e-4
    ends = [result.weights for result in expected] + [expected[0].weights]
    predictions = [Predict(weights, Rows(np.arange(3 + 11 * i % 190))) for i, weights in enumerate(ends)]
    for own, other in zip(*(answers(engine, predictions) for engine in engines), strict=True):
        assert_near(other, own, 0, share)
    assert [engine.used for engine in engines] == [{"eager"}, {"stacked"}]
    assert [notice for notice in engines[1].notices if "replaces the optimiser" not in notice] == []


def _joined(weights, keys):
    return torch.cat([weights[key].flatten().double() for key in sorted(keys)])


def stack_of(engine, asked, **route):
    """The one stack that serves these requests."""
    path = engine.router.path(asked, Route(**route))
    assert path.width == len(asked)
    return path.stack(path.requests)


def two_views(batch, ops):
    other = ops.draw()
    return ops.criterion(ops.forward(ops.augment(batch.x)), batch.y), (ops.forward(other.x) - OFFSETS).square().mean(1)


def centred(batch, ops):
    logits = ops.forward(batch.x)
    return F.cross_entropy(logits + OFFSETS, batch.y), logits.mean(0).square().sum()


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
    "short batches dropped": {"train": {"drop_last": True}},
    "short batches at full weight": {"train": {"short_batch": "full"}},
    "custom loss": {"loss": two_views},
    "batch-wide loss": {"loss": centred},
    "custom step": {"step": lookahead, "start": lambda w: (w, w.parameters() * 0)},
}


def normed():
    return seq(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(108, 8), nn.Tanh())


def wide():
    return seq(nn.Linear(100, 90), nn.Tanh(), nn.Linear(90, 90), nn.Tanh())
