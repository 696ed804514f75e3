from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Sizes, Weights, option
from fedkin.methods import _split

State = tuple[Weights, Weights]


class Valve(nn.Module):
    """Gives V(z, p_i), V(z, g), and the latter's cosine with each class's embedding, side by side."""

    def __init__(self, width: int, classes: int, conditional: bool) -> None:
        super().__init__()
        self.gamma, self.beta = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width)) for _ in "γβ"
        )
        self.embeddings, self.conditional = nn.Parameter(torch.randn(classes, width)), conditional
        self.conditions = nn.Buffer(torch.ones(2, width))

    def forward(self, z: Tensor) -> Tensor:
        both = ((1 + self.gamma(self.conditions)) * z[:, None] + self.beta(self.conditions)).relu()
        own, common = (both[:, 0], both[:, 1]) if self.conditional else (z, z)
        return torch.cat(
            [own, common, F.linear(F.normalize(common), F.normalize(self.embeddings))], 1
        )


@dataclass(frozen=True)
class GPFL:
    """Features pass a shared valve twice: towards the classes' embeddings, and to a private head."""

    paper = (
        "Zhang et al., 2023: GPFL: Simultaneously Learning Global and Personalized Feature Information for"
        " Personalized Federated Learning"
    )
    family, reads_features, tasks = "private", True, ("classification",)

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

    def own(self, client: Client, body: Weights, valve: Weights) -> State:
        conditions = torch.stack(
            [client.counts @ valve["embeddings"] / client.size, valve["embeddings"].mean(0)]
        )
        return _split.joined(client, body), valve | Weights({"conditions": conditions})

    async def update(self, client: Client, body: Weights, valve: Weights) -> None:
        start, received = self.own(client, body, valve), valve["embeddings"]
        model, valve = (
            await client.train(
                start, loss=self.loss, context=received, mu=self.mu, anchor=valve * 0
            )
        ).carry
        _split.divide(client, model, body)
        client.send(valve.parameters(), to="valve")

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        classes, width = (received := ops.context).shape
        own, common, cosines = ops.forward(ops.features(batch.x), ops.parts[1]).split(
            [width, width, classes], 1
        )
        fit = ops.criterion(ops.head(own), batch.y)
        return (
            fit,
            self.angular * F.cross_entropy(cosines, batch.y),
            self.lam * (common - received[batch.y]).norm(),
        )

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, *state)

    async def personal(self, client: Client, body: Weights, valve: Weights) -> Predictor:
        model, valve = self.own(client, body, valve)
        return Predictor(model, context=valve)

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        return ops.head(ops.forward(z, ops.context)[:, : z.shape[1]])
