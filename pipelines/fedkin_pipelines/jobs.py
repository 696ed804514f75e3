"""Checks a run's config as far as that can be done without Ray, and names its stages by their content."""

import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedkin import methods, trees
from fedkin.architecture import Architecture, ModelFails
from fedkin.data import federate, loading
from fedkin.data.dataset import Dataset
from fedkin.data.federate import Federated
from fedkin.engine.requests import Unstackable
from fedkin.errors import InputError
from fedkin.layer_study import STUDY_ROWS
from fedkin.method import traits_of
from fedkin.numerics import NUMERICS
from fedkin.run_setup import Setup
from fedkin.task import Task
from fedkin_pipelines import components, fingerprint, schema
from fedkin_pipelines.components import Component
from fedkin_pipelines.config import Config, Raw

DEFAULT_TOKENS = 48
AFTER_START = ("per_round", "dropout", "eval_every", "transfer", "layer_study", "keep_predictors")


def without_password(uri: str) -> str:
    return re.sub(r"(?<=://)([^/@:]*):[^/]*@", r"\1@", uri)


def _changed(settings: Any, *skip: str) -> dict[str, Any]:
    values = {name: value for name, value in trees.fields_of(settings).items() if name not in skip}
    return components.changed(values, schema.settings_of(type(settings)))


@dataclass(frozen=True, eq=False)
class Job:
    """One run."""

    config: Config
    method: Component
    models: dict[str, Component]
    federated: Federated
    setup: Setup
    data_key: str
    partition_key: str
    built: list[str]
    """Hashes of the modules that users' factories gave, which may have read a file; or what keeps it from the cache."""
    tuned: Raw = field(default_factory=dict)
    members: Sequence["Job"] = ()
    """For `pick`, the runs that it blends."""

    def _key(self, skip_train: Sequence[str], skip_method: Sequence[str] = ()) -> str:
        train = _changed(self.config.train, "checkpoint_every", *skip_train)
        method = [
            self.method.name,
            components.hash_options(_changed(self.setup.method, *skip_method)),
            self.method.code,
        ]
        models = [self.setup.dealt, [model.identity() for model in self.models.values()], self.built]
        return fingerprint.hash_of(self.partition_key, method, models, train, [job.id for job in self.members])

    @cached_property
    def lineage(self) -> str:
        """Shared by the runs that differ only in how many rounds they have."""
        return f"{components.slug(self.method.name)}-{self._key(['rounds'])[:10]}"

    @cached_property
    def id(self) -> str:
        newcomers = f"n{self.setup.newcomer_rounds}" if self.setup.population.newcomers else ""
        return f"{self.lineage}-r{self.config.train.rounds}{newcomers}"

    @cached_property
    def start_stage(self) -> str | None:
        """The id of `start`, if the method makes it a stage of its own."""
        traits = traits_of(self.setup.method)
        if traits.stages is None:
            return None
        return f"{components.slug(traits.stages[0])}-{self._key(['rounds', *AFTER_START], traits.after_start)[:10]}"

    @property
    def notices(self) -> list[str]:
        return [notice for model in self.setup.models.values() for notice in model.notices]

    @cached_property
    def code(self) -> str | None:
        """A hash of what a resolved config cannot say: the user's code, and options that are live objects."""
        parts = [self.method, *self.models.values()]
        live = [components.hashed(x)[0] for part in parts for x in part.options.values() if not schema.is_plain(x)]
        hashes = [part.code for part in parts if part.code] + live
        return fingerprint.hash_of(hashes)[:8] if hashes else None

    def resolved(self) -> dict[str, Any]:
        """The config that repeats this run."""
        config = schema.plain(
            replace(self.config, data=replace(self.config.data, source=None), model=None, method=None)
        )
        source = self.config.data.source
        config["data"]["source"] = (
            os.fspath(source) if isinstance(source, str | os.PathLike) else f"<{type(source).__name__}>"
        )
        dealt = [self.models[name].described() for name in self.setup.dealt]
        config |= {"model": dealt if len(dealt) > 1 else dealt[0], "method": self.method.described()}
        config["tracking"]["uri"] = self.config.tracking.uri and without_password(self.config.tracking.uri)
        del config["sweep"], config["tune"], config["retune"]
        return config


