"""What all methods of one comparison meet: the clients, the task, the models and how they train."""

from dataclasses import dataclass, field

import torch

from fedkin.core.conditions import Conditions
from fedkin.core.errors import unknown
from fedkin.core.rows import Inputs
from fedkin.core.settings import Training
from fedkin.core.weights import Weights
from fedkin.data.population import EVERYONE, Population
from fedkin.engine.runner import Engine
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Scenario:
    population: Population
    task: Task
    models: dict[str, Architecture]
    dealt: tuple[str, ...]
    """The models that are dealt round-robin to the clients."""
    train: Training
    seed: int
    conditions: Conditions = field(default_factory=Conditions, kw_only=True)

    def model_of(self, client: int) -> Architecture:
        return self.models[self.dealt[max(client, 0) % len(self.dealt)]]

    def initial(self, model: str | None, draw: int) -> Weights:
        if model and model not in self.models:
            raise unknown("model or module", model, self.models)
        return self.models[
            model or max(self.dealt, key=lambda name: self.models[name].nbytes)
        ].draw(draw)

    def name_of(self, client: int) -> str:
        return (
            "the central trainer"
            if client == EVERYONE
            else f"client {self.population.names[client]}"
        )

    def engine(self, inputs: Inputs, device: str) -> Engine:
        models = {
            name: model.recalling(self.population.recalled.get(name))
            for name, model in self.models.items()
        }
        return Engine(Workspace(models, inputs.to(torch.device(device)), self.task, self.train))
