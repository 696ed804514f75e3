"""Rows that the data holds out are never trained on, and neither is their text."""

import string
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from fedkin import InputError
from fedkin.data.loading import load
from fedkin.data.settings import Data, Split
from fedkin.hub.libraries import require

X = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
Y = np.arange(40) % 2
FORMS = {
    "pair": lambda rows: (X[rows], Y[rows]),
    "Dataset": lambda rows: TensorDataset(torch.tensor(X[rows]), torch.tensor(Y[rows])),
    "DataFrame": lambda rows: pd.DataFrame({"u": X[rows, 0], "y": Y[rows]}),
    "Hugging Face": lambda rows: require("datasets").Dataset.from_dict({"u": X[rows, 0], "y": Y[rows]}),
}


def loaded(source, form):
    return load(Data(source, None if form in ("pair", "Dataset") else "y"))


@pytest.mark.parametrize("form", FORMS)
def test_a_mapping_or_a_pair_of_train_and_test_is_the_split(form):
    train, test = FORMS[form](slice(30)), FORMS[form](slice(30, 40))
    for source in ({"train": train, "test": test}, {"TrainSet": train, "test_data": test}, (train, test)):
        dataset = loaded(source, form)
        assert dataset.clients is None and dataset.parts.tolist() == [0] * 30 + [2] * 10


@pytest.mark.parametrize("form", ["pair", "DataFrame"])
def test_clients_and_parts_may_be_named_in_either_order(form):
    a, b, c, d = (FORMS[form](slice(start, start + 10)) for start in range(0, 40, 10))
    for source, clients, parts in (
        ({"bonn": {"train": a, "test": b}, "ulm": (c, d)}, [0, 0, 1, 1], [0, 2, 0, 2]),
        ({"train": {"bonn": a, "ulm": b}, "eval": {"bonn": c, "ulm": d}}, [0, 1, 0, 1], [0, 0, 1, 1]),
        ({"bonnTrain": a, "bonnTest": b, "ulm_train": c, "ulm_test": d}, [0, 0, 1, 1], [0, 2, 0, 2]),
    ):
        dataset = loaded(source, form)
        assert dataset.client_names == ["bonn", "ulm"]
        assert (dataset.clients[::10].tolist(), dataset.parts[::10].tolist()) == (clients, parts)


def test_clients_that_are_numbers_keep_their_order():
    assert load(Data({10: (X, Y), 9: (X, Y)})).client_names == ["9", "10"]


def test_named_arrays_give_validation_rows_too():
    pieces = {"train": slice(20), "val": slice(20, 30), "test": slice(30, 40)}
    named = {f"{name}_{part}": array[rows] for name, array in (("X", X), ("y", Y)) for part, rows in pieces.items()}
    dataset = load(Data(named))
    assert (dataset.parts.tolist(), dataset.own_test) == ([0] * 20 + [1] * 10, 10)
    np.testing.assert_array_equal(dataset.inputs, X)


def test_numbered_files_are_a_split():
    Path("sites").mkdir()
    for name in ("train1", "test1", "train2", "test2"):
        FORMS["DataFrame"](slice(10)).to_csv(f"sites/{name}.csv", index=False)
    dataset = load(Data("sites", "y"))
    assert (dataset.client_names, dataset.parts[::10].tolist()) == (["1", "2"], [2, 2, 0, 0])


def test_a_split_in_another_role_is_refused():
    sides = np.repeat(["Train", "Test"], 20)
    table = FORMS["DataFrame"](slice(40)).assign(subset=sides)
    for settings, cause in (
        (Data(table, "y"), "'subset' says which rows are for training"),
        (Data(table, "y", "subset"), "clients are named Test and Train"),
        (Data((X, Y, sides)), "clients are named Test and Train"),
        (Data({"bonn": (X, Y), "test": (X, Y)}), "'test' is named as test data"),
        (Data([FORMS["Dataset"](slice(9))] * 3), "3 sets of rows without names"),
    ):
        with pytest.raises(InputError, match=cause):
            load(settings)
    assert load(Data(table, "y"), Split(column="subset")).parts.sum() == 40


def windows(stride, texts=2, shuffled=False):
    random = np.random.default_rng(0)
    whole = ["".join(random.choice(list(string.ascii_lowercase), 410)) for _ in range(texts)]
    rows = [(at, text[start : start + 50]) for at, text in enumerate(whole) for start in range(0, 361, stride)]
    table = pd.DataFrame(rows, columns=["source", "x"])
    return whole, table.sample(frac=1, random_state=0) if shuffled else table


@pytest.mark.parametrize(("stride", "shuffled"), [(1, False), (1, True), (30, False), (30, True)])
def test_each_character_of_overlapping_windows_is_predicted_once(stride, shuffled):
    whole, table = windows(stride, shuffled=shuffled)
    dataset = load(Data(table, text="x", client="source", task="next-token"))
    pieces = np.array(dataset.inputs[0].names)[dataset.inputs[0].values]
    for client, text in enumerate(whole):
        ordered = sorted(pieces[dataset.clients == client], key=text.index)
        assert len(ordered) > 4 and "".join(piece[1:] for piece in ordered) == text[1:]


def test_the_windows_of_a_labelled_text_are_one_group():
    table = windows(30, texts=6, shuffled=True)[1]
    dataset = load(Data(table.assign(y=table.source % 2), "y", text="x", drop=("source",)))
    assert len(set(dataset.groups)) == len(set(zip(dataset.groups, table.source))) == 6


def test_a_split_that_has_dealt_windows_at_random_is_refused():
    settings = {"text": "x", "task": "next-token"}
    shuffled, ordered = (windows(5, texts=1, shuffled=shuffled)[1] for shuffled in (True, False))
    with pytest.raises(InputError, match=r"held-out ones overlap a training row.*merge_test"):
        load(Data((shuffled[:50], shuffled[50:]), **settings))
    assert set(load(Data({"train": ordered[:50], "test": ordered[50:]}, **settings)).parts) == {0, 2}
