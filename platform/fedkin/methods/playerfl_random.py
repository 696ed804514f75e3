"""The authors' control for PLayer-FL, which shows whether the measured cut matters."""

from dataclasses import dataclass

from fedkin import Federation
from fedkin.methods.playerfl import PLayerFL


@dataclass(frozen=True)
class PLayerFLRandom(PLayerFL):
    """PLayer-FL's control: a random cut other than the measured one."""

    def choose(self, fed: Federation, measured: int, layers: int) -> int:
        """Draw one of the other cuts, if the model has any."""
        fed.log(measured_split=measured)
        others = [cut for cut in range(1, layers) if cut != measured]
        return int(fed.rng("split").choice(others or [measured]))
