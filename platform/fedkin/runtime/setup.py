"""Everything that fixes one run, as the server and every host receive it."""

from dataclasses import dataclass, field

from fedkin.api.fitting import Learner
from fedkin.api.method import Method, Sizes
from fedkin.api.predictor import Blend, Predictor
from fedkin.api.scenario import Scenario
from fedkin.core.layout import Layout
from fedkin.rounds.coordinator import CHECKPOINTED
from fedkin.storage import records
from fedkin.storage.packs import Unpacker


@dataclass(frozen=True, eq=False)
class RunSetup(Scenario):
    """A scenario with the method that runs in it.

    Attributes:
        method: The method.
        newcomer_rounds: The number of rounds in which newcomers personalise.
        state_bytes: The bytes of private state that a host keeps in memory.
        sizes: What the method's own modules were built for, if it has any.
        variants: Methods that differ from this one only in fields that are `after_training`. Each
            is evaluated too, and has a history of its own.
        users_packages: The packages and files that the method and the models come from, unless
            they are built in.
        variables: The environment variables that their code may read, as the driver has them.
    """

    method: Method
    newcomer_rounds: int = 5
    state_bytes: int = 1 << 30
    sizes: Sizes | None = None
    variants: tuple[Method, ...] = ()
    users_packages: frozenset[str] = frozenset()
    variables: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def layouts(self) -> dict[str, Layout]:
        """The layout of each model, by name."""
        return {name: model.layout for name, model in self.models.items()}

    def unpacker(self) -> Unpacker:
        """Return a reader of packs that knows this run's models, and the classes that it stores."""
        classes = [*records.reachable_from(self.method), Predictor, Blend, Learner, *CHECKPOINTED]
        return Unpacker(self.layouts, classes)
