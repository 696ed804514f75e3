"""FedCP, whose logits are private_head(s ⊙ z) + shared_head((1 − s) ⊙ z).

A shared gate, the paper's conditional policy, gives the shares s. It reads the features z, scaled
by a vector v that sums up the client's head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Sizes, Weights, mix, option
from fedkin.methods import _features

State = tuple[Weights, Weights]
"""The shared model and the gate."""


class Gate(nn.Module):
    """The network that gives each feature a logit for the private head and one for the shared."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.ReLU())
        self.v = nn.Buffer(torch.ones(width))

    def forward(self, z: Tensor) -> Tensor:
        """Map features [rows, width] to logits [rows, 2, width]."""
        return self.layers(z * self.v).unflatten(1, (2, -1))


@dataclass(frozen=True)
class FedCP:
    """A gate deals each feature of a row to a private head or to a frozen shared one."""

    paper = (
        "Zhang et al., 2023: FedCP: Separating Feature Information for Personalized Federated"
        " Learning via Conditional Policy"
    )
    family = "private"
    reads_features = True
    tasks = _features.TASKS

    lam: float = option(
        0.05,
        "λ: the pull of the features to the shared model's. Published: 5.",
        least=0,
        tune=(0.005, 0.05, 0.5),
    )
    gated: bool = option(True, "Otherwise s is 1, and the private head gets all features.")

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        return {"gate": Gate(sizes.features)}

    def start(self, fed: Federation) -> State:
        return fed.initial_weights(), fed.initial_weights("gate").parameters()

    def round(self, fed: Federation, state: State) -> State:
        replies = fed.call(self.update, fed.sample(), *state)
        return replies.mean(), replies.mean("gate")

    def personalised(self, client: Client, shared: Weights, gate: Weights) -> State:
        """Return the shared body under the client's head, and the gate with that head's v."""
        model = shared | (client.state.get("head") or client.initial.head())
        v = F.normalize(_features.head_rows(model).sum(0), dim=0)
        return model, gate | Weights({"v": v})

    async def update(self, client: Client, shared: Weights, gate: Weights) -> None:
        """Train the model and the gate, and upload both, with the mean of the two heads."""
        start = self.personalised(client, shared, gate)
        result = await client.train(start, loss=self.loss, context=shared)
        model, gate = result.carry
        client.state["head"] = model.head()
        client.send(model | mix([model.head(), shared.head()], [1, 1]))
        client.send(gate.parameters(), to="gate")

    def logits(self, z: Tensor, shares: Tensor, ops: Ops, shared: Weights) -> Tensor:
        """Deal the features to the two heads by `shares`, [rows, 2, width], and add the logits."""
        s = shares[:, 0] if self.gated else 1
        return ops.head(s * z) + ops.head((1 - s) * z, shared)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and λ times the MMD between z and the shared model's features."""
        _, gate = ops.parts
        shared = ops.context
        z = ops.features(batch.x)
        shares = F.gumbel_softmax(ops.forward(z, gate), dim=1)
        task_loss = ops.criterion(self.logits(z, shares, ops, shared), batch.y)
        return task_loss, self.lam * _features.mmd(z, ops.features(batch.x, shared))

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, *state)

    async def personal(self, client: Client, shared: Weights, gate: Weights) -> Predictor:
        model, gate = self.personalised(client, shared, gate)
        return Predictor(model, context=(gate, shared.head()))

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        """Predict as in training, but without Gumbel noise."""
        gate, shared_head = ops.context
        return self.logits(z, ops.forward(z, gate).softmax(1), ops, shared_head)
