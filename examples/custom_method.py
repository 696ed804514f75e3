"""A method of your own. To try it:

fedkin run method=examples/custom_method.py:Interpolate method.own_share=0.3
"""

from dataclasses import dataclass

from fedkin import Predictor, mix, option


@dataclass(frozen=True)
class Interpolate:
    """FedAvg, with each client predicting by a mixture of the shared model and its latest one."""

    own_share: float = option(0.5, "The share of the client's own model.", least=0, most=1)

    def start(self, fed):
        """On the server, return the first state, which here is the shared model."""
        return fed.initial_weights()

    def round(self, fed, shared):
        """On the server, have this round's clients train, and return the mean of what they send."""
        replies = fed.call(self.update, fed.sample(), shared)
        return replies.mean()

    async def update(self, client, shared):
        """On a client, train a copy of the shared model, keep it, and send it to the server."""
        trained = await client.train(shared)
        client.state["own"] = trained.weights
        client.send(trained.weights)

    def evaluate(self, fed, shared):
        """On the server, have each client's predictor scored on its held-out rows."""
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client, shared):
        """On a client, return what it predicts with. That is also what is exported."""
        latest = client.state.get("own", shared)
        return Predictor(mix([latest, shared], [self.own_share, 1 - self.own_share]))
