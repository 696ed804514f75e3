"""The fedkin library: what a method is written against, and the loader of exported predictors."""

from fedkin.api.client import Client, Trainer
from fedkin.api.federation import Federation, Replies
from fedkin.api.fitting import Learner
from fedkin.api.method import Sizes
from fedkin.api.predictor import Blend, Predictor
from fedkin.channel.messages import Each
from fedkin.core.errors import InputError, RunError
from fedkin.core.options import option
from fedkin.core.rows import Rows
from fedkin.core.weights import LayerChoice, Weights, mix
from fedkin.engine.requests import Batch, Ops, Trained
from fedkin.exports.export import Export, load_export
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
