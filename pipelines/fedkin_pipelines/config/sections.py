"""The sections of a config. The library declares its own."""

import re
from dataclasses import dataclass
from typing import Any

from fedkin.core.options import option
from fedkin.core.settings import Training
from fedkin.data.settings import Data, Partition, Split
from fedkin_actors.settings import Cluster


@dataclass(frozen=True)
class Tracking:
    uri: str | None = option(None, "null takes MLFLOW_TRACKING_URI, else mlflow.db in the working folder.")
    enabled: bool = option(True, "false leaves MLflow out; the results folder is the same.")


@dataclass(frozen=True)
class Config:
    name: str = option("demo", "The MLflow experiment. The default --out is results/<name>.")
    seed: int = option(0, "Fixes the partition, the initial weights, the sampled clients and the batches.", least=0)
    data: Data = option(Data(), "")
    partition: Partition = option(Partition(), "")
    split: Split = option(Split(), "")
    model: Any = option("mlp", 'A name, {name: ..., options}, "file.py:factory", or a list dealt round-robin.')
    method: Any = option("fedavg", 'A name, {name: ditto, lam: 0.1}, or "file.py:Class".')
    train: Training = option(Training(), "")
    metric: str | None = option(
        None, "What the report, `tune` and `pick` go by, such as `auroc` or `mae`; null is the task's own."
    )
    cluster: Cluster = option(Cluster(), "")
    tracking: Tracking = option(Tracking(), "")
    sweep: Any = option(None, "Dotted key → list of values, crossed. `runs` lists sets of keys that go together.")
    tune: Any = option(None, "Dotted key → list of values, chosen for each method on validation rows.")
    retune: bool = option(
        False, "Every seed chooses on its own validation rows, where otherwise the first does for all."
    )


def without_password(uri: str) -> str:
    return re.sub(r"(?<=://)([^/@:]*):[^/]*@", r"\1@", uri)
