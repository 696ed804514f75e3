"""The common part of methods that share some layers and keep the rest on the client."""

from fedkin import Client, Federation, Predictor, Scores, Weights


def joined(client: Client, shared: Weights) -> Weights:
    """Return the shared layers with the client's private ones, which are θ_0's until it trains."""
    return client.initial | client.state.get("private", shared) | shared


def send_and_keep(client: Client, model: Weights, shared: Weights) -> None:
    """Upload the layers of `model` that `shared` has, and keep the others on the client."""
    client.send(model.only(shared))
    private = model.without(shared)
    if private:
        client.state["private"] = private


def note_if_one_sided(fed: Federation, method: str, shared: Weights) -> None:
    """Tell the user if the method, named `method`, shares no layer or every layer."""
    if not shared:
        fed.note(f"With the model {fed.models[0]}, {method} shares no layer, so nothing is sent.")
    elif not fed.initial_weights().without(shared):
        fed.note(f"With the model {fed.models[0]}, {method} keeps no layer private.")


async def update(client: Client, shared: Weights) -> None:
    """Train the shared and the private layers together, and upload the shared ones."""
    result = await client.train(joined(client, shared))
    send_and_keep(client, result.weights, shared)


async def personal(client: Client, shared: Weights) -> Predictor:
    """Predict with the shared layers and the client's private ones."""
    return Predictor(joined(client, shared))


class Partly:
    """A method that averages part of a model. A subclass's `start` returns the shared layers."""

    family = "private"

    def round(self, fed: Federation, shared: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), shared).mean()

    async def update(self, client: Client, shared: Weights) -> None:
        await update(client, shared)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(personal, shared)
