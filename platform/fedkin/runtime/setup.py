"""Everything that fixes one run, as the server and every host receive it."""

from dataclasses import dataclass

from fedkin.api.fitting import Learner
from fedkin.api.method import Method, Sizes
from fedkin.api.predictor import Blend, Predictor
from fedkin.api.scenario import Scenario
from fedkin.rounds.coordinator import CHECKPOINTED
from fedkin.storage import records
from fedkin.storage.packs import Unpacker


@dataclass(frozen=True, eq=False)
class RunSetup(Scenario):
    method: Method
    newcomer_rounds: int = 5
    state_bytes: int = 1 << 30
    """The private state that a host keeps in memory."""
    sizes: Sizes | None = None
    """What the method's own modules were built for."""
    variants: tuple[Method, ...] = ()
    """Methods that differ from this one only `after_training`. Each is evaluated too, and has a record of its own."""
    users_packages: frozenset[str] = frozenset()
    """The packages and files that the method and the models come from, unless they are built in."""

    def unpacker(self) -> Unpacker:
        layouts = {name: model.layout for name, model in self.models.items()}
        return Unpacker(
            layouts, [*records.near(self.method), Predictor, Blend, Learner, *CHECKPOINTED]
        )
