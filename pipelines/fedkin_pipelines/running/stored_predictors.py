"""Applies a finished run's predictors in the driver."""

from collections.abc import Mapping

import numpy as np

from fedkin.api.client import Trainer
from fedkin.api.predictor import Blend, Predictor, scored
from fedkin.core.rows import Inputs, Rows
from fedkin.runtime.predicting import logits_of
from fedkin.runtime.setup import RunSetup
from fedkin_pipelines.results.predictors import Predictors


def outputs(
    setup: RunSetup,
    predictors: Predictors | Mapping[int, Predictor | Blend],
    inputs: Inputs,
    rows: Mapping[int, np.ndarray],
) -> dict[int, np.ndarray]:
    """Return what each client's predictor gives for some rows.

    Args:
        setup: The run that made the predictors.
        predictors: Each client's predictor, by its id.
        inputs: The inputs of all rows.
        rows: The numbers of the rows that each client is to predict. Other clients are left out.

    Returns:
        An array [rows, ...] for each client, in the form that `Task.predictions` takes.
    """

    async def predict(client: int) -> np.ndarray:
        predictor = predictors[client]
        trainer = Trainer(setup, 0, client)
        logits = await logits_of(setup.method, trainer, predictor, Rows(rows[client]))
        return scored(predictor, logits, setup.task)

    jobs = ((client, predict(client)) for client in predictors if client in rows)
    return dict(setup.engine(inputs, "cpu").run(jobs))
