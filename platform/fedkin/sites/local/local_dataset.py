"""A site's own file: read as a study asks, split as the simulation would, and summed up without small counts."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from fedkin.core.names import fold, place_of
from fedkin.data.federating import splits
from fedkin.data.folders import TEST, TRAIN, VALIDATION
from fedkin.data.population import ClientRows, Part
from fedkin.data.settings import ENOUGH, Data, Split
from fedkin.data.tables import roles_of
from fedkin.data.tabular import containers, leaks, names, outcomes, survey
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.preprocessing import People
from fedkin.data.tabular.schema import Schema, field_of
from fedkin.data.tabular.sheets import MissingColumn, SheetRequest
from fedkin.sites.protocol import placeholder_data
from fedkin.sites.protocol.agreement import Agreement, Member, Outline, Sizes, Survey
from fedkin.sites.protocol.placeholder_data import LocalRows
from fedkin.sites.protocol.wire import SiteRefusal

SIDES = (TRAIN, VALIDATION, TEST)


class LocalDataset:
    def __init__(self, file: Path, site: str, digest: str, data: Data, split: Split) -> None:
        """All rows of the file are this site's, so a column that names the client is no input, and may be absent."""
        self.notices: list[str] = []
        """They may quote cells, and stay at the site."""
        client = data.client and fold(data.client)
        own = self._data = replace(
            data, client=None, drop=tuple(x for x in data.drop if fold(x) != client)
        )
        request = self._request = SheetRequest(own, [name for _, name in roles_of(own, split)])
        try:
            sheet = containers.read(file, request)
        except MissingColumn as error:
            raise SiteRefusal(f"its file has no column {error.column!r}") from error
        (self._sheet,), self._origins = outcomes.labelled(
            [sheet.recoded(own)[0]], own, self.notices
        )
        self._unlabelled = bool(self.notices)
        sheet, rows = self._sheet, np.arange(len(self._sheet))
        if client in sheet.columns and names.count(sheet, client) > 1:
            raise SiteRefusal(
                f"its file has the rows of several clients, by the column {data.client!r}"
            )
        self._groups = (
            None if split.by is None else names.of_rows([sheet], split.by, "group", self.notices)[0]
        )
        self._units, self._given = (
            rows if self._groups is None else self._groups,
            np.full(len(rows), TRAIN, np.int8),
        )
        if split.column is not None and not data.merge_test:
            self._given = names.of_parts(sheet, split.column)
        people = [len(np.unique(self._units[self._given == side])) for side in SIDES]
        if sum(people) > self._units.max() + 1:
            raise SiteRefusal("a value of split.by is on two sides of split.column")
        self.member = Member(site, digest, (people[0], people[1], people[2]))
        self._people = People(np.zeros(len(rows), np.int64), self._groups)

        inputs = [
            cells
            for key, cells in sheet.columns.items()
            if key not in (client, *map(fold, request.needed))
        ]
        self._empty = [cells.name for cells in inputs if not cells.has_values]
        self._fields = [
            Field(x.name, "category")
            if fold(x.name) in map(fold, own.categorical)
            else field_of([x], self.notices)
            for x in inputs
            if x.has_values
        ]
        columns = self._read(self._fields)
        measured = columns[len(self._fields) :]
        try:
            self._outcome = outcomes.read(
                [sheet], own, measured, self.notices, self._people.clients
            )
            self.notices += [*sheet.notices, *self._screened(columns[: len(self._fields)], split)]
        except survey.Unfit as error:
            raise SiteRefusal(
                f"its file does not fit the config. {error}".removesuffix(".")
            ) from error

    def _screened(self, inputs: list[Column], split: Split) -> list[str]:
        """Refuses the inputs that a simulation would, and gives its notices of the others."""
        data = self._data
        if split.column is None:
            survey.refuse_unused_split(inputs, data)
        leaking = leaks.find_leaks(inputs, data.task_type, self._outcome.labels, self._groups)
        return [
            *leaks.told(leaking, data),
            *survey.suspicions(inputs, replace(data, drop=()), self._groups),
        ]

    def _read(self, fields: list[Field]) -> list[Column]:
        return Schema([*fields, *outcomes.fields([self._sheet], self._data)], self._data).read(
            [self._sheet]
        )

    def survey(self, pool: str | None) -> Survey:
        data, outcome, classes = self._data, self._outcome, []
        if data.task_type.has_row_classes:
            classes = [
                name
                for name, count in zip(outcome.names, self._people.count(outcome.labels))
                if count >= ENOUGH
            ]
        header = {
            fold(name)
            for saved in self._sheet.header
            for name in (saved, self._request.name(saved))
        }
        named = [
            *data.drop,
            *data.categorical,
            *(data.rename or ()),
            *(data.recode or ()),
            *data.trust,
        ]
        known = [name for name in named if fold(name) in header]
        return Survey(
            self.member,
            self._fields,
            self._empty,
            known,
            classes,
            pool,
            self._unlabelled,
            bool(self.notices),
        )

    def labels(self, agreed: Agreement) -> np.ndarray:
        if agreed.members and self.member not in agreed.members:
            raise SiteRefusal(
                "its file has changed since the study began. Run the command again, which starts anew"
            )
        if not agreed.task.has_row_classes:
            return self._outcome.labels
        places = [place_of(name, agreed.labels) for name in self._outcome.names]
        if None in places:
            raise SiteRefusal(
                f"it has a class of which no site has {ENOUGH} people, and so may name. data.recode can merge classes"
            )
        # A spelling that is too rare here to count as a class may be one at another site.
        texts, codes = self._sheet.column(self._data.labels[0]).spellings
        exact = np.array(
            [agreed.labels.index(text) if text in agreed.labels else -1 for text in texts]
        )[codes]
        return np.where(exact >= 0, exact, np.array(places)[self._outcome.labels])

    def rows(self, agreed: Agreement) -> LocalRows:
        labels = self.labels(agreed)
        columns = self._read(agreed.fields)[: len(agreed.fields)]
        return LocalRows(
            self.member.name,
            columns,
            labels,
            self._split(agreed, labels),
            self._groups,
            self._origins,
        )

    def _split(self, agreed: Agreement, labels: np.ndarray) -> dict[Part, np.ndarray]:
        """One stream shuffles all clients in turn. Only their numbers of people bear on this site's draw."""
        place, own = (
            agreed.names.index(self.member.name),
            placeholder_data.task_of(agreed).strata(labels),
        )
        given = [
            self._given if x == self.member else np.repeat(SIDES, x.people) for x in agreed.members
        ]
        starts = np.cumsum([0, *(sum(member.people) for member in agreed.members)])
        units = [
            start + (self._units if i == place else np.arange(len(given[i])))
            for i, start in enumerate(starts[:-1])
        ]
        strata = np.zeros(starts[-1], np.int32)
        strata[starts[place] : starts[place + 1]] = splits.commonest(own, self._units)
        hands = ClientRows.sized(np.arange(sum(map(len, given))), np.array(list(map(len, given))))
        found = splits.split(
            hands, np.concatenate(units), np.concatenate(given), strata, agreed.split, agreed.seed
        )
        return {part: shares[place] - hands.bounds[place] for part, shares in found.items()}


