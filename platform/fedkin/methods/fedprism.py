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
from fedkin.methods._clusters import distinct, kmeans, unit

HELD_OUT = 0.15
NUDGE = 0.05
LOWEST = 0.05
HIGHEST = 0.5
LOGGED_CLIENTS = 300
MOST_COHESION = 0.995
"""The cap on a cluster's cohesion, which keeps the odds of its share finite."""


@dataclass(frozen=True)
class State:
    shared: Weights
    """G."""
    models: list[Weights]
    """C_k."""
    prototypes: dict[int, Tensor]
    """z_i."""
    centroids: Tensor | None
    pi: dict[int, list[float]]
    """π_i of the clients that have been placed; the others' is uniform."""

    def pi_of(self, client: int) -> list[float]:
        return self.pi.get(client) or [1 / len(self.models)] * len(self.models)


@dataclass(frozen=True)
class Rebalanced(State):
    """The state once the server has measured how alike each cluster's members are."""

    cohesion: list[float | None]
    """s_k, which is None for a cluster with fewer than two members."""

    def odds(self) -> list[float]:
        """Return each cluster's factor on b / a, the ratio of its model's share to the global model's."""
        return [1.0 if s is None else s**2 / (1 - s**2) for s in self.cohesion]


def cohesion_of(prototypes: list[Tensor]) -> float | None:
    """Return the mean cosine over all pairs of these unit vectors, clipped to [0, 1), or None without a pair."""
    count = len(prototypes)
    if count < 2:
        return None
    points = torch.stack(prototypes).double()
    sum_over_pairs = points.sum(0).square().sum() - points.square().sum()
    mean_cosine = float(sum_over_pairs) / (count * (count - 1))
    return min(max(mean_cosine, 0.0), MOST_COHESION)


