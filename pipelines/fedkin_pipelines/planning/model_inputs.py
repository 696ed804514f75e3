"""What a run's models need of its data: a tokenizer's ids, characters, or images as a pretrained model sees them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedkin.api.method import traits_of
from fedkin.core.errors import InputError
from fedkin.data import loading, texts
from fedkin.data.dataset import Dataset
from fedkin.data.prepared import Spread
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.data.tokens import Tokenizer
from fedkin.hub.base import Base
from fedkin.inspection.architecture import Architecture
from fedkin.models import input_needs
from fedkin.models.pretrained import MASKED, Options
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning.components import Component


class ModelInputs(NamedTuple):
    bases: tuple[Base, ...] = ()
    length: int | None = None


def for_models(config: Config, models: Sequence[Component]) -> tuple[Config, ModelInputs]:
    """With what the models settle of `data`."""
    data = config.data
    for model in models:
        needs = input_needs(model.source)
        if needs.default_length and not data.tokens:
            data = replace(data, tokens=needs.default_length)
        if needs.default_task and not data.learns and not data.labels:
            data = replace(data, task=needs.default_task)
    bases = tuple(dict.fromkeys(model.base for model in models if model.base))
    lengths = {model.options.get("length", Options.length) for model in models if model.base}
    if len(lengths) > 1:
        raise InputError("The models of one run read the same rows, so they need one model.length.")
    return replace(config, data=data), ModelInputs(bases, data.tokens or min(lengths, default=None))


def fed(dataset: Dataset, feed: ModelInputs, config: Config, spread: Spread) -> Dataset:
    readers = [Tokenizer(base.name, base.revision) for base in feed.bases]
    if dataset.task.predicts_tokens:
        if readers[1:] and len({tuple(reader.names()) for reader in readers}) > 1:
            raise InputError("Under next-token, the models of one run need one tokenizer.")
        return texts.windows(dataset, readers[0] if readers else None, feed.length)
    if not feed.bases:
        return dataset
    if (
        isinstance(x := dataset.inputs, np.ndarray)
        and x.ndim == 3
        and (dataset.whole_numbers or dataset.kind == "tokens")
    ):
        if feed.bases[1:] or x.shape[1] != 2 or not np.isin(x[:, 1], (0, 1)).all() or x.min() < 0:
            raise InputError(
                "Ids for a pretrained model must be [rows, 2, length], with their mask, and for one base."
            )
        return replace(
            dataset,
            inputs=x.astype(np.int32),
            kind="tokens",
            whole_numbers=False,
            known_digest=dataset.digest,
        )
    if dataset.kind != "image":
        return texts.tokenised(dataset, readers, feed.length or Options.length)
    if dataset.task.has_masks or dataset.inputs.shape[1] not in (1, 3):  # type: ignore[union-attr]
        raise InputError(
            "A pretrained model of images takes grey or colour images, and gives no masks."
        )
    if dataset.from_files and config.data.size is None:
        seen = loading.load(config.data, config.split, spread, feed.bases[0])
        how = Preprocessing(
            "image", list(seen.inputs.shape[1:]), True, readers=[vars(feed.bases[0])]
        )  # type: ignore[union-attr]
        return replace(dataset, inputs=seen.inputs, read_by=how, known_digest=dataset.digest)
    x = (
        dataset.inputs
        if isinstance(dataset.inputs, np.ndarray)
        else dataset.inputs.read(np.arange(1))
    )  # type: ignore[union-attr]
    if x.dtype != np.uint8 and (abs(x).max() > 1.001 or x.min() >= 0):
        raise InputError(
            f"A pretrained model takes bytes, or floats from -1 to 1. These images span {x.min():g} to {x.max():g}."
        )
    return dataset


def settled(model: Component, feed: ModelInputs, dataset: Dataset, method: Component) -> Component:
    """With what its factory must know of the run."""
    needs, lora = (
        traits_of(method.target).adapters,
        model.base and model.options.get("adapter", "lora") == "lora",
    )
    if needs and not lora:
        raise InputError(
            f"The method {method.name} needs LoRA, as in model: {{name: 'hf:ORG/NAME', adapter: lora}},"
            f" and {model.name} has none."
        )
    if not model.base:
        if feed.bases and dataset.kind != "image":
            raise InputError(
                f"{model.name} cannot share a run with a pretrained model, whose tokenizer makes the rows."
            )
        return model
    reads = (
        "next-token"
        if dataset.task.predicts_tokens
        else "image"
        if dataset.kind == "image"
        else "text"
    )
    implied = {"reads": reads} | (
        {"slot": feed.bases.index(model.base)} if reads == "text" and feed.bases[1:] else {}
    )
    implied |= {"slot": MASKED} if reads == "text" and not dataset.read_by else {}
    return replace(model, implied=implied | ({"extra": needs} if needs else {}))


def require_own_tokens(built: Architecture, how: Preprocessing) -> None:
    """A user's wrapper would learn next to nothing from hashed words, without a sign."""
    wrapped = any(
        "PreTrainedModel" in (x.__name__ for x in type(part).__mro__)
        for part in built.module.modules()
    )
    if wrapped and how.kind == "tokens" and how.columns and not how.readers:
        raise InputError(
            f"The model {built.name} holds a model of transformers, and a table's data.tokens are hashed words, not its"
            " tokenizer's ids. Name the model as hf:ORG/NAME or hf:FOLDER, or give its ids as an array."
        )
