from dataclasses import dataclass

from fedkin import Client, Each, Federation, Scores, Weights, mix, option
from fedkin.methods.local import Local, own


@dataclass(frozen=True)
class State:
    latest: dict[int, Weights]
    affinity: dict[int, dict[int, float]]


@dataclass(frozen=True)
class FedFomo:
    """Each client tries a few others' models on rows that it holds out, and starts from those that help."""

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
        rows = {i: state.affinity.get(i, {i: 1.0}) for i in fed.sample()}
        liked = {
            i: sorted(sorted(state.latest), key=lambda j: -row.get(j, 0))[: self.models]
            for i, row in rows.items()
        }
        replies = fed.call(
            self.update, rows, Each({i: {j: state.latest[j] for j in liked[i]} for i in rows})
        )
        rows = {
            i: row | {j: row.get(j, 0) + u for j, u in replies[i][1].items()}
            for i, row in rows.items()
        }
        return State(
            state.latest | {i: model for i, (model, _) in replies.items()}, state.affinity | rows
        )

    async def update(
        self, client: Client, others: dict[int, Weights]
    ) -> tuple[Weights, dict[int, float]]:
        order, count = (
            client.rng("holdout", fixed=True).permutation(client.size),
            int(self.holdout * client.size),
        )
        held, before = client.rows[order[:count]], client.state.get("start", client.initial)
        start, gains = own(client), {}
        if count and others:
            loss = await client.loss(before, held)
            gains = {
                j: (loss - await client.loss(w, held)) / ((w - before).norm() + 1e-5)
                for j, w in others.items()
            }
            if max(gains.values()) > 0:
                start = mix(list(others.values()), [max(u, 0) for u in gains.values()])
        order[count:].sort()
        client.state["start"], client.state["own"] = (
            start,
            (await client.train(start, rows=client.rows[order[count:]])).weights,
        )
        return own(client), gains

    def admit(self, fed: Federation, state: State) -> State:
        return self.round(fed, state)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return Local().evaluate(fed, None)
