"""The manual's commands run, and its reference is the schema's.

Blocks marked `sh`, `python` or `yaml` are run or checked, in the page's order. One whose first line is a comment with
a file's name is saved under that name, for the commands that follow. Blocks marked `bash`, `py` or `yml` are left
alone, since they need a cluster or the reader's own data, or are fragments.
"""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from fedkin import methods
from fedkin_pipelines.backends import simulated
from fedkin_pipelines.config import loading, schema
from fedkin_pipelines.planning import sweeps
from fedkin_pipelines.planning.spec_maker import SpecMaker
from helpers import ROOT, fedkin

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\n")


def pages_with_commands():
    for page in PAGES:
        if BLOCK.search(page.read_text()):
            yield pytest.param(page, id=page.name)


@pytest.mark.full
@pytest.mark.parametrize("page", list(pages_with_commands()))
def test_commands(page, monkeypatch):
    monkeypatch.setattr(simulated, "connect", lambda *_: simulated.InProcess())  # Ray has tests of its own
    monkeypatch.setattr("fedkin_pipelines.tracking.tracker.MlflowSync", lambda *_: None)
    monkeypatch.setattr("fedkin_pipelines.report.page.DRAWN_FEDERATIONS", 0)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "cluster.yaml", ".")
    rows = (f"{i},{('Cleveland', 'Basel')[i % 2]},{40 + i % 23},{i % 7},{i % 23 // 5}\n" for i in range(80))
    Path("patients.csv").write_text("id,hospital,age,chol,num\n" + "".join(rows))
    for kind, text in BLOCK.findall(page.read_text()):
        if name := FILE_NAME.match(text):
            Path(name.group(1)).write_text(text)
            continue
        if kind == "python":
            exec(text, {})
        elif kind == "yaml":
            Path("block.yaml").write_text(text)
        for line in {"sh": text, "yaml": "fedkin run block.yaml --dry-run"}.get(kind, "").splitlines():
            program, *arguments = shlex.split(line)
            ended = fedkin(*arguments, *["data.limit=400"] * (arguments[0] == "run"))
            assert (program, ended.status) == ("fedkin", 0), (line, ended.err)


def test_the_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == fedkin("config").out, "run: fedkin config > docs/config.md"


def test_the_api_page_has_every_public_name():
    shown = re.findall(r"(?m)^::: (\S+)$", (ROOT / "docs/api.md").read_text())
    packages = map(importlib.import_module, ["fedkin", "fedkin_pipelines"])
    assert sorted(shown) == sorted(f"{package.__name__}.{name}" for package in packages for name in package.__all__)


def test_every_method_is_described_and_every_link_leads_somewhere():
    described = (ROOT / "docs/methods.md").read_text()
    assert [name for name in methods.built_in() if f"`{name}`" not in described] == []
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("file", sorted((ROOT / "examples/papers").glob("*.yaml")), ids=lambda file: file.name)
def test_the_papers_configs_are_valid(file):
    """As far as that can be known without their data."""
    raws = [point.with_values(x) for point in sweeps.expand(loading.read(file)) for x in point.grid.candidates()]
    SpecMaker(raws, simulated.SimulatedBackend())
    assert len({str(schema.plain(raw)) for raw in raws}) > 5
