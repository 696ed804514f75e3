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

BATCH, HELD, MOST_HELD = 128, 0.1, 512


@dataclass(frozen=True)
class FedDF(FedAvg):
    """FedAvg whose server distils the ensemble of the uploads into their mean, on the pool."""

    paper = "Lin et al., 2020: Ensemble Distillation for Robust Model Fusion in Federated Learning"
    min_pool, trains_on_server, tasks = 3, True, ("classification",)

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
        start = Learner(mix(list(uploads.values()), uploads.sizes.values()))
        losses = partial(self.losses, fed, torch.stack(logits).mean(0).double().softmax(1))
        adam = partial(torch.optim.Adam, lr=self.server_lr)
        return fed.fit(
            start,
            losses,
            adam,
            schedule=lambda k: (1 + math.cos(math.pi * k / max(self.steps, 1))) / 2,
        ).weights

    def losses(self, fed: Federation, targets: Tensor, student: nn.Module) -> Iterator[Tensor]:
        """It stops after a pass that does not bring a tenth of the pool 1% nearer to the ensemble."""

        def loss(rows: np.ndarray) -> Tensor:
            # The divergence can be so small that float32's rounding would decide when to stop.
            predicted = student(fed.pool(rows)).double().log_softmax(1)
            return F.kl_div(predicted, targets[rows], reduction="batchmean")

        order, best, left = fed.rng("held"), math.inf, self.steps
        held, rest = np.split(
            order.permutation(len(targets)), [min(MOST_HELD, math.ceil(HELD * len(targets)))]
        )
        modes = {part: part.training for part in student.modules()}
        while left > 0:
            student.eval()
            if not (now := loss(held).item()) < 0.99 * best:
                return
            for part, mode in modes.items():  # frozen layers stay in eval mode
                part.training = mode
            batches = np.array_split(order.permutation(rest), math.ceil(len(rest) / BATCH))[:left]
            best, left = now, left - len(batches)
            yield from map(loss, batches)

    def admit(self, fed: Federation, shared: Weights) -> Weights:
        return shared
