"""A random model, method, optimiser and federation, run on the default engine and on the eager one."""

import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn import functional as F

from fedkin import Batch, InputError, RunError
from fedkin.core import trees
from fedkin.core.weights import WeightedSum
from fedkin.methods.fedavg import FedAvg
from grammar import compose
from helpers import served

CLASSES = 4
SHAPES = [(6,), (100,), (256,), (1, 8, 8), (3, 10, 12), (5, 8), "tokens"]
TOLERANCE = 5e-3
"""Of a tensor's update, beside the gap that a few roundings, in θ_0 and in each mean, open between two eager runs."""


def contrastive(batch, ops):
    logits = ops.forward(batch.x)
    z, eye = F.normalize(logits, dim=1), torch.eye(len(logits), dtype=torch.bool)
    alike, same = z @ z.T / 0.5, (batch.y[:, None] == batch.y) & ~eye
    chances = alike - alike.masked_fill(eye, -1e9).logsumexp(1, keepdim=True)
    return ops.criterion(logits, batch.y), -0.3 * (chances * same).sum(1) / same.sum(1).clamp(min=1)


def by_class(batch, ops):
    logits = ops.forward(batch.x)
    return sum(F.cross_entropy(logits[batch.y == k], batch.y[batch.y == k]) for k in batch.y.unique()) / CLASSES


def mixup(batch, ops):
    share, order = torch.rand(()), torch.randperm(len(batch.x))
    logits = ops.forward(share * batch.x + (1 - share) * batch.x[order] if batch.x.is_floating_point() else batch.x)
    return share * ops.criterion(logits, batch.y) + (1 - share) * ops.criterion(logits, batch.y[order])


def two_views(batch, ops):
    first, second = ops.forward(torch.cat([batch.x, ops.augment(batch.x)])).chunk(2)
    return F.cross_entropy(first, batch.y) + 0.1 * F.mse_loss(first, second)


def self_taught(batch, ops):
    with torch.no_grad():
        target = ops.forward(ops.augment(batch.x)).softmax(1)
    logits = ops.forward(batch.x)
    return ops.criterion(logits, batch.y), 0.5 * F.kl_div(logits.log_softmax(1), target, reduction="none").sum(1)


def smoothed(batch, ops, table=torch.eye(CLASSES) * 0.8 + 0.05):  # noqa: B008
    return -(table[batch.y] * ops.forward(batch.x).log_softmax(-1)).sum(-1)


def adjusted(prior, batch, ops):
    return ops.criterion(ops.forward(batch.x) + prior, batch.y)


def skipping(batch, ops):
    logits, chosen = ops.forward(batch.x), batch.y == 1
    return F.cross_entropy(logits[chosen], batch.y[chosen]) if chosen.any() else torch.zeros((), requires_grad=True)


class Clipping(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, slope: slope / (5 * slope.norm()).clamp(min=1))


def clipping(batch, ops):
    return ops.criterion(Clipping.apply(ops.forward(batch.x)), batch.y)


def centring():
    centres = torch.nn.Parameter(torch.zeros(CLASSES, 2))
    optimizer = torch.optim.SGD([centres], 0.5)

    def loss(batch, ops):
        optimizer.step()
        optimizer.zero_grad()
        logits = ops.forward(batch.x)
        return ops.criterion(logits, batch.y), (logits[:, :2] - centres[batch.y]).square().mean(1)

    return loss


def warming():
    steps = 0

    def loss(batch, ops):
        nonlocal steps
        steps += 1
        return ops.criterion(ops.forward(batch.x), batch.y) * min(1, steps / 3)

    return loss


def sharpness(w, batch, ops):
    slope = ops.grad(w, batch)
    return w - ops.lr * ops.grad(w + slope * (0.05 / (slope.norm() + 1e-6)), batch)


def pulled(anchor, w, batch, ops):
    return w - ops.lr * ops.grad(w, Batch(ops.augment(batch.x), batch.y)) + 0.1 * (anchor - w)


def by_length(w, batch, ops):
    return w - ops.lr * len(batch.y) / 10 * ops.grad(w, batch)


def plain_step(w, batch, ops):
    return w - ops.lr * ops.grad(w, batch)


WAYS = {
    "scalar": lambda c, w: {"loss": lambda batch, ops: F.cross_entropy(ops.forward(batch.x), batch.y)},
    "contrastive": lambda c, w: {"loss": contrastive},
    "by class": lambda c, w: {"loss": by_class, "mu": 0.5, "anchor": w},
    "mixup": lambda c, w: {"loss": mixup},
    "two views": lambda c, w: {"loss": two_views},
    "self-taught": lambda c, w: {"loss": self_taught},
    "smoothed": lambda c, w: {"loss": smoothed},
    "own prior": lambda c, w: {"loss": partial(adjusted, (c.rows.labels.bincount(minlength=CLASSES) + 1.0).log())},
    "warming": lambda c, w: {"loss": warming()},
    "skipping": lambda c, w: {"loss": skipping},
    "clipping": lambda c, w: {"loss": clipping},
    "centring": lambda c, w: {"loss": centring()},
    "sharpness": lambda c, w: {"step": sharpness},
    "pulled": lambda c, w: {"step": partial(pulled, w)},
    "by length": lambda c, w: {"step": by_length},
    "step and loss": lambda c, w: {"step": plain_step, "loss": contrastive},
}


@dataclass(frozen=True)
class Custom(FedAvg):
    way: str = "scalar"

    async def update(self, client, shared):
        client.send((await client.train(shared, **WAYS[self.way](client, shared))).weights)


