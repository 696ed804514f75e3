from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Client, Each, Federation, Learner, Predictor, Scores, Sizes, Weights, option

HIDDEN = 100


class Hypernetwork(nn.Module):
    """From a client's number, one-hot, to its parameters less θ_0. Without layers it is one vector for all."""

    def __init__(self, sizes: Sizes, layers: int) -> None:
        super().__init__()
        self.in_features, widths = sizes.clients, [1 + sizes.clients // 4, *[HIDDEN] * layers]
        self.embeddings = nn.Parameter(torch.randn(sizes.clients, widths[0]))
        hidden = [
            part for inputs in widths[:-1] for part in (nn.ReLU(), nn.Linear(inputs, HIDDEN))
        ][1:]
        self.layers = (
            nn.Sequential(*hidden, nn.Linear(HIDDEN, sizes.parameters, bias=False))
            if layers
            else None
        )
        self.bias = nn.Parameter(torch.zeros(sizes.parameters))

    def forward(self, clients: Tensor) -> Tensor:
        return self.bias + (
            self.layers(clients @ self.embeddings) if self.layers else 0 * clients[:, :1]
        )

    def of(self, client: int) -> Tensor:
        return self(F.one_hot(torch.tensor([client]), self.in_features).float())[0]


@dataclass(frozen=True)
class PFedHN:
    """A network on the server makes each client's model from a learned embedding. Clients take turns."""

    paper = "Shamsian et al., 2021: Personalized Federated Learning using Hypernetworks"
    family = "clusters"

    layers: int = option(4, "The hypernetwork's hidden layers, of 100 units.", least=0)
    server_lr: float = option(0.01, "Its rate, under SGD.", above=0, tune=(0.002, 0.01, 0.05))
    momentum: float = option(0.9, "Its momentum.", least=0, below=1)
    decay: float = option(1e-3, "Its weight decay.", least=0)
    clip: float = option(50.0, "The cap on its gradient's norm.", above=0)

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        return {"hypernetwork": Hypernetwork(sizes, self.layers)}

    def start(self, fed: Federation) -> Learner:
        return Learner(fed.initial_weights("hypernetwork"))

    def round(self, fed: Federation, state: Learner, only_embeddings: bool = False) -> Learner:
        def losses(network: nn.Module) -> Iterator[Tensor]:
            for name, value in network.named_parameters():
                value.requires_grad_(name == "embeddings" or not only_embeddings)
            for client in fed.rng("turns").permutation(fed.sample()).tolist():
                made = network.of(client)  # type: ignore[operator]
                if made.requires_grad:
                    yield made @ fed.call(self.update, [client], made.detach().cpu())[client]

        sgd = partial(
            torch.optim.SGD, lr=self.server_lr, momentum=self.momentum, weight_decay=self.decay
        )
        return fed.fit(state, losses, sgd, clip=self.clip)

    def model(self, client: Client, made: Tensor) -> Weights:
        """Running statistics stay with the client."""
        return (client.initial | client.state.get("buffers", client.initial)).with_vector(
            client.initial.vector() + made
        )

    async def update(self, client: Client, made: Tensor) -> Tensor:
        trained = (await client.train(start := self.model(client, made))).weights
        if buffers := trained.without(trained.parameters()):
            client.state["buffers"] = buffers
        return (start - trained).vector()

    def admit(self, fed: Federation, state: Learner) -> Learner:
        return replace(self, decay=0).round(fed, state, only_embeddings=True)

    def evaluate(self, fed: Federation, state: Learner) -> Scores:
        network = fed.module(state.weights)
        made = Each({client: network.of(client) for client in fed.clients})  # type: ignore[operator]
        return fed.score(lambda client, own: Predictor(self.model(client, own)), made)
