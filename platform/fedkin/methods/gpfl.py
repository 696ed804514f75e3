"""GPFL, in which a shared valve V(z, u) = ReLU((1 + γ(u)) ⊙ z + β(u)) transforms the features.

Under the global condition g, the mean of the classes' embeddings, the result is drawn to its
class's embedding. Under the personal condition p_i, their mean over the client's rows, it goes to
the private head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Sizes, Weights, option
from fedkin.methods import _split

State = tuple[Weights, Weights]
"""The shared body and the valve."""


class Valve(nn.Module):
    """The conditional valve, with the classes' embeddings and a buffer for p_i and g."""

    def __init__(self, width: int, classes: int, conditional: bool) -> None:
        super().__init__()
        self.gamma = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width))
        self.beta = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width))
        self.embeddings = nn.Parameter(torch.randn(classes, width))
        self.conditional = conditional
        self.conditions = nn.Buffer(torch.ones(2, width))

    def forward(self, z: Tensor) -> Tensor:
        """Return V(z, p_i), V(z, g) and the latter's cosine with each embedding, side by side."""
        both = ((1 + self.gamma(self.conditions)) * z[:, None] + self.beta(self.conditions)).relu()
        personal_z = both[:, 0] if self.conditional else z
        global_z = both[:, 1] if self.conditional else z
        cosines = F.linear(F.normalize(global_z), F.normalize(self.embeddings))
        return torch.cat([personal_z, global_z, cosines], 1)


@dataclass(frozen=True)
class GPFL:
    """Features pass a shared valve twice: towards class embeddings, and to a private head."""

    paper = (
        "Zhang et al., 2023: GPFL: Simultaneously Learning Global and Personalized Feature"
        " Information for Personalized Federated Learning"
    )
    family = "private"
    reads_features = True
    tasks = ("classification",)

    lam: float = option(
        0.01,
        "λ: the pull of the features to their class's embedding.",
        least=0,
        tune=(0.001, 0.01, 0.1),
    )
    mu: float = option(0.1, "μ: weight decay on the embeddings and the valve.", least=0)
    angular: float = option(1.0, "The weight of the cross-entropy on cosines.", least=0)
    conditional: bool = option(True, "Otherwise V(z, u) is z.")

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        return {"valve": Valve(sizes.features, sizes.classes, self.conditional)}

    def start(self, fed: Federation) -> State:
        return fed.initial_weights().body(), fed.initial_weights("valve").parameters()

    def round(self, fed: Federation, state: State) -> State:
        replies = fed.call(self.update, fed.sample(), *state)
        return replies.mean(), replies.mean("valve")

    def personalised(self, client: Client, body: Weights, valve: Weights) -> State:
        """Return the body under the client's head, and the valve with its conditions set."""
        embeddings = valve["embeddings"]
        p_i = client.counts @ embeddings / client.size
        g = embeddings.mean(0)
        return _split.joined(client, body), valve | Weights({"conditions": torch.stack([p_i, g])})

    async def update(self, client: Client, body: Weights, valve: Weights) -> None:
        """Train the model and the valve. The valve's weight decay is a pull towards zero."""
        start = self.personalised(client, body, valve)
        result = await client.train(
            start, loss=self.loss, context=valve["embeddings"], mu=self.mu, anchor=valve * 0
        )
        model, valve = result.carry
        _split.send_and_keep(client, model, body)
        client.send(valve.parameters(), to="valve")

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        """Return the task's loss, and the guidance of V(z, g) by angle and by magnitude."""
        _, valve = ops.parts
        received_embeddings = ops.context
        classes, width = received_embeddings.shape
        outputs = ops.forward(ops.features(batch.x), valve)
        personal_z, global_z, cosines = outputs.split([width, width, classes], 1)
        task_loss = ops.criterion(ops.head(personal_z), batch.y)
        angle = self.angular * F.cross_entropy(cosines, batch.y)
        magnitude = self.lam * (global_z - received_embeddings[batch.y]).norm()
        return task_loss, angle, magnitude

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, *state)

    async def personal(self, client: Client, body: Weights, valve: Weights) -> Predictor:
        model, valve = self.personalised(client, body, valve)
        return Predictor(model, context=valve)

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        """Apply the private head to V(z, p_i)."""
        personal_z = ops.forward(z, ops.context)[:, : z.shape[1]]
        return ops.head(personal_z)
