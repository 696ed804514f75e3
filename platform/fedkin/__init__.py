"""The fedkin library: what a method is written against, and the loader of exported predictors."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkin.api.client import Client, Trainer
    from fedkin.api.federation import Federation, Replies
    from fedkin.api.fitting import Learner
    from fedkin.api.method import Sizes
    from fedkin.api.predictor import Blend, Predictor
    from fedkin.core.errors import InputError, RunError
    from fedkin.core.options import option
    from fedkin.core.rows import Rows
    from fedkin.core.weights import LayerChoice, Weights, mix
    from fedkin.engine.requests import Batch, Ops, Trained
    from fedkin.exports.export import Export, load_export
    from fedkin.rounds.messages import Each
    from fedkin.tasks.scores import Scores
    from fedkin.tasks.task import Task

__all__ = [
    "Batch",
    "Blend",
    "Client",
    "Each",
    "Export",
    "Federation",
    "InputError",
    "LayerChoice",
    "Learner",
    "Ops",
    "Predictor",
    "Replies",
    "Rows",
    "RunError",
    "Scores",
    "Sizes",
    "Task",
    "Trained",
    "Trainer",
    "Weights",
    "load_export",
    "mix",
    "option",
]
_HOMES = {
    "api.client": "Client Trainer",
    "api.federation": "Federation Replies",
    "api.fitting": "Learner",
    "api.method": "Sizes",
    "api.predictor": "Blend Predictor",
    "rounds.messages": "Each",
    "core.errors": "InputError RunError",
    "core.options": "option",
    "core.rows": "Rows",
    "core.weights": "LayerChoice Weights mix",
    "engine.requests": "Batch Ops Trained",
    "exports.export": "Export load_export",
    "tasks.scores": "Scores",
    "tasks.task": "Task",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that what needs no torch starts without it."""
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
