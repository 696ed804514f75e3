"""FedAMP, in which the server mixes for each client the models that are near its model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Client, Each, Federation, Scores, Weights, option
from fedkin.methods._clusters import mixtures
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model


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
        """Return the server's state, which is each client's latest model."""
        return dict.fromkeys(fed.clients, fed.initial_weights())

    def round(self, fed: Federation, latest: dict[int, Weights]) -> dict[int, Weights]:
        models = list(latest.values())
        vectors = torch.stack([model.vector() for model in models])
        shares = dict(zip(latest, self.attention(vectors)))
        cohort = fed.sample()
        mixed = mixtures(models, vectors, torch.stack([shares[client] for client in cohort]))
        return latest | fed.call(self.update, cohort, Each(zip(cohort, mixed)))

    def attention(self, points: Tensor) -> Tensor:
        """Return [clients, clients], whose row i holds each model's share of client i's mixture.

        A client's own share is s. The rest goes by the softmax of −‖w_i − w_j‖² / σ, where the w
        are the rows of `points`. That σ is the median squared distance is ours.
        """
        diagonal = torch.eye(len(points), dtype=torch.bool)
        if len(points) == 1:
            return diagonal.double()
        offsets = (points - points[0]).double()  # so that equal models are exactly 0 apart
        squared = torch.cdist(offsets, offsets).square()
        ordered = squared[~diagonal].sort().values
        middle = len(ordered) // 2
        sigma = ordered[middle - 1 : middle + 1].mean()
        logits = -squared / sigma if sigma > 1e-12 * ordered[-1] else torch.zeros_like(squared)
        of_others = logits.masked_fill(diagonal, -torch.inf).softmax(1)
        return self.self_weight * diagonal + (1 - self.self_weight) * of_others

    async def update(self, client: Client, mixture: Weights) -> Weights:
        """Train the private model near its mixture, and return it."""
        result = await client.train(private_model(client), mu=self.mu, anchor=mixture)
        client.state[PRIVATE_MODEL] = result.weights
        return private_model(client)

    def admit(self, fed: Federation, latest: dict[int, Weights]) -> dict[int, Weights]:
        """Start each newcomer at θ_0, and run a round."""
        return self.round(fed, self.start(fed) | latest)

    def evaluate(self, fed: Federation, latest: dict[int, Weights]) -> Scores:
        return Local().evaluate(fed, None)
