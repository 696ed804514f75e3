"""The common part of methods whose clients exchange only predictions on the public pool."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Task, option
from fedkin.api.predictor import CLASSES
from fedkin.methods.local import Local, own

Encoding = Literal["hard", "float16", "float32"]


def encode(probabilities: Tensor, encoding: Encoding) -> Tensor:
    """Predictions [pool, classes] as they cross the wire."""
    if encoding == "hard":
        return probabilities.argmax(1).to(
            torch.uint8 if probabilities.shape[1] <= 256 else torch.uint16
        )
    return probabilities.to(getattr(torch, encoding))


def decode(message: Tensor, classes: int, task: Task = CLASSES) -> Tensor:
    """Rows of float32, as the task's link gives them."""
    if not message.is_floating_point():
        return torch.eye(classes)[message.long()]
    return task.mended(message.float())


def mean_of(messages: list[Tensor], classes: int, task: Task = CLASSES) -> Tensor:
    rest = (decode(message, classes, task) for message in messages[1:])
    return sum(rest, decode(messages[0], classes, task)) / len(messages)


async def distil(client: Client, message: Tensor, epochs: int, loss: Any = None) -> None:
    rows = client.public.labelled(decode(message, client.classes, client.task))
    client.state["own"] = (
        await client.train(own(client), rows=rows, epochs=epochs, stream="distil", loss=loss)
    ).weights


@dataclass(frozen=True)
class PoolMethod:
    """The state is each client's latest message; those of absent clients stay in it."""

    family = "architectures"
    mixed_models = True
    min_pool = 1
    tasks: ClassVar[tuple[str, ...]] = ("classification",)

    pretrain_epochs: int = option(5, "Epochs on private rows before the first exchange.", least=0)

    def start(self, fed: Federation) -> Any:
        fed.call(self.pretrain, fed.clients)
        return {}

    async def pretrain(self, client: Client) -> None:
        if "own" not in client.state:
            trained = await client.train(
                client.initial, epochs=self.pretrain_epochs, stream="pretrain"
            )
            client.state["own"] = trained.weights

    async def predictions(self, client: Client, encoding: Encoding) -> Tensor:
        """Q_i. A newcomer is pre-trained first."""
        await self.pretrain(client)
        return encode(client.task.link(await client.predict(own(client), client.public)), encoding)

    def evaluate(self, fed: Federation, state: Any) -> Scores:
        return Local().evaluate(fed, None)
