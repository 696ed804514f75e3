"""A time for each row, and whether the event happened then: labels [rows, 2]. A model gives a log hazard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.lazy import torch
from fedkin.core.settings import Training
from fedkin.tasks.measure import Measure, mean_of, share_of_pairs
from fedkin.tasks.task import Columns, Task

if TYPE_CHECKING:
    from torch import Tensor


def _surprises(risks: Tensor, times: Tensor) -> Tensor:
    """For each row of [clients, batch], log Σ exp r_j over the rows with t_j ≥ t_i, less r_i: Breslow's ties."""
    latest_first, order = (-times).sort(dim=1)
    totals = risks.gather(1, order).logcumsumexp(1)
    return totals.gather(1, torch.searchsorted(latest_first, -times, right=True) - 1) - risks


def _later_and_lower(
    keys: np.ndarray, ranks: np.ndarray, key: np.ndarray, rank: np.ndarray
) -> np.ndarray:
    """For each `key` and `rank`, how many of the others have a higher key and a lower rank. All are numbers from 0."""
    found, span = np.zeros(len(key)), max(keys.max(initial=0), key.max(initial=0)) + 1
    for bit in range(
        int(rank.max(initial=0)).bit_length()
    ):  # the highest bit in which two ranks differ
        others, block = np.sort((ranks >> bit) * span + keys), ((rank >> bit) - 1) * span
        found += (rank >> bit & 1) * (
            others.searchsorted(block + span) - others.searchsorted(block + key, "right")
        )
    return found


def _concordance(risks: np.ndarray, labels: np.ndarray) -> np.ndarray:
    events = labels[:, 1] > 0
    # At one time, a row that is censored outlasts an event.
    keys = 2 * np.unique(labels[:, 0], return_inverse=True)[1] + ~events
    ranks = np.unique(risks[:, 0], return_inverse=True)[1]
    everyone, counts = np.ones(len(events), bool), np.zeros((3, len(events)))
    for own, others, key, rank in (
        (events, everyone, keys, ranks),
        (everyone, events, keys.max() - keys, ranks.max() - ranks),
    ):
        asked = np.concatenate([rank[own], rank[own] + 1, np.full(own.sum(), rank.max() + 1)])
        counts[:, own] += _later_and_lower(
            key[others], rank[others], np.tile(key[own], 3), asked
        ).reshape(3, -1)
    return share_of_pairs(counts[:2].mean(0)[:, None], counts[2][:, None])


def _loss(risks: np.ndarray, labels: np.ndarray) -> np.ndarray:
    surprises = _surprises(
        torch.tensor(risks[None, :, 0]).double(), torch.tensor(labels[None, :, 0])
    )[0].numpy()
    return mean_of(surprises) * labels[:, 1:]


MEASURES = {
    "c_index": Measure(
        "C-index",
        "the chance that, of two rows of one site, the one whose event came first gets the higher risk; 0.5 is a coin"
        " toss and 1 is perfect",
        _concordance,
        merge="rows",
        step=lambda labels: 0.5 / max(labels[:, 1].sum(), 1),
    ),
    "loss": Measure("loss", "Cox's partial likelihood", _loss, merge="rows", sign=-1),
}


@dataclass(frozen=True)
class Survival(Task):
    name = "survival"
    own_metric = "c_index"
    measures = MEASURES
    has_times = True
    has_label_columns = True
    takes_positive = True
    fixed_labels = ("risk",)
    by_row = False
    strata_by_row = True
    question = "How soon the event in {label} happens{by_time}."
    trivial_words = "giving every row the same risk"
    event_words = "the event"
    plot = "times"

    @staticmethod
    def strata(labels: np.ndarray) -> np.ndarray:
        return labels[:, 1].astype(np.int64)

    def _trained_by(self, train: Training, labels: np.ndarray) -> Self:
        if train.batch < 2:
            raise InputError(
                "Survival compares the rows of a batch, so train.batch must be at least 2."
            )
        return super()._trained_by(train, labels)

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the rows is Cox's loss: the mean over the batch's events, or 0 if it has none."""
        return self.stacked_criterion(logits, targets, logits.new_ones(1, len(logits)))

    def stacked_criterion(self, logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        real, (times, events) = shares > 0, targets.T.reshape(2, *shares.shape)
        events = events * real
        surprises = _surprises(
            logits.reshape(shares.shape), times.masked_fill(~real, -torch.inf).contiguous()
        )
        return (
            surprises
            * events
            * real.sum(1, keepdim=True)
            / events.sum(1, keepdim=True).clamp_min(1)
        ).flatten()

    def events(self, labels: np.ndarray) -> int:
        return int(labels[:, 1].sum())

    def example_labels(self, rows: int) -> np.ndarray:
        numbers = np.arange(rows)
        return np.stack([1.0 + numbers, numbers % 3 != 1], 1)

    def trivial(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        return {
            "label": labels[:, 1].astype(np.int8),
            "time": labels[:, 0],
            "prediction": predictions[:, 0],
        }

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return columns["prediction"][:, None], np.stack([columns["time"], columns["label"]], 1)
