"""The common part of methods whose clients exchange only predictions on the public pool."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Task, option
from fedkin.api.predictor import CLASSES
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model

Encoding = Literal["hard", "float16", "float32"]


def encode(probabilities: Tensor, encoding: Encoding) -> Tensor:
    """Return predictions [pool, classes] as they are sent. Hard ones are classes, [pool]."""
    if encoding == "hard":
        dtype = torch.uint8 if probabilities.shape[1] <= 256 else torch.uint16
        return probabilities.argmax(1).to(dtype)
    return probabilities.to(getattr(torch, encoding))


def decode(message: Tensor, classes: int, task: Task = CLASSES) -> Tensor:
    """Return encoded predictions as float32 [pool, classes], as the task's link gives them."""
    if not message.is_floating_point():
        return torch.eye(classes)[message.long()]
    return task.mended(message.float())


def mean_of(messages: list[Tensor], classes: int, task: Task = CLASSES) -> Tensor:
    """Return the unweighted mean of encoded predictions, [pool, classes]."""
    total = decode(messages[0], classes, task)
    for message in messages[1:]:
        total = total + decode(message, classes, task)
    return total / len(messages)


async def distil(client: Client, message: Tensor, epochs: int, loss: Any = None) -> None:
    """Train the client's private model on the pool, with encoded predictions as its labels."""
    rows = client.public.labelled(decode(message, client.classes, client.task))
    result = await client.train(
        private_model(client), rows=rows, epochs=epochs, stream="distil", loss=loss
    )
    client.state[PRIVATE_MODEL] = result.weights


@dataclass(frozen=True)
class PoolMethod:
    """A method whose clients pre-train private models, and then exchange predictions on the pool.

    The server's state is each client's latest message. Those of absent clients stay in it.
    """

    family = "architectures"
    mixed_models = True
    min_pool = 1
    tasks: ClassVar[tuple[str, ...]] = ("classification",)

    pretrain_epochs: int = option(5, "Epochs on private rows before the first exchange.", least=0)

    def start(self, fed: Federation) -> Any:
        fed.call(self.pretrain, fed.clients)
        return {}

    async def pretrain(self, client: Client) -> None:
        """Train the client's first model on its private rows, unless it has one."""
        if PRIVATE_MODEL not in client.state:
            result = await client.train(
                client.initial, epochs=self.pretrain_epochs, stream="pretrain"
            )
            client.state[PRIVATE_MODEL] = result.weights

    async def predictions(self, client: Client, encoding: Encoding) -> Tensor:
        """Return the client's encoded predictions on the pool. A newcomer is pre-trained first."""
        await self.pretrain(client)
        logits = await client.predict(private_model(client), client.public)
        return encode(client.task.link(logits), encoding)

    def evaluate(self, fed: Federation, state: Any) -> Scores:
        return Local().evaluate(fed, None)
