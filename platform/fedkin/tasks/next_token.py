"""The token that follows each of a row's. A row's prediction is kept as its hits, its tokens and their summed loss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkin.core.lazy import F, torch
from fedkin.tasks.measure import Measure, ratio
from fedkin.tasks.task import Columns, Task

if TYPE_CHECKING:
    from torch import Tensor

NOTHING = -1
"""The target of padding."""
NEXT = "next token"
KEPT = ("hits", "tokens", "summed_loss")
LOGITS_AT_ONCE = 1 << 24
MEASURES = {
    "perplexity": Measure(
        "perplexity",
        "among how many tokens the model in effect still guesses; lower is better, and 1 is perfect",
        lambda p, _: p[:, [2, 1]],
        lambda stat: np.exp(ratio(stat)),
        sign=-1,
    ),
    "accuracy": Measure(
        "accuracy", "the share of tokens that are predicted rightly", lambda p, _: p[:, :2]
    ),
    "loss": Measure("loss", "cross-entropy of a token", lambda p, _: p[:, [2, 1]], sign=-1),
}


@dataclass(frozen=True)
class NextToken(Task):
    """Logits are [rows, vocabulary, positions]. Only an export's `labels` name the tokens."""

    vocabulary: int = 0

    name = "next-token"
    own_metric = "perplexity"
    measures = MEASURES
    predicts_tokens = True
    has_probabilities = True
    strata_by_row = True
    question = "Which of {classes:,} tokens comes next in a text."
    trivial_words = "giving every token the same chance"
    model_hint = " next-token needs `lstm`, or a decoder such as hf:distilbert/distilgpt2."
    plot = "texts"

    @property
    def classes(self) -> int:
        return self.vocabulary

    def output_shape(self, label_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.classes, *label_shape

    def rows_at_once(self, input_shape: tuple[int, ...]) -> int:
        return max(1, LOGITS_AT_ONCE // (self.classes * input_shape[-1]))

    @staticmethod
    def strata(labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), np.int64)

    def described(self) -> dict[str, Any]:
        return {"name": self.name, "vocabulary": self.vocabulary}

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.int64)

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over a row's tokens. In training, a model may leave out the padding at a batch's end."""
        targets = targets[:, : logits.shape[2]]
        flat = logits.transpose(1, 2).flatten(0, 1)
        losses = F.cross_entropy(flat, targets.flatten(), ignore_index=NOTHING, reduction="none")
        return losses.view(targets.shape).sum(1) / (targets != NOTHING).sum(1).clamp_min(1)

    def link(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def confidence(self, logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1, keepdim=True)

    def predictions(self, linked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        real = labels != NOTHING
        chances = np.take_along_axis(linked, labels.clip(0)[:, None], 1)[:, 0].astype(float)
        losses = -np.log(chances.clip(np.finfo(np.float32).tiny))
        hits = torch.from_numpy(linked).argmax(1).numpy() == labels
        return np.stack([hits.sum(1), real.sum(1), (losses * real).sum(1)], 1)

    def exported(self, linked: Tensor, x: Tensor) -> Tensor:
        """For the token after a row's last."""
        return linked[torch.arange(len(x)), :, ((x > 0).sum(1) - 1).clamp_min(0)]

    def trivial(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    def constant(self, trivial: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return predictions[:, 1:2] * [1 / self.classes, 1, math.log(self.classes)]

    def decided(self, values: np.ndarray) -> np.ndarray:
        return np.array([self.labels[token] for token in values.argmax(1)], str)

    def outputs(self, values: np.ndarray, prefix: str) -> Columns:
        return {"prediction": self.decided(values), f"{prefix}of_prediction": values.max(1)}

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        return dict(zip(KEPT, [*predictions[:, :2].T.astype(np.int64), predictions[:, 2]]))

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return np.stack([columns[name] for name in KEPT], 1), np.zeros(len(columns["tokens"]))
