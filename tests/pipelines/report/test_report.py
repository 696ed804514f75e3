import csv
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fedkin_pipelines import Results
from fedkin_pipelines.report import comparison, page, tables
from helpers import NARROW, TINY, fedkin, fedkin_run, run

HOSTILE = "<script>document.title='owned'</script>$x^{ & 50%|_"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    methods = ["local", "fedavg", "playerfl", "fedref", "cosmos", "fedprism"]
    sweep = {"sweep": {"method": methods, "seed": [0, 1, 2], "partition.alpha": [0.1, 1]}, "name": HOSTILE}
    return fedkin_run(TINY, NARROW, sweep, out=tmp_path_factory.mktemp("report"))


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(page, "DRAWN_FEDERATIONS", 0)


def test_the_table_holds_the_runs_figures(results, no_pictures):
    rows = list(csv.DictReader(io.StringIO(fedkin("report", results.folder, "--format", "csv").out)))
    (row,) = (
        row for row in rows if (row["method"], row["federation"]) == ("fedprism", "digits, dirichlet 0.1, 4 clients")
    )

    def runs(method):
        return [r for r in results.runs if (r["method"], r["config"]["partition"]["alpha"]) == (method, 0.1)]

    scores = [found["accuracy"] for found in runs("fedprism")]
    low, high = stats.t.interval(0.95, 2, np.mean(scores), stats.sem(scores))
    assert [float(row["score"]), float(row["interval"])] == pytest.approx([np.mean(scores), (high - low) / 2])
    own, alone = (
        np.array([results.clients(r["id"])["accuracy"] for r in runs(name)]) for name in ("fedprism", "local")
    )
    assert float(row["above_local"]) == pytest.approx((own > alone).mean())
    assert len(rows) == 12


def test_noise_is_a_paired_test_against_the_best(results):
    standings, shifted = set(), Results(results.folder)
    for found in shifted.runs:  # so that there are close contenders as well as far ones
        found["accuracy"] += (found["method"] == "fedprism") * (found["seed"] - 1.2) * 0.2
    for federation in comparison.federations(results) + comparison.federations(shifted):
        best, *others = federation.contenders
        for other in others:
            p = stats.ttest_rel(best.values("accuracy"), other.values("accuracy")).pvalue
            assert other.standing == ("" if p < 0.05 else "within noise")
            standings.add(other.standing)
    assert len(standings) == 2


def test_formats_for_a_paper(results, no_pictures):
    markdown, latex = (fedkin("report", results.folder, "--format", form).out for form in ("markdown", "latex"))
    assert markdown.count("\n| fedprism |") == latex.count("\nfedprism & ") == 3
    assert "Friedman" in markdown
    assert latex.isascii()
    assert not re.search(r"[^\\]%", latex)
    assert tables._latex("t", [["a_b"], ["50% & $"]]).count("\\_") == 1
    assert [tables.inert(cell) for cell in ("=1+1", "-1", "@x", "a")] == ["'=1+1", "-1", "'@x", "a"]


@pytest.mark.full
def test_the_page_in_a_browser(results):
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={Path('profile').absolute()}"]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--window-size=1200,1500",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    page.write(results)
    uri = (results.folder / "report.html").as_uri()
    dom = subprocess.run(
        [browser, *flags, "--screenshot=page.png", "--dump-dom", uri], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<script" not in dom
    assert "&lt;script&gt;document.title" in dom
    assert not re.search(r'(src|href)="(?!data:)', dom)
    assert (
        dom.index("<dt>Best</dt>") < dom.index("<dt>For whom</dt>") < dom.index("<dt>Cost</dt>") < dom.index("<figure>")
    )
    titles = ["Learning curves", "against traffic", "gain over local", "which labels", "sensitivity by layer"]
    for title in [*titles, "distances and clusters", "memberships over time", "drift and forgetting"]:
        assert dom.count(f"{title}</h3>") == 2, title
    drawn = np.asarray(Image.open("page.png").convert("RGB"))[900:]
    assert (drawn == (0xD5, 0x5E, 0x00)).all(-1).sum() > 50  # a curve in the second colour: the pictures render


def test_ten_thousand_clients_with_odd_names_give_a_small_page():
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(30_000, 2)), rng.choice([HOSTILE, "$\\bad$"], 30_000), np.arange(30_000) % 10_000)
    train = {"rounds": 2, "per_round": 20, "eval_every": 0, "keep_predictors": False}
    page.write(run({"data.source": data, "model.widths": [], "train": train, "sweep.method": ["local", "fedavg"]}))
    assert "10,000 clients" in Path("out/report.html").read_text()
    assert Path("out/report.html").stat().st_size < 300_000


def test_with_validation_rows_they_alone_choose_the_best(no_pictures):
    results = run(TINY, NARROW, {"sweep.method": ["local", "fedavg"], "split.validation": 0.2})
    local, fedavg = results.runs
    assert local["validation_accuracy"] > fedavg["validation_accuracy"]
    own, shared = (np.array(results.clients(name)["validation_accuracy"]) for name in ("local", "fedavg"))
    fedavg["accuracy"] = 1.0  # however well it does on the test rows
    page.write(results)
    text = Path("out/report.html").read_text()
    assert f"local is best on validation rows, with a test accuracy of {local['accuracy']:.3f}" in text
    assert "There are no validation rows" not in text
    assert "Client by client (on their validation rows, seed 0)" in text
    assert re.search(r"local for clients? ([\d, ]+)", text)[1] == ", ".join(map(str, np.flatnonzero(own > shared)))
    assert [(c.label, c.standing == "best") for c in comparison.federations(results)[0].contenders] == [
        ("fedavg", False),
        ("local", True),
    ]
