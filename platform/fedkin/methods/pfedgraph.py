"""pFedGraph, whose server infers a graph of how much each client should take from each other.

Client i's row of the graph is the point of the simplex nearest to n_j / Σn + cos_ij / (2α), where
cos_ij is the cosine between two clients' changes from θ_0.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Scores, Weights, option
from fedkin.methods import fedavg
from fedkin.methods._clusters import mixtures, unit

State = dict[int, tuple[Weights, int]]
"""Each client's latest model, and its number of training rows."""
ALIKE = 0.9
"""A cosine above this counts as 1."""


def on_simplex(points: Tensor) -> Tensor:
    """Return the nearest point of the simplex to each row."""
    ordered = points.sort(descending=True).values
    counts = torch.arange(1, points.shape[1] + 1)
    threshold = ((ordered.cumsum(1) - 1) / counts).amax(1, keepdim=True)
    return (points - threshold).clamp_min(0)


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
        """Return each of these clients' mixtures of the models, and of their unit directions."""
        initial = fed.initial_weights()
        if not latest:
            direction = initial * (1 / initial.norm())
            return Each(dict.fromkeys(clients, initial)), Each(dict.fromkeys(clients, direction))
        models, sizes = zip(*latest.values())
        vectors = torch.stack([model.vector() for model in models])
        receivers = [latest[client][0] if client in latest else initial for client in clients]
        receiver_vectors = torch.stack([model.vector() for model in receivers])

        origin = initial.vector()
        cosines = unit((receiver_vectors - origin).double()) @ unit((vectors - origin).double()).T
        cosines = cosines.where(cosines <= ALIKE, 1)
        shares = on_simplex(torch.tensor(sizes) / sum(sizes) + cosines / (2 * self.alpha))

        mixed = mixtures(models, vectors, shares)
        directions = map(initial.parameters().with_vector, shares.float() @ unit(vectors))
        return Each(zip(clients, mixed)), Each(zip(clients, directions))

    def round(self, fed: Federation, latest: State) -> State:
        mixed, directions = self.graph(fed, latest, fed.sample())
        replies = fed.call(self.update, fed.sample(), mixed, directions)
        return latest | {i: (model, replies.sizes[i]) for i, model in replies.items()}

    async def update(self, client: Client, mixture: Weights, direction: Weights) -> Weights:
        """Train from the client's mixture, and return the result."""
        result = await client.train(mixture, gradient=self.gradient, context=direction)
        return result.weights

    def gradient(self, w: Weights, batch: Batch, ops: Ops) -> Weights:
        """Return the gradient of loss(w) − λ⟨w, direction⟩/‖w‖."""
        direction = ops.context
        squared_norm = w.dot(w)
        of_loss = ops.grad(w, batch)
        projection = w * (w.dot(direction) / squared_norm)
        return of_loss + (projection - direction) * (self.lam / squared_norm.sqrt())

    def admit(self, fed: Federation, latest: State) -> State:
        """Run an ordinary round for the newcomers."""
        return self.round(fed, latest)

    def evaluate(self, fed: Federation, latest: State) -> Scores:
        mixed, _ = self.graph(fed, latest, fed.scored)
        return fed.score(fedavg.as_given, mixed)
