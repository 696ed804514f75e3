"""FedDF, whose server trains the uploads' mean to predict as their ensemble does on the pool."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Federation, Learner, Weights, mix, option
from fedkin.methods.fedavg import FedAvg, trained

BATCH = 128
HELD_OUT = 0.1
"""This share of the pool, but no more than `MOST_HELD_OUT` rows, decides when to stop."""
MOST_HELD_OUT = 512


@dataclass(frozen=True)
class FedDF(FedAvg):
    """FedAvg whose server distils the ensemble of the uploads into their mean, on the pool."""

    paper = "Lin et al., 2020: Ensemble Distillation for Robust Model Fusion in Federated Learning"
    min_pool = 3
    trains_on_server = True
    tasks = ("classification",)

    steps: int = option(
        10, "The most steps of distillation in a round.", least=0, tune=(10, 100, 10_000)
    )
    server_lr: float = option(
        1e-4,
        "Adam's rate, which falls along a cosine over those steps.",
        above=0,
        tune=(1e-5, 1e-4, 1e-3),
    )

    def round(self, fed: Federation, shared: Weights) -> Weights:
        uploads = fed.call(trained, fed.sample(), shared)
        logits = fed.run(fed.trainer(i).predict(model, fed.public) for i, model in uploads.items())
        student = Learner(mix(list(uploads.values()), uploads.sizes.values()))
        ensemble = torch.stack(logits).mean(0).double().softmax(1)
        losses = partial(self.losses, fed, ensemble)
        adam = partial(torch.optim.Adam, lr=self.server_lr)
        return fed.fit(student, losses, adam, schedule=self.cosine_decay).weights

    def cosine_decay(self, step: int) -> float:
        """Return the factor on the server's rate, which falls from 1 to 0 over `steps`."""
        return (1 + math.cos(math.pi * step / max(self.steps, 1))) / 2

    def losses(self, fed: Federation, targets: Tensor, student: nn.Module) -> Iterator[Tensor]:
        """Yield KL(ensemble ‖ student) for batches of the pool, whose `targets` are the ensemble's.

        It stops after a pass that does not bring the held-out rows 1% nearer to the ensemble.
        """

        def loss(rows: np.ndarray) -> Tensor:
            # The divergence can be so small that float32's rounding would decide when to stop.
            predicted = student(fed.pool(rows)).double().log_softmax(1)
            return F.kl_div(predicted, targets[rows], reduction="batchmean")

        random = fed.rng("held")
        count = min(MOST_HELD_OUT, math.ceil(HELD_OUT * len(targets)))
        held_out, training = np.split(random.permutation(len(targets)), [count])
        modes = {part: part.training for part in student.modules()}
        best = math.inf
        steps_left = self.steps
        while steps_left > 0:
            student.eval()
            held_out_loss = loss(held_out).item()
            if not held_out_loss < 0.99 * best:
                return
            best = held_out_loss
            for part, mode in modes.items():  # frozen layers stay in eval mode
                part.training = mode
            batches = np.array_split(random.permutation(training), math.ceil(len(training) / BATCH))
            for rows in batches[:steps_left]:
                yield loss(rows)
            steps_left -= len(batches)

    def admit(self, fed: Federation, shared: Weights) -> Weights:
        """Leave the model as it is for newcomers."""
        return shared
