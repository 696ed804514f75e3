"""A method with a researcher's habits, and a tidy one that must give the same numbers."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import torch

from fedkin import Predictor
from fedkin.methods.fedavg import FedAvg


def _add(tensor, change):
    tensor.add_(change)


def _add_to_data(tensor, change):
    tensor.data += change


def _replace_data(tensor, change):
    tensor.data = tensor + change


def _add_to_view(tensor, change):
    view = tensor.numpy()
    view += change.numpy()


WRITES = {"add_": _add, "data +=": _add_to_data, "data =": _replace_data, "numpy": _add_to_view}


def draw():
    """Return a number that depends on all three global generators."""
    return float(torch.rand(())) + np.random.rand() + random.random()


@dataclass(frozen=True)
class Tidy(FedAvg):
    """It draws from the global generators everywhere, and writes to nothing."""

    def moved(self, weights, amount):
        return weights.map(lambda tensor: tensor + torch.full_like(tensor, amount))

    def start(self, fed):
        return self.moved(fed.initial_weights(), 0.01 * draw())

    def round(self, fed, shared):
        shared = self.moved(shared, 0.01 * draw())
        mean = fed.call(self.update, fed.sample(), shared, torch.zeros(())).mean()
        return (mean + shared) * 0.5

    async def update(self, client, shared, offset):
        start = self.moved(shared, 0.01 * draw() + float(offset))
        await client.predict(start)
        trained = (await client.train(start, frozen="1")).weights
        client.send(trained)
        head = client.state.get("head") or client.initial.head()
        client.state["head"] = self.moved(head, 0.01 * draw())

    def evaluate(self, fed, shared):
        return fed.score(self.personal, self.moved(shared, 0.01 * draw()))

    async def personal(self, client, shared):
        head = client.state.get("head") or client.initial.head()
        return Predictor(shared | self.moved(head, 0.01 * draw()))


@dataclass(frozen=True)
class Unruly(Tidy):
    """It does the same in place, and spoils whatever it has no more use for."""

    write: str = "add_"

    def moved(self, weights, amount):
        for tensor in weights.values():
            WRITES[self.write](tensor, torch.full_like(tensor, amount))
        return weights

    @torch.no_grad()
    def round(self, fed, shared):
        fed.clients.reverse()
        fed.clients.pop()
        self.moved(fed.initial_weights(), 9)
        return super().round(fed, shared)

    async def update(self, client, shared, offset):
        backup = copy.deepcopy(shared)
        self.moved(shared, 9)
        start = self.moved(backup, 0.01 * draw() + float(offset))
        WRITES[self.write](offset, torch.ones(()))
        with torch.no_grad():
            await client.predict(start)
        with torch.inference_mode(), torch.autocast("cpu"):
            trained = (await client.train(start, frozen="1")).weights
        client.send(trained)
        self.moved(trained, 9)
        client.rows.index[:] = client.rows.index[0]
        head = client.state.setdefault("head", client.initial.head())
        self.moved(head, 0.01 * draw())