class Planner:
    """Makes the jobs of one command, which share their data, partitions and models."""

    def __init__(self, raws: Sequence[Raw]) -> None:
        self._made: dict[Any, Any] = {}
        self._nonce = uuid.uuid4().hex
        self.notices: dict[str, None] = {}
        # All code is hashed before any of it has run.
        self._parsed = {id(raw): self._parse(raw) for raw in raws}
        parsed = self._parsed.values()
        self._pool = any(traits_of(method.target).min_pool is not None for _, method, _ in parsed)
        self._study = any(config.train.layer_study for config, _, _ in parsed)

    def _once(self, key: Any, make: Any) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @staticmethod
    def _parse(raw: Raw) -> tuple[Config, Component, list[Component]]:
        config: Config = schema.build(Config, raw, "")
        specs = config.model if isinstance(config.model, list | tuple) else [config.model]
        if not specs:
            raise InputError("model is an empty list.")
        return config, components.method(config.method), list(map(components.model, specs))

    def job(self, raw: Raw, tuned: Raw) -> Job:
        config, method, dealt = self._parsed[id(raw)]
        try:
            return self._job(config, method, dealt, tuned)
        except NeedsTokens as error:
            try:
                return self._job(replace(config, data=replace(config.data, tokens=error.length)), method, dealt, tuned)
            except ModelFails as again:
                raise InputError(f"{error} With the whole numbers as token ids: {again.__cause__!r}") from error

    def _job(self, config: Config, method: Component, dealt: list[Component], tuned: Raw) -> Job:
        if any(model.source == "transformer" for model in dealt) and not config.data.tokens:
            config = replace(config, data=replace(config.data, tokens=DEFAULT_TOKENS))
        source = config.data.source
        reading = replace(
            config.data, source=source if isinstance(source, str) else id(source), limit=None, merge_test=False
        )
        dataset: Dataset = self._once(reading, lambda: loading.load(config.data))
        if config.split.public == "auto":
            public = federate.auto_pool(dataset, config.data)
            public = public if self._pool else min(public, STUDY_ROWS) if self._study else 0
            config = replace(config, split=replace(config.split, public=public))
        config = replace(config, partition=federate.resolve(dataset, config.partition))
        data, sections = config.data, [_changed(config.partition), _changed(config.split, "newcomer_rounds")]
        dealing = [data.tokens, data.limit, data.merge_test, schema.plain(sections), config.seed]
        key = fingerprint.hash_of(dataset.digest, dealing, NUMERICS)
        federated: Federated = self._once(
            key, lambda: federate.federate(dataset, data, config.partition, config.split, config.seed)
        )

        settings, options = schema.settings_of(method.target), dict(method.options)
        extra = {k: components.model(v) for k, v in options.items() if settings[k].about.get("names") == "model" and v}
        models: dict[str, Component] = {}
        names = [_register(models, model) for model in dealt]
        options |= {option: _register(models, model) for option, model in extra.items()}
        try:
            built = {
                name: self._once((key, name, *model.identity()), partial(_architecture, name, model, federated, config))
                for name, model in models.items()
            }
        except ModelFails as error:
            if dataset.whole_numbers:
                raise NeedsTokens(str(error), federated.population.inputs.stored.shape[1]) from error
            raise
        try:
            instance = method.target(**options)
        except ValueError as error:
            raise InputError(f"method {method.name}: {error}.") from error
        population, train = federated.population, config.train
        kind = "segmentation" if population.labels.dim() == 3 else "classification"
        task = Task(kind, population.classes, train.focal, train.class_weights)  # type: ignore[arg-type]
        budget = int(config.cluster.state_mb * 2**20)
        setup = Setup(
            instance, population, task, built, tuple(names), train, config.seed, config.split.newcomer_rounds, budget
        )
        job = Job(
            config, method, models, federated, setup, dataset.digest, key, self._hashes(method, models, built), tuned
        )
        _check_method(job)
        _check_training(job)
        for model in built.values() if train.engine == "stacked" else ():
            self._once(("stackable", model), partial(_require_stackable, setup, model.name))
        self.notices |= dict.fromkeys(dataset.notices + federated.notices + job.notices)
        return job

    def _hashes(self, method: Component, models: dict[str, Component], built: dict[str, Architecture]) -> list[str]:
        own = [name for name, model in models.items() if model.code]
        modules = {n: self._once(("hash", built[n]), partial(components.hashed, built[n].module)) for n in own}
        doubts = [(name, reason) for name, (_, reason) in modules.items()]
        for part in (method, *models.values()):
            doubts.append((part.name, part.unhashable or components.hashed(part.options)[1]))
        for name, reason in doubts:
            if reason:
                self.notices[
                    f"{name} reaches {reason}, which cannot be hashed, so its runs are never cached or resumed."
                ] = None
                return [self._nonce]
        return [digest for digest, _ in modules.values()]


