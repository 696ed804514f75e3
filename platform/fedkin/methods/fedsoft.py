"""FedSoft, in which a client's share in a centre is the share of its rows that it fits best."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model

SMALLEST_SHARE = 1e-4


@dataclass(frozen=True)
class FedSoft:
    """Each client's model is pulled to its own mixture of some centres, and moves them in turn."""

    paper = (
        "Ruan and Joe-Wong, 2022: FedSoft: Soft Clustered Federated Learning with Proximal Local"
        " Updating"
    )
    family = "clusters"
    tasks = ("classification", "segmentation", "regression", "multilabel")

    clusters: int = option(3, "K: the number of centres.", least=1, tune=(2, 3, 5))
    lam: float = option(0.1, "λ: the pull towards the mixture.", least=0)
    every: int = option(2, "Rounds between estimates of the shares.", least=1)

    def start(self, fed: Federation) -> list[Weights]:
        return [fed.initial_weights(draw=k) for k in range(self.clusters)]

    def round(self, fed: Federation, centres: list[Weights]) -> list[Weights]:
        replies = fed.call(self.update, fed.sample(), centres)
        return [replies.mean(k) for k in range(len(centres))]

    async def update(self, client: Client, centres: list[Weights]) -> Tensor:
        """Train the private model near its mixture, and send it to each centre by its share."""
        if "shares" not in client.state or (client.round - 1) % self.every == 0:
            client.state["shares"] = await self.estimate_shares(client, centres)
        shares = client.state["shares"]
        result = await client.train(private_model(client), mu=self.lam, anchor=mix(centres, shares))
        client.state[PRIVATE_MODEL] = result.weights
        for k, share in enumerate(shares.tolist()):
            client.send(private_model(client), to=k, weight=client.size * share)
        return shares

    async def estimate_shares(self, client: Client, centres: list[Weights]) -> Tensor:
        """Return for each centre the share of the client's rows on which its loss is lowest."""
        losses = []
        for centre in centres:
            logits = await client.predict(centre)
            losses.append(client.task.criterion(logits, client.rows.labels))
        wins = torch.stack(losses).argmin(0).bincount(minlength=len(centres))
        return (wins / client.size).clamp_min(SMALLEST_SHARE)

    def evaluate(self, fed: Federation, centres: list[Weights]) -> Scores:
        return Local().evaluate(fed, None)
