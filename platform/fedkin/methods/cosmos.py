"""COSMOS, in which clients exchange only predictions on the public pool U.

Q_i is client i's predictions on the pool. Stage `ptc` pre-trains the clients and clusters them by
their Q_i. The server then trains a teacher h for each cluster on the mean Q̄ of its members'
predictions, and the clients distil the teacher's labels. Stage `ifft` repeats private training,
teaching and distilling in each round.

The two stages, the greedy clustering and the teachers' consistency term are the paper's. The tilt,
the distances, the KL loss, the automatic radius and scoring after distilling are ours.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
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
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model
from fedkin.privacy.sealed import SealedRows

LOGGED_CLIENTS = 300
"""The distances between only so many clients are logged."""
NOISE = 0.05
"""The standard deviation of the Gaussian noise under `consistency_loss: mse`."""
TEACHER_FLOOR = 1e-3
"""This is added to the teacher's probabilities, so that a class that it never names has a mean
above 0."""


def tilted(teacher: Tensor, client_logits: Tensor) -> Tensor:
    """Return a client's targets for the pool: its teacher's labels, moved towards its classes.

    This is ours. The authors weight each pool row by the client's count of its true class, which no
    method here sees.

    Args:
        teacher: The teacher's probabilities, [pool, classes].
        client_logits: The logits of the client's model, [pool, classes].

    Returns:
        Targets [pool, classes]. A row's sum, which is at most 1, is its weight in the
        cross-entropy.
    """
    # Dividing by the mean over the pool takes the cluster's mix of classes out of the labels.
    teacher = teacher + TEACHER_FLOOR
    evidence = teacher / teacher.mean(0)
    evidence = evidence / evidence.amax(1, keepdim=True)

    # The client's view is the geometric mean of its prediction for the row and its mean prediction.
    prediction = client_logits.softmax(1)
    client_view = (prediction * prediction.mean(0)).sqrt()
    targets = F.normalize(evidence * client_view, p=1, dim=1)

    # A row counts for little if the teacher puts it in a class that the client does not have.
    agreement = (targets * evidence).sum(1, keepdim=True)
    return targets * agreement.square()


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    members: dict[int, int]
    """The cluster of each client, by id."""
    teachers: list[Weights]
    """The teacher of each cluster."""
    latest: dict[int, Tensor]
    """Each client's latest Q_i, as it was sent. An absent client's stays in its cluster's mean."""

    def clusters_of(self, clients: list[int]) -> list[int]:
        """Return, in order, the clusters that have a member among these clients."""
        return sorted({self.members[client] for client in clients})


