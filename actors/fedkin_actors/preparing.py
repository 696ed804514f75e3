"""Prepares large data with Ray Data, on the driver's node, which has the files and the cache."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fedkin.storage import memory
from fedkin_actors import serialisation, startup

WORKER_BYTES = 2 << 30


class _Worker:
    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        from fedkin_actors.actors import reply

        return {"place": row["place"], "reply": reply(lambda: serialisation.loads(row["task"])())}


def spread(address: str | None, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    """As `map`. Tasks ask for no core, since a head may offer none."""
    print(
        f"Preparing the data in {len(tasks):,} parts. Later commands find it in the cache.",
        file=sys.stderr,
    )
    with contextlib.redirect_stdout(sys.stderr), startup.connected(startup.address_of(address)):
        import ray.data

        from fedkin_actors.actors import opened

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        rows = [
            {"place": i, "task": serialisation.dumps(partial(function, task))}
            for i, task in enumerate(tasks)
        ]
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        workers = ray.data.ActorPoolStrategy(
            size=max(1, min(len(tasks), os.cpu_count() or 1, memory.available() // WORKER_BYTES))
        )
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        done = dataset.map(_Worker, compute=workers, num_cpus=0, label_selector=here).take_all()
    return [opened(row["reply"]) for row in sorted(done, key=lambda row: row["place"])]
