"""How a run crosses to the sites: the driver writes a manifest, and each site builds from it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError
from fedkin.core.numerics import NUMERICS
from fedkin.data.federating import pool
from fedkin.data.federating.federate import FederatedData
from fedkin.sites.protocol import functions, placeholder_data
from fedkin.sites.protocol.agreement import Agreement, LocalRows
from fedkin.sites.protocol.functions import Functions
from fedkin.sites.protocol.messages import RunManifest
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.site_data import SiteData
from fedkin_pipelines.backends.sites import limits
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw, as_named
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning import fingerprint, run_builder, unused_settings
from fedkin_pipelines.planning.backend import PlannedData
from fedkin_pipelines.planning.model_inputs import ModelInputs
from fedkin_pipelines.planning.run_spec import RunSpec, changed_fields

SOURCE = "fedkin://sites"
"""What the results of a study on real sites give as their `data.source`."""
MANIFEST_SECTIONS = ("name", "model", "method", "train", "metric", "privacy", "aggregate")
"""The sections of a config that a site is told."""


def manifest_of(spec: RunSpec, agreement: Agreement) -> RunManifest:
    """Return all that a site needs in order to build a planned run for itself."""
    config = {
        key: value
        for key, value in spec.resolved().items()
        if key in MANIFEST_SECTIONS and value is not None
    }
    privacy = spec.config.privacy
    conditions = spec.setup.conditions
    if privacy and not conditions.silent:
        config["privacy"] = schema.plain(replace(privacy, epsilon=None, noise=conditions.noise))
    return RunManifest(config, agreement)


def method_name(manifest: RunManifest) -> str:
    """Return the name of a manifest's method, without loading it."""
    return str(as_named(manifest.config.get("method"))["name"])


def build_at_site(
    manifest: RunManifest, site_data: SiteData, rows: LocalRows, pool_file: Path | None
) -> RunSpec:
    """Build a manifest's run from one site's rows and its installed code.

    Args:
        manifest: The run, as the driver describes it.
        site_data: How the site's kind of data follows an agreement.
        rows: The site's own rows.
        pool_file: The site's copy of the public pool, if it has one.

    Raises:
        SiteRefusal: If the config is refused. That is known before any row is looked at, so the
            reason may leave the site.
    """
    raw = _config_at_site(manifest, pool_file)
    context = run_builder.BuildContext()
    try:
        for objection in limits.objections(schema.build(Config, raw, "")):
            raise SiteRefusal(objection)
        request = run_builder.parse(raw, context)
    except InputError as error:
        raise SiteRefusal(str(error).rstrip(".")) from error

    def provide_data(config: Config, _: ModelInputs) -> PlannedData:
        config = with_sites_as_clients(config)
        federated = site_data.apply(manifest.agreement, rows)
        if config.data.pool:
            federated = pool.added(federated, Path(config.data.pool), config.data)
        return planned_data(config, manifest.agreement, federated)

    return run_builder.build_run(request, provide_data, context)


def _config_at_site(manifest: RunManifest, pool_file: Path | None) -> Raw:
    agreement = manifest.agreement
    data = replace(agreement.data, source=SOURCE, pool=str(pool_file) if agreement.pool else None)
    raw: Raw = {key: value for key, value in manifest.config.items() if key in MANIFEST_SECTIONS}
    raw |= schema.plain({"data": data, "split": agreement.split, "seed": agreement.seed})
    return raw | {"cluster": {"backend": "sites"}, "tracking": {"enabled": False}}


def with_sites_as_clients(config: Config) -> Config:
    """Fill in what holds for all real sites: each is one client, and gives no row to a pool."""
    return replace(
        config,
        data=replace(config.data, source=SOURCE),
        split=replace(config.split, public=0).with_validation(names_clients=True),
        partition=replace(config.partition, kind="natural"),
    )


def planned_data(config: Config, agreement: Agreement, federated: FederatedData) -> PlannedData:
    """Describe the sites' data for `build_run`, in the same way at the driver and at each site."""
    dataset = federated.dataset
    as_table = replace(dataset, inputs=[])
    config, unused = unused_settings.for_data(config, as_table)
    settings: list[Any] = [schema.plain(changed_fields(config.split)), config.seed, NUMERICS]
    labels = None if agreement.balance is None else placeholder_data.balanced_labels(agreement)
    return PlannedData(
        config,
        dataset,
        federated,
        fingerprint.hash_of(dataset.digest, settings),
        unused,
        is_simulated=False,
        training_labels=labels,
    )


def client_functions(spec: RunSpec) -> Functions:
    """Find the functions that a run's method has its clients run, by a dry run.

    Raises:
        InputError: If the method does something that cannot cross to a site.
    """
    try:
        return functions.rehearsed(spec.setup, spec.last_named_round)
    except SiteRefusal as error:
        raise InputError(
            f"The method {spec.method.name} cannot run on real sites: {error}."
        ) from error
