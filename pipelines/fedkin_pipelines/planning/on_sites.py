"""A run on real sites, as the driver plans it and as each site builds it again from its brief."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fedkin import methods, models
from fedkin.api.method import traits_of
from fedkin.core import trees
from fedkin.core.errors import InputError, unknown
from fedkin.core.numerics import NUMERICS
from fedkin.data import pool as pools
from fedkin.data.dataset import Dataset
from fedkin.data.federate import Federated
from fedkin.data.settings import Data
from fedkin.data.tabular.preprocessing import ENOUGH
from fedkin.sites import functions, stand_in, wire
from fedkin.sites.agreement import Agreement
from fedkin.sites.functions import Functions
from fedkin.sites.hosts import Brief, SitesSetup
from fedkin.sites.link import Link, listed
from fedkin.sites.negotiation import Negotiation
from fedkin.sites.stand_in import PARTS, OwnRows
from fedkin.sites.wire import Refused
from fedkin_actors.settings import Cluster
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw, as_named
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.network import carrier, kits
from fedkin_pipelines.planning import components, conditions, effects, fingerprint
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.effects import Idle
from fedkin_pipelines.planning.feeding import Feed
from fedkin_pipelines.planning.run_spec import RunSpec, changed_fields
from fedkin_pipelines.planning.spec_maker import SpecMaker

SOURCE = "fedkin://sites"
"""What results give as `data.source`."""
READING = ("label", "client", "drop", "categorical", "decimal", "encoding", "sheet", "dates", "rename", "recode")
OF_DATA = (*READING, "source", "merge_test", "task", "time", "positive", "pool")
TASKS = (None, "classification", "regression", "multilabel", "survival")
TOLD = ("name", "model", "method", "train", "metric", "privacy", "aggregate")
"""The sections of a config that a site is told."""
ON_SITES = (
    "The rows stayed at their sites, which hold the predictors, the ROC and calibration curves and the label counts."
    f" A category is an input only if one site has {ENOUGH} of it. The files' units and spellings were not compared."
)
OUTSIDE = (
    "Outside ε: preprocessing, row counts, scores and diagnostics, tuning, and each site's own predictor. Each site"
    " draws its noise from its system's entropy, so a repeat of this run gives other figures."
)


def against_data(data: Data) -> Iterator[str]:
    for name in changed_fields(data, *OF_DATA):
        yield f"data.{name} is not for real sites, which take whole tables of numbers, dates and categories"
    if data.task not in TASKS:
        yield f"data.task={data.task} is not for real sites"


def _against_code(config: Config) -> Iterator[str]:
    """It loads nothing but what is registered."""
    method = as_named("fedavg" if config.method is None else config.method)
    if (name := method.get("name", "fedavg")) in (components.PICK, "central"):
        yield f"The method {name} cannot run on real sites: it needs all rows in one place"
    named = list(config.model) if isinstance(config.model, list | tuple) else [config.model]
    if isinstance(name, str) and name in methods.names():
        if traits_of(methods.find(name)).adapters:
            yield f"The method {name} cannot run on real sites: it needs a pretrained model"
        options = schema.settings_of(methods.find(name)).items()
        named += [method[key] for key, setting in options if setting.about.get("names") == "model" and method.get(key)]
    for kind, registry, given in [("method", methods, method), *(("model", models, as_named(x)) for x in named)]:
        if not isinstance(name := given.get("name", ""), str) or ":" in name or not schema.is_plain(given):
            yield (
                f"The {kind} {schema.plain(name)!s:.200} cannot run on real sites, which run only what they have"
                f" installed: a built-in {kind}, or one of the entry-point group {registry.ENTRY_POINTS}"
            )
        elif name in ("transformer", "lstm"):
            yield f"The model {name} cannot run on real sites, which take no tokens"
        elif name and name not in registry.names():
            yield str(unknown(kind, name, registry.names())).rstrip(".")


def objections(config: Config) -> Iterator[str]:
    yield from _against_code(config)
    yield from against_data(config.data)
    partition, split, train = config.partition, config.split, config.train
    refused = {
        f"partition.kind={partition.kind}": partition.kind not in (None, "natural") and "each is one client",
        "partition.sample": partition.sample and "all who are there take part",
        "partition.drift": partition.drift and "their rows are as they are",
        "split.newcomers": split.newcomers and "all who are there take part",
        "split.public": split.public not in ("auto", 0) and "no row leaves them. data.pool names a public file",
        "train.transfer": train.transfer and "it scores one site's model on the others' rows",
        "train.layer_study": train.layer_study and "it compares their personal models",
        "train.eval_clients": train.eval_clients and "each of them is scored",
        "retune=false": not config.retune and "what it does to the test rows cannot be counted there",
        "privacy.unit=client": config.privacy and config.privacy.unit == "client" and "its noise is the server's",
        "train.select with privacy": config.privacy and train.select != "last" and "it repeats rounds, at a cost in ε",
        "faulty": config.faulty and "its faults are simulated",
        "compress": config.compress and "their messages are not compressed",
        "time": config.time and "its clock is simulated. See cluster.deadline and cluster.quorum",
    }
    yield from (f"{key} is not for real sites: {why}" for key, why in refused.items() if why)


def method_of(brief: Brief) -> str:
    return str(as_named(brief.config.get("method"))["name"])


class _OnSites(SpecMaker):
    """Its data is an agreement, and stand-ins for the rows that are elsewhere."""

    def __init__(self, raws: Sequence[Raw]) -> None:
        for raw in raws:
            for objection in objections(schema.build(Config, raw, "")):
                raise InputError(f"{objection}.")
        super().__init__(raws)
        self._agreed: Agreement

    def _dealt(self, config: Config) -> tuple[Agreement, Federated]:
        raise NotImplementedError

    def federation(self, config: Config, feed: Feed) -> tuple[Config, Dataset, str, Federated, dict[str, Idle]]:
        data, split = replace(config.data, source=SOURCE), replace(config.split, public=0)
        config = replace(config, data=data, split=split, partition=replace(config.partition, kind="natural"))
        self._agreed, federated = self._dealt(config)
        config, idle = effects.for_data(config, replace(federated.dataset, inputs=[]))
        dealing = [schema.plain(changed_fields(config.split)), config.seed, NUMERICS]
        return config, federated.dataset, fingerprint.hash_of(federated.dataset.digest, dealing), federated, idle

    def _spec(self, config: Config, method: Component, dealt: list[Component]) -> RunSpec:
        if traits_of(method.target).min_pool is not None and not config.data.pool:
            raise InputError(
                f"The method {method.name} needs a pool. On real sites, data.pool names a file that all hold."
            )
        spec = super()._spec(config, method, dealt)
        if self._agreed.balance is not None:
            task = spec.federated.task.configured(config.metric, config.train, stand_in.balanced_labels(self._agreed))
            spec = replace(spec, setup=replace(spec.setup, task=task))
        return spec

    def _cautions(self, spec: RunSpec) -> list[str]:
        seeded = conditions.OUTSIDE.format(conditions.UNITS["row"])
        return [OUTSIDE if notice == seeded else notice for notice in spec.cautions]

    def _functions(self, spec: RunSpec) -> Functions:
        settings = schema.settings_of(spec.method.target).items()
        rounds = [spec.method.options[key] for key, setting in settings if setting.about.get("names") == "round"]
        try:
            return functions.rehearsed(spec.setup, max(rounds, default=0))
        except Refused as error:
            raise InputError(f"The method {spec.method.name} cannot run on real sites: {error}.") from error


def connect(cluster: Cluster) -> tuple[Link, Path]:
    """The way to the sites, which opens when it is first used, and the folder of their earlier answers."""
    if not cluster.address:
        raise InputError("cluster.backend=sites needs cluster.address: the admin folder from `fedkin sites init`.")
    kit, say = kits.read(cluster.address, "admin"), partial(print, file=sys.stderr)
    if (quorum := cluster.quorum or len(kit.sites) // 2 + 1) > len(kit.sites):
        raise InputError(f"cluster.quorum is {quorum}, and there are {len(kit.sites)} sites.")
    way = carrier.FlareCarrier(kit, cluster.deadline, cluster.wait, say)
    return Link(way, cluster.deadline, quorum, cluster.wait, say), kit.folder / "answers"


class AtDriver(_OnSites):
    def __init__(self, raws: Sequence[Raw]) -> None:
        for source in (raw.get("data", {}).get("source") for raw in raws):
            if source not in (None, SOURCE):
                raise InputError(
                    "data.source has no effect on real sites, which read their own files. Remove it, or add"
                    " data.source=null."
                )
        super().__init__(raws)
        for config in (schema.build(Config, raw, "") for raw in raws):
            if not config.data.labels or (config.data.learns == "survival" and not config.data.time):
                raise InputError("Set data.label to the column to predict, and for survival data.time too.")
        self._cluster: Cluster = config.cluster

    @cached_property
    def _negotiation(self) -> Negotiation:
        return Negotiation(*connect(self._cluster))

    @property
    def link(self) -> Link:
        return self._negotiation.link

    @contextmanager
    def _as_bad_input(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if "_negotiation" in vars(self):
                self.link.carrier.close()
            if isinstance(error, Refused):
                raise InputError(str(error)) from error
            raise

    def _dealt(self, config: Config) -> tuple[Agreement, Federated]:
        data, split, pool = replace(config.data, pool=None), config.split, config.data.pool
        digest = pool and self._once(("pool", pool), partial(pools.digest, Path(pool)))
        reading = wire.name_of(data, digest, split.by, split.column)
        begun = self._once(reading, lambda: self._negotiation.begin(data, split, digest))
        balanced = config.train.class_weights == "balanced"

        def deal() -> tuple[Agreement, Federated]:
            agreed = self._negotiation.complete(begun, split, config.seed, balanced)
            federated = replace(stand_in.federated(agreed), notices=list(self._notices(agreed)))
            return agreed, pools.added(federated, Path(pool), data) if pool else federated

        return self._once((reading, repr(split), config.seed, balanced), deal)

    def _notices(self, agreed: Agreement) -> Iterator[str]:
        yield ON_SITES
        if absent := set(self.link.carrier.sites) - set(agreed.names):
            yield f"{listed(absent)} did not answer at the start, and has no part in this study."
        for place, (part, share) in enumerate(zip(PARTS[1:], (agreed.split.validation, agreed.split.test)), 1):
            if share and (few := [name for name, own in zip(agreed.names, agreed.sizes) if own[place] < ENOUGH]):
                yield f"With under {ENOUGH} {part} rows, {listed(few)} tells no {part} score, and is in no total."
        for field, fitted in zip(agreed.fields, agreed.columns):
            if fitted.get("unused") or (not field.numeric and not any(fitted["categories"])):
                yield f"Column {field.name!r} has too few values at each site for them to be told, and is no input."
        if agreed.split.stratify and agreed.task in ("regression", "multilabel"):
            yield "Each site stratifies by its own labels alone, so the split is not the one that a simulation draws."

    def _spec(self, config: Config, method: Component, dealt: list[Component]) -> RunSpec:
        if address := config.cluster.address:  # so that a run's config.yaml repeats it from anywhere
            config = replace(
                config, cluster=replace(config.cluster, address=str(Path(address).expanduser().absolute()))
            )
        with self._as_bad_input():
            spec = super()._spec(config, method, dealt)
            self._once(
                repr([method.identity(), list(spec.setup.models), spec.data_key]), partial(self._functions, spec)
            )
        self.notices = {notice: None for notice in self.notices if not notice.startswith(conditions.OUTSIDE[:30])}
        spec = replace(spec, cautions=self._cautions(spec))
        self.notices |= dict.fromkeys(spec.notices)
        told = {key: value for key, value in spec.resolved().items() if key in TOLD and value is not None}
        if (privacy := config.privacy) and not spec.setup.conditions.silent:
            told["privacy"] = schema.plain(replace(privacy, epsilon=None, noise=spec.setup.conditions.noise))
        setup = SitesSetup(**trees.fields_of(spec.setup), brief=Brief(told, self._agreed), run=spec.id)
        return replace(spec, setup=setup)


class AtSite(_OnSites):
    """What the config is refused for is known without a row, so it may be told."""

    def __init__(self, brief: Brief, rows: OwnRows, pool: Path | None) -> None:
        self._brief, self._rows, agreed = brief, rows, brief.agreement
        data = replace(agreed.data, source=SOURCE, pool=str(pool) if agreed.pool else None)
        self._raw: dict[str, Any] = {key: value for key, value in brief.config.items() if key in TOLD}
        self._raw |= schema.plain({"data": data, "split": agreed.split, "seed": agreed.seed})
        self._raw |= {"cluster": {"backend": "sites"}, "tracking": {"enabled": False}}
        try:
            super().__init__([self._raw])
        except InputError as error:
            raise Refused(str(error).rstrip(".")) from error

    def _dealt(self, config: Config) -> tuple[Agreement, Federated]:
        federated, pool = stand_in.federated(self._brief.agreement, self._rows), config.data.pool
        return self._brief.agreement, pools.added(federated, Path(pool), config.data) if pool else federated

    def made(self) -> tuple[RunSpec, Functions]:
        spec = self.spec(self._raw)
        return replace(spec, cautions=self._cautions(spec)), self._functions(spec)
