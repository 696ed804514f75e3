"""From a predictor to logits, within a run."""

from torch import Tensor

from fedkin.api.client import Trainer
from fedkin.api.predictor import Blend, Predictor
from fedkin.core.rows import Rows
from fedkin.engine.context import Context
from fedkin.engine.requests import Read


async def logits_of(method: object, trainer: Trainer, predictor: Predictor | Blend, rows: Rows) -> list[Tensor]:
    """For each of its `models`."""
    found = []
    for member in predictor.members:
        if member.context is None or not len(rows):
            found += [await trainer.predict(model, rows) for model in member.models]
        elif (readout := getattr(method, "readout", None)) is None or member.expert is not None:
            raise TypeError("A Predictor with a context needs a method with `readout`, and can have no expert.")
        else:
            z = await trainer.features(member.weights, rows)
            found.append(await Read(member.weights, z, readout, Context(member.context)))
    return found
