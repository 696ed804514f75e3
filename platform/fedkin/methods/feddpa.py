"""FedDPA, in which each adapted layer has a shared LoRA adapter and a personal one.

The model's gate gives the personal adapter its share of each row, and the shared one the rest.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin import Client, Federation, Predictor, Scores, Weights, option
from fedkin.methods._lora import part, renamed
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import PRIVATE_MODEL

PERSONAL_LAYERS = ("own_A", "own_B")


def gated(model: Weights, share: float, direction: Tensor | None = None) -> Weights:
    """Return the model with its gate set.

    The personal adapter gets `share`, plus the product of `direction` with a row's unit embedding.
    """
    gate = {"gate.bias": torch.tensor([float(share)])}
    if direction is not None:
        gate["gate.weight"] = direction[None]
    return model | Weights(gate, model.layout)


@dataclass(frozen=True)
class FedDPA(FedAvg):
    """A shared LoRA adapter and a personal one, mixed by how much a row is like the client's."""

    paper = "Yang et al., 2024: Dual-Personalizing Adapter for Federated Foundation Models"
    family = "adapters"
    adapters = "personal"

    variant: Literal["T", "F"] = option(
        "T", "T trains the personal adapter each round; F tunes a copy at the end."
    )
    share: float = option(
        0.5, "a: the personal adapter's share.", least=0, most=1, tune=(0.25, 0.5, 0.75)
    )
    samples: int = option(
        5, "In prediction, a is scaled by the mean cosine to so many own rows; 0 keeps it.", least=0
    )

    def start(self, fed: Federation) -> Weights:
        initial = fed.initial_weights()
        return initial.without(part(initial, *PERSONAL_LAYERS, "gate"))

    async def update(self, client: Client, shared: Weights) -> None:
        """Train and upload the shared adapter, and in variant T also train the personal one."""
        model = client.initial | shared
        result = await client.train(model, frozen=model.without(shared))
        client.send(result.weights.only(shared))
        if self.variant == "T":
            model = model | client.state.get(PRIVATE_MODEL, shared)
            client.state[PRIVATE_MODEL] = await self.train_personal(client, model, self.share)

    async def train_personal(self, client: Client, model: Weights, share: float) -> Weights:
        """Train only the personal adapter, under a fixed share, and return it."""
        frozen = model.without(part(model, *PERSONAL_LAYERS))
        result = await client.train(gated(model, share), frozen=frozen, stream="own")
        return part(result.weights, *PERSONAL_LAYERS)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=fed.initial_weights() | shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        """Predict with both adapters, weighted by a row's mean cosine to some of the client's."""
        model = client.initial | shared
        copy = renamed(shared, "lora_A", "own_A") | renamed(shared, "lora_B", "own_B")
        if self.variant == "F":
            adapter = await self.train_personal(client, model | copy, 1)
        else:
            adapter = client.state.get(PRIVATE_MODEL, copy)
        # In a language model, a row's embedding has seen the tokens that are to be predicted.
        if not self.samples or client.task.predicts_tokens:
            return Predictor(gated(model | adapter, self.share))
        embeddings = await client.features(model, client.some(self.samples, "anchors"))
        direction = self.share * F.normalize(embeddings, dim=1).mean(0)
        return Predictor(gated(model | adapter, 0, direction))
