"""Loads a command's data, deals it and builds its models, each once."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.api.method import traits_of
from fedkin.core.errors import InputError
from fedkin.core.numerics import NUMERICS
from fedkin.core.seeding import seeded
from fedkin.data import loading
from fedkin.data.dataset import Dataset
from fedkin.data.federating import federate, pool
from fedkin.data.federating.federate import FederatedData
from fedkin.data.population import EVERYONE
from fedkin.data.prepared import Spread
from fedkin.inspection.architecture import Architecture, ModelFails
from fedkin.runtime import method_modules
from fedkin.runtime.layer_study import STUDY_ROWS
from fedkin.runtime.setup import RunSetup
from fedkin.storage import packs
from fedkin.user_code import opened_files
from fedkin.user_code.own_code import OwnCode
from fedkin_actors import preparing
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning import (
    checks,
    components,
    conditions,
    fingerprint,
    model_inputs,
    sweeps,
    unused_settings,
)
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.model_inputs import ModelInputs
from fedkin_pipelines.planning.run_spec import RunSpec, changed_fields
from fedkin_pipelines.planning.unused_settings import UnusedSetting

STALE_PROCESS = (
    "fedkin's own files have changed since this process imported them, so it may still run the old code. Restart"
    " Python to run the new. No other process will reuse these runs."
)


class SpecMaker:
    """Makes the `RunSpec`s of one command, which share their data, partitions and models."""

    def __init__(self, raws: Sequence[Raw]) -> None:
        self._made: dict[Any, Any] = {}
        self._nonce = uuid.uuid4().hex
        self.notices: dict[str, None] = {}
        self.fairness: dict[str, None] = {}
        """Notices of the comparison, not of one run."""
        self._known: components.Hashes = {}
        self._own_code = OwnCode()
        if self._own_code.is_stale:
            self.notices[STALE_PROCESS] = None
        parsed = list(map(self.parse, raws))  # all code is hashed before any of it has run
        self._pool = [
            method.name for _, method, _ in parsed if traits_of(method.target).min_pool is not None
        ]
        self._study = any(config.train.layer_study for config, _, _ in parsed)

    def _once(self, key: Any, make: Any) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def parse(self, raw: Raw) -> tuple[Config, Component, list[Component]]:
        config: Config = schema.build(Config, raw, "")
        method = components.method(config.method, self._known)
        model = traits_of(method.target).fixed_model or config.model
        given = model if isinstance(model, list | tuple) else [model]
        if not given:
            raise InputError("model is an empty list.")
        return config, method, [components.model(x, self._known) for x in given]

    def spec(self, raw: Raw) -> RunSpec:
        config, method, dealt = self.parse(raw)
        try:
            return self._spec(config, method, dealt)
        except NeedsTokens as error:
            try:
                return self._spec(
                    replace(config, data=replace(config.data, tokens=error.length)), method, dealt
                )
            except ModelFails as again:
                raise InputError(
                    f"{error} With the whole numbers as token ids: {again.__cause__!r}"
                ) from error

    def _spec(self, config: Config, method: Component, dealt: list[Component]) -> RunSpec:
        auto, settings = config.split.public == "auto", schema.settings_of(method.target)
        options, unused = unused_settings.settled(settings, method.options, "method")
        method = replace(method, options=dict(options))
        named = {
            k: v for k, v in options.items() if settings[k].about.get("names") == "model" and v
        }
        extra = {option: components.model(value, self._known) for option, value in named.items()}
        config, feed = model_inputs.for_models(config, [*dealt, *extra.values()])
        config, dataset, key, federated, idle = self.federation(config, feed)
        if traits_of(method.target).role == "alone":
            config, ignored = unused_settings.for_working_alone(config)
            idle = ignored | idle
        if auto:
            self._tell_of_pool(config, method)
        models: dict[str, Component] = {}
        names = [
            _register(models, model_inputs.settled(model, feed, dataset, method)) for model in dealt
        ]
        options |= {
            k: _register(models, model_inputs.settled(model, feed, dataset, method))
            for k, model in extra.items()
        }
        try:
            built = {
                name: self._once(
                    (key, feed, name, *model.identity()),
                    partial(self._architecture, name, model, federated, config),
                )
                for name, model in models.items()
            }
        except ModelFails as error:
            if dataset.task.predicts_tokens:
                raise InputError(f"{error}{dataset.task.model_hint}") from error
            if dataset.whole_numbers:
                raise NeedsTokens(
                    str(error), federated.population.inputs.stored.shape[1]
                ) from error
            raise
        try:
            with seeded(config.seed, "method"):
                instance = method.target(**options)
        except ValueError as error:
            raise InputError(f"method {method.name}: {error}.") from error
        population, train = federated.population, config.train
        task = federated.task.configured(
            config.metric, train, population.truth(population.index(EVERYONE, "train"))
        )
        budget = int(config.cluster.state_mb * 2**20)
        setup = RunSetup(
            population,
            task,
            built,
            tuple(names),
            train,
            config.seed,
            instance,
            config.split.newcomer_rounds,
            budget,
        )
        users_parts = [part for part in (method, *models.values()) if part.code]
        setup = replace(setup, users_packages=frozenset(part.package for part in users_parts))
        hashes = self._hashes(method, models, built)
        module = method.target.__module__
        if own_code := self._once(("own code", module), partial(self._own_code.of_method, module)):
            hashes.append(own_code)
        if dataset.read_by:  # the data's digest is blind to case, and to what a small image loses
            hashes.append(
                self._once(("read", dataset), lambda: replace(dataset, known_digest=None).digest)
            )
        spec = RunSpec(
            config, method, models, federated, setup, dataset.digest, key, hashes, idle | unused
        )
        with self._recording(users_parts):
            spec = self._checked(spec)
        self.notices |= dict.fromkeys(spec.notices)
        return replace(spec, opened_files=self._files_read(users_parts))

    def _architecture(
        self, name: str, model: Component, federated: FederatedData, config: Config
    ) -> Architecture:
        with self._recording([model] if model.code else []):
            return _architecture(name, model, federated, config)

    def _files_read(self, parts: Sequence[Component]) -> opened_files.Digests:
        """Return the record of the files that some users' code has read, which all runs of that code share."""
        record = self._once(("files", *(part.code for part in parts)), dict)
        for part in parts:
            opened_files.merge(record, self._once(("files", part.code), dict))
        return record

    @contextmanager
    def _recording(self, parts: Sequence[Component]) -> Iterator[None]:
        """Record what users' code reads while it is planned, since it may keep that for the run."""
        recorder = opened_files.Recorder({part.package for part in parts})
        with recorder.listening() if parts else nullcontext():
            yield
        opened_files.merge(self._files_read(parts), recorder.take())

    def _checked(self, spec: RunSpec) -> RunSpec:
        """Check a run, and add its method's modules and its conditions."""
        method = spec.method
        setup = spec.setup
        built = setup.models
        checks.check_method(spec)
        checks.check_training(spec)
        if hasattr(setup.method, "modules"):
            spec = replace(spec, setup=method_modules.added(setup, method.name))
            for name in (
                spec.setup.models.keys() - built.keys() if method.code is None else ()
            ):  # as for built-in models
                spec.setup.models[name].identity = fingerprint.hash_of(
                    method.identity(), spec.setup.sizes, name
                )
        spec = conditions.planned(spec, self._once)
        for model in built.values() if setup.train.engine == "stacked" else ():
            self._once(("stackable", model), partial(checks.require_stackable, setup, model.name))
        return spec

    def _tell_of_pool(self, config: Config, method: Component) -> None:
        needs = traits_of(method.target).min_pool is not None or (
            config.train.layer_study and not self._pool
        )
        if (rows := config.split.public) and not needs:
            self.fairness[
                f"{self._pool[0] if self._pool else 'train.layer_study'} needs a public pool, so {rows:,} rows are set"
                " aside for every method, and all figures differ from those of a command without it. To keep them"
                f" alike, set split.public={rows} in both."
            ] = None

    def federation(
        self, config: Config, feed: ModelInputs
    ) -> tuple[Config, Dataset, str, FederatedData, dict[str, UnusedSetting]]:
        """The config as the data settles it; the data; the name and content of its dealing; and the idle keys."""
        data, source = config.data, config.data.source
        reading = replace(
            data, source=source if isinstance(source, str) else id(source), limit=None
        )
        dataset: Dataset = self._once(
            (repr(reading), config.split.by, config.split.column),
            lambda: loading.load(data, config.split, _spread(config)),
        )
        raw = dataset
        dataset = self._once(
            (raw, feed), lambda: model_inputs.fed(raw, feed, config, _spread(config))
        )
        if data.pool and config.split.public not in ("auto", 0):
            raise InputError("split.public has no effect, since data.pool is the pool. Remove it.")
        if config.split.public == "auto":
            public = 0 if data.pool else federate.auto_pool(dataset, data)
            public = public if self._pool else min(public, STUDY_ROWS) if self._study else 0
            config = replace(config, split=replace(config.split, public=public))
        names_clients = dataset.clients is not None and len(dataset.client_names) > 1
        config = replace(config, split=config.split.with_validation(names_clients))
        config, idle = unused_settings.for_data(
            replace(config, partition=federate.resolve(dataset, config.partition)), raw
        )
        sections = [
            changed_fields(config.partition),
            changed_fields(config.split, "newcomer_rounds"),
        ]
        dealing = [data.tokens, data.limit, data.merge_test, schema.plain(sections), config.seed]
        scored, faults = config.train.eval_clients, config.faulty.fraction if config.faulty else 0.0
        dealing += [scored, faults] * bool(scored or faults)
        key = fingerprint.hash_of(
            dataset.digest, dataset.positive, packs.digest(dataset.origins), dealing, NUMERICS
        )
        deal = partial(
            federate.federate,
            dataset,
            data,
            config.partition,
            config.split,
            config.seed,
            scored,
            faults,
        )
        federated = self._once((key, dataset is not raw and dataset), deal)
        if data.pool:
            key = fingerprint.hash_of(key, pool.digest(Path(data.pool)))
            federated = self._once(
                (key, federated), partial(pool.added, federated, Path(data.pool), data)
            )
        return config, dataset, key, federated, idle

    def _hashes(
        self, method: Component, models: dict[str, Component], built: dict[str, Architecture]
    ) -> list[str]:
        own = [name for name, model in models.items() if model.code]
        modules = {
            n: self._once(("hash", built[n]), partial(components.hashed, built[n].module))
            for n in own
        }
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


