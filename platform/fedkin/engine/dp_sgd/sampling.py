"""The batches of DP-SGD, which are the same on every path."""

import numpy as np

from fedkin.core.seeding import rng, seed_of
from fedkin.engine.requests import Train


def pass_seed(request: Train, number: int) -> int:
    """Return the seed for the dropout of a client's pass with this number, on a GPU."""
    return seed_of(*request.stream, "model", number)


class PoissonSampler:
    """Draws the people of each step, each with the chance batch/rows that the account assumes."""

    def __init__(self, request: Train, batch_size: int) -> None:
        count = len(request.rows)
        self._chance = min(batch_size, count) / count
        self._rng = rng(*request.stream, "rows")
        self._person_of_row = np.arange(count)
        if request.people is not None:
            people, person_of_row = np.unique(request.people, return_inverse=True)
            if len(people) < count:
                self._person_of_row = person_of_row
        self._people = int(self._person_of_row.max()) + 1
        self.is_grouped = self._people < count
        """Whether any person has several rows."""
        self.expected_people = min(batch_size, count) * self._people / count
        """The mean number of people in a step."""

    def draw(self) -> np.ndarray:
        """Return the positions of the next step's rows."""
        is_drawn = self._rng.random(self._people) < self._chance
        return np.flatnonzero(is_drawn[self._person_of_row])

    def by_person(self, positions: np.ndarray) -> list[np.ndarray]:
        """Split some positions into those of each person."""
        people = self._person_of_row[positions]
        return [positions[people == person] for person in np.unique(people)]
