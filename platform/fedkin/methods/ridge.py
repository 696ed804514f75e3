"""Ridge regression on each client by itself, the classical baseline for a table."""

import hashlib
from dataclasses import dataclass

from torch import Tensor

from fedkin import Client, Federation, Predictor, Scores, option
from fedkin.methods import _penalised
from fedkin.methods.local import PRIVATE_MODEL, private_model


@dataclass(frozen=True)
class Ridge:
    """Each client fits a penalised linear, logistic or Cox regression to its own rows."""

    paper = (
        "Hoerl and Kennard, 1970: Ridge Regression: Biased Estimation for Nonorthogonal Problems"
    )
    family = "reference"
    role = "alone"
    fixed_model = "linear"
    tasks = ("classification", "regression", "multilabel", "survival")

    penalty: float | None = option(
        None,
        "λ of Σ loss + (λ/2)‖w‖²; null lets each client choose by five-fold cross-validation.",
        above=0,
    )

    def start(self, fed: Federation) -> None:
        return None

    def round(self, fed: Federation, state: None) -> None:
        fed.call(self.update, fed.sample())

    async def update(self, client: Client) -> None:
        """Fit once, and again only if drift has changed the client's rows."""
        x = await client.features(client.initial)  # the features of a linear model are its inputs
        targets = client.rows.labels
        rows_digest = hashlib.sha256(x.numpy().tobytes() + targets.numpy().tobytes()).hexdigest()
        if client.state.get("fitted_to") == rows_digest:
            return
        folds = client.rng("folds", fixed=True)
        fitted = _penalised.fit(client.task, x, targets, self.penalty, folds)

        def fitted_tensor(initial: Tensor) -> Tensor:
            return (fitted.weight if initial.dim() == 2 else fitted.bias).to(initial)

        client.state[PRIVATE_MODEL] = client.initial.map(fitted_tensor)
        client.state["fitted_to"] = rows_digest
        client.log(penalty=fitted.penalty)

    def evaluate(self, fed: Federation, state: None) -> Scores:
        return fed.score(self.personal)

    async def personal(self, client: Client) -> Predictor:
        return Predictor(private_model(client))