def training_people(rows: LocalRows) -> int:
    return len(
        rows.parts["train"] if rows.groups is None else np.unique(rows.groups[rows.parts["train"]])
    )


def _people_with(rows: LocalRows, kinds: np.ndarray, length: int = 0) -> np.ndarray:
    """Among the training rows."""
    return People(kinds, rows.groups).count(kinds, rows.parts["train"], length)


def with_values(rows: LocalRows, place: int) -> int:
    """How many people in training have a value in one column."""
    return int(_people_with(rows, rows.columns[place].known.astype(np.int64), 2)[1])


def outline(rows: LocalRows, agreed: Agreement) -> Outline:
    def categories(column: Column) -> list[str]:
        counts = _people_with(rows, column.values) if column.field.kind == "category" else ()
        return [name for name, count in zip(column.names, counts) if name and count >= ENOUGH]

    train, task = rows.parts["train"], placeholder_data.task_of(agreed)
    sizes: Sizes = len(train), len(rows.parts["validation"]), len(rows.parts["test"])
    events = task.events(rows.labels)
    return Outline(
        sizes,
        None if events is None or min(events, len(rows.labels) - events) < ENOUGH else events,
        list(map(categories, rows.columns)),
        [not column.known[train].all() for column in rows.columns],
        [with_values(rows, place) >= ENOUGH for place in range(len(rows.columns))],
    )


def moments(values: np.ndarray) -> list[Fraction]:
    """The count, the sum and the sum of squares, in a form from which the variance comes back without loss."""
    count, mean = len(values), Fraction(float(values.mean()) if len(values) else 0)
    return [
        Fraction(count),
        count * mean,
        count * mean**2 + Fraction(float(((values - float(mean)) ** 2).sum())),
    ]


def label_counts(labels: np.ndarray, agreed: Agreement) -> list[int]:
    """As `Agreement.balance` has them."""
    if agreed.task.has_flags:
        return [count for flag in (0, 1) for count in (labels == flag).sum(0).tolist()]
    return np.bincount(labels, minlength=len(agreed.labels)).tolist()
