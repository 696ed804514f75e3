from dataclasses import dataclass
from typing import Literal

import torch

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Weights, option

Pair = tuple[Weights, Weights]
State = tuple[dict[str, Weights], dict[str, int]]
"""Each client's core and its rows."""


def combined(core: Weights, p: Weights, cores: dict[str, Weights], itself: Weights) -> Weights:
    """w = Σ_j p_j c_j, with `core` in the place that `itself` marks."""
    others = p - p * itself
    return sum((theirs * others[j] for j, theirs in cores.items()), core * p.dot(itself))


@dataclass(frozen=True)
class Apple:
    """A client's model is a learned sum of all clients' cores, of which it trains its own."""

    paper = "Luo and Wu, 2022: Adapt to Adaptation: Learning Personalization for Cross-Silo Federated Learning"
    family, reads_rounds = "clusters", True

    p_lr: float = option(1e-3, "The rate of the factors p.", least=0, tune=(1e-4, 1e-3, 1e-2))
    mu: float = option(0.1, "μ: their pull to where they started.", least=0)
    span: float = option(
        0.1, "The share of the rounds over which that pull fades.", least=0, most=1
    )
    prior: Literal["rows", "own"] = option(
        "own",
        "p starts on the client itself, or as the clients' shares of the rows, which is the paper's.",
    )

    def start(self, fed: Federation) -> State:
        sizes = {
            str(client): size
            for client, size in fed.call(lambda client: client.size, fed.clients).items()
        }
        return dict.fromkeys(sizes, fed.initial_weights()), sizes

    def round(self, fed: Federation, state: State) -> State:
        fading = self.span * fed.rounds
        pull = self.mu * 0.001 ** (fed.round / fading) if fed.round < fading else 0.0
        cores = fed.call(self.update, fed.sample(), *state, pull)
        return state[0] | {str(client): core for client, core in cores.items()}, state[1]

    def factors(self, client: Client, sizes: dict[str, int]) -> tuple[Weights, Weights, Weights]:
        """p, where it started, and a 1 in the client's own place."""
        itself, rows = (
            Weights({j: torch.tensor(float(j == str(client.id))) for j in sizes}),
            sum(sizes.values()),
        )
        prior = (
            itself
            if self.prior == "own"
            else Weights({j: torch.tensor(n / rows) for j, n in sizes.items()})
        )
        return client.state.get("p", prior), prior, itself

    async def update(
        self, client: Client, cores: dict[str, Weights], sizes: dict[str, int], pull: float
    ) -> Weights:
        p, *given = self.factors(client, sizes)
        trained = await client.train(
            (cores[str(client.id)], p), step=self.step, context=(cores, *given, pull)
        )
        core, client.state["p"] = trained.carry
        return core

    def step(self, carry: Pair, batch: Batch, ops: Ops) -> Pair:
        (core, p), (cores, prior, itself, pull) = carry, ops.context
        g = ops.grad(combined(core, p, cores, itself), batch)
        theirs = Weights({j: g.dot(other) for j, other in cores.items()})
        slope = itself * g.dot(core) + (-itself + 1) * theirs + (p - prior) * (2 * pull)
        return core - g * (ops.lr * p.dot(itself)), p - slope * self.p_lr

    def admit(self, fed: Federation, state: State) -> State:
        cores, sizes = self.start(fed)
        return self.round(fed, (cores | state[0], sizes | state[1]))

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, *state)

    async def personal(
        self, client: Client, cores: dict[str, Weights], sizes: dict[str, int]
    ) -> Predictor:
        (p, _, itself), core = self.factors(client, sizes), cores[str(client.id)]
        return Predictor(core | combined(core, p, cores, itself).parameters())
