from dataclasses import dataclass

from fedkin import Federation
from fedkin.methods.playerfl import PLayerFL


@dataclass(frozen=True)
class PLayerFLRandom(PLayerFL):
    """PLayer-FL's control: a random cut other than the measured one."""

    def choose(self, fed: Federation, measured: int, layers: int) -> int:
        fed.log(measured_split=measured)
        return int(
            fed.rng("split").choice(
                [cut for cut in range(1, layers) if cut != measured] or [measured]
            )
        )