def federations(raw: Raw) -> Iterator[tuple[Dataset, FederatedData]]:
    """Each way in which a command deals its data, under its first seed. No model is built."""
    raws = [point.config for point in sweeps.expand(raw)]
    maker, configs = SpecMaker(raws), [schema.build(Config, own, "") for own in raws]
    if configs[0].cluster.backend == "sites":
        raise InputError(
            "`fedkin data` shows rows, which stay at real sites. Run it there, with data.source."
        )
    first = [
        raw
        for raw, config in zip(raws, configs)
        if config.seed == configs[0].seed and not config.split.fold
    ]
    found = [maker.federation(*model_inputs.for_models(*maker.parse(raw)[::2])) for raw in first]
    yield from {key: (dataset, federated) for _, dataset, key, federated, _ in found}.values()


def _spread(config: Config) -> Spread:
    return (
        map
        if config.cluster.backend == "inprocess"
        else partial(preparing.spread, config.cluster.address)
    )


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


def _architecture(
    name: str, model: Component, federated: FederatedData, config: Config
) -> Architecture:
    population = federated.population
    example = population.inputs.take(
        np.resize(population.shares["train"].index[:8], 2 if model.base else 8)
    )
    wanted, factory = (
        federated.task.output_shape(population.labels.shape[1:]),
        partial(model.target, **model.implied),
    )
    built = Architecture(name, factory, example, population.classes, config.seed, wanted[1:])
    model_inputs.require_own_tokens(built, federated.preprocessing)
    if built.output_shape != wanted:
        hint = federated.task.model_hint
        raise InputError(
            f"The model {name} gives {built.output_shape} for each row, and the task needs {wanted}.{hint}"
        )
    if model.code is None:  # a built-in model has no constants, so every seed's has the same graph
        built.identity = fingerprint.hash_of(
            model.identity(), example.shape, str(example.dtype), wanted
        )
    return built
