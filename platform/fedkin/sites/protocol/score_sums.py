"""The masked sums of one scoring, as both the sites and the coordinator name them."""

from collections.abc import Sequence

from fedkin.data.population import Part, Population
from fedkin.data.settings import ENOUGH
from fedkin.sites.protocol.masked_sums import MaskedSum

HELD_OUT: tuple[Part, ...] = ("test", "validation")


class ScoreSums:
    """The sums over one part's rows, among the clients that are `present` at a scoring."""

    def __init__(self, population: Population, present: Sequence[int], part: Part) -> None:
        self.part = part
        self.clients = [
            client for client in present if len(population.index(client, part)) >= ENOUGH
        ]
        """The clients that report. One with few rows in this part says nothing of them."""
        self._roster = [population.names[client] for client in self.clients]

    def of_measure(self, name: str) -> MaskedSum:
        """Return the sum of a measure's statistics, for the clients' own predictors."""
        return MaskedSum(f"{self.part} {name}", self._roster)

    def of_shared_model(self, name: str) -> MaskedSum:
        """Return the sum of a measure's statistics, for the shared model."""
        return MaskedSum(f"shared {name}", self._roster)

    def of_classes(self) -> MaskedSum:
        """Return the sum of each class's hits and rows."""
        return MaskedSum("classes", self._roster)
