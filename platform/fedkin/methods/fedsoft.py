from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods.local import Local, own

SMALLEST = 1e-4


@dataclass(frozen=True)
class FedSoft:
    """Each client's model is pulled to its own mixture of some centres, and moves them in turn."""

    paper = "Ruan and Joe-Wong, 2022: FedSoft: Soft Clustered Federated Learning with Proximal Local Updating"
    family, tasks = "clusters", ("classification", "segmentation", "regression", "multilabel")

    clusters: int = option(3, "K: the number of centres.", least=1, tune=(2, 3, 5))
    lam: float = option(0.1, "λ: the pull towards the mixture.", least=0)
    every: int = option(2, "Rounds between estimates of the shares.", least=1)

    def start(self, fed: Federation) -> list[Weights]:
        return [fed.initial_weights(draw=k) for k in range(self.clusters)]

    def round(self, fed: Federation, centres: list[Weights]) -> list[Weights]:
        return list(map(fed.call(self.update, fed.sample(), centres).mean, range(len(centres))))

    async def update(self, client: Client, centres: list[Weights]) -> Tensor:
        if "shares" not in client.state or (client.round - 1) % self.every == 0:
            losses = [
                client.task.criterion(await client.predict(centre), client.rows.labels)
                for centre in centres
            ]
            best = torch.stack(losses).argmin(0).bincount(minlength=len(centres))
            client.state["shares"] = (best / client.size).clamp_min(SMALLEST)
        shares = client.state["shares"]
        client.state["own"] = (
            await client.train(own(client), mu=self.lam, anchor=mix(centres, shares))
        ).weights
        for k, share in enumerate(shares.tolist()):
            client.send(own(client), to=k, weight=client.size * share)
        return shares

    def evaluate(self, fed: Federation, centres: list[Weights]) -> Scores:
        return Local().evaluate(fed, None)
