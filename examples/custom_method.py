"""A method of your own: fedkin run method=examples/custom_method.py:Interpolate method.own_share=0.3"""

from dataclasses import dataclass

from fedkin import Predictor, mix, option


@dataclass(frozen=True)
class Interpolate:
    """FedAvg, with each client predicting by a mixture of the shared model and its own latest one."""

    own_share: float = option(0.5, "The share of the client's own model.", least=0, most=1)

    def start(self, fed):  # on the server
        return fed.initial_weights()

    def round(self, fed, shared):  # on the server
        return fed.call(self.update, fed.sample(), shared).mean()

    async def update(self, client, shared):  # on a client
        client.state["own"] = (await client.train(shared)).weights
        client.send(client.state["own"])

    def evaluate(self, fed, shared):  # on the server
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client, shared):  # on a client
        own = client.state.get("own", shared)
        return Predictor(mix([own, shared], [self.own_share, 1 - self.own_share]))
