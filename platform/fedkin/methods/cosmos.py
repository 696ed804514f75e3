from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin import (
    Batch,
    Client,
    Each,
    Federation,
    Ops,
    Predictor,
    Scores,
    Trained,
    Trainer,
    Weights,
    option,
)
from fedkin.methods import _pool
from fedkin.methods._neighbours import auto_radius, distances, greedy_clusters, radius_for
from fedkin.methods.local import Local, own
from fedkin.privacy.sealed import SealedRows

LOGGED_CLIENTS = 300
NOISE = 0.05
TEACHER_FLOOR = 1e-3
"""It is added to the teacher's probabilities, so that a class which the teacher never names has a mean above 0."""


def tilted(teacher: Tensor, own_logits: Tensor) -> Tensor:
    """Return a client's targets for the pool: its teacher's labels, moved towards the client's own classes.

    This is ours. The authors weight each pool row by the client's count of its true class, which no method here sees.

    Args:
        teacher: The teacher's probabilities, [pool, classes].
        own_logits: The logits of the client's model, [pool, classes].

    Returns:
        Targets [pool, classes]. A row's sum, which is at most 1, is its weight in the cross-entropy.
    """
    # Dividing by the mean over the pool takes the cluster's mix of classes out of the teacher's labels.
    teacher = teacher + TEACHER_FLOOR
    evidence = teacher / teacher.mean(0)
    evidence = evidence / evidence.amax(1, keepdim=True)

    # The client's view is the geometric mean of its prediction for the row and of its mean prediction.
    own_prediction = own_logits.softmax(1)
    own_view = (own_prediction * own_prediction.mean(0)).sqrt()
    targets = F.normalize(evidence * own_view, p=1, dim=1)

    # A row counts for little if the teacher puts it in a class that the client does not have.
    agreement = (targets * evidence).sum(1, keepdim=True)
    return targets * agreement.square()


@dataclass(frozen=True)
class State:
    members: dict[int, int]
    teachers: list[Weights]
    latest: dict[int, Tensor]


