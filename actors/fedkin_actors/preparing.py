"""Prepares large data with Ray Data, on the driver's node, which has the files and the cache.

Planning imports this module, so Ray is imported only when there is work for it.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fedkin.storage import memory
from fedkin_actors import serialisation, startup, this_machine

WORKER_BYTES = 2 << 30
"""The memory that is allowed for each worker."""


class _TaskRunner:
    """Runs the task in a row of a Ray data set. As a class, it gets a pool of actors."""

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        from fedkin_actors.replies import reply

        return {"index": row["index"], "reply": reply(lambda: serialisation.loads(row["task"])())}


def spread(address: str | None, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    """Apply a function to each task in parallel, and return the results in the tasks' order.

    Args:
        address: The value of `cluster.address`.
        function: What to call on each task.
        tasks: The parts of the data to prepare.
    """
    print(
        f"Preparing the data in {len(tasks):,} parts. Later commands find it in the cache.",
        file=sys.stderr,
    )
    with contextlib.redirect_stdout(sys.stderr), startup.connected(startup.address_of(address)):
        from fedkin_actors.replies import unpack

        rows = [
            {"index": index, "task": serialisation.dumps(partial(function, task))}
            for index, task in enumerate(tasks)
        ]
        finished = _run_on_this_node(rows)
    finished.sort(key=lambda row: row["index"])
    return [unpack(row["reply"]) for row in finished]


def _run_on_this_node(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    workers = min(len(rows), this_machine.granted_cores(), memory.available() // WORKER_BYTES)
    return dataset.map(
        _TaskRunner,
        compute=ray.data.ActorPoolStrategy(size=max(1, workers)),
        num_cpus=0,  # A head may offer no core.
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    ).take_all()