class NeedsTokens(InputError):
    """A model fails on arrays of whole numbers as floats. They may be token ids."""

    def __init__(self, message: str, length: int) -> None:
        super().__init__(message)
        self.length = length


def _register(models: dict[str, Component], model: Component) -> str:
    """Its name among the run's models. Two factories may have one name."""
    name = model.name
    while name in models and models[name].identity() != model.identity():
        name += "'"
    models[name] = model
    return name


def _architecture(name: str, model: Component, federated: Federated, config: Config) -> Architecture:
    population = federated.population
    example = population.inputs.take(np.resize(population.shares["train"].index[:8], 8))
    wanted = (population.classes, *population.labels.shape[1:])
    built = Architecture(name, model.target, example, population.classes, config.seed, wanted[1:])
    if built.output_shape != wanted:
        hint = " Segmentation needs a model such as `unet`." if len(wanted) > 1 else ""
        raise InputError(
            f"The model {name} gives {built.output_shape} for each row, and the task needs {wanted}.{hint}"
        )
    if model.code is None:  # a built-in model has no constants, so every seed's has the same graph
        built.identity = fingerprint.hash_of(model.identity(), example.shape, str(example.dtype), wanted)
    return built


def _require_stackable(setup: Setup, model: str) -> None:
    try:
        setup.engine(setup.population.inputs, "cpu").stacker.planner.require(model)
    except Unstackable as reason:
        raise InputError(f"train.engine is stacked, but {model} cannot be: {reason}. Use auto.") from reason


def _check_method(job: Job) -> None:
    setup, name, traits = job.setup, job.method.name, traits_of(job.setup.method)
    if setup.task.name not in traits.tasks:
        raise InputError(f"The method {name} cannot serve {setup.task.name}; it serves {', '.join(traits.tasks)}.")
    if len(set(setup.dealt)) > 1 and not traits.mixed_models and name != components.PICK:
        able = [other for other in methods.built_in() if traits_of(methods.find(other)).mixed_models]
        raise InputError(
            f"The method {name} averages weights, so it cannot take mixed architectures"
            f" ({', '.join(setup.dealt)}). These can: {', '.join(able)}."
        )
    if len(setup.population.pool) < (traits.min_pool or 0):
        raise InputError(f"The method {name} needs a public pool; raise split.public.")
    for model in (setup.models[dealt] for dealt in setup.dealt):
        if len(model.layout.layers) < traits.min_layers:
            raise InputError(f"The method {name} needs a model with at least {traits.min_layers} layers.")
        for option, setting in schema.settings_of(job.method.target).items():
            if setting.about.get("names") == "layers" and (choice := job.method.options[option]) is not None:
                try:
                    model.layout.choose(choice)
                except InputError as error:
                    raise InputError(f"method.{option}: {error}") from error


def _check_training(job: Job) -> None:
    train, population = job.config.train, job.setup.population
    if train.per_round and train.per_round > len(population.members):
        raise InputError(f"train.per_round is {train.per_round}, and {len(population.members)} clients take part.")
    if train.class_weights and len(train.class_weights) != population.classes:
        raise InputError(f"train.class_weights has {len(train.class_weights)} values for {population.classes} classes.")
    if train.augment and population.inputs.kind != "image":
        raise InputError("train.augment is for images.")
    if train.momentum and train.optimizer != "sgd":
        raise InputError(f"train.momentum is for sgd, and train.optimizer is {train.optimizer}.")
    if train.amsgrad and train.optimizer == "sgd":
        raise InputError("train.amsgrad is for adam and adamw, and train.optimizer is sgd.")
