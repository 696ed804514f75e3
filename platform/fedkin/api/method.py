"""What fedkin asks of a method."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from fedkin.api.federation import Federation
from fedkin.core.roles import Role
from fedkin.tasks import TASKS
from fedkin.tasks.scores import Scores


class Method(Protocol):
    """A frozen dataclass whose fields are its hyperparameters. Each of its functions gets a copy of the state.

    It may also have any `Traits` as class attributes, and define:
    `admit(fed, state) -> state`, which takes the place of `round` for newcomers;
    `after_rounds(fed, state) -> state`, which runs once after the last round;
    `modules(sizes) -> {name: nn.Module}`, its own networks, whose weights come from `initial_weights(name)`;
    `readout(z, ops) -> logits`, the rule of a `Predictor` that has a context;
    `refuses(task)`, which says why it cannot serve a task with these options.
    """

    def start(self, fed: Federation) -> Any: ...

    def round(self, fed: Federation, state: Any) -> Any: ...

    def evaluate(self, fed: Federation, state: Any) -> Scores: ...


class Sizes(NamedTuple):
    """What a method's own modules may depend on."""

    features: int
    """The width of what the models' heads read; 0 if they have no such width in common."""
    classes: int
    clients: int
    parameters: int
    """Of the clients' largest model."""


FAMILIES = {
    "reference": "No federation",
    "shared": "One shared model",
    "private": "Private parts",
    "clusters": "Mixtures and clusters",
    "architectures": "Mixed architectures",
    "adapters": "LoRA adapters",
}

SERVER_CODE = ("start", "round", "after_rounds", "admit", "evaluate")


@dataclass(frozen=True)
class Traits:
    paper: str = ""
    family: str = ""
    """One of `FAMILIES`."""
    role: Role = "federated"
    """What it stands for in the verdict: a client by itself, all rows in one place, or joining the federation.

    A method that works alone may send its clients nothing, and every scored client takes part in each of its rounds.
    A subclass inherits that role only if it leaves the server's code as it is, since that could send."""
    reads_features: bool = False
    """Whether every model must be one that can be cut before its head, and all at one width."""
    reads_rounds: bool = False
    """Whether it uses `Federation.rounds`. A longer run then starts afresh, and does not continue a shorter one."""
    slices: bool = False
    """Whether it takes a model apart by its hidden units, which needs plain layers whose outputs are never joined."""
    mixed_models: bool = False
    """Whether clients may have different architectures."""
    fixed_model: str | None = None
    """The built-in model that it always uses, whatever the config's `model` is."""
    adapters: Literal["plain", "residual", "personal"] | None = None
    """That it needs a pretrained model with LoRA; and beside each adapter a full matrix, or a second adapter."""
    min_pool: int | None = None
    """The fewest public rows that it can work with; None if it uses no pool."""
    min_layers: int = 1
    tasks: tuple[str, ...] = tuple(TASKS)
    trains_on_server: bool = False
    """Whether it calls `Federation.run`, for which the server is placed beside the clients and may get a GPU."""
    stages: tuple[str, str] | None = None
    """Names for `start` and for the rounds, which make `start` a cached stage of its own."""
    after_start: tuple[str, ...] = ()
    """The fields on which `start` does not depend."""
    after_training: tuple[str, ...] = ()
    """The fields that `start` and `round` never read. Runs that differ only in those are trained once.

    It is not inherited, since a subclass may read them."""


def is_built_in(method: object) -> bool:
    """Say whether a method is one of fedkin's own, and not a user's subclass of one."""
    return type(method).__module__.startswith("fedkin.")


def traits_of(method: object) -> Traits:
    """Return the traits of a method or of its class."""
    names = [field.name for field in dataclasses.fields(Traits)]
    traits = {name: getattr(method, name) for name in names if hasattr(method, name)}
    kind = method if isinstance(method, type) else type(method)
    traits["after_training"] = vars(kind).get("after_training", ())
    if traits.get("role") == "alone" and not _server_code_is_declared_alone(kind):
        del traits["role"]
    return Traits(**traits)


def _server_code_is_declared_alone(kind: type) -> bool:
    """Return whether no class has replaced any of the server's code since one declared the role."""
    nearest = next(
        (base for base in kind.__mro__ if vars(base).keys() & {"role", *SERVER_CODE}), kind
    )
    return "role" in vars(nearest)