@dataclass(frozen=True)
class Cosmos(_pool.PoolMethod):
    """Clients of any architecture are clustered by their predictions, and each cluster gets a teacher on the server."""

    paper = (
        "Rachmut, Ge, Yeoh, Zhang and Vorobeychik, 2026: COSMOS: Model-Agnostic Personalized Federated Learning with"
        " Clustered Server Models and Pseudo-Label-Only Communication, https://arxiv.org/abs/2605.11165"
    )
    trains_on_server = True
    stages = ("ptc", "ifft")
    after_start = after_training = ("ft_epochs",)

    radius: float | Literal["auto"] = option(
        "auto", "B0: the distance within which clients are neighbours.", least=0
    )
    labels: Literal["soft", "hard"] = option(
        "soft", "Send probabilities, or only the likeliest class."
    )
    soft_dtype: Literal["float16", "float32"] = option(
        "float16", "The type of probabilities on the wire.", when={"labels": ["soft"]}
    )
    teacher_epochs: int = option(2, "A teacher's epochs on the pool in each round.", least=0)
    distill_epochs: int = option(
        1, "A client's epochs on its teacher's labels in each round.", least=0
    )
    consistency: float = option(
        1.0,
        "λ: the weight of a teacher's agreement on augmented rows. The authors' code amounts to 0.",
        least=0,
    )
    teacher_model: str | None = option(
        None, "The teachers' model; null is the clients' largest.", names="model"
    )
    ft_epochs: int = option(
        0,
        "Epochs on private rows for a copy that is scored in the model's place.",
        least=0,
        tune=(0, 1, 3),
    )
    distance: Literal["cosine", "euclidean"] | None = option(
        None, "null is `cosine` if the radius is found by a gap."
    )
    clusters: int | None = option(
        None, "K: the authors' rule, the least radius with at most K clusters.", least=1
    )
    last: Literal["distil", "private"] = option(
        "distil", "What a client does before it is scored. The authors': `private`."
    )
    consistency_loss: Literal["kl", "mse"] = option(
        "kl",
        "`kl` under augmentation, for teachers; or `mse` under Gaussian noise, for clients too.",
    )
    tilt: bool = option(
        True,
        "A client moves its teacher's labels towards its own classes, and distils them among its own rows.",
    )

    def __post_init__(self) -> None:
        if self.clusters and self.radius != "auto":
            raise ValueError("give radius or clusters, not both")

    @property
    def encoding(self) -> _pool.Encoding:
        return "hard" if self.labels == "hard" else self.soft_dtype

    @property
    def cosine(self) -> bool:
        return (
            self.distance == "cosine"
            if self.distance
            else self.radius == "auto" and not self.clusters
        )

    def start(self, fed: Federation) -> State:
        """PTC: pre-training and clustering."""
        latest = fed.call(self.introduce, fed.clients)
        d = distances(messages := list(latest.values()), messages, fed.classes, self.cosine).numpy()
        radius = (
            radius_for(d, self.clusters)
            if self.clusters
            else auto_radius(d)
            if self.radius == "auto"
            else self.radius
        )
        labels = greedy_clusters(d, radius)
        shown = d[:LOGGED_CLIENTS, :LOGGED_CLIENTS].astype(float).round(4)
        fed.log(distances=shown, radius=radius, clusters=max(labels) + 1, membership=labels)
        teachers = [fed.initial_weights(self.teacher_model)] * (max(labels) + 1)
        state = self.teach(
            fed, State(dict(zip(latest, labels)), teachers, dict(latest)), fed.clients
        )
        return self.privately(fed, state, fed.clients) if self.last == "private" else state

    def round(self, fed: Federation, state: State) -> State:
        """IFFT: one round of iterative federated fine-tuning."""
        if self.last == "private":
            return self.privately(fed, self.teach(fed, state, fed.sample()), fed.sample())
        return self.teach(fed, self.privately(fed, state, fed.sample()), fed.sample())

    def privately(self, fed: Federation, state: State, present: list[int]) -> State:
        return replace(state, latest=state.latest | fed.call(self.update, present))

    async def introduce(self, client: Client) -> Tensor:
        return await self.predictions(client, self.encoding)

    async def update(self, client: Client) -> Tensor:
        await self.pretrain(client)
        await Local().update(client)
        return await self.introduce(client)

    def teach(self, fed: Federation, state: State, present: list[int]) -> State:
        active = sorted({state.members[client] for client in present})
        trained = dict(
            zip(active, fed.run(self.train_teacher(fed.trainer(k), state, k) for k in active))
        )
        if terms := [result.terms for result in trained.values() if result.terms]:
            fed.log(dict(zip(("teacher_loss", "teacher_consistency"), torch.tensor(terms).mean(0))))
        teachers = [
            trained[k].weights if k in trained else teacher
            for k, teacher in enumerate(state.teachers)
        ]
        if fed.evaluating:
            theirs = Each({client: teachers[cluster] for client, cluster in state.members.items()})
            fed.log(
                teacher_accuracy=fed.measure(self.as_given, theirs),
                undistilled_accuracy=fed.measure(Local().personal),
            )
        return self.hand_down(fed, replace(state, teachers=teachers), present)

    async def train_teacher(self, server: Trainer, state: State, cluster: int) -> Trained:
        target = _pool.mean_of(
            [q for i, q in state.latest.items() if state.members[i] == cluster], server.classes
        )
        rows = server.public.labelled(target)
        return await server.train(
            state.teachers[cluster], rows=rows, epochs=self.teacher_epochs, loss=self.loss
        )

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """CE(Q̄, h(x)), and λ·KL(stopgrad h(x) ‖ h(aug x)) or λ·MSE(h(x), stopgrad h(x + noise))."""
        clean = ops.forward(batch.x).log_softmax(1)
        fit = -(batch.y * clean).sum(1)
        if not self.consistency:
            return fit, torch.zeros_like(fit)
        if self.consistency_loss == "mse":
            with torch.no_grad():
                noisy = (
                    batch.x + NOISE * torch.randn_like(batch.x)
                    if batch.x.is_floating_point()
                    else ops.augment(batch.x)
                )
                theirs = ops.forward(noisy).softmax(1)
            return fit, self.consistency * (clean.exp() - theirs).square().mean(1)
        varied, fixed = ops.forward(ops.augment(batch.x)).log_softmax(1), clean.detach()
        return fit, self.consistency * (fixed.exp() * (fixed - varied)).sum(1)

    def hand_down(self, fed: Federation, state: State, present: list[int]) -> State:
        active = sorted({state.members[client] for client in present})
        logits = fed.run(fed.trainer(k).predict(state.teachers[k], fed.public) for k in active)
        messages = {k: _pool.encode(x.softmax(1), self.encoding) for k, x in zip(active, logits)}
        fed.call(
            self.distil,
            present,
            Each({client: messages[state.members[client]] for client in present}),
        )
        return state

    async def distil(self, client: Client, message: Tensor) -> None:
        loss = self.loss if self.consistency_loss == "mse" else None
        if not self.tilt:
            await _pool.distil(client, message, self.distill_epochs, loss)
            return
        own_logits = await client.predict(own(client), client.public)
        rows = client.public.labelled(tilted(_pool.decode(message, client.classes), own_logits))
        if not isinstance(client.rows, SealedRows):  # DP-SGD cannot mix a client's rows with others
            one_hot = F.one_hot(client.rows.labels, client.classes).float()
            rows = client.rows.labelled(one_hot) + rows
        trained = await client.train(
            own(client), rows=rows, epochs=self.distill_epochs, stream="distil", loss=loss
        )
        client.state["own"] = trained.weights

    def admit(self, fed: Federation, state: State) -> State:
        """A newcomer joins the cluster of the member who predicts most like it, and learns from that teacher."""
        new, known = fed.call(self.update, fed.clients), list(state.latest)
        nearest = distances(
            list(new.values()), list(state.latest.values()), fed.classes, self.cosine
        ).argmin(1)
        members = {
            client: state.members[known[place]] for client, place in zip(new, nearest)
        } | state.members
        state = self.hand_down(fed, replace(state, members=members), fed.clients)
        if self.last == "private":
            fed.call(Local().update, fed.clients)
        return state

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, Each(state.members))

    async def personal(self, client: Client, cluster: int) -> Predictor:
        tuned = await client.train(own(client), epochs=self.ft_epochs, stream="tune")
        return Predictor(tuned.weights, cluster=cluster)

    async def as_given(self, client: Client, weights: Weights) -> Predictor:
        return Predictor(weights)
