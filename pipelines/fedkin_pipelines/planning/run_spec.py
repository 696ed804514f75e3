"""One run, and the names of its stages, which follow their content."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedkin.api.method import traits_of
from fedkin.core import roles, trees
from fedkin.core.conditions import SECTIONS
from fedkin.core.names import slug
from fedkin.core.roles import Role
from fedkin.data.federating.federate import FederatedData
from fedkin.runtime.setup import RunSetup
from fedkin.storage import packs
from fedkin.user_code.opened_files import Digests
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.config.sections import Config, without_password
from fedkin_pipelines.planning import components, fingerprint
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.unused_settings import UnusedSetting

AFTER_START = (
    "per_round",
    "dropout",
    "eval_every",
    "transfer",
    "layer_study",
    "keep_predictors",
    "select",
)


def changed_fields(settings: Any, *skip: str) -> dict[str, Any]:
    values = {name: value for name, value in trees.fields_of(settings).items() if name not in skip}
    return components.changed(values, schema.settings_of(type(settings)))


@dataclass(frozen=True, eq=False)
class RunSpec:
    """One run."""

    config: Config
    method: Component
    models: dict[str, Component]
    federated: FederatedData
    setup: RunSetup
    data_key: str
    partition_key: str
    built: list[str]
    """Hashes of the modules that users' factories gave, which may have read a file; or what keeps it from the cache."""
    idle: dict[str, UnusedSetting] = field(default_factory=dict)
    """The keys that have no effect on it. They are at their defaults."""
    raw: Raw = field(default_factory=dict)
    """The settings from which it was made, as they were given."""
    swept: Raw = field(default_factory=dict)
    tuned: Raw = field(default_factory=dict)
    grid: Raw = field(default_factory=dict)
    """What `tuned` was chosen from."""
    twin: int = 0
    """Above 0 if another variant of the command has come to the same settings."""
    members: Sequence["RunSpec"] = ()
    """For `pick`, the runs that it blends."""
    cautions: Sequence[str] = ()
    """The notices of its conditions."""
    baseline: str | None = None
    """Its name, if the command added it as a further way for a client to work alone."""
    opened_files: Digests = field(default_factory=dict)
    """The files that its user's code has read so far in this command. Runs of the same code share and fill this."""

    @property
    def role(self) -> Role:
        if self.members:
            return roles.of_blend(member.role for member in self.members)
        return traits_of(self.setup.method).role

    @property
    def is_pick(self) -> bool:
        """The built-in one, and not a user's method of that name."""
        return self.method.name == components.PICK and not self.method.code

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """Those that are set. A table of devices counts by its content."""
        own = {name: section for name in SECTIONS if (section := getattr(self.config, name))}
        return {name: changed_fields(section, "devices") for name, section in own.items()}

    def has_conditions_of(self, other: "RunSpec") -> bool:
        """Return whether the other run has this one's conditions, as far as they have an effect on this one."""
        theirs = {
            section: {
                key: value for key, value in fields.items() if f"{section}.{key}" not in self.idle
            }
            for section, fields in other.conditions.items()
        }
        return self.conditions == theirs

    def _key(self, skip_train: Sequence[str], skip_method: Sequence[str] = ()) -> str:
        planned = ["rounds"] * traits_of(self.setup.method).reads_rounds
        train = changed_fields(
            self.config.train, "checkpoint_every", *(set(skip_train) - set(planned))
        )
        method = [
            self.method.name,
            components.hash_options(changed_fields(self.setup.method, *skip_method)),
            self.method.code,
        ]
        models = [
            self.setup.dealt,
            [model.identity() for model in self.models.values()],
            self.built,
        ]
        members = [spec.id for spec in self.members]
        found: list[Any] = [
            self.partition_key,
            method,
            models,
            train,
            self.setup.task.metric,
            members,
        ]
        if own := self.setup.conditions:
            found += [
                self.conditions,
                own.noise,
                own.most_turns,
                own.picks and own.cost,
                packs.digest(own.profiles),
            ]
        return fingerprint.hash_of(*found)

    @cached_property
    def lineage(self) -> str:
        """Shared by the runs that differ only in how many rounds they have."""
        return f"{slug(self.method.name)}-{self._key(['rounds'])[:10]}"

    @cached_property
    def id(self) -> str:
        newcomers = f"n{self.setup.newcomer_rounds}" if self.setup.population.newcomers else ""
        return f"{self.lineage}-r{self.config.train.rounds}{newcomers}" + f"v{self.twin + 1}" * (
            self.twin > 0
        )

    @cached_property
    def training(self) -> str:
        """Shared by the runs that differ only in how many rounds they have, and in what acts after training."""
        return (
            self._key(["rounds"], later)
            if (later := traits_of(self.setup.method).after_training)
            else self.lineage
        )

    @cached_property
    def start_stage(self) -> str | None:
        """The id of `start`, if the method makes it a stage of its own."""
        traits = traits_of(self.setup.method)
        if traits.stages is None:
            return None
        return f"{slug(traits.stages[0])}-{self._key(['rounds', *AFTER_START], traits.after_start)[:10]}"

    @property
    def notices(self) -> list[str]:
        return [
            *self.federated.notices,
            *(notice for name in self.models for notice in self.setup.models[name].notices),
            *self._unreached(),
            *self.cautions,
        ]

    def _unreached(self) -> Iterator[str]:
        """No error, since more rounds continue a run."""
        train = self.config.train
        sections = {
            "train": train,
            "partition.drift": self.config.partition.drift,
            "method": self.setup.method,
        }
        for where, section in sections.items():
            for name, setting in schema.settings_of(type(section)).items() if section else ():
                if setting.about.get("names") == "round" and np.any(
                    np.array(x := getattr(section, name)) > train.rounds
                ):
                    whose = f"{self.method.name}'s " * (where == "method")
                    yield f"{whose}{where}.{name} is {schema.plain(x)}, which {train.rounds} round(s) do not reach."
        if train.select == "validation" and train.eval_every >= train.rounds:
            yield "Only the last round is evaluated, so train.select has nothing to choose from."

    @cached_property
    def code(self) -> str | None:
        """A hash of what a resolved config cannot say: the user's code, and options that are live objects."""
        parts = [self.method, *self.models.values()]
        live = [
            components.hashed(x)[0]
            for part in parts
            for x in part.options.values()
            if not schema.is_plain(x)
        ]
        hashes = [part.code for part in parts if part.code] + live
        return fingerprint.hash_of(hashes)[:8] if hashes else None

    def resolved(self) -> dict[str, Any]:
        """The config that repeats this run."""
        config = schema.plain(
            replace(
                self.config, data=replace(self.config.data, source=None), model=None, method=None
            )
        )
        source = self.config.data.source
        config["data"]["source"] = (
            os.fspath(source)
            if isinstance(source, str | os.PathLike)
            else f"<{type(source).__name__}>"
        )
        dealt = [self.models[name].described() for name in self.setup.dealt]
        config |= {
            "model": dealt if len(dealt) > 1 else dealt[0],
            "method": self.method.described(),
        }
        config["tracking"]["uri"] = self.config.tracking.uri and without_password(
            self.config.tracking.uri
        )
        del config["sweep"], config["tune"], config["search"], config["retune"], config["baselines"]
        return config
