"""What an export holds, what its README says, and what it replaces."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from fedkin import InputError, load_export
from fedkin.exports import card
from fedkin.user_code import user_files
from fedkin_pipelines import Results, serving
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import ROOT, fedkin, run

pytestmark = pytest.mark.filterwarnings("ignore:.*An input example")
X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
QUICK = {"data.source": (X, X[:, 0] > 0, np.arange(60) % 2), "train": {"rounds": 1, "engine": "eager"}}
NET = """
import importlib
from typing import TYPE_CHECKING
from torch import nn
from kit import blocks
if TYPE_CHECKING:
    import unpublished

class net(nn.Linear):
    def __init__(self, shape, classes, gate="soft"):
        super().__init__(shape[0], classes)
        self.gate = importlib.import_module(f"kit.{gate}").gate

    def forward(self, x):
        import late
        return super().forward(self.gate(x)) * blocks.SCALE * late.SCALE

if __name__ == "__main__":
    import driver
"""
MODEL = {
    "net.py": NET,
    "late.py": "SCALE = 2",
    "kit/__init__.py": "",
    "kit/blocks.py": "from .deep.values import SCALE",
    "kit/deep/values.py": "from .. import base\nSCALE = base.ONE",
    "kit/base.py": "ONE = 1",
    "kit/soft.py": "def gate(x): return x.tanh()",
}
OTHERS = {"driver.py": "import unpublished", "unpublished.py": "IDEA = 1", "kit/secret.py": ""}


def write(folder, texts):
    for name, text in texts.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def listed(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("kit", "late", "driver", "unpublished")]:
        del sys.modules[name]


@pytest.fixture
def project(monkeypatch):
    write("project", MODEL | OTHERS)
    monkeypatch.syspath_prepend(Path("project").absolute())
    __import__("driver"), __import__("kit.secret")
    yield Path("project").absolute()
    forget()


@pytest.fixture
def released():
    return Results(shutil.copytree(ROOT / "tests/formats/1/results", "results"))


def test_only_the_models_code_is_stored_and_exported(project):
    results = run(QUICK, {"model": ["project/net.py:net", "mlp"], "method": "local"})
    (home,) = results.folder.glob("runs/*/predictors/code/*")
    assert listed(home) == set(MODEL)
    assert set(user_files.files_of(project / "net.py")) == {project / name for name in MODEL | OTHERS}
    write(home, OTHERS)  # as earlier releases did
    results.export("all")
    plain = {"README.md", "export.json", "weights.safetensors"}
    assert listed("all/1") == plain
    expected = load_export("all/0").probabilities(X)
    shutil.rmtree(project)
    forget()
    shutil.move("all/0", "moved")
    assert load_export("moved").probabilities(X).tolist() == expected.tolist()
    assert listed("moved") == plain | {f"code/{home.name}/{name}" for name in MODEL}


def test_an_export_uses_its_own_neighbours(project):
    run(QUICK, {"model": "project/net.py:net"}).export("first", client="0")
    shutil.copytree("first", "second")
    next(Path("second").rglob("late.py")).write_text("SCALE = 0")
    first, second = load_export("first"), load_export("second")
    assert (second.probabilities(X) == 0.5).all()
    assert (first.probabilities(X) != 0.5).all()
    assert sys.modules["late"].__file__ == str(project / "late.py")


def test_imports_from_the_projects_root(project):
    write(project, {"kit/model.py": "from kit.base import ONE\nimport late"})
    found = user_files.code_of(project / "kit/model.py")
    assert set(map(str, found)) == {"model.py", "kit/__init__.py", "kit/base.py", "late.py"}


@pytest.mark.parametrize("with_list", [True, False])
def test_exporting_again_leaves_nothing_stale(project, released, with_list):
    run(QUICK, {"model": "project/net.py:net"}).export("model", client="0")
    if not with_list:
        about = json.loads(Path("model/export.json").read_text())
        del about["files"]
        Path("model/export.json").write_text(json.dumps(about))
        Path("model/README.md").unlink()
    write("model", {"notes.txt": "mine", "model.onnx": "mine"})
    released.export("model", client="east")
    assert set(os.listdir("model")) == {"README.md", "export.json", "weights.safetensors", "notes.txt", "model.onnx"}


@pytest.mark.parametrize("name", ["README.md", "model.onnx", "export.json"])
def test_a_users_file_in_an_export_stays(released, name):
    released.export("all")
    shutil.rmtree("all/east")
    Path("all/west", name).write_text('{"format": 1}')
    ended = fedkin("export", "results", "--to", "all", "--onnx")
    assert (ended.status, "all/west" in ended.err, Path("all/east").exists()) == (2, True, False), ended.err
    assert Path("all/west", name).read_text() == '{"format": 1}'


@pytest.mark.parametrize("name", ["README.md", "weights.safetensors", "export.json"])
def test_a_link_in_an_export_stays(released, name):
    released.export("model", client="east")
    Path("model", name).rename("kept")
    Path("model", name).symlink_to("../kept")
    with pytest.raises(InputError, match="is a link"):
        released.export("model", client="west")
    assert load_export("model").about["client"] == "east"


def test_the_readme_of_released_results(released):
    released.export("model", client="north")
    text = Path("model/README.md").read_text()
    assert "Its accuracy is **0.667** on this client's own 3 test rows" in text
    for part in ('`"fedprism"`', '`"a"`, `"b"`', '| `"dose"` | number |', "no formal privacy", "from a single row"):
        assert part in text
    assert [word for word in ("east", "west", "1.000", "onnx") if word in text] == []


def test_the_readme_of_dates_limits_and_hostile_names():
    name = "a|b `c` <script>x</script> [l](http://x)\n# h \u2028*"
    number = {"kind": "number", "mean": 1.5, "deviation": 2.0, "gaps": True}
    columns = [
        number | {"name": "gone", "unused": True},
        number | {"name": name, "limits": True, "unit": name},
        number | {"name": "born", "kind": "date", "gaps": False},
        {"name": "kind", "kind": "category", "categories": ["", name]},
    ]
    about = dict.fromkeys(("run", "client", "method", "label"), name) | {
        "labels": [name, "b"],
        "models": {"mlp": {"name": "mlp"}},
        "reading": {"rename": {name: "born"}, "recode": {"kind": {name: "x"}}},
        "preprocessing": {"kind": "features", "shape": [6], "pixels": False, "columns": columns},
    }
    text = card.render(about, onnx=True, code=False)
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline", "softbreak"}
    assert not any("script" in child.content for child in inline if child.type == "text")
    assert json.loads(inline[1].content) == name
    assert "gone" not in text
    for part in (
        'else 0 |\n| 3 | `"born"` | `(x - 1.5) / 2.0`',
        "1970",
        "fewer than 5",
        "`data.rename` and `data.recode`",
    ):
        assert part in text
    inputs = serving.signature(about).inputs
    assert (inputs.required_input_names(), inputs.optional_input_names()) == ([name, "kind"], ["gone", "born"])


def saved(folder):
    mlflow, signature = import_mlflow(), serving.signature(load_export(folder).about)
    options = {"loader_module": serving.__name__, "pip_requirements": [], "signature": signature}
    mlflow.pyfunc.save_model("served", data_path=folder, **options)
    return mlflow.pyfunc.load_model("served")


def test_the_signature_takes_ordinary_tables(released):
    from mlflow.pyfunc.scoring_server import infer_and_parse_data

    released.export("model", client="east")
    served, own = saved("model"), load_export("model")
    assert served.metadata.get_input_schema().input_names() == ["colour", "dose"]
    assert served.metadata.get_output_schema().input_names() == ["prediction", "probability_a", "probability_b"]
    for dose in ([1, 2], [1.5, None], ["1.5", "NA"], [None, None], pd.array([1, None], "Int64")):
        for colour in (["red", None], [1, 2]):
            table = pd.DataFrame({"extra": "2020-01-01", "dose": dose, "colour": colour}, index=[7, 3])
            expected, rows = own.probabilities(table)[:, 1], json.loads(table.to_json(orient="records"))
            sent = [{key: rows} for key in ("dataframe_records", "inputs")]
            for given in (table, *(infer_and_parse_data(x, served.metadata.get_input_schema()) for x in sent)):
                assert served.predict(given)["probability_b"].tolist() == pytest.approx(expected)


def test_a_served_model_answers_csv_json_and_a_frame_as_predict_does():
    from mlflow.pyfunc.scoring_server import invocations

    rows = pd.DataFrame({"ward": ["042", "250", "NA"] * 20, "code": ["1.10", "1.1", "V2", "V2"] * 15, "y": X[:, 0] > 0})
    data = {"source": rows, "label": "y", "categorical": ["ward", "code"], "recode": {"ward": {"NA": "north"}}}
    run({"data": data, "partition": {"kind": "iid", "clients": 1}, "train": QUICK["train"]}).export("model", client="0")
    served, new = saved("model"), rows[["ward", "code"]][:3].assign(code=["1.10", "1.1", "1.1"])
    new.to_csv("new.csv", index=False)
    expected = load_export("model").probabilities("new.csv")[:, 1]
    as_json = json.dumps({"dataframe_records": new.to_dict("records")})
    for body, kind in ((Path("new.csv").read_text(), "text/csv"), (as_json, "application/json")):
        answer = json.loads(invocations(body, kind, served, served.metadata.get_input_schema()).response)
        assert [row["probability_true"] for row in answer["predictions"]] == pytest.approx(expected)
    without_zeros = new[:2].astype({"ward": int})
    assert served.predict(without_zeros)["probability_true"].tolist() == pytest.approx(expected[:2])


@pytest.mark.parametrize("x", [X.astype(float), np.arange(960, dtype=np.uint8).reshape(60, 1, 4, 4)])
def test_the_signature_takes_arrays(x):
    run(QUICK, {"data.source": (x, *QUICK["data.source"][1:])}).export("model", client="0")
    assert saved("model").predict(x).iloc[:, 1:3].to_numpy() == pytest.approx(load_export("model").probabilities(x))


FROM_THE_ENVIRONMENT = """
import os
from torch import nn

WIDTH = int(os.environ.get("NET_WIDTH", 2))
UNUSED = os.environ.get("NET_TOKEN"), os.environ.get("NET_NOTES")

class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * float(os.environ.get("NET_SCALE", 1))

def net(shape, classes):
    return Scaled(nn.Linear(shape[0], WIDTH), nn.Linear(WIDTH, classes))
"""


def test_an_export_keeps_the_settings_that_its_code_read_from_the_environment(monkeypatch):
    Path("scaled.py").write_text(FROM_THE_ENVIRONMENT)
    with monkeypatch.context() as training:
        for name, value in {"WIDTH": "5", "SCALE": "3", "TOKEN": "made-up", "NOTES": "/home/anna"}.items():
            training.setenv(f"NET_{name}", value)
        results = run(QUICK, {"model": "scaled.py:net", "method": "fedavg"})
        results.export(to="exported", client="0")
        shutil.copytree("exported", "handed over")
        expected = load_export("exported").probabilities(X)
    export = load_export("handed over")
    assert np.array_equal(export.probabilities(X), expected)
    assert [x["variables"] for x in export.about["models"].values()] == [{"NET_SCALE": "3", "NET_WIDTH": "5"}]
    assert "NET_SCALE" not in os.environ
