import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import hub
from fedkin import InputError, load_export
from fedkin.hub.libraries import require
from fedkin_pipelines.report import page
from fedkin_pipelines.verdict import comparison
from helpers import fedkin, plan, run

TABLE = hub.texts(60)
TEXT = {"data": {"source": TABLE, "text": "text", "client": "site", "task": "next-token"}}
LSTM = {"model": {"name": "lstm", "width": 24, "depth": 1}, "train": {"optimizer": "adam", "lr": 0.03, "eval_every": 0}}


@pytest.mark.parametrize("at_once", [1 << 24, 1000])
def test_perplexity_is_that_of_transformers(monkeypatch, at_once):
    monkeypatch.setattr("fedkin.tasks.next_token.LOGITS_AT_ONCE", at_once)
    results = run(TEXT, {"model": hub.saved("gpt2"), "train": {"rounds": 2, "lr": 0.5, "eval_every": 0}})
    results.export("export", client="a")
    found = results.runs[0]
    theirs, tokenizer = hub.by_recipe("export")
    held_out = results.predictions().to_pandas()
    said = TABLE["text"].take(held_out.row[held_out.part == "test"].to_numpy()).to_pylist()
    with torch.no_grad():
        each = [(theirs(ids := torch.tensor([tokenizer(x)["input_ids"]]), labels=ids), ids.shape[1] - 1) for x in said]
    expected = math.exp(sum(float(own.loss) * count for own, count in each) / sum(count for _, count in each))
    assert [found["perplexity"], found["global_perplexity"]] == pytest.approx([expected] * 2, rel=1e-4)
    assert (found["engine"], found["notices"]) == ("stacked", [])
    last = torch.stack([own.logits[0, -1].softmax(0) for own, _ in each])
    assert load_export("export").probabilities(said) == pytest.approx(last.numpy(), abs=1e-5)


def test_characters_keep_their_case_and_spaces_and_each_is_a_target_once():
    said = ["aA  b\n" * (3 + row % 9) for row in range(30)]
    table = {"data.source": pa.table({"text": said, "site": ["x", "y"] * 15}), "data.tokens": 16}
    spec = plan(TEXT, LSTM, table).specs[0]
    assert spec.federated.preprocessing.readers == [{"alphabet": "\n Aab"}]
    assert int((spec.setup.population.labels >= 0).sum()) == sum(len(text) - 1 for text in said)
    sides = [set(spec.federated.dataset.origins[own.index]) for own in spec.setup.population.shares.values()]
    assert not sides[0] & sides[2]
    results = run(TEXT, LSTM, table, {"sweep.method": ["local", "fedavg"], "train.rounds": 12})
    assert results.runs[1]["perplexity"] < 1.3
    page.write(results, comparison.federations(results))
    assert "perplexity" in Path("out/report.html").read_text()
    results.export("export", client="x", run="fedavg")
    assert load_export("export").predict(["aA  b\n" * 9 + "a", "aA  b"]).tolist() == ["A", "\n"]
    Path("new.csv").write_text("text\naA  b\n")
    assert "probability_of_prediction" in fedkin("predict", "export", "new.csv").out


def test_leafs_shakespeare_predicts_the_character_after_each_window():
    line = "To be, or not to be: that is the Question. " * 3
    for part, starts in (("train", range(30)), ("test", range(30, 40))):
        rows = {"x": [line[i : i + 80] for i in starts], "y": [line[i + 80] for i in starts]}
        Path("leaf", part).mkdir(parents=True)
        Path("leaf", part, "all.json").write_text(
            json.dumps({"users": ["A", "B"], "user_data": dict.fromkeys("AB", rows)})
        )
    for data in ({"source": "shakespeare", "folder": "leaf"}, {"source": "leaf"}):
        spec = plan(LSTM, {"data": data}).specs[0]
        population, names = spec.setup.population, ["", "?", *spec.federated.preprocessing.readers[0]["alphabet"]]
        rows = population.rows(1, "test")
        assert "".join(names[token] for token in population.inputs.take(rows.index)[0]) == line[30:110]
        assert "".join(names[token] for token in rows.labels[rows.labels >= 0]) == line[110:120]
    assert (
        len(plan({"data": data | {"task": "next-token"}, "model": hub.saved("gpt2")}).specs[0].setup.population.names)
        == 2
    )


def test_perplexities_of_different_tokens_are_never_compared():
    results = run(TEXT, {"sweep.model": [LSTM["model"], hub.saved("gpt2")], "train.rounds": 1})
    assert len(comparison.federations(results)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"model": hub.saved("bert")}, "no weights|no decoder"),
        (lambda: {"model": "mlp"}, "needs `lstm`"),
        (lambda: {"model": {"name": hub.saved("gpt2"), "adapter": "head"}}, "no new head"),
        (lambda: LSTM | {"method": "fedproto"}, "cannot serve next-token"),
        (lambda: LSTM | {"data.text": None}, "Set data.text"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        plan(TEXT, settings())


def test_a_saved_data_set_keeps_its_classes_splits_and_clients():
    datasets = require("datasets")
    images = [Image.new("RGB", (9 + row % 3, 12), (250 * (row % 2), row, 0)) for row in range(60)]
    columns = TABLE.drop_columns("y").to_pydict() | {"image": images, "label": [row % 2 for row in range(60)]}
    whole = datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["dark", "bright"]))
    parts = {"train": whole.select(range(45)), "test": whole.select(range(45, 60)), "extra": whole.select(range(3))}
    datasets.DatasetDict(parts).save_to_disk("saved")
    for data, model, shape in [
        ({"source": "saved", "drop": ["text"]}, "mlp", (3, 64, 64)),
        ({"source": "hf:saved", "drop": ["text"]}, hub.saved("vit"), (3, 8, 8)),
        ({"source": "saved", "text": "text"}, hub.saved("bert"), (128,)),
    ]:
        spec = plan({"data": data | {"client": "site"}, "model": model}).specs[0]
        population = spec.setup.population
        assert population.inputs.stored.shape[1:] == shape and population.names == ["a", "b", "c"]
        assert sorted(population.shares["test"].index) == list(range(45, 60))
        assert np.array(spec.setup.task.labels)[population.labels[:2]].tolist() == ["dark", "bright"]
        assert any("'extra'" in notice for notice in spec.notices)
