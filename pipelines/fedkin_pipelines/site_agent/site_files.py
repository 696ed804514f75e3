"""A site's files as studies read them, within what its policy allows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data.federating import pool as pools
from fedkin.data.settings import Data, Split
from fedkin.data.tabular import containers
from fedkin.sites.local import identifiers, site_blocks
from fedkin.sites.local.local_dataset import LocalDataset
from fedkin.sites.local.masking import SiteKey
from fedkin.sites.local.recodes import ServedRecodes
from fedkin.sites.local.table import LabelledTable, SavedTable
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Agreement, LocalRows, Member
from fedkin.sites.protocol.refusal import Declined, SiteRefusal
from fedkin.sites.protocol.score_terms import HELD_OUT
from fedkin.sites.protocol.study import Study
from fedkin.sites.quoting import listed
from fedkin_pipelines.site_agent import rules
from fedkin_pipelines.site_agent.policy import Policy

CACHE_ENTRIES = 10
"""The number of tables and runs that a site keeps in memory between orders."""

Value = TypeVar("Value")


class SiteFiles:
    """A site's table and its copy of the public pool.

    Args:
        folder: The site's folder.
        key: The site's name and key.
        data: The site's table.
        pool: The site's copy of the public pool, if it has one.
        say: Shows a line on the site's own console.
    """

    def __init__(
        self, folder: Path, key: SiteKey, data: Path, pool: Path | None, say: Callable[[str], None]
    ) -> None:
        self._files = [data, pool] if pool else [data]
        for file in self._files:
            if not file.is_file() or not file.name.lower().endswith(containers.SUFFIXES):
                raise InputError(
                    f"{file} is no table. A site takes one file: {', '.join(containers.SUFFIXES)}."
                )
        self.pool = pool
        self._folder = folder
        self._key = key
        self._data = data
        self._say = say
        self._cache: dict[str, Any] = {}

    def cached(self, make: Callable[[], Value], *key: Any) -> Value:
        """Return what `make` gave lately for this key, if the site's files are unchanged since."""
        statuses = [file.stat() for file in self._files]
        stamps = [status.st_size + status.st_ctime_ns for status in statuses]
        name = wire.name_of(stamps, key)
        value = self._cache.pop(name) if name in self._cache else make()
        self._cache[name] = value
        if len(self._cache) > CACHE_ENTRIES:
            del self._cache[next(iter(self._cache))]
        return value

    def pool_digest(self) -> str | None:
        """Return the hash of the site's pool, if it has one."""
        return pools.digest(self.pool) if self.pool else None

    def columns_of(self, study: Study, study_id: str, policy: Policy) -> tuple[list[str], str]:
        """Return the columns that a study would read, and why it cannot read the file, if so."""

        def find() -> tuple[list[str], str]:
            try:
                tables = [self._saved(data, split, policy) for data, split in _readings(study)]
                for table in tables:
                    _require_no_identifier(table, policy)
            except (SiteRefusal, InputError) as error:
                return [], str(error).rstrip(".")
            return list(
                {table.saved_names[key]: None for table in tables for key in table.read}
            ), ""

        return self.cached(find, study_id, policy.columns)

    def check(self, study: Study, policy: Policy) -> None:
        """Raise `Declined` unless the policy allows each way in which a study reads and splits."""
        recodes = ServedRecodes(self._folder)
        for data, split in _readings(study):
            recodes.admit(self._saved(data, split, policy))
        splits = {wire.name_of(arm.data, arm.split, arm.seed): arm for arm in study.arms}
        for arm in splits.values():
            dataset = self.dataset(arm.data, arm.split, policy)
            _check_training_rows(dataset, dataset.split(arm.split, arm.seed)["train"], policy)

    def dataset(self, data: Data, split: Split, policy: Policy) -> LocalDataset:
        """Return the site's labelled rows in their blocks."""
        read = partial(self._read_dataset, data, split, policy)
        return self.cached(read, "dataset", data, split.by, split.column, policy)

    def rows(self, agreement: Agreement, policy: Policy) -> LocalRows:
        """Return the site's rows under an agreement, of which something is now about to leave."""
        dataset = self.dataset(agreement.data, agreement.split, policy)
        rows = dataset.rows(agreement)
        _check_training_rows(dataset, rows.parts["train"], policy)
        recodes = ServedRecodes(self._folder)
        recodes.admit(dataset.table.saved)
        recodes.save()
        if policy.epsilon is not None:
            return replace(rows, is_under_budget=True)
        scored = [x for x in HELD_OUT if dataset.people(rows.parts[x]) >= policy.min_scored]
        return replace(rows, scored=tuple(scored))

    def _saved(self, data: Data, split: Split, policy: Policy) -> SavedTable:
        read = partial(SavedTable, self._data, data, split, policy.columns)
        return self.cached(read, "saved", data, split.by, split.column, policy.columns)

    def _read_dataset(self, data: Data, split: Split, policy: Policy) -> LocalDataset:
        saved = self._saved(data, split, policy)
        if saved.has_several_clients():
            raise SiteRefusal(
                f"its file has the rows of several clients, by the column {data.client!r}"
            )
        _require_no_identifier(saved, policy)
        table = LabelledTable(saved)
        site = self._key.site
        block_of_row = site_blocks.of_rows(table, self._folder, site, self._key.digest)
        digest = self._key.digest(self._data.read_bytes() + block_of_row.tobytes())
        dataset = LocalDataset(table, Member(site, digest[:32]), block_of_row)
        for notice in dataset.notices:
            self._say(f"Note: {notice}")
        rules.check_people(policy, dataset.people())
        return dataset


def _require_no_identifier(table: SavedTable, policy: Policy) -> None:
    found = list(identifiers.among(table)) if policy.columns is None else []
    if found:
        raise Declined(
            f"its column {listed(found)} looks like an identifier. Name it in data.drop, or have"
            " the site list it under `columns` in its policy"
        )


def _check_training_rows(dataset: LocalDataset, train: np.ndarray, policy: Policy) -> None:
    rules.check_people(policy, dataset.people(train))
    if policy.epsilon is None:  # noise hides each row, and a refusal would itself be outside ε
        dataset.require_no_dominant_people(train)


def _readings(study: Study) -> list[tuple[Data, Split]]:
    """Return each way in which a study reads a table."""
    arms = {wire.name_of(arm.data, arm.split.by, arm.split.column): arm for arm in study.arms}
    return [(arm.data, arm.split) for arm in arms.values()]
