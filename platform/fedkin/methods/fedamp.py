from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Client, Each, Federation, Scores, Weights, option
from fedkin.methods._clusters import mixtures
from fedkin.methods.local import Local, own


@dataclass(frozen=True)
class FedAMP:
    """Each client's model is pulled towards a mixture of the models that resemble it."""

    paper = "Huang et al., 2021: Personalized Cross-Silo Federated Learning on Non-IID Data"
    family = "clusters"

    self_weight: float = option(
        0.5, "s: a client's own share of its mixture.", least=0, most=1, tune=(0.1, 0.5, 0.9)
    )
    mu: float = option(0.1, "μ: the pull towards the mixture.", least=0)

    def start(self, fed: Federation) -> dict[int, Weights]:
        return dict.fromkeys(fed.clients, fed.initial_weights())

    def round(self, fed: Federation, latest: dict[int, Weights]) -> dict[int, Weights]:
        models = list(latest.values())
        vectors = torch.stack([model.vector() for model in models])
        shares, present = dict(zip(latest, self.attention(vectors))), fed.sample()
        mixed = mixtures(models, vectors, torch.stack([shares[client] for client in present]))
        return latest | fed.call(self.update, present, Each(zip(present, mixed)))

    def attention(self, points: Tensor) -> Tensor:
        """Row i holds the shares of all models in client i's mixture."""
        itself = torch.eye(len(points), dtype=torch.bool)
        if len(points) == 1:
            return itself.double()
        offsets = (points - points[0]).double()  # so that equal models are exactly 0 apart
        squared = torch.cdist(offsets, offsets).square()
        pairs = squared[~itself].sort().values
        sigma = pairs[len(pairs) // 2 - 1 : len(pairs) // 2 + 1].mean()
        logits = -squared / sigma if sigma > 1e-12 * pairs[-1] else torch.zeros_like(squared)
        return self.self_weight * itself + (1 - self.self_weight) * logits.masked_fill(
            itself, -torch.inf
        ).softmax(1)

    async def update(self, client: Client, mixture: Weights) -> Weights:
        client.state["own"] = (await client.train(own(client), mu=self.mu, anchor=mixture)).weights
        return own(client)

    def admit(self, fed: Federation, latest: dict[int, Weights]) -> dict[int, Weights]:
        return self.round(fed, self.start(fed) | latest)

    def evaluate(self, fed: Federation, latest: dict[int, Weights]) -> Scores:
        return Local().evaluate(fed, None)
