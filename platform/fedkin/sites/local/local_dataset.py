"""A site's own table, read as a study asks and split as a simulation would split it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedkin.core.names import fold, place_of
from fedkin.data.federating import splits
from fedkin.data.folders import TEST, TRAIN, VALIDATION
from fedkin.data.population import ClientRows, Part
from fedkin.data.settings import ENOUGH, Data, Split
from fedkin.data.tables import roles_of
from fedkin.data.tabular import containers, leaks, names, outcomes, survey
from fedkin.data.tabular.column_kinds import field_of
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.preprocessing import People
from fedkin.data.tabular.schema import Schema
from fedkin.data.tabular.sheets import MissingColumn, SheetRequest
from fedkin.sites.protocol import placeholder_data
from fedkin.sites.protocol.agreement import Agreement, LocalRows, Member, Survey
from fedkin.sites.protocol.refusal import SiteRefusal

SIDES = (TRAIN, VALIDATION, TEST)


class LocalDataset:
    """A site's table. All its rows are this site's, so the column of clients may be absent.

    Args:
        file: The table.
        site: The site's name.
        digest: A hash of the file, which may leave the site.
        data: How the study reads tables.
        split: Only the columns that it names matter here.

    Raises:
        SiteRefusal: If the file does not fit the config, for a reason that quotes no cell.
    """

    def __init__(self, file: Path, site: str, digest: str, data: Data, split: Split) -> None:
        self.notices: list[str] = []
        """What the site's administrator should know. They may quote cells, so they stay here."""
        client_column = data.client and fold(data.client)
        drop = tuple(name for name in data.drop if fold(name) != client_column)
        self._data = replace(data, client=None, drop=drop)
        self._request = SheetRequest(self._data, [name for _, name in roles_of(self._data, split)])

        self._read_labelled_rows(file)
        if client_column in self._sheet.columns and names.count(self._sheet, client_column) > 1:
            raise SiteRefusal(
                f"its file has the rows of several clients, by the column {data.client!r}"
            )
        self._find_people_and_sides(split)
        self.member = Member(site, digest, self._people_on_each_side())
        self._find_inputs(client_column)
        self._read_outcome(split)

    def _read_labelled_rows(self, file: Path) -> None:
        try:
            sheet = containers.read(file, self._request)
        except MissingColumn as error:
            raise SiteRefusal(f"its file has no column {error.column!r}") from error
        recoded = sheet.recoded(self._data)[0]
        sheets, self._origins = outcomes.labelled([recoded], self._data, self.notices)
        self._sheet = sheets[0]
        self._has_unlabelled_rows = bool(self.notices)

    def _find_people_and_sides(self, split: Split) -> None:
        """Find each row's person, and the part to which the file itself assigns the row."""
        rows = len(self._sheet)
        self._groups = None
        if split.by is not None:
            self._groups = names.of_rows([self._sheet], split.by, "group", self.notices)[0]
        self._person_of_row = np.arange(rows) if self._groups is None else self._groups
        self._people = People(np.zeros(rows, np.int64), self._groups)
        self._side_of_row = np.full(rows, TRAIN, np.int8)
        if split.column is not None and not self._data.merge_test:
            self._side_of_row = names.of_parts(self._sheet, split.column)

    def _people_on_each_side(self) -> tuple[int, int, int]:
        train, validation, test = (
            len(np.unique(self._person_of_row[self._side_of_row == side])) for side in SIDES
        )
        if train + validation + test > self._person_of_row.max() + 1:
            raise SiteRefusal("a value of split.by is on two sides of split.column")
        return train, validation, test

    def _find_inputs(self, client_column: str | None) -> None:
        not_inputs = {client_column, *map(fold, self._request.needed)}
        categorical = set(map(fold, self._data.categorical))
        self._empty_columns: list[str] = []
        self._fields: list[Field] = []
        for key, cells in self._sheet.columns.items():
            if key in not_inputs:
                continue
            if not cells.has_values:
                self._empty_columns.append(cells.name)
            elif fold(cells.name) in categorical:
                self._fields.append(Field(cells.name, "category"))
            else:
                self._fields.append(field_of([cells], self.notices))

    def _read_outcome(self, split: Split) -> None:
        inputs, measured = self._read_columns(self._fields)
        try:
            self._outcome = outcomes.read(
                [self._sheet], self._data, measured, self.notices, self._people.clients
            )
            self.notices += [*self._sheet.notices, *self._screen(inputs, split)]
        except survey.UnfitColumn as error:
            reason = f"its file does not fit the config. {error}"
            raise SiteRefusal(reason.removesuffix(".")) from error

    def _screen(self, inputs: list[Column], split: Split) -> list[str]:
        """Refuse the inputs that a simulation would refuse, and return its notices of the rest."""
        data = self._data
        if split.column is None:
            survey.refuse_unused_split(inputs, data)
        leaking = leaks.find_leaks(inputs, data.task_type, self._outcome.labels, self._groups)
        return [
            *leaks.check_leaks(leaking, data),
            *survey.suspicions(inputs, replace(data, drop=()), self._groups),
        ]

    def _read_columns(self, fields: list[Field]) -> tuple[list[Column], list[Column]]:
        """Return the input columns of these fields, and the outcome's numeric columns."""
        outcome_fields = outcomes.fields([self._sheet], self._data)
        columns = Schema([*fields, *outcome_fields], self._data).read([self._sheet])
        return columns[: len(fields)], columns[len(fields) :]

    def survey(self, pool: str | None) -> Survey:
        """Describe the file for the analyst. `pool` is the digest of the site's public file."""
        return Survey(
            member=self.member,
            fields=self._fields,
            empty=self._empty_columns,
            known=self._columns_that_config_names(),
            classes=self._common_classes(),
            pool=pool,
            unlabelled=self._has_unlabelled_rows,
            noted=bool(self.notices),
        )

    def _common_classes(self) -> list[str]:
        if not self._data.task_type.has_row_classes:
            return []
        counts = self._people.count(self._outcome.labels)
        return [name for name, count in zip(self._outcome.names, counts) if count >= ENOUGH]

    def _columns_that_config_names(self) -> list[str]:
        header = set()
        for name in self._sheet.header:
            header |= {fold(name), fold(self._request.name(name))}
        data = self._data
        named = [
            *data.drop,
            *data.categorical,
            *(data.rename or ()),
            *(data.recode or ()),
            *data.trust,
        ]
        return [name for name in named if fold(name) in header]

    def rows(self, agreement: Agreement) -> LocalRows:
        """Return the rows with the agreed columns, labels and split."""
        if agreement.members and self.member not in agreement.members:
            raise SiteRefusal(
                "its file has changed since the study began. Run the command again, which starts"
                " anew"
            )
        labels = self._labels(agreement)
        columns, _ = self._read_columns(agreement.fields)
        parts = self._split(agreement, labels)
        return LocalRows(self.member.name, columns, labels, parts, self._groups, self._origins)

    def _labels(self, agreement: Agreement) -> np.ndarray:
        """Return each row's label, with classes numbered as in the agreement."""
        if not agreement.task.has_row_classes:
            return self._outcome.labels
        places = [place_of(name, agreement.labels) for name in self._outcome.names]
        if None in places:
            raise SiteRefusal(
                f"it has a class of which no site has {ENOUGH} people, and so may name."
                " data.recode can merge classes"
            )
        by_class = np.array(places)[self._outcome.labels]

        # A spelling that is too rare here to count as a class may be one at another site.
        spellings, codes = self._sheet.column(self._data.labels[0]).spellings
        numbers = {name: number for number, name in enumerate(agreement.labels)}
        by_spelling = np.array([numbers.get(spelling, -1) for spelling in spellings])[codes]
        return np.where(by_spelling >= 0, by_spelling, by_class)

    def _split(self, agreement: Agreement, labels: np.ndarray) -> dict[Part, np.ndarray]:
        """Return the numbers of this site's rows in each part, as a simulation draws them.

        One random stream shuffles all clients in turn. Only the others' numbers of people bear on
        this site's draw, so each of their people is stood in for by one row.
        """
        client = agreement.names.index(self.member.name)
        first_person = np.cumsum([0, *(sum(member.people) for member in agreement.members)])
        sides = []
        people = []
        for place, member in enumerate(agreement.members):
            if place == client:
                sides.append(self._side_of_row)
                people.append(first_person[place] + self._person_of_row)
            else:
                sides.append(np.repeat(SIDES, member.people))
                people.append(first_person[place] + np.arange(sum(member.people)))

        strata = np.zeros(first_person[-1], np.int32)
        row_strata = placeholder_data.task_of(agreement).strata(labels)
        local_people = slice(first_person[client], first_person[client + 1])
        strata[local_people] = splits.commonest(row_strata, self._person_of_row)

        sizes = np.array([len(client_sides) for client_sides in sides])
        client_rows = ClientRows.sized(np.arange(sizes.sum()), sizes)
        parts = splits.split(
            client_rows,
            np.concatenate(people),
            np.concatenate(sides),
            strata,
            agreement.split,
            agreement.seed,
        )
        first_row = client_rows.bounds[client]
        return {part: shares[client] - first_row for part, shares in parts.items()}
