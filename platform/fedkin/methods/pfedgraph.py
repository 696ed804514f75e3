from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Scores, Weights, option
from fedkin.methods import fedavg
from fedkin.methods._clusters import mixtures, unit

State = dict[int, tuple[Weights, int]]
"""Each client's latest model, and its rows."""


def on_simplex(points: Tensor) -> Tensor:
    """The nearest point of the simplex to each row."""
    ordered = points.sort(descending=True).values
    return (
        points
        - ((ordered.cumsum(1) - 1) / torch.arange(1, points.shape[1] + 1)).amax(1, keepdim=True)
    ).clamp_min(0)


@dataclass(frozen=True)
class PFedGraph:
    """Each client starts from its own mixture of all models, weighted by size and by likeness."""

    paper = "Ye et al., 2023: Personalized Federated Learning with Inferred Collaboration Graphs"
    family = "clusters"

    alpha: float = option(
        0.8, "α: the larger, the more size counts against likeness.", above=0, tune=(0.2, 0.8, 3.2)
    )
    lam: float = option(0.01, "λ: the pull of a model's direction to those that it mixes.", least=0)

    def start(self, fed: Federation) -> State:
        return {}

    def graph(self, fed: Federation, latest: State, clients: list[int]) -> tuple[Each, Each]:
        """Each client's mixture, and its weighted sum of the models' directions."""
        initial = fed.initial_weights()
        if not latest:
            return Each(dict.fromkeys(clients, initial)), Each(
                dict.fromkeys(clients, initial * (1 / initial.norm()))
            )
        models, sizes = zip(*latest.values())
        vectors, own = (
            torch.stack([x.vector() for x in side])
            for side in (models, [latest.get(i, [initial])[0] for i in clients])
        )
        likeness = (
            unit((own - initial.vector()).double()) @ unit((vectors - initial.vector()).double()).T
        )
        shares = on_simplex(
            torch.tensor(sizes) / sum(sizes) + likeness.where(likeness <= 0.9, 1) / (2 * self.alpha)
        )
        directions = map(initial.parameters().with_vector, shares.float() @ unit(vectors))
        return Each(zip(clients, mixtures(models, vectors, shares))), Each(zip(clients, directions))

    def round(self, fed: Federation, latest: State) -> State:
        replies = fed.call(self.update, fed.sample(), *self.graph(fed, latest, fed.sample()))
        return latest | {
            client: (model, replies.sizes[client]) for client, model in replies.items()
        }

    async def update(self, client: Client, mixture: Weights, direction: Weights) -> Weights:
        return (await client.train(mixture, gradient=self.gradient, context=direction)).weights

    def gradient(self, w: Weights, batch: Batch, ops: Ops) -> Weights:
        """With that of −λ⟨w, direction⟩/‖w‖."""
        direction, square = ops.context, w.dot(w)
        return ops.grad(w, batch) + (w * (w.dot(direction) / square) - direction) * (
            self.lam / square.sqrt()
        )

    def admit(self, fed: Federation, latest: State) -> State:
        return self.round(fed, latest)

    def evaluate(self, fed: Federation, latest: State) -> Scores:
        return fed.score(fedavg.as_given, self.graph(fed, latest, fed.scored)[0])
