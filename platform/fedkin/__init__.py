"""The fedkin library: what a method is written against, and the loader of exported predictors."""

from fedkin.client import Client, Trainer
from fedkin.engine.requests import Batch, Ops, Trained
from fedkin.errors import InputError, RunError
from fedkin.exports import Export, load_export
from fedkin.federation import Federation, Replies
from fedkin.messages import Each
from fedkin.metrics import Scores
from fedkin.options import option
from fedkin.predictor import Predictor
from fedkin.rows import Rows
from fedkin.weights import LayerChoice, Weights, mix

__all__ = [
    "Batch",
    "Client",
    "Each",
    "Export",
    "Federation",
    "InputError",
    "LayerChoice",
    "Ops",
    "Predictor",
    "Replies",
    "Rows",
    "RunError",
    "Scores",
    "Trained",
    "Trainer",
    "Weights",
    "load_export",
    "mix",
    "option",
]
