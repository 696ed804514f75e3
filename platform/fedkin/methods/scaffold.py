from dataclasses import dataclass

from fedkin import Batch, Client, Federation, Ops, Scores, Weights
from fedkin.methods.fedavg import FedAvg

State = tuple[Weights, Weights]


@dataclass(frozen=True)
class Scaffold:
    """One shared model, with control variates that cancel each client's drift."""

    paper = (
        "Karimireddy et al., 2020: SCAFFOLD: Stochastic Controlled Averaging for Federated Learning"
    )
    family = "shared"

    def start(self, fed: Federation) -> State:
        if fed.optimiser.optimizer != "sgd" or fed.optimiser.momentum:
            fed.note(
                "scaffold's control variates assume plain SGD. With momentum or Adam they may do harm."
            )
        return fed.initial_weights(), fed.initial_weights().parameters() * 0

    def round(self, fed: Federation, state: State) -> State:
        replies = fed.call(self.update, fed.sample(), *state)
        return replies.mean(), state[1] + replies.mean("control") * (
            len(replies) / len(fed.clients)
        )

    async def update(self, client: Client, shared: Weights, control: Weights) -> None:
        own = client.state.get("control") or control * 0
        full_steps = sum(client.step_weights)
        correction = (control - own) * (
            full_steps / client.steps
        )  # it shrinks as short batches' gradients do
        trained = (await client.train(shared, gradient=self.gradient, context=correction)).weights
        change = (shared.parameters() - trained) / (full_steps * client.lr) - control
        client.state["control"] = own + change
        client.send(trained, weight=1)
        client.send(change, to="control", weight=1)

    def gradient(self, weights: Weights, batch: Batch, ops: Ops) -> Weights:
        return ops.grad(weights, batch) + ops.context

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state[0])
