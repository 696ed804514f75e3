"""A finished run's predictors, applied in the driver."""

from collections.abc import Mapping

import numpy as np

from fedkin.api.client import Trainer
from fedkin.api.predictor import Blend, Predictor, scored
from fedkin.core.rows import Inputs, Rows
from fedkin.runtime.predicting import logits_of
from fedkin.runtime.setup import RunSetup
from fedkin_pipelines.results.predictors import Predictors


def linked(
    setup: RunSetup,
    stored: Predictors | Mapping[int, Predictor | Blend],
    inputs: Inputs,
    rows: Mapping[int, np.ndarray],
) -> dict[int, np.ndarray]:
    """What each client's predictor gives for its `rows` of `inputs`."""

    async def apply(client: int) -> np.ndarray:
        predictor = stored[client]
        logits = await logits_of(
            setup.method, Trainer(setup, 0, client), predictor, Rows(rows[client])
        )
        return scored(predictor, logits, setup.task)

    return dict(
        setup.engine(inputs, "cpu").run(
            (client, apply(client)) for client in stored if client in rows
        )
    )
