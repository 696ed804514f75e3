"""From a predictor to logits, within a run."""

import numpy as np
from torch import Tensor

from fedkin.api.client import Trainer
from fedkin.api.predictor import Blend, Predictor, scored
from fedkin.core.errors import NOT_FINITE, RunError
from fedkin.core.rows import Rows
from fedkin.engine.context import Context
from fedkin.engine.requests import Read


async def logits_of(
    method: object, trainer: Trainer, predictor: Predictor | Blend, rows: Rows
) -> list[Tensor]:
    """For each of its `models`."""
    found = []
    for member in predictor.members:
        if member.context is None or not len(rows):
            found += [await trainer.predict(model, rows) for model in member.models]
        elif (readout := getattr(method, "readout", None)) is None or member.expert is not None:
            raise TypeError(
                "A Predictor with a context needs a method with `readout`, and can have no expert."
            )
        else:
            z = await trainer.features(member.weights, rows)
            found.append(await Read(member.weights, z, readout, Context(member.context)))
    if not all(np.isfinite(logits.numpy()).all() for logits in found):
        raise RunError(f"the predictions are {NOT_FINITE}")
    return found


async def in_pieces(
    method: object, trainer: Trainer, predictor: Predictor | Blend, rows: Rows, labels: np.ndarray
) -> np.ndarray:
    """The task's predictions, where the logits of all rows would be too many to hold."""
    found = []
    for piece in trainer.pieces(len(rows)):
        linked = scored(
            predictor, await logits_of(method, trainer, predictor, rows[piece]), trainer.task
        )
        found.append(trainer.task.predictions(linked, labels[piece]))
    return np.concatenate(found)
