"""FedPrism, which mixes a global model G, cluster models C_k and a private model P_i.

In each round:

1. The server sends client i the mixture M_i of G and the C_k, by its soft membership π_i.
2. The client trains the backbone w_i = (1 − g_i) M_i + g_i P_i, keeps it as P_i, and uploads it.
   It also trains an expert, which never leaves it.
3. The server clusters the prototypes z_i of the uploads' last layers, which gives the new π_i.
4. G becomes the mean of the uploads, and C_k their mean weighted by π_ik.

The mixture, the clustering and the expert are the paper's. The updates, the routing formula (in
`Predictor`) and the rules of `adapt` and `rebalance` are our reconstruction.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fedkin import (
    Client,
    Each,
    Federation,
    Predictor,
    Replies,
    Rows,
    Scores,
    Task,
    Weights,
    mix,
    option,
)
from fedkin.methods._clusters import count_distinct, kmeans, unit

HELD_OUT = 0.15
"""The share of a client's training rows on which `adapt` tunes g_i."""
G_STEP = 0.05
"""Under `adapt`, g_i moves by this much in a round, between `LOWEST_G` and `HIGHEST_G`."""
LOWEST_G = 0.05
HIGHEST_G = 0.5
LOGGED_CLIENTS = 300
"""The π_i of only so many clients are logged."""
MOST_COHESION = 0.995
"""The cap on a cluster's cohesion, which keeps the odds of its share finite."""


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    shared: Weights
    """The global model G."""
    models: list[Weights]
    """The cluster models C_k."""
    prototypes: dict[int, Tensor]
    """Each client's latest prototype z_i, by id."""
    centroids: Tensor | None
    """The centroids of the prototypes, [clusters, width], or None before the first clustering."""
    pi: dict[int, list[float]]
    """The soft membership π_i of each client that has been placed."""

    def pi_of(self, client: int) -> list[float]:
        """Return π_i, which is uniform until the client has been placed."""
        return self.pi.get(client) or [1 / len(self.models)] * len(self.models)


@dataclass(frozen=True)
class Rebalanced(State):
    """The state once the server has measured how alike each cluster's members are."""

    cohesion: list[float | None]
    """Each cluster's cohesion s_k, which is None if it has fewer than two members."""

    def odds(self) -> list[float]:
        """Return each cluster's factor on b / a, the ratio of its model's share to that of G."""
        return [1.0 if s is None else s**2 / (1 - s**2) for s in self.cohesion]


def cohesion_of(prototypes: list[Tensor]) -> float | None:
    """Return the mean cosine over all pairs of unit vectors, clipped to [0, 1), or None if none."""
    count = len(prototypes)
    if count < 2:
        return None
    points = torch.stack(prototypes).double()
    sum_over_pairs = points.sum(0).square().sum() - points.square().sum()
    mean_cosine = float(sum_over_pairs) / (count * (count - 1))
    return min(max(mean_cosine, 0.0), MOST_COHESION)


def main_cluster(pi: list[float]) -> int:
    """Return the cluster to which a client belongs most."""
    return pi.index(max(pi))


