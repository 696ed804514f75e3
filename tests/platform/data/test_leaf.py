"""LEAF's JSON as a source."""

import json
from pathlib import Path

import pytest

from fedkin import InputError
from fedkin.data.folders import TEST, TRAIN
from fedkin.data.loading import load
from fedkin.data.settings import Data


def save(path, rows=slice(None), x=lambda user, i: [float(user), float(i)], **more):
    users = {f"u{u}": {"x": [x(u, i) for i in range(10)][rows], "y": ([0, 1] * 5)[rows]} for u in range(3)}
    content = {"users": list(users), "num_samples": [len(own["y"]) for own in users.values()], "user_data": users}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content | more))


def test_one_file():
    save("all.json")
    dataset = load(Data("all.json"))
    assert (dataset.client_names, dataset.parts) == (["u0", "u1", "u2"], None)
    assert dataset.inputs.tolist() == [[user, i] for user in range(3) for i in range(10)]
    assert (dataset.clients == dataset.inputs[:, 0]).all()


def test_a_folder_of_leafs_stages_gives_each_row_once():
    for stage in ("all_data", "sampled_data", "rem_user_data"):
        save(f"leaf/data/{stage}/all_data_0.json")
    assert len(load(Data("leaf")).labels) == 30
    save("leaf/data/train/all_data_0_niid_0_keep_0_train_8.json", slice(8))
    save("leaf/data/test/all_data_0_niid_0_keep_0_test_8.json", slice(8, 10))
    dataset = load(Data("leaf"))
    assert len({tuple(row) for row in dataset.inputs.tolist()}) == len(dataset.labels) == 30
    assert dataset.parts.tolist() == [TEST if i >= 8 else TRAIN for i in dataset.inputs[:, 1]]


def test_text():
    save("words.json", x=lambda user, i: f"line {i} of {user}")
    (column,) = load(Data("words.json")).inputs
    assert (column.field.kind, column.names[column.values[12]]) == ("text", "line 2 of 1")


def test_what_is_wrong_is_named():
    save("short.json", num_samples=[10, 9, 10])
    save("ragged.json", x=lambda user, i: [1.0] * (i + 1))
    save("twice/a.json")
    save("twice/b.json")
    Path("records.json").write_text('[{"a": 1}]')
    causes = {
        "short.json": "'u1'",
        "ragged.json": "different lengths",
        "twice": "same rows",
        "records.json": "not LEAF",
    }
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load(Data(source))