@dataclass(frozen=True)
class FedPrism:
    """A backbone mixed from global, cluster and private models, and a local expert that takes over when it is sure."""

    paper = (
        "Kumbhakar, Srivastava and Lone, 2026: FedPrism: Adaptive Personalized Federated Learning under Non-IID Data,"
        " https://arxiv.org/abs/2603.08252"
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
        "The server moves weight from the global model to a cluster's as far as its members are alike, and back.",
        when={"ablation": ["none", "no-private", "no-routing"]},
    )

    def __post_init__(self) -> None:
        if not math.isclose(sum(self.mix), 1, abs_tol=1e-6) or not any(self.kept):
            raise ValueError("mix must sum to 1, with some share left after the ablation")

    @property
    def kept(self) -> list[float]:
        return [
            share * (self.ablation != f"no-{part}")
            for share, part in zip(self.mix, ("global", "cluster", "private"))
        ]

    @property
    def routes(self) -> bool:
        return self.routing and self.ablation != "no-routing"

    def refuses(self, task: Task) -> str | None:
        unsure = self.routes and not task.has_probabilities
        return "it routes by the expert's confidence; set method.routing=false" if unsure else None

    def start(self, fed: Federation) -> State:
        initial = fed.initial_weights()
        return State(initial, [initial] * min(self.clusters, len(fed.clients)), {}, None, {})

    def round(self, fed: Federation, state: State) -> State:
        trained = self.collect(fed, state)
        prototypes = dict(sorted((state.prototypes | self.prototypes(state, trained)).items()))
        points, state = (
            torch.stack(list(prototypes.values())),
            replace(state, prototypes=prototypes),
        )
        if distinct(points, len(state.models)) == len(state.models):
            centroids, _ = kmeans(fed, points, len(state.models), state.centroids)
            state = replace(state, centroids=centroids, pi=self.assign(prototypes, centroids))
            if self.rebalance:
                state = self.rebalanced(state)
        if shares := self.cluster_shares(state):
            fed.log(cluster_shares=shares)
        if fed.evaluating:
            fed.log(
                pi=[
                    [round(p, 4) for p in state.pi_of(client)]
                    for client in fed.clients[:LOGGED_CLIENTS]
                ]
            )
        return self.aggregate(state, trained, trained.sizes)

    def collect(self, fed: Federation, state: State) -> Replies:
        shares = self.cluster_shares(state)
        sent = Each(
            {
                i: self.message(state.shared, state.models, state.pi_of(i), shares)
                for i in fed.sample()
            }
        )
        return fed.call(self.update, sent, sent)

    @staticmethod
    def rebalanced(state: State) -> Rebalanced:
        """Measure each cluster's cohesion, among the clients that belong to it most."""
        members: list[list[Tensor]] = [[] for _ in state.models]
        for client, prototype in state.prototypes.items():
            pi = state.pi_of(client)
            members[pi.index(max(pi))].append(prototype)
        cohesion = [cohesion_of(prototypes) for prototypes in members]
        return Rebalanced(
            state.shared, state.models, state.prototypes, state.centroids, state.pi, cohesion
        )

    def cluster_shares(self, state: State) -> list[float] | None:
        """Return t_k, each cluster model's share beside the global model, or None where `mix` alone decides."""
        a, b, _ = self.kept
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
        """M_i = Σ_k π_ik ((1 − t_k)·G + t_k·C_k). Without `shares` it is (a·G + b·Σ_k π_ik C_k) / (a + b)."""
        a, b, _ = self.kept
        if not a + b:
            return None
        if shares is None:
            return mix([shared, *models], [a, *(b * p for p in pi)])
        of_shared = sum(p * (1 - t) for p, t in zip(pi, shares))
        of_clusters = [p * t for p, t in zip(pi, shares)]
        return mix([shared, *models], [of_shared, *of_clusters])

    @staticmethod
    def prototypes(state: State, trained: Mapping[int, Weights]) -> dict[int, Tensor]:
        kernels = state.shared.layout.layers[-1].kernels
        return {
            client: unit((v.only(kernels) - state.shared).vector()) for client, v in trained.items()
        }

    def assign(self, prototypes: Mapping[int, Tensor], centroids: Tensor) -> dict[int, list[float]]:
        cosines = (torch.stack(list(prototypes.values())) @ unit(centroids).T).double()
        far = cosines.argsort(dim=1, descending=True, stable=True)[:, self.top :]
        return dict(
            zip(prototypes, (cosines / self.tau).scatter(1, far, -torch.inf).softmax(1).tolist())
        )

    @staticmethod
    def aggregate(state: State, trained: Mapping[int, Weights], sizes: Mapping[int, int]) -> State:
        uploads, models = list(trained.values()), []
        for k, model in enumerate(state.models):
            shares = [sizes[client] * state.pi_of(client)[k] for client in trained]
            models.append(mix(uploads, shares) if any(shares) else model)
        return replace(
            state, shared=mix(uploads, [sizes[client] for client in trained]), models=models
        )

    def g_of(self, client: Client) -> float:
        return client.state.get("g", self.kept[2] / sum(self.kept))

    @staticmethod
    def backbone(client: Client, message: Weights | None, g: float) -> Weights:
        """w_i = (1 − g_i) M_i + g_i P_i."""
        private = client.state.get("private", client.initial)
        return private if message is None else mix([message, private], [1 - g, g])

    async def update(self, client: Client, message: Weights | None) -> Weights:
        rows = (
            await self.adapt_g(client, message)
            if self.adapt and 0 < self.g_of(client) < 1
            else client.rows
        )
        if self.routes:
            client.state["expert"] = (
                await client.train(client.state.get("expert", client.initial))
            ).weights
        trained = (
            await client.train(self.backbone(client, message, self.g_of(client)), rows=rows)
        ).weights
        client.state["private"] = trained
        client.log(private_share=self.g_of(client))
        return trained

    async def adapt_g(self, client: Client, message: Weights | None) -> Rows:
        """Move g_i to where the held-out loss is lowest, and return the rows that are not held out."""
        order, count = (
            client.rng("held out", fixed=True).permutation(client.size),
            round(HELD_OUT * client.size),
        )
        if count:
            g = self.g_of(client)
            tried = [min(max(value, LOWEST), HIGHEST) for value in (g, g - NUDGE, g + NUDGE)]
            losses = [
                await client.loss(self.backbone(client, message, x), client.rows[order[:count]])
                for x in tried
            ]
            # While P_i equals M_i the losses differ only by rounding, which is a tie.
            client.state["g"] = (
                tried[losses.index(min(losses))] if min(losses) < losses[0] - 1e-6 else tried[0]
            )
        return client.rows[order[count:]]

    def admit(self, fed: Federation, state: State) -> State:
        """Newcomers are placed among the centroids as they stand."""
        prototypes = self.prototypes(state, self.collect(fed, state))
        return (
            state
            if state.centroids is None
            else replace(state, pi=state.pi | self.assign(prototypes, state.centroids))
        )

    def evaluate(self, fed: Federation, state: State) -> Scores:
        pi = Each({client: state.pi_of(client) for client in fed.clients})
        shares = self.cluster_shares(state)
        return fed.score(
            self.personal, state.shared, state.models, pi, shares, shared_model=state.shared
        )

    async def personal(
        self,
        client: Client,
        shared: Weights,
        models: list[Weights],
        pi: list[float],
        shares: list[float] | None,
    ) -> Predictor:
        backbone = self.backbone(
            client, self.message(shared, models, pi, shares), self.g_of(client)
        )
        expert = client.state.get("expert", client.initial) if self.routes else None
        return Predictor(backbone, expert, self.temperature, cluster=pi.index(max(pi)))
