from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin import Client, Federation, Predictor, Scores, Weights, option
from fedkin.methods._lora import part, renamed
from fedkin.methods.fedavg import FedAvg

OWN = ("own_A", "own_B")


def gated(model: Weights, share: float, direction: Tensor | None = None) -> Weights:
    """The personal adapter gets `share`, plus the product of `direction` with a row's unit embedding."""
    along = {} if direction is None else {"gate.weight": direction[None]}
    return model | Weights({"gate.bias": torch.tensor([float(share)]), **along}, model.layout)


@dataclass(frozen=True)
class FedDPA(FedAvg):
    """A shared LoRA adapter and a personal one, mixed by how much a row is like the client's own."""

    paper = "Yang et al., 2024: Dual-Personalizing Adapter for Federated Foundation Models"
    family, adapters = "adapters", "personal"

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
        return (initial := fed.initial_weights()).without(part(initial, *OWN, "gate"))

    async def tuned(self, client: Client, model: Weights, share: float) -> Weights:
        frozen = model.without(part(model, *OWN))
        return part(
            (await client.train(gated(model, share), frozen=frozen, stream="own")).weights, *OWN
        )

    async def update(self, client: Client, shared: Weights) -> None:
        model = client.initial | shared
        client.send((await client.train(model, frozen=model.without(shared))).weights.only(shared))
        if self.variant == "T":
            client.state["own"] = await self.tuned(
                client, model | client.state.get("own", shared), self.share
            )

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=fed.initial_weights() | shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        model = client.initial | shared
        own = renamed(shared, "lora_A", "own_A") | renamed(shared, "lora_B", "own_B")
        own = (
            await self.tuned(client, model | own, 1)
            if self.variant == "F"
            else client.state.get("own", own)
        )
        if (
            not self.samples or client.task.predicts_tokens
        ):  # a row's embedding has seen the tokens to predict
            return Predictor(gated(model | own, self.share))
        embeddings = await client.features(model, client.some(self.samples, "anchors"))
        return Predictor(gated(model | own, 0, self.share * F.normalize(embeddings, dim=1).mean(0)))
