"""Splits that do not leak."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedkin import InputError
from fedkin.data.federating.federate import federate
from fedkin.data.loading import load
from fedkin.data.settings import Data, Partition, Split

RANDOM = np.random.default_rng(0)
PATIENTS = pd.DataFrame({"who": [f"P{i}" for i in range(80)], "age": RANDOM.integers(20, 90, 80)})
VISITS = PATIENTS.assign(site=["a", "b"] * 40).loc[RANDOM.integers(0, 80, 400)].reset_index(drop=True)
VISITS["y"] = RANDOM.random(400) < 0.2


def dealt(frame, partition=Partition(), seed=0, data=None, **split):  # noqa: B008
    data, split = data or Data(frame, "y", "site"), Split(**{"public": 0} | split)
    return federate(load(data, split), data, partition, split, seed)


def rows_of(federated):
    population = federated.population
    found = {part: shares.index for part, shares in population.shares.items()} | {"pool": population.pool}
    return {part: federated.origins[rows] for part, rows in found.items()}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("partition", [Partition(), Partition("iid", 4), Partition("dirichlet", 4, min_size=3)])
def test_a_patient_stays_on_one_side_even_across_sites(seed, partition):
    frame = VISITS.assign(site=VISITS.site.mask(VISITS.index % 9 == 0, "c"))
    federated = dealt(frame, partition, seed, by="who", validation=0.2, public=40, stratify=seed > 2)
    rows = rows_of(federated)
    assert sorted(np.concatenate(list(rows.values()))) == list(range(400))
    assert sum(frame.who[own].nunique() for own in rows.values()) == frame.who.nunique()
    assert 30 <= len(rows["pool"]) <= 40
    assert 12 <= frame.who[rows["test"]].nunique() <= 26
    assert [column["name"] for column in federated.preprocessing.columns] == ["age"]


def test_a_repeated_id_draws_a_warning_unless_it_is_split_by():
    for name, ids in (("who", VISITS.who), ("k", VISITS.who.str[1:].astype(int)), ("PatientID", VISITS.index // 3)):
        notices = load(Data(VISITS.drop(columns="who").assign(**{name: ids}), "y", "site")).notices
        assert [notice.partition(". ")[0] for notice in notices] == [f"Column {name!r} looks like a repeated id"]
    assert (
        "split.by instead" in load(Data(VISITS.rename(columns={"who": "patient"}), "y", drop=("patient",))).notices[0]
    )
    assert load(Data(VISITS, "y", "site"), Split(by="who")).notices == []
    assert load(Data(VISITS, "y", "site", drop=("who",))).notices == []


@pytest.mark.parametrize("seed", range(10))
def test_stratify_keeps_each_clients_shares(seed):
    population = dealt(VISITS, seed=seed, stratify=True, validation=0.25).population
    for client, site in enumerate("ab"):
        share = VISITS.y[VISITS.site == site].mean()
        for rows in (population.rows(client, part) for part in population.shares):
            assert abs(rows.labels.sum() - share * len(rows)) <= 1.01


@pytest.mark.parametrize("rows", [115, 120, 121, 413, 1000])
def test_stratified_folds_share_out_rare_events(rows):
    frame = pd.DataFrame({"x": np.arange(rows) % 7, "y": np.arange(rows) < rows // 10, "site": "a"})
    for fold in range(5):
        population = dealt(frame, stratify=True, validation=0.2, folds=5, fold=fold).population
        for own in (population.rows(0, part) for part in ("test", "validation")):
            assert abs(own.labels.sum() - frame.y.mean() * len(own)) <= 1.01


@pytest.mark.parametrize("partition", [Partition(), Partition("iid", 150)])
def test_a_column_is_the_split(partition):
    frame = VISITS.assign(part=np.array(["Train", "val", "test", "train"])[VISITS.index % 4])
    rows = rows_of(dealt(frame, partition, column="part", public=20))
    assert sorted(rows["test"]) == list(range(2, 400, 4))
    assert sorted(rows["validation"]) == list(range(1, 400, 4))
    with pytest.raises(InputError, match="is on two sides"):
        dealt(frame, column="part", by="who")
    with pytest.raises(InputError, match=r"row 2, column 'part': 'spare' is not train"):
        dealt(frame.replace("val", "spare"), column="part")


def test_a_part_that_the_data_lacks_comes_from_its_training_rows():
    rows = rows_of(dealt(VISITS.assign(part=["train", "test"] * 200), column="part", validation=0.5))
    assert sorted(rows["test"]) == list(range(1, 400, 2))
    assert abs(len(rows["validation"]) - 100) <= 1


def test_a_site_that_is_only_tested_trains_nothing():
    federated = dealt(VISITS.assign(part=VISITS.site.map({"a": "train", "b": "test"})), column="part")
    assert federated.population.names == ["a"]
    assert federated.population.common().tolist() == VISITS.index[VISITS.site == "b"].tolist()
    assert any("'b', have no training row" in notice for notice in federated.notices)


@pytest.mark.parametrize(
    ("layout", "names"), [("{part}", ["0", "1"]), ("{site}_{part}", ["a", "b"]), ("{part}/{site}", ["a", "b"])]
)
def test_files_named_train_and_test_are_the_split(layout, names):
    frame = VISITS.assign(part=["train", "train", "train", "test"] * 100)
    for name, own in frame.groupby([layout.format(**row) for row in frame.to_dict("records")]):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        own[["age", "y"]].assign(mark=own.part == "test").to_csv(f"d/{name}.csv", index=False)
    partition = Partition("iid", 2) if names[0] == "0" else Partition()
    population = dealt(None, partition, data=Data("d", "y")).population
    marks = {part: population.inputs.stored[shares.index, 1].tolist() for part, shares in population.shares.items()}
    assert (population.names, marks["train"], marks["test"]) == (names, [0] * 300, [1] * 100)


def test_newcomers_by_name():
    assert dealt(VISITS, newcomers=("B",)).population.newcomers == [1]
    with pytest.raises(InputError, match=r"Unknown client in split\.newcomers 'c'"):
        dealt(VISITS, newcomers=("c",))
    with pytest.raises(InputError, match="none to train"):
        dealt(VISITS, newcomers=("a", "b"))


def test_no_statistic_stems_from_a_few_people():
    frame = VISITS.assign(diagnosis="common", assay=np.nan, own=np.where(VISITS.site == "a", 1.0, np.nan))
    one = frame.who == frame.who[frame.site == "b"].value_counts().index[0]
    frame.loc[one, ["diagnosis", "assay", "own"]] = "rare", 1234.5, 99.0
    assert one.sum() > 5
    fitted = {column["name"]: column for column in dealt(frame, by="who", test=0).preprocessing.columns}
    assert fitted["diagnosis"]["categories"] == ["common"]
    assert (fitted["assay"].get("mean"), fitted["own"]["mean"]) == (None, 1)