@dataclass(frozen=True)
class FedPrism:
    """A mix of global, cluster and private models, and a local expert that takes over when sure."""

    paper = (
        "Kumbhakar, Srivastava and Lone, 2026: FedPrism: Adaptive Personalized Federated Learning"
        " under Non-IID Data, https://arxiv.org/abs/2603.08252"
    )
    family = "clusters"
    after_training = ("temperature",)

    mix: tuple[float, float, float] = option(
        (0.4, 0.4, 0.2), "(a, b, g): global, cluster, private shares.", least=0
    )
    clusters: int = option(3, "K: the number of cluster models.", least=1, tune=(2, 3, 5))
    top: int = option(2, "How many clusters a client can belong to.", least=1)
    tau: float = option(0.1, "τ: the temperature of the soft assignment.", above=0)
    temperature: float = option(
        4.0,
        "T_route: the temperature of the expert's confidence.",
        above=0,
        when={"routing": [True], "ablation": ["none", "no-global", "no-cluster", "no-private"]},
    )
    adapt: bool = option(False, "Each client tunes its g on a held-out 15% of its training rows.")
    routing: bool = option(True, "Train the expert, and route between it and the backbone.")
    ablation: Literal["none", "no-global", "no-cluster", "no-private", "no-routing"] = option(
        "none", "Leave one part out; the other shares are scaled to sum to 1."
    )
    rebalance: bool = option(
        True,
        "The server moves weight from the global model to a cluster's as far as its members are"
        " alike, and back.",
        when={"ablation": ["none", "no-private", "no-routing"]},
    )

    def __post_init__(self) -> None:
        if not math.isclose(sum(self.mix), 1, abs_tol=1e-6) or not any(self.ablated_mix):
            raise ValueError("mix must sum to 1, with some share left after the ablation")

    @property
    def ablated_mix(self) -> list[float]:
        """The shares (a, b, g), with 0 for a part that the ablation leaves out."""
        ablations = ("no-global", "no-cluster", "no-private")
        return [0.0 if self.ablation == name else x for name, x in zip(ablations, self.mix)]

    @property
    def routes(self) -> bool:
        """Whether clients have an expert."""
        return self.routing and self.ablation != "no-routing"

    def refuses(self, task: Task) -> str | None:
        """Say why the task cannot be served, which is if routing lacks probabilities."""
        if self.routes and not task.has_probabilities:
            return "it routes by the expert's confidence; set method.routing=false"
        return None

    # The server

    def start(self, fed: Federation) -> State:
        initial = fed.initial_weights()
        count = min(self.clusters, len(fed.clients))
        return State(shared=initial, models=[initial] * count, prototypes={}, centroids=None, pi={})

    def round(self, fed: Federation, state: State) -> State:
        uploads = self.collect(fed, state)
        state = self.recluster(fed, state, uploads)
        self.log_clusters(fed, state)
        return self.aggregate(state, uploads, uploads.sizes)

    def collect(self, fed: Federation, state: State) -> Replies:
        """Send each of this round's clients its M_i, and return their trained backbones."""
        shares = self.cluster_shares(state)
        messages = {
            client: self.message(state.shared, state.models, state.pi_of(client), shares)
            for client in fed.sample()
        }
        return fed.call(self.update, list(messages), Each(messages))

    def cluster_shares(self, state: State) -> list[float] | None:
        """Return t_k, each cluster model's share beside G, or None where `mix` alone decides."""
        a, b, _ = self.ablated_mix
        if not (a and b and isinstance(state, Rebalanced)):
            return None
        return [b * odds / (a + b * odds) for odds in state.odds()]

    def message(
        self,
        shared: Weights,
        models: list[Weights],
        pi: list[float],
        shares: list[float] | None = None,
    ) -> Weights | None:
        """Return M_i, the part of a client's backbone that comes from the server.

        Args:
            shared: The global model G.
            models: The cluster models C_k.
            pi: The client's soft membership π_i.
            shares: The t_k of `cluster_shares`.

        Returns:
            Σ_k π_ik ((1 − t_k) G + t_k C_k), or without `shares` (a G + b Σ_k π_ik C_k) / (a + b).
            It is None if the backbone is all private.
        """
        a, b, _ = self.ablated_mix
        if not a + b:
            return None
        if shares is None:
            of_shared = a
            of_clusters = [b * p for p in pi]
        else:
            of_shared = sum(p * (1 - t) for p, t in zip(pi, shares))
            of_clusters = [p * t for p, t in zip(pi, shares)]
        return mix([shared, *models], [of_shared, *of_clusters])

    def recluster(self, fed: Federation, state: State, uploads: Mapping[int, Weights]) -> State:
        """Renew the uploaders' z_i, and with K distinct ones, the centroids and every π_i."""
        prototypes = state.prototypes | self.prototypes(state, uploads)
        prototypes = dict(sorted(prototypes.items()))
        state = replace(state, prototypes=prototypes)

        points = torch.stack(list(prototypes.values()))
        count = len(state.models)
        if count_distinct(points, count) < count:
            return state
        centroids, _ = kmeans(fed, points, count, state.centroids)
        state = replace(state, centroids=centroids, pi=self.assign(prototypes, centroids))
        return self.rebalanced(state) if self.rebalance else state

    @staticmethod
    def prototypes(state: State, uploads: Mapping[int, Weights]) -> dict[int, Tensor]:
        """Return z_i, the direction from the last layer of G to that of each upload.

        The subtraction is ours. Without it, all cosines are near 1.
        """
        kernels = state.shared.layout.layers[-1].kernels
        return {
            client: unit((model.only(kernels) - state.shared).vector())
            for client, model in uploads.items()
        }

    def assign(self, prototypes: Mapping[int, Tensor], centroids: Tensor) -> dict[int, list[float]]:
        """Return π_i, the softmax of cos(z_i, centroid k) / τ over the `top` nearest centroids."""
        points = torch.stack(list(prototypes.values()))
        cosines = (points @ unit(centroids).T).double()
        too_far = cosines.argsort(dim=1, descending=True, stable=True)[:, self.top :]
        pi = (cosines / self.tau).scatter(1, too_far, -torch.inf).softmax(1)
        return dict(zip(prototypes, pi.tolist()))

    @staticmethod
    def rebalanced(state: State) -> Rebalanced:
        """Measure each cluster's cohesion, among the clients that belong to it most."""
        members: list[list[Tensor]] = [[] for _ in state.models]
        for client, prototype in state.prototypes.items():
            members[main_cluster(state.pi_of(client))].append(prototype)
        cohesion = [cohesion_of(prototypes) for prototypes in members]
        return Rebalanced(
            state.shared, state.models, state.prototypes, state.centroids, state.pi, cohesion
        )

    def log_clusters(self, fed: Federation, state: State) -> None:
        """Log the t_k, and in a round that is evaluated the π_i."""
        shares = self.cluster_shares(state)
        if shares:
            fed.log(cluster_shares=shares)
        if fed.evaluating:
            memberships = [state.pi_of(client) for client in fed.clients[:LOGGED_CLIENTS]]
            fed.log(pi=[[round(p, 4) for p in pi] for pi in memberships])

    @staticmethod
    def aggregate(state: State, uploads: Mapping[int, Weights], sizes: Mapping[int, int]) -> State:
        """Average the uploads into G with weights n_i, and into each C_k with weights n_i π_ik."""
        backbones = list(uploads.values())
        models = []
        for k, model in enumerate(state.models):
            shares = [sizes[client] * state.pi_of(client)[k] for client in uploads]
            models.append(mix(backbones, shares) if any(shares) else model)
        shared = mix(backbones, [sizes[client] for client in uploads])
        return replace(state, shared=shared, models=models)

    def admit(self, fed: Federation, state: State) -> State:
        """Place the newcomers among the centroids as they stand."""
        prototypes = self.prototypes(state, self.collect(fed, state))
        if state.centroids is None:
            return state
        return replace(state, pi=state.pi | self.assign(prototypes, state.centroids))

    def evaluate(self, fed: Federation, state: State) -> Scores:
        pi = Each({client: state.pi_of(client) for client in fed.clients})
        shares = self.cluster_shares(state)
        return fed.score(
            self.personal, state.shared, state.models, pi, shares, shared_model=state.shared
        )

    # The clients

    def g_of(self, client: Client) -> float:
        """Return g_i, the private model's share of the client's backbone."""
        _, _, g = self.ablated_mix
        return client.state.get("g", g / sum(self.ablated_mix))

    @staticmethod
    def backbone(client: Client, message: Weights | None, g: float) -> Weights:
        """Return w_i = (1 − g_i) M_i + g_i P_i."""
        private = client.state.get("private", client.initial)
        return private if message is None else mix([message, private], [1 - g, g])

    async def update(self, client: Client, message: Weights | None) -> Weights:
        """Train the expert and the backbone, and return the backbone, which is also the new P_i."""
        rows = client.rows
        if self.adapt and 0 < self.g_of(client) < 1:
            rows = await self.adapt_g(client, message)
        if self.routes:
            expert = await client.train(client.state.get("expert", client.initial))
            client.state["expert"] = expert.weights
        g = self.g_of(client)
        result = await client.train(self.backbone(client, message, g), rows=rows)
        client.state["private"] = result.weights
        client.log(private_share=g)
        return result.weights

    async def adapt_g(self, client: Client, message: Weights | None) -> Rows:
        """Move g_i to where the held-out loss is lowest, and return the rows that are left."""
        order = client.rng("held out", fixed=True).permutation(client.size)
        count = round(HELD_OUT * client.size)
        if count:
            held_out = client.rows[order[:count]]
            g = self.g_of(client)
            candidates = [min(max(x, LOWEST_G), HIGHEST_G) for x in (g, g - G_STEP, g + G_STEP)]
            losses = [
                await client.loss(self.backbone(client, message, x), held_out) for x in candidates
            ]
            # While P_i equals M_i the losses differ only by rounding, which is a tie.
            improves = min(losses) < losses[0] - 1e-6
            best = losses.index(min(losses)) if improves else 0
            client.state["g"] = candidates[best]
        return client.rows[order[count:]]

    async def personal(
        self,
        client: Client,
        shared: Weights,
        models: list[Weights],
        pi: list[float],
        shares: list[float] | None,
    ) -> Predictor:
        """Predict with the backbone, from which the expert takes over as far as it is sure."""
        message = self.message(shared, models, pi, shares)
        backbone = self.backbone(client, message, self.g_of(client))
        expert = client.state.get("expert", client.initial) if self.routes else None
        return Predictor(backbone, expert, self.temperature, cluster=main_cluster(pi))
