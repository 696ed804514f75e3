"""`pick`: for each client, a blend of finished runs' predictors, weighted on validation rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkin.core.options import option
from fedkin.tasks import TASKS
from fedkin.tasks.classification import chance_of
from fedkin.tasks.scores import pooled
from fedkin.tasks.task import Task

MOST_ITERATIONS, CONVERGED, FOLDS, VOTES = 1000, 1e-7, 5, 5


class Trial(NamedTuple):
    """One client's validation rows."""

    linked: np.ndarray
    """[rows, ..., methods]"""
    labels: np.ndarray

    def only(self, rows: np.ndarray) -> "Trial":
        return Trial(self.linked[rows], self.labels[rows])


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


def _chances(trial: Trial) -> np.ndarray:
    return np.stack(
        [chance_of(p, trial.labels).ravel() for p in np.moveaxis(trial.linked, -1, 0)], 1
    )


def greedy(task: Task, trials: Sequence[Trial]) -> np.ndarray | None:
    """Caruana's ensemble selection: each vote goes to the method that does most for the metric, and then the loss."""

    def merit(votes: np.ndarray) -> tuple[float, float] | None:
        blends = (
            (task.predictions(linked @ (votes / votes.sum()), labels), labels)
            for linked, labels in trials
        )
        tallies = [task.mark(*blend, (task.metric, "loss")) for blend in blends]
        score = pooled(task, tallies, task.metric)
        return None if score is None else (task.sign * score, -(pooled(task, tallies, "loss") or 0))

    count = trials[0].linked.shape[-1]
    history = [((-np.inf, 0.0), np.zeros(count))]
    for _ in range(VOTES):
        tried = [
            (found, votes) for votes in history[-1][1] + np.eye(count) if (found := merit(votes))
        ]
        if not tried:
            return None
        history.append(max(tried, key=lambda pair: pair[0]))
    votes = max(history, key=lambda pair: pair[0])[1]
    return votes / votes.sum()


@dataclass(frozen=True)
class Pick:
    """In a sweep, a blend of the other methods' predictors for each client, weighted on its validation rows."""

    tasks = tuple(name for name, task in TASKS.items() if not task.predicts_tokens)

    strength: float = option(
        10.0, "How many rows' worth of trust goes to the federation's own blend.", above=0
    )

    def shares(
        self, task: Task, trials: Mapping[int, Trial], members: list[int]
    ) -> dict[int, np.ndarray]:
        """Newcomers get a blend too, but have no say in the federation's.

        A count of right classes is too coarse to weigh by, so for accuracy and Dice the likelihood stands in.
        """
        count = trials[members[0]].linked.shape[-1]
        if task.has_classes and task.metric in ("accuracy", "dice"):
            chances = {client: _chances(trial) for client, trial in trials.items()}
            common = em(
                np.concatenate([chances[client] for client in members]),
                np.full(count, 1 / count),
                1,
            )
            return {client: em(own, common, self.strength) for client, own in chances.items()}
        found = greedy(task, [trials[client] for client in members])
        prior = np.full(count, 1 / count) if found is None else found

        def shrunk(trial: Trial) -> np.ndarray:
            own, rows = greedy(task, [trial]), len(trial.labels)
            return (
                prior
                if own is None
                else (rows * own + self.strength * prior) / (rows + self.strength)
            )

        return {client: shrunk(trial) for client, trial in trials.items()}

    def unseen_shares(
        self, task: Task, trials: Mapping[int, Trial], members: list[int]
    ) -> dict[int, np.ndarray]:
        """For each row a blend that was weighted without it, [rows, methods], so that the row can judge it fairly."""
        folds = {client: np.arange(len(own.labels)) % FOLDS for client, own in trials.items()}
        fitted = [
            self.shares(
                task,
                {client: own.only(folds[client] != fold) for client, own in trials.items()},
                members,
            )
            for fold in range(FOLDS)
        ]
        return {
            client: np.stack([shares[client] for shares in fitted])[folds[client]]
            for client in trials
        }
