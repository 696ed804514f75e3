"""FedFomo, in which a client mixes other clients' models by how much each lowers its loss.

The gain of a model w is (loss(w_before) − loss(w)) / ‖w − w_before‖ on held-out rows, where
w_before is the model from which the client last started.
"""

from dataclasses import dataclass

from fedkin import Client, Each, Federation, Rows, Scores, Weights, mix, option
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    latest: dict[int, Weights]
    """Each client's latest model."""
    affinity: dict[int, dict[int, float]]
    """For each client, the sum of the gains that each client's models have brought it."""

    def affinity_of(self, client: int) -> dict[int, float]:
        """Return a client's affinities. At first it has one only for itself."""
        return self.affinity.get(client, {client: 1.0})

    def favourites(self, client: int, count: int) -> dict[int, Weights]:
        """Return the models for which a client has the most affinity. Ties go to the lowest id."""
        affinity = self.affinity_of(client)
        ranked = sorted(sorted(self.latest), key=lambda other: -affinity.get(other, 0))
        return {other: self.latest[other] for other in ranked[:count]}


@dataclass(frozen=True)
class FedFomo:
    """Each client tries a few others' models on held-out rows, and starts from those that help."""

    paper = (
        "Zhang et al., 2021: Personalized Federated Learning with First Order Model Optimization"
    )
    family = "clusters"

    models: int = option(5, "M: the models that a client receives.", least=0, tune=(2, 5, 10))
    holdout: float = option(
        0.2, "The share of its training rows on which it tries them.", least=0, below=1
    )

    def start(self, fed: Federation) -> State:
        return State({}, {})

    def round(self, fed: Federation, state: State) -> State:
        offers = {client: state.favourites(client, self.models) for client in fed.sample()}
        replies = fed.call(self.update, list(offers), Each(offers))
        affinity = dict(state.affinity)
        for client in offers:
            _, gains = replies[client]
            before = state.affinity_of(client)
            affinity[client] = before | {j: before.get(j, 0) + gain for j, gain in gains.items()}
        models = {client: model for client, (model, _) in replies.items()}
        return State(state.latest | models, affinity)

    async def update(
        self, client: Client, others: dict[int, Weights]
    ) -> tuple[Weights, dict[int, float]]:
        """Train from the mixture of the models that help, and return the result and the gains."""
        order = client.rng("holdout", fixed=True).permutation(client.size)
        count = int(self.holdout * client.size)
        held_out = client.rows[order[:count]]
        start = private_model(client)
        gains = {}
        if count and others:
            gains = await self.gains(client, others, held_out)
            if max(gains.values()) > 0:
                start = mix(list(others.values()), [max(gain, 0) for gain in gains.values()])
        training = order[count:]
        training.sort()
        result = await client.train(start, rows=client.rows[training])
        client.state["start"] = start
        client.state[PRIVATE_MODEL] = result.weights
        return private_model(client), gains

    async def gains(
        self, client: Client, others: dict[int, Weights], held_out: Rows
    ) -> dict[int, float]:
        """Return the gain of each of the other clients' models."""
        before = client.state.get("start", client.initial)
        loss_before = await client.loss(before, held_out)
        gains = {}
        for other, model in others.items():
            loss = await client.loss(model, held_out)
            gains[other] = (loss_before - loss) / ((model - before).norm() + 1e-5)
        return gains

    def admit(self, fed: Federation, state: State) -> State:
        """Run an ordinary round for the newcomers."""
        return self.round(fed, state)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return Local().evaluate(fed, None)
