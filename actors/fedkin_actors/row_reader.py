"""Reads a file's rows on the driver's node, for actors on nodes that do not have the file."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedkin.core.row_file import RowFile
from fedkin.data.population import Population
from fedkin_actors import serialisation
from fedkin_actors.actors import opened, reply


@ray.remote(
    num_cpus=0, max_concurrency=8, max_restarts=-1, max_task_retries=-1
)  # a read can be repeated
class RowReader:
    def read(self, file: bytes, rows: np.ndarray) -> bytes:
        return reply(lambda: serialisation.loads(file).raw(rows))


def start() -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return RowReader.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]


def _ask(reader: Any, file: RowFile, rows: np.ndarray) -> np.ndarray:
    return opened(ray.get(reader.read.remote(serialisation.dumps(file), rows)))


def served_by(reader: Any, population: Population) -> Population:
    file = population.inputs.stored
    assert isinstance(file, RowFile)
    stored = replace(file, elsewhere=partial(_ask, reader))
    return replace(population, inputs=replace(population.inputs, stored=stored))
