"""`pick`: for each client, a blend of finished runs' predictors, weighted on validation rows."""

from dataclasses import dataclass

import numpy as np

from fedkin.core.options import option

MOST_ITERATIONS, CONVERGED, FOLDS = 1000, 1e-7, 5


def em(chances: np.ndarray, prior: np.ndarray, strength: float) -> np.ndarray:
    """Mixture weights from `chances` [rows, methods], the probability that each gives to a row's true label."""
    weights = prior
    for _ in range(MOST_ITERATIONS if len(chances) else 0):
        shares = weights * chances
        responsibility = (shares / shares.sum(1, keepdims=True)).sum(0)
        before, weights = weights, (responsibility + strength * prior) / (len(chances) + strength)
        if np.abs(weights - before).max() < CONVERGED:
            break
    return weights


@dataclass(frozen=True)
class Pick:
    """In a sweep, a blend of the other methods' predictors for each client, weighted on its validation rows."""

    strength: float = option(10.0, "How many rows' worth of trust goes to the federation's own blend.", above=0)

    def shares(self, chances: dict[int, np.ndarray], members: list[int]) -> dict[int, np.ndarray]:
        """`chances` are [rows, ..., methods]. Newcomers get a blend too, but have no say in the federation's."""
        chances = {client: own.reshape(-1, own.shape[-1]) for client, own in chances.items()}
        everyone = np.concatenate([chances[client] for client in members])
        common = em(everyone, np.full(everyone.shape[1], 1 / everyone.shape[1]), 1)
        return {client: em(own, common, self.strength) for client, own in chances.items()}

    def unseen_shares(self, chances: dict[int, np.ndarray], members: list[int]) -> dict[int, np.ndarray]:
        """For each row a blend that was weighted without it, [rows, methods], so that the row can judge it fairly."""
        folds = {client: np.arange(len(own)) % FOLDS for client, own in chances.items()}
        fitted = [
            self.shares({client: own[folds[client] != fold] for client, own in chances.items()}, members)
            for fold in range(FOLDS)
        ]
        return {client: np.stack([shares[client] for shares in fitted])[folds[client]] for client in chances}