@dataclass(frozen=True)
class Cosmos(_pool.PoolMethod):
    """Clients of any architecture are clustered by predictions, and each cluster gets a teacher."""

    paper = (
        "Rachmut, Ge, Yeoh, Zhang and Vorobeychik, 2026: COSMOS: Model-Agnostic Personalized"
        " Federated Learning with Clustered Server Models and Pseudo-Label-Only Communication,"
        " https://arxiv.org/abs/2605.11165"
    )
    trains_on_server = True
    stages = ("ptc", "ifft")
    after_start = ("ft_epochs",)
    after_training = ("ft_epochs",)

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
        "A client moves its teacher's labels towards its own classes, and distils them among its"
        " own rows.",
    )

    def __post_init__(self) -> None:
        if self.clusters and self.radius != "auto":
            raise ValueError("give radius or clusters, not both")

    @property
    def encoding(self) -> _pool.Encoding:
        """The form in which predictions are sent."""
        return "hard" if self.labels == "hard" else self.soft_dtype

    @property
    def cosine(self) -> bool:
        """Whether clients are compared by the cosine distance."""
        if self.distance:
            return self.distance == "cosine"
        return self.radius == "auto" and not self.clusters

    # The server

    def start(self, fed: Federation) -> State:
        """Run PTC: pre-train the clients, cluster them, and teach them once."""
        predictions = fed.call(self.introduce, fed.clients)
        labels = self.cluster(fed, list(predictions.values()))
        state = State(
            members=dict(zip(predictions, labels)),
            teachers=[fed.initial_weights(self.teacher_model)] * (max(labels) + 1),
            latest=dict(predictions),
        )
        state = self.teach(fed, state, fed.clients)
        if self.last == "private":
            state = self.train_privately(fed, state, fed.clients)
        return state

    def round(self, fed: Federation, state: State) -> State:
        """Run one round of IFFT, the iterative federated fine-tuning."""
        if self.last == "private":
            state = self.teach(fed, state, fed.sample())
            return self.train_privately(fed, state, fed.sample())
        state = self.train_privately(fed, state, fed.sample())
        return self.teach(fed, state, fed.sample())

    def cluster(self, fed: Federation, predictions: list[Tensor]) -> list[int]:
        """Return the cluster of each of these Q_i, by greedy neighbourhoods of radius B0."""
        matrix = distances(predictions, predictions, fed.classes, self.cosine).numpy()
        radius = self.choose_radius(matrix)
        labels = greedy_clusters(matrix, radius)
        logged = matrix[:LOGGED_CLIENTS, :LOGGED_CLIENTS].astype(float).round(4)
        fed.log(distances=logged, radius=radius, clusters=max(labels) + 1, membership=labels)
        return labels

    def choose_radius(self, matrix: np.ndarray) -> float:
        """Return B0 for these distances, [clients, clients]."""
        if self.clusters:
            return radius_for(matrix, self.clusters)
        if self.radius == "auto":
            return auto_radius(matrix)
        return self.radius

    def train_privately(self, fed: Federation, state: State, cohort: list[int]) -> State:
        """Have the cohort train on its private rows, and keep its new Q_i."""
        predictions = fed.call(self.update, cohort)
        return replace(state, latest=state.latest | predictions)

    def teach(self, fed: Federation, state: State, cohort: list[int]) -> State:
        """Train the teachers of the cohort's clusters, and have the cohort distil them."""
        clusters = state.clusters_of(cohort)
        results = fed.run(self.train_teacher(fed.trainer(k), state, k) for k in clusters)
        teachers = list(state.teachers)
        for k, result in zip(clusters, results):
            teachers[k] = result.weights
        state = replace(state, teachers=teachers)
        self.log_teachers(fed, state, results)
        self.send_labels(fed, state, cohort)
        return state

    async def train_teacher(self, server: Trainer, state: State, cluster: int) -> Trained:
        """Train a cluster's teacher on the pool, labelled with the mean Q̄ of its members' Q_i."""
        predictions = [q for client, q in state.latest.items() if state.members[client] == cluster]
        rows = server.public.labelled(_pool.mean_of(predictions, server.classes))
        return await server.train(
            state.teachers[cluster], rows=rows, epochs=self.teacher_epochs, loss=self.loss
        )

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return each row's CE(Q̄, h(x)), and λ times its consistency term."""
        log_probabilities = ops.forward(batch.x).log_softmax(1)
        cross_entropy = -(batch.y * log_probabilities).sum(1)
        if not self.consistency:
            return cross_entropy, torch.zeros_like(cross_entropy)
        if self.consistency_loss == "mse":
            inconsistency = _mse_under_noise(log_probabilities, batch.x, ops)
        else:
            inconsistency = _kl_under_augmentation(log_probabilities, batch.x, ops)
        return cross_entropy, self.consistency * inconsistency

    def log_teachers(self, fed: Federation, state: State, results: list[Trained]) -> None:
        """Log the teachers' losses, and how they and the clients score before the distilling."""
        terms = [result.terms for result in results if result.terms]
        if terms:
            mean_terms = torch.tensor(terms).mean(0)
            fed.log(dict(zip(("teacher_loss", "teacher_consistency"), mean_terms)))
        if fed.evaluating:
            teachers = Each({client: state.teachers[k] for client, k in state.members.items()})
            fed.log(
                teacher_accuracy=fed.measure(self.as_given, teachers),
                undistilled_accuracy=fed.measure(Local().personal),
            )

    def send_labels(self, fed: Federation, state: State, cohort: list[int]) -> None:
        """Send each client of the cohort its teacher's labels for the pool, which it distils."""
        clusters = state.clusters_of(cohort)
        logits = fed.run(fed.trainer(k).predict(state.teachers[k], fed.public) for k in clusters)
        labels = {k: _pool.encode(x.softmax(1), self.encoding) for k, x in zip(clusters, logits)}
        messages = Each({client: labels[state.members[client]] for client in cohort})
        fed.call(self.distil, cohort, messages)

    def admit(self, fed: Federation, state: State) -> State:
        """Put each newcomer in the cluster of the member with the nearest Q_i, and teach it."""
        newcomers = fed.call(self.update, fed.clients)
        matrix = distances(
            list(newcomers.values()), list(state.latest.values()), fed.classes, self.cosine
        )
        clusters = [state.members[member] for member in state.latest]
        placed = {client: clusters[nearest] for client, nearest in zip(newcomers, matrix.argmin(1))}
        state = replace(state, members=placed | state.members)
        self.send_labels(fed, state, fed.clients)
        if self.last == "private":
            fed.call(Local().update, fed.clients)
        return state

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, Each(state.members))

    # The clients

    async def introduce(self, client: Client) -> Tensor:
        """Return the client's Q_i, after pre-training it if it is new."""
        return await self.predictions(client, self.encoding)

    async def update(self, client: Client) -> Tensor:
        """Train on the client's private rows, and return its new Q_i."""
        await self.pretrain(client)
        await Local().update(client)
        return await self.introduce(client)

    async def distil(self, client: Client, message: Tensor) -> None:
        """Train the client's model on its teacher's labels for the pool."""
        loss = self.loss if self.consistency_loss == "mse" else None
        if not self.tilt:
            await _pool.distil(client, message, self.distill_epochs, loss)
            return
        logits = await client.predict(private_model(client), client.public)
        targets = tilted(_pool.decode(message, client.classes), logits)
        rows = client.public.labelled(targets)
        if not isinstance(client.rows, SealedRows):  # DP-SGD cannot mix a client's rows with others
            one_hot = F.one_hot(client.rows.labels, client.classes).float()
            rows = client.rows.labelled(one_hot) + rows
        result = await client.train(
            private_model(client), rows=rows, epochs=self.distill_epochs, stream="distil", loss=loss
        )
        client.state[PRIVATE_MODEL] = result.weights

    async def personal(self, client: Client, cluster: int) -> Predictor:
        """Predict with the client's model, or with a copy that is fine-tuned for `ft_epochs`."""
        tuned = await client.train(private_model(client), epochs=self.ft_epochs, stream="tune")
        return Predictor(tuned.weights, cluster=cluster)

    async def as_given(self, client: Client, weights: Weights) -> Predictor:
        """Predict with the client's teacher, so that its accuracy can be logged."""
        return Predictor(weights)


def _kl_under_augmentation(log_probabilities: Tensor, x: Tensor, ops: Ops) -> Tensor:
    """Return KL(stopgrad h(x) ‖ h(aug x)) for each row, from log h(x)."""
    augmented = ops.forward(ops.augment(x)).log_softmax(1)
    clean = log_probabilities.detach()
    return (clean.exp() * (clean - augmented)).sum(1)


def _mse_under_noise(log_probabilities: Tensor, x: Tensor, ops: Ops) -> Tensor:
    """Return MSE(h(x), stopgrad h(x + noise)) for each row, from log h(x). Tokens are augmented."""
    with torch.no_grad():
        noisy = x + NOISE * torch.randn_like(x) if x.is_floating_point() else ops.augment(x)
        perturbed = ops.forward(noisy).softmax(1)
    return (log_probabilities.exp() - perturbed).square().mean(1)
