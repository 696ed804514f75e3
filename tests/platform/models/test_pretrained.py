"""`hf:` models, with peft and transformers as the oracles."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import hub
from fedkin import InputError, load_export
from fedkin.hub import backbone
from fedkin.hub.libraries import require
from fedkin.methods._lora import part
from fedkin.methods.fedex_lora import products
from fedkin_actors import serialisation
from fedkin_pipelines import Results
from fedkin_pipelines.verdict import comparison
from helpers import fedkin, finish, keys, plan, run, served, spawn, state_of, vector

TABLE = hub.texts()
TEXT = {"data": {"source": TABLE, "text": "text", "label": "y", "client": "site"}}
BRIEF = {"train": {"rounds": 2, "lr": 0.3, "batch": 16, "eval_every": 0}}


def model(kind, **options):
    return {"model": {"name": hub.saved(kind), **options}}


def pictures(count=24):
    random = np.random.default_rng(0)
    for number in range(count):
        (folder := Path("images", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 128 * (1 + number % 2), (*random.integers(12, 40, 2), 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    return {"data.source": "images", "partition": {"kind": "iid", "clients": 2}}


def in_peft():
    theirs, reader = hub.by_recipe("export")
    assert list(theirs.config.id2label.values()) == load_export("export").labels
    return theirs, reader


@pytest.mark.parametrize(
    ("kind", "options", "method"),
    [
        ("bert", {"rank": 2, "alpha": 6}, "fedavg"),
        ("distilbert", {}, "fedsa-lora"),
        ("distilbert", {"adapter": "head"}, "fedper"),
        ("gpt2", {}, "fedex-lora"),
    ],
)
def test_an_export_of_text_gives_pefts_logits(kind, options, method):
    results = run(TEXT, BRIEF, model(kind, **options), {"method": method})
    assert results.runs[0]["engine"] == "stacked"
    results.export("export", client="b")
    theirs, tokenizer = in_peft()
    said = TABLE["text"].to_pylist()
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor([tokenizer(x)["input_ids"]])).logits for x in said]).softmax(1)
    found = load_export("export").probabilities(said)
    assert found == pytest.approx(expected.numpy(), abs=1e-5)
    scored = results.predictions().to_pandas().query("client == 'b'")
    assert found[scored["row"], 0] == pytest.approx(scored["p_lower"].to_numpy(), abs=1e-5)


@pytest.mark.parametrize(("kind", "method"), [("vit", "fedavg"), ("timm", "fedex-lora")])
@pytest.mark.full
def test_an_export_of_images_gives_pefts_logits_after_the_models_own_processor(kind, method):
    run(pictures(8), BRIEF, model(kind), {"method": method, "train.lr": 0.02}).export("export", client="0")
    theirs, processor = in_peft()
    images = [Image.open(path) for path in sorted(Path("images/a").iterdir())]
    with torch.no_grad():
        expected = theirs(pixel_values=processor(images, return_tensors="pt")["pixel_values"]).logits.softmax(1)
    assert load_export("export").probabilities("images/a") == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.full
def test_the_recipe_for_peft_runs_in_a_process_without_fedkin():
    run(TEXT, BRIEF, model("bert")).export("export", client="b")
    code = f"{hub.recipe('export')}\nprint(model.config.id2label)"
    said = subprocess.check_output([sys.executable, "-c", code], cwd="export", text=True)
    assert said.strip() == "{0: 'lower', 1: 'upper'}"


def test_a_step_is_that_of_peft():
    whole = {"method": "central", "train": {"rounds": 3, "batch": 1000, "lr": 0.5, "eval_every": 0}}
    server = served(TEXT, model("bert"), whole)
    setup, peft = server.setup, require("peft")
    base = require("transformers").AutoModelForSequenceClassification.from_pretrained(hub.saved("bert")[3:])
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    learned = {
        key.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", ""): value
        for key, value in theirs.named_parameters()
        if value.requires_grad
    }
    assert learned.keys() == setup.initial(None, 0).keys()
    for key, value in setup.initial(None, 0).items():
        learned[key].data.copy_(value)
    rows = setup.population.rows(-1, "train")
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(hub.saved("bert")[3:])
    batch = tokenizer(TABLE["text"].take(rows.index).to_pylist(), padding=True, return_tensors="pt")
    optimizer = torch.optim.SGD(learned.values(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        theirs(**batch, labels=rows.labels).loss.backward()
        optimizer.step()
    for key, value in learned.items():
        torch.testing.assert_close(server.state[key], value.detach(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "more",
    [
        {"method": "ditto", "train.momentum": 0.5, "train.clip_norm": 0.5},
        {"method": "feddpa", "train.optimizer": "adamw", "train.lr": 0.003, "train.weight_decay": 0.1},
    ],
)
def test_the_engines_agree(more):
    stacked, eager = (run(TEXT, BRIEF, model("bert"), more, {"train.engine": x}, out=x) for x in ("stacked", "eager"))
    assert [stacked.runs[0]["engine"], eager.runs[0]["engine"]] == ["stacked", "eager"]
    assert stacked.runs[0]["loss"] == pytest.approx(eager.runs[0]["loss"], rel=1e-4)
    torch.testing.assert_close(vector(stacked), vector(eager), rtol=1e-3, atol=1e-4)


def test_the_base_is_in_no_message_and_no_file():
    spec = plan(TEXT, model("bert")).specs[0]
    base = backbone.backbone(spec.models["hf:bert"].base, "text").network
    planted = base.bert.encoder.layer[0].attention.self.query.weight[0].numpy().tobytes()
    assert planted in (Path(hub.saved("bert")[3:]) / "model.safetensors").read_bytes()
    assert planted not in serialisation.dumps(spec.setup.models)
    results = run(TEXT, BRIEF, model("bert"))
    assert not any(planted in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert results.runs[0]["config"]["model"]["revision"] == spec.models["hf:bert"].base.revision
    assert results.runs[0]["bytes_up"] == 2 * 3 * 4 * (2 * 2 * 2 * 8 * 16 + 2 * 17)


def test_a_changed_base_is_another_run_and_an_export_refuses_it():
    shutil.copytree(hub.saved("bert")[3:], "mine")
    first = run(TEXT, BRIEF, {"model": "hf:mine"})
    first.export("export", client="a")
    expected = load_export("export").probabilities(["Apple red"])
    shutil.copytree("mine", "kept")
    Path("mine/config.json").write_text(
        json.dumps(json.loads(Path("mine/config.json").read_text()) | {"hidden_act": "relu"})
    )
    assert plan(TEXT, BRIEF, {"model": "hf:mine"}).specs[0].id != first.runs[0]["id"]
    with pytest.raises(InputError, match="has changed"):
        load_export("export")
    shutil.copytree("kept", "export/base")
    assert load_export("export").probabilities(["Apple red"]) == pytest.approx(expected)


def test_case_reaches_the_model_and_the_bag_of_words_meets_it_in_one_federation():
    sweep = {"sweep.model": [hub.saved("bert"), "linear"], "train": {"rounds": 8, "optimizer": "adam", "lr": 0.02}}
    results = run(TEXT, sweep, {"train.eval_every": 0})
    assert results.runs[0]["accuracy"] > 0.85 > 0.7 > results.runs[1]["accuracy"]
    assert len(comparison.federations(results)) == 1
    lower = TABLE.set_column(0, "text", [[text.lower() for text in TABLE["text"].to_pylist()]])
    assert plan(TEXT, sweep, {"train.eval_every": 0, "data.source": lower}).specs[0].id != results.runs[0]["id"]


def test_different_bases_get_their_own_tokens():
    both = {"model": [hub.saved("bert"), hub.saved("distilbert")]}
    results = run(TEXT, BRIEF, both, {"sweep.method": ["local", "fedproto", "fedmd"]})
    assert results.ok
    alone = run(TEXT, BRIEF, model("distilbert"), {"method": "local", "split.public": 24}, out="alone")
    for place, own in enumerate((results, alone)):
        own.export(str(place), client="b", run="local")
    found = [load_export(str(place)).probabilities(TABLE) for place in range(2)]
    assert found[0] == pytest.approx(found[1], abs=1e-5)


def test_rows_of_ids_and_a_mask_give_what_their_text_gives():
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(hub.saved("bert")[3:])
    encoded = tokenizer(TABLE["text"].to_pylist(), padding=True, return_tensors="np")
    x = np.stack([encoded["input_ids"], encoded["attention_mask"]], 1)
    results = run(
        BRIEF, model("bert"), {"data.source": (x, TABLE["y"].to_numpy(), TABLE["site"].to_numpy())}, out="ids"
    )
    assert results.runs[0]["digest"] == run(TEXT, BRIEF, model("bert")).runs[0]["digest"]
    results.export("export", client="a")
    scored = results.predictions().to_pandas().query("client == 'a'")
    assert load_export("export").probabilities(x)[scored["row"], 0] == pytest.approx(scored["p_lower"], abs=1e-5)


def test_pick_takes_the_inputs_of_its_members():
    items = [model("bert") | {"method": name} for name in ("local", "fedavg")]
    results = run(TEXT, BRIEF, {"split.validation": 0.3, "sweep.runs": [*items, {"method": "pick"}]})
    results.export("export", run="pick", client="a")
    scored = results.predictions("pick").to_pandas().query("client == 'a' and part == 'test'")
    assert load_export("export").probabilities(TABLE)[scored["row"], 0] == pytest.approx(scored["p_lower"], abs=1e-5)
    for other in (model("distilbert"), model("bert", length=8), {}, model("bert") | {"method": "fedex-lora"}):
        with pytest.raises(InputError, match="same inputs"):
            plan(TEXT, {"split.validation": 0.3, "sweep.runs": [items[0], other, {"method": "pick"}]})


def test_the_lora_methods_send_what_they_say():
    sizes = {name: run(TEXT, BRIEF, model("bert"), {"method": name}).runs[0] for name in ("ffa-lora", "fedsa-lora")}
    factor, head = 2 * 3 * 4 * (2 * 2 * 8 * 16), 2 * 3 * 4 * 2 * 17
    assert [own["bytes_up"] for own in sizes.values()] == [factor + head, factor]


def test_fedex_is_the_mean_of_the_clients_products():
    once = {"train.rounds": 1, "train.epochs": 12}
    server, local = (served(TEXT, BRIEF, once, model("bert"), {"method": name}) for name in ("fedex-lora", "local"))
    each = [products(state_of(local, client)["own"]) for client in range(3)]
    expected = (each[0] + each[1] + each[2]) / 3
    assert (products(server.state) - expected).norm() > 0.01 * expected.norm()
    assert (products(server.state) + part(server.state, "residual") - expected).norm() < 1e-4 * expected.norm()


def test_feddpa_mixes_by_a_rows_likeness_to_the_clients_own():
    results = run(TEXT, BRIEF, model("bert"), {"method": {"name": "feddpa", "samples": 1000, "share": 0.4}})
    results.export("export", client="a")
    export, held = load_export("export"), set(results.predictions()["row"].to_pylist())
    (module,), x = export.fitted_models, torch.tensor(export.prepare(TABLE).stored).long()
    with torch.no_grad():
        z = nn.functional.normalize(module._features(x, None), dim=1)
        share = 0.4 * (z @ z[[row for row in range(0, len(x), 3) if row not in held]].T).mean(1).clamp_min(0)
        expected = module.classifier(module._features(x, share)).softmax(1)
    assert export.probabilities(TABLE) == pytest.approx(expected.numpy(), abs=1e-5)
    assert "mixes two adapters" in Path("export/README.md").read_text()
    assert not Path("export/adapter/adapter_config.json").exists()


def test_a_head_passes_each_row_through_the_base_once_for_a_sweep(monkeypatch):
    sweep = {"sweep": {"method": ["fedavg", "fedproto", "ditto"], "seed": [0, 1]}}
    experiment, passed, whole = (TEXT, BRIEF, model("bert", adapter="head"), sweep), [], backbone.Backbone.__call__
    monkeypatch.setattr(backbone.Backbone, "__call__", lambda self, x, *rest: passed.append(len(x)) or whole(self, x))
    recalled = run(*experiment)
    assert sum(count for count in passed if count > 2) == len(TABLE)  # planning tries two rows
    monkeypatch.setattr("fedkin_pipelines.running.feature_cache._may_have_front", lambda *_: False)
    for found, expected in zip(recalled.runs, run(*experiment, out="plain").runs):
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def partly_frozen(shape, classes):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 128, 3))
            self.drop, self.late, self.head = nn.Dropout(0.3), nn.Linear(128, 16), nn.Linear(17, classes)
            self.front.requires_grad_(False)

        def forward(self, x):
            z = self.front(x * 2).relu().mean((2, 3))
            return self.head(torch.cat([self.late(self.drop(z)), x.view(x.size(0), -1).mean(1, True)], 1))

    return Net()


@pytest.mark.parametrize("augment", [False, True])
def test_any_frozen_front_is_recalled_and_changes_nothing(monkeypatch, augment):
    own = BRIEF, {"model": partly_frozen, "data.limit": 200, "partition.clients": 3, "train.augment": augment}
    passed, convolve = [], nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda self, x: passed.append(len(x)) or convolve(self, x))
    recalled, count = run(*own, {"train.rounds": 8}), sum(passed)
    monkeypatch.setattr("fedkin_pipelines.running.feature_cache._may_have_front", lambda *_: False)
    plain = run(*own, {"train.rounds": 8, "train.engine": "eager"}, out="plain")
    torch.testing.assert_close(vector(recalled), vector(plain), rtol=1e-4, atol=1e-5)
    assert (count < 2 * 2 * 200) != augment


def test_the_whole_model_can_be_trained_and_privately_only_its_adapters():
    whole = run(TEXT, BRIEF, model("bert", adapter="none"), {"train.lr": 0.05})
    whole.export("export", client="a")
    scored = whole.predictions().to_pandas().query("client == 'a'")
    assert load_export("export").probabilities(TABLE)[scored["row"], 0] == pytest.approx(scored["p_lower"], abs=1e-5)
    private = run(TEXT, BRIEF, model("bert"), {"method": "ffa-lora", "privacy.epsilon": 3}, out="private").runs[0]
    assert 2.5 < private["epsilon"] <= 3 and private["bytes_up"] < whole.runs[0]["bytes_up"] / 10


def wrapper(shape, classes):
    inner = require("transformers").AutoModel.from_pretrained(hub.saved("bert")[3:])
    inner.resize_token_embeddings(4096, mean_resizing=False)

    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).pooler_output)

    return Net(inner, nn.Linear(16, classes))


def test_refusals(monkeypatch):
    Path("pickled").mkdir()
    shutil.copy(Path(hub.saved("bert")[3:], "config.json"), "pickled")
    Path("pickled/pytorch_model.bin").write_bytes(b"")
    shutil.copytree(hub.saved("bert")[3:], "remote")
    Path("remote/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    Path("remote/own.py").write_text("open('ran', 'w')")
    for settings, message in [
        ({"model": "hf:pickled"}, "no .safetensors"),
        ({"model": "hf:remote"}, "runs no code"),
        ({"model": "hf:./absent"}, "no config.json"),
        ({"model": wrapper, "data.tokens": 8}, "hashed words"),
        ({"method": "ffa-lora"}, "needs LoRA"),
        (model("bert", adapter="head", rank=2), "rank has no effect"),
        (model("bert", targets=["qeury"]), "query"),
        (model("bert") | {"method": "heterofl"}, "is pretrained"),
        (model("bert") | {"data.text": None}, "needs text"),
        ({"model": [hub.saved("bert"), "mlp"], "method": "local"}, "cannot share a run"),
    ]:
        with pytest.raises(InputError, match=message):
            plan(TEXT, settings)
    assert not Path("ran").exists()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install" in fedkin("run", "model=hf:some/name").err


def test_through_ray_and_across_a_resume(head):
    TABLE.to_pandas().to_csv("texts.csv", index=False)
    settings = TEXT, BRIEF, {"data.source": "texts.csv", "train.engine": "eager", "method": "fedper"}
    sweep = {"sweep.model": [hub.saved("bert"), {"name": hub.saved("bert"), "adapter": "head"}]}
    run(*settings, sweep, {"train.rounds": 1}, out="ray")
    ray = {"cluster.address": head.address, "cluster.actors": 2, "tracking.enabled": False}
    process = spawn(
        "run",
        *keys({"data": TEXT["data"] | {"source": "texts.csv"}}, *settings[1:], sweep, ray),
        "--out",
        "ray",
        env=head.env,
    )
    here = run(*settings, sweep)
    finish(process)
    assert [own["digest"] for own in Results("ray").runs] == [own["digest"] for own in here.runs]


@pytest.mark.parametrize(("kind", "half"), [("bert", torch.bfloat16), ("gpt2", torch.float16)])
def test_a_base_keeps_the_type_of_its_checkpoint_and_gives_what_float32_gives(kind, half, monkeypatch):
    for name in ("half", "widened"):
        shutil.copytree(hub.saved(kind)[3:], name)
        require("transformers").AutoModel.from_pretrained(name).to(half).save_pretrained(name)

    def trained(name):
        settings = (TEXT, BRIEF, {"model": f"hf:{Path(name).resolve()}", "method": "fedavg"})
        (spec,) = plan(*settings).specs[0].models.values()
        matrices = [x for x in backbone.backbone(spec.base, "text").network.parameters() if x.dim() == 2]
        return {matrix.dtype for matrix in matrices}, vector(run(*settings, out=f"out-{name}"))

    types, found = trained("half")
    monkeypatch.setattr(backbone.Backbone, "keep_checkpoint_type", lambda _: None)
    widened_types, expected = trained("widened")
    assert (types, widened_types) == ({half}, {torch.float32})
    assert torch.allclose(found, expected, atol=1e-6)
