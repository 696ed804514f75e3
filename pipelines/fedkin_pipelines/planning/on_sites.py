"""A run on real sites, as the driver plans it and as each site builds it again from its brief."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fedkin.api.method import traits_of
from fedkin.core import trees
from fedkin.core.errors import InputError
from fedkin.core.numerics import NUMERICS
from fedkin.data.dataset import Dataset
from fedkin.data.federating import pool as pools
from fedkin.data.federating.federate import FederatedData
from fedkin.data.settings import ENOUGH
from fedkin.sites.coordinator.hosts import RunManifest, SitesSetup
from fedkin.sites.coordinator.negotiation import Negotiation
from fedkin.sites.coordinator.site_pool import SitePool, listed
from fedkin.sites.protocol import functions, placeholder_data, wire
from fedkin.sites.protocol.agreement import Agreement
from fedkin.sites.protocol.functions import Functions
from fedkin.sites.protocol.placeholder_data import PARTS, LocalRows
from fedkin.sites.protocol.wire import SiteRefusal
from fedkin_actors.settings import Cluster
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw, as_named
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.network import kits, transport
from fedkin_pipelines.planning import fingerprint, unused_settings
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.model_inputs import ModelInputs
from fedkin_pipelines.planning.run_spec import RunSpec, changed_fields
from fedkin_pipelines.planning.site_limits import objections
from fedkin_pipelines.planning.spec_maker import SpecMaker
from fedkin_pipelines.planning.unused_settings import UnusedSetting

SOURCE = "fedkin://sites"
"""What results give as `data.source`."""
TOLD = ("name", "model", "method", "train", "metric", "privacy", "aggregate")
"""The sections of a config that a site is told."""
ON_SITES = (
    "The rows stayed at their sites, which hold the predictors, the ROC and calibration curves and the label counts."
    f" A category is an input only if one site has {ENOUGH} of it. The scales of the files' numbers were not compared."
)


def method_of(brief: RunManifest) -> str:
    return str(as_named(brief.config.get("method"))["name"])


class _OnSites(SpecMaker):
    """Its data is an agreement, and stand-ins for the rows that are elsewhere."""

    def __init__(self, raws: Sequence[Raw]) -> None:
        for raw in raws:
            for objection in objections(schema.build(Config, raw, "")):
                raise InputError(f"{objection}.")
        super().__init__(raws)
        self._agreed: Agreement

    def _dealt(self, config: Config) -> tuple[Agreement, FederatedData]:
        raise NotImplementedError

    def federation(
        self, config: Config, feed: ModelInputs
    ) -> tuple[Config, Dataset, str, FederatedData, dict[str, UnusedSetting]]:
        data = replace(config.data, source=SOURCE)
        split = replace(config.split, public=0).with_validation(names_clients=True)
        config = replace(
            config, data=data, split=split, partition=replace(config.partition, kind="natural")
        )
        self._agreed, federated = self._dealt(config)
        config, idle = unused_settings.for_data(config, replace(federated.dataset, inputs=[]))
        dealing = [schema.plain(changed_fields(config.split)), config.seed, NUMERICS]
        return (
            config,
            federated.dataset,
            fingerprint.hash_of(federated.dataset.digest, dealing),
            federated,
            idle,
        )

    def _spec(self, config: Config, method: Component, dealt: list[Component]) -> RunSpec:
        if traits_of(method.target).min_pool is not None and not config.data.pool:
            raise InputError(
                f"The method {method.name} needs a pool. On real sites, data.pool names a file that all hold."
            )
        spec = super()._spec(config, method, dealt)
        if self._agreed.balance is not None:
            task = spec.federated.task.configured(
                config.metric, config.train, placeholder_data.balanced_labels(self._agreed)
            )
            spec = replace(spec, setup=replace(spec.setup, task=task))
        return spec

    def _functions(self, spec: RunSpec) -> Functions:
        settings = schema.settings_of(spec.method.target).items()
        rounds = [
            spec.method.options[key]
            for key, setting in settings
            if setting.about.get("names") == "round"
        ]
        try:
            return functions.rehearsed(spec.setup, max(rounds, default=0))
        except SiteRefusal as error:
            raise InputError(
                f"The method {spec.method.name} cannot run on real sites: {error}."
            ) from error


def connect(cluster: Cluster) -> tuple[SitePool, Path]:
    """The way to the sites, which opens when it is first used, and the folder of their earlier answers."""
    if not cluster.address:
        raise InputError(
            "cluster.backend=sites needs cluster.address: the admin folder from `fedkin sites init`."
        )
    kit, say = kits.read(cluster.address, "admin"), partial(print, file=sys.stderr)
    if (quorum := cluster.quorum or len(kit.sites) // 2 + 1) > len(kit.sites):
        raise InputError(f"cluster.quorum is {quorum}, and there are {len(kit.sites)} sites.")
    way = transport.FlareTransport(kit, cluster.deadline, cluster.wait, say)
    return SitePool(way, cluster.deadline, quorum, cluster.wait, say), kit.folder / "answers"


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
            if not config.data.labels or (config.data.task_type.has_times and not config.data.time):
                raise InputError(
                    "Set data.label to the column to predict, and for survival data.time too."
                )
        self._cluster: Cluster = config.cluster

    @cached_property
    def _negotiation(self) -> Negotiation:
        return Negotiation(*connect(self._cluster))

    @property
    def link(self) -> SitePool:
        return self._negotiation.link

    @contextmanager
    def _as_bad_input(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if "_negotiation" in vars(self):
                self.link.carrier.close()
            if isinstance(error, SiteRefusal):
                raise InputError(str(error)) from error
            raise

    def _dealt(self, config: Config) -> tuple[Agreement, FederatedData]:
        data, split, pool = replace(config.data, pool=None), config.split, config.data.pool
        digest = pool and self._once(("pool", pool), partial(pools.digest, Path(pool)))
        reading = wire.name_of(data, digest, split.by, split.column)
        begun = self._once(reading, lambda: self._negotiation.begin(data, split, digest))
        balanced = config.train.class_weights == "balanced"

        def deal() -> tuple[Agreement, FederatedData]:
            agreed = self._negotiation.complete(begun, split, config.seed, balanced)
            federated = replace(
                placeholder_data.federated(agreed), notices=list(self._notices(agreed))
            )
            return agreed, pools.added(federated, Path(pool), data) if pool else federated

        return self._once((reading, repr(split), config.seed, balanced), deal)

    def _notices(self, agreed: Agreement) -> Iterator[str]:
        yield ON_SITES
        yield from self._negotiation.notices
        if absent := set(self.link.carrier.sites) - set(agreed.names):
            yield f"{listed(absent)} did not answer at the start, and has no part in this study."
        for place, (part, share) in enumerate(
            zip(PARTS[1:], (agreed.split.validation, agreed.split.test)), 1
        ):
            if share and (
                few := [
                    name for name, own in zip(agreed.names, agreed.sizes) if own[place] < ENOUGH
                ]
            ):
                yield f"With under {ENOUGH} {part} rows, {listed(few)} tells no {part} score, and is in no total."
        for field, fitted in zip(agreed.fields, agreed.columns):
            if fitted.get("unused") or (not field.numeric and not any(fitted["categories"])):
                yield f"Column {field.name!r} has too few values at each site for them to be told, and is no input."
        if agreed.split.stratify and not agreed.task.strata_by_row:
            yield "Each site stratifies by its own labels alone, so the split is not the one that a simulation draws."

    def _spec(self, config: Config, method: Component, dealt: list[Component]) -> RunSpec:
        if (
            address := config.cluster.address
        ):  # so that a run's config.yaml repeats it from anywhere
            config = replace(
                config,
                cluster=replace(config.cluster, address=str(Path(address).expanduser().absolute())),
            )
        with self._as_bad_input():
            spec = super()._spec(config, method, dealt)
            self._once(
                repr([method.identity(), list(spec.setup.models), spec.data_key]),
                partial(self._functions, spec),
            )
        told = {
            key: value
            for key, value in spec.resolved().items()
            if key in TOLD and value is not None
        }
        if (privacy := config.privacy) and not spec.setup.conditions.silent:
            told["privacy"] = schema.plain(
                replace(privacy, epsilon=None, noise=spec.setup.conditions.noise)
            )
        setup = SitesSetup(
            **trees.fields_of(spec.setup), brief=RunManifest(told, self._agreed), run=spec.id
        )
        return replace(spec, setup=setup)


class AtSite(_OnSites):
    """What the config is refused for is known without a row, so it may be told."""

    def __init__(self, brief: RunManifest, rows: LocalRows, pool: Path | None) -> None:
        self._brief, self._rows, agreed = brief, rows, brief.agreement
        data = replace(agreed.data, source=SOURCE, pool=str(pool) if agreed.pool else None)
        self._raw: dict[str, Any] = {
            key: value for key, value in brief.config.items() if key in TOLD
        }
        self._raw |= schema.plain({"data": data, "split": agreed.split, "seed": agreed.seed})
        self._raw |= {"cluster": {"backend": "sites"}, "tracking": {"enabled": False}}
        try:
            super().__init__([self._raw])
        except InputError as error:
            raise SiteRefusal(str(error).rstrip(".")) from error

    def _dealt(self, config: Config) -> tuple[Agreement, FederatedData]:
        federated, pool = (
            placeholder_data.federated(self._brief.agreement, self._rows),
            config.data.pool,
        )
        return self._brief.agreement, pools.added(
            federated, Path(pool), config.data
        ) if pool else federated

    def made(self) -> tuple[RunSpec, Functions]:
        spec = self.spec(self._raw)
        return spec, self._functions(spec)
