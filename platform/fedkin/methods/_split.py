"""The common part of methods that share some layers and keep the rest on the client."""

from fedkin import Client, Federation, Predictor, Scores, Weights


def joined(client: Client, shared: Weights) -> Weights:
    """The shared layers with the client's own, which are θ_0's until it has trained."""
    return client.initial | client.state.get("private", shared) | shared


def divide(client: Client, trained: Weights, shared: Weights) -> None:
    """Upload the layers that `shared` has, and keep the others."""
    client.send(trained.only(shared))
    if private := trained.without(shared):
        client.state["private"] = private


def noted(fed: Federation, method: str, shared: Weights) -> Weights:
    """`shared`, with a notice if the cut leaves one side empty."""
    if not shared:
        fed.note(f"With the model {fed.models[0]}, {method} shares no layer, so nothing is sent.")
    elif not fed.initial_weights().without(shared):
        fed.note(f"With the model {fed.models[0]}, {method} keeps no layer private.")
    return shared


async def update(client: Client, shared: Weights) -> None:
    divide(client, (await client.train(joined(client, shared))).weights, shared)


async def personal(client: Client, shared: Weights) -> Predictor:
    return Predictor(joined(client, shared))


class Partly:
    """A method that only says, in `start`, what is shared."""

    family = "private"

    def round(self, fed: Federation, shared: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), shared).mean()

    async def update(self, client: Client, shared: Weights) -> None:
        await update(client, shared)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(personal, shared)