METHODS = ["fedavg"] * 4 + [{"name": "fedprox", "mu": 1.0}] * 2 + [{"name": "ditto", "lam": 1.0}, "local", "central"]
METHODS += ["fedper", "fedrep", "fedbabu", "fedlp", "fedavg-ft", "perfedavg", "fedala", "fedamp", "fedref", "ifca"]
METHODS += [{"name": "pfedme", "inner_steps": 2}, {"name": "fedprism", "clusters": 1}, {"name": "playerfl", "split": 1}]
METHODS += [{"name": name, "pretrain_epochs": 1} for name in ("fedmd", "cosmos")]
METHODS += [{"name": "comet", "pretrain_epochs": 1, "clusters": 1}] + [{"name": Custom, "way": way} for way in WAYS]
OPTIMISERS = [{}] * 5 + [{"weight_decay": 0.1}, {"momentum": 0.8}, {"momentum": 0.5, "weight_decay": 0.1}]
OPTIMISERS += [{"optimizer": "adam", "lr": 0.002}, {"optimizer": "adamw", "lr": 0.002, "weight_decay": 0.5}]


def settings_for(seed):
    r, rng = random.Random(seed), np.random.default_rng(seed)
    shape, batch = r.choice(SHAPES), r.choice([4, 5, 10, 10, 32])
    # Many small clients reach the low-rank path.
    sizes = rng.integers(2, 20, 18) if r.random() < 0.3 else rng.integers(2, 3 * batch + 6, r.randint(2, 5))
    rows = int(sizes.sum())
    x = rng.integers(0, 30, (rows, 6)) if shape == "tokens" else rng.normal(size=(rows, *shape))
    data = {"source": (x, rng.permutation(rows + 4)[:rows] % CLASSES, np.repeat(range(len(sizes)), sizes))}
    data |= {"tokens": 6} if shape == "tokens" else {"channels": "first"}
    train = {"rounds": 2, "eval_every": 0, "lr": 0.02, "batch": batch, "epochs": r.choice([1, 1, 2])}
    train |= r.choice(OPTIMISERS) | {"drop_last": r.random() < 0.1, "focal": r.choice([0, 0, 0, 2])}
    return {"data": data, "method": r.choice(METHODS), "train": train}


class Trial(NamedTuple):
    parts: list[str]
    method: str
    engine: str
    """What trained, or `refused` if neither engine runs it."""
    notices: list[str]
    disagreement: str | None


def _factory(seed, tokens, nudge, names, shape, classes):
    example = torch.ones(2, *shape, dtype=torch.int64) if tokens else torch.linspace(-1, 1, 2 * np.prod(shape))
    module, names[:] = compose(seed, example.view(2, *shape), classes)
    generator = torch.Generator().manual_seed(nudge)
    for value in module.parameters() if nudge else ():
        value.data *= 1 + 1e-6 * torch.randn(value.shape, generator=generator)
    return module


def _nudging_means(nudge, mean=WeightedSum.mean):
    generator = torch.Generator().manual_seed(nudge)

    def nudged(total):
        return mean(total).map(lambda value: value * (1 + 1e-7 * torch.randn(value.shape, generator=generator)))

    return mock.patch.object(WeightedSum, "mean", nudged if nudge else mean)


def _outcome(settings, factory, engine):
    """Each tensor of each client's predictor as a change from θ_0, and its test loss; the engine; the notices."""

    async def keep(client, *args):
        predictor = await function(client, *args)
        for place, weights in enumerate(predictor.models):
            for key, value in weights.without(weights.layout.unbounded).items():
                found.setdefault(key, {})[client.id, place] = value.double(), client.initial[key].double()
        return predictor

    server, found = served(settings, {"model": lambda s, k: factory(s, k), "train.engine": engine}), {}
    outcome = server.conclude()
    function, args = server.ledger.scored
    server.fed.score(keep, *args)
    changes = {key: [torch.stack(x) for x in zip(*(own[i] for i in sorted(own)))] for key, own in found.items()}
    changes = {key: (end - start, float(end.norm())) for key, (end, start) in changes.items()}
    losses = torch.tensor([row["loss"] for row in outcome.clients if row["loss"] is not None])
    assert trees.is_finite([change for change, _ in changes.values()])
    return (
        changes | {"test loss": (losses - losses.mean(), 100 * float(losses.norm()))},
        outcome.figures["engine"],
        outcome.notices,
    )


def trial(seed):
    settings, names = settings_for(seed), []
    method = settings["method"] if isinstance(settings["method"], dict) else {"name": settings["method"]}
    method = method.get("way", method["name"])

    def outcome(engine, nudge=0):
        try:
            with _nudging_means(nudge):
                return _outcome(settings, partial(_factory, seed, "tokens" in settings["data"], nudge, names), engine)
        except (InputError, RunError) as error:
            return None, "refused", [str(error)]

    (expected, _, said), (found, engine, notices) = outcome("eager"), outcome("auto")
    if expected is None or found is None:
        return Trial(names, method, engine, notices, None if expected is found else f"only one fails: {said + notices}")
    noise = dict.fromkeys(expected, 0.0)
    for nudge in range(1, 8):
        gaps = {key: float((found[key][0] - change).norm()) for key, (change, _) in expected.items()}
        allowed = {
            key: TOLERANCE * float(change.norm()) + 1e-6 * size + 1e-8 for key, (change, size) in expected.items()
        }
        if not (wrong := [key for key in gaps if gaps[key] > allowed[key] + 4 * noise[key]]):
            return Trial(names, method, engine, notices, None)
        if nudged := outcome("eager", nudge)[0]:
            noise = {key: max(noise[key], float((nudged[key][0] - expected[key][0]).norm())) for key in noise}
    key = wrong[0]
    return Trial(
        names, method, engine, notices, f"{key} is {gaps[key]:.2g} off, and moved {expected[key][0].norm():.2g}"
    )
