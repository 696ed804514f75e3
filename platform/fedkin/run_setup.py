"""Everything that fixes one run, as the server and every host receive it."""

from dataclasses import dataclass

import torch

from fedkin.architecture import Architecture
from fedkin.engine.runner import Engine
from fedkin.engine.workspace import Workspace
from fedkin.method import Method
from fedkin.packs import Unpacker
from fedkin.population import EVERYONE, Population
from fedkin.rows import Inputs
from fedkin.settings import Training
from fedkin.task import Task


@dataclass(frozen=True, eq=False)
class Setup:
    method: Method
    population: Population
    task: Task
    models: dict[str, Architecture]
    dealt: tuple[str, ...]
    """The models that are dealt round-robin to the clients."""
    train: Training
    seed: int
    newcomer_rounds: int = 5
    state_bytes: int = 1 << 30
    """The private state that a host keeps in memory."""

    def model_of(self, client: int) -> Architecture:
        return self.models[self.dealt[max(client, 0) % len(self.dealt)]]

    def name_of(self, client: int) -> str:
        return "the central trainer" if client == EVERYONE else f"client {self.population.names[client]}"

    def engine(self, inputs: Inputs, device: str) -> Engine:
        return Engine(Workspace(self.models, inputs.to(torch.device(device)), self.task, self.train))

    def unpacker(self) -> Unpacker:
        return Unpacker({name: model.layout for name, model in self.models.items()}, self.method)
