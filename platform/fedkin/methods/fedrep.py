"""FedRep, in which a client first fits its head to the shared body, and then trains the body."""

from dataclasses import dataclass

from fedkin import Client, Weights, option
from fedkin.methods import _split
from fedkin.methods.fedper import FedPer


@dataclass(frozen=True)
class FedRep(FedPer):
    """A shared body and a private head, trained in turn."""

    paper = (
        "Collins et al., 2021: Exploiting Shared Representations for Personalized Federated"
        " Learning"
    )

    head_epochs: int = option(
        1, "Epochs on the head before the body is trained.", least=0, tune=(1, 3, 5)
    )

    async def update(self, client: Client, body: Weights) -> None:
        start = _split.joined(client, body)
        head = start.without(body)
        result = await client.train(start, epochs=self.head_epochs, frozen=body, stream="head")
        result = await client.train(result.weights, frozen=head)
        _split.send_and_keep(client, result.weights, body)
