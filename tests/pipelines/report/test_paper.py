"""The table and the figures for a paper."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fedkin_pipelines import Results
from fedkin_pipelines.report import page
from fedkin_pipelines.report.plots import learning_curves, ranks, sensitivity, sheets
from fedkin_pipelines.report.tables import paper_table
from fedkin_pipelines.report.tables.results_grid import ResultsGrid
from helpers import NARROW, TINY, fedkin, run

ODD = "[α_1] 50% & $x^{ \\input{x} <b>|*é"
ITEMS = [{"method": "local", "label": ODD}, {"method": "ditto"}, {"label": "=Slow", "train.lr": 1e-6}]
BASE = TINY | NARROW | {"train.lr": 0.2, "sweep.seed": [0, 1]}
BY = ("--by", "partition.alpha")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(BASE, {"sweep.runs": ITEMS, "sweep.partition.alpha": [0.2, 2.0]}, out=tmp_path_factory.mktemp("paper"))


@pytest.fixture(autouse=True)
def no_pictures_in_the_page(monkeypatch):
    monkeypatch.setattr(page, "DRAWN_FEDERATIONS", 0)


def runs_of(results, method, alpha):
    return [run for run in results.runs if (run["method"], run["config"]["partition"]["alpha"]) == (method, alpha)]


def test_one_table_in_three_forms(results):
    printed = {
        form: fedkin("report", results.folder, *BY, "--format", form).out for form in ("csv", "markdown", "latex")
    }
    rows = list(csv.DictReader(io.StringIO(printed["csv"])))
    assert [row["method"] for row in rows] == [ODD, "ditto", "'=Slow"]
    for alpha in (0.2, 2.0):
        means = [
            100 * np.mean([x["accuracy"] for x in runs_of(results, m, alpha)]) for m in ("local", "ditto", "fedavg")
        ]
        assert [float(row[f"alpha={alpha}"]) for row in rows] == pytest.approx(means)
        marks = [row[f"alpha={alpha} mark"] for row in rows]
        assert marks == ["top" if mean == max(means) else "unsure" for mean in means[:2]] + [""]
        assert f"**{max(means):.1f} ± " in printed["markdown"]
        assert rf"\textbf{{{max(means):.1f} $\pm$ " in printed["latex"]
    assert printed["latex"].count(r"\toprule") == 1
    assert all(words in printed["markdown"] for words in ("95% confidence", "2 seeds", "also differ in train.lr"))


def test_a_dagger_means_within_noise_and_only_validation_rows_make_a_best():
    near_twins = {"sweep.train.lr": [0.2, 0.201], "data.limit": None, "split.validation": 0.15}
    rows = list(csv.reader(io.StringIO(paper_table.render(ResultsGrid(run(TINY, NARROW, near_twins)), "csv"))))
    assert {row[-1] for row in rows[1:]} <= {"best", "top", "tied"}
    far_ahead = near_twins | {"sweep.train.lr": [0.2, 1e-6]}
    assert paper_table.render(ResultsGrid(run(TINY, NARROW, far_ahead)), "csv").splitlines()[1].endswith(",best")
    for form in ("csv", "markdown"):
        assert "best" not in paper_table.render(
            ResultsGrid(run(TINY, NARROW, far_ahead, {"split.validation": 0})), form
        )


def test_the_caption_tells_what_the_headings_hide():
    items = [{"train.lr": 0.1}, {"train.lr": 1e30}, {"method": "local", "model.widths": [200, 200], "train.lr": 0.1}]
    text = paper_table.render(ResultsGrid(run(TINY, NARROW, {"sweep.runs": items}), ["train.lr"]), "markdown")
    assert "every run failed: digits" in text and "also differ in model.widths" in text
    items = [{"train.lr": 0.1}, {"label": "Tuned", "tune": {"train.lr": [0.2, 0.3]}}]
    tuned = run(TINY, NARROW, {"sweep.runs": items, "split.validation": 0.2})
    assert "For Tuned, train.lr is tuned" in paper_table.render(ResultsGrid(tuned, ["train.lr"]), "markdown")


@pytest.mark.full
def test_the_files_compile(results):
    assert fedkin("report", results.folder, *BY, "--figures", "paper").status == 0
    stems = ["clients", "critical-difference", "curves-bytes", "curves-rounds", "sensitivity-partition.alpha"]
    for form in ("pdf", "svg"):
        assert sorted(path.stem for path in Path("paper").glob(f"*.{form}")) == stems
    assert not any(b"/Type3" in path.read_bytes() for path in Path("paper").glob("*.pdf"))
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed (Debian: texlive-latex-recommended)")
    details = fedkin("report", results.folder, "--format", "latex").out
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\input{figures}"
    Path("paper/all.tex").write_text(f"{start}\n{details}\\end{{document}}")
    line = ["pdflatex", "-halt-on-error", "-no-shell-escape", "all.tex"]
    done = subprocess.run(line, cwd="paper", capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout


def test_the_figures_draw_the_runs_numbers(results):
    board, own = ResultsGrid(results), runs_of(results, "ditto", 2.0)
    by_rounds, by_bytes = (sheet.figure.axes[2].lines[1] for sheet in learning_curves.figures(board))
    scores = 100 * np.mean([results.rounds(x["id"])["accuracy"] for x in own], 0)
    assert by_rounds.get_xydata() == pytest.approx(np.column_stack([[1, 2, 3], scores]))
    assert by_bytes.get_xydata()[-1] == pytest.approx([own[0]["bytes_up"] + own[0]["bytes_down"], scores[-1]])
    (sheet,) = sensitivity.figures(board)
    assert sheet.figure.axes[1].lines[1].get_xydata()[-1] == pytest.approx([2.0, scores[-1]])


def test_the_critical_difference_is_demsars():
    assert ranks.critical_difference(4, 14) == pytest.approx(1.25, abs=0.005)  # his section 3.2.2
    assert ranks.cliques([1, 1.5, 2.4, 4, 6], 1) == [(0, 1), (1, 2)]


def test_twenty_methods_share_no_look_in_a_panel():
    rows = sheets.styled_rows(list(map(str, range(20))))
    assert [len({style["color"] for style in row.values()}) for row in rows] == list(map(len, rows)) == [7, 7, 6]


def test_folders_are_joined_and_keep_their_own_reports(results):
    other = run(BASE, {"sweep.method": ["ditto", "fedper"], "partition.alpha": 2.0, "sweep.seed": [1, 2]})
    page.write(other)
    before = Path("out/report.html").read_bytes()
    ended = fedkin("report", "out", results.folder, *BY, "--format", "markdown")
    rows = {line.split(" | ")[0]: line.split(" | ")[1:] for line in ended.out.splitlines() if line.startswith("| ")}
    seeds = {x["seed"]: x["accuracy"] for x in runs_of(results, "ditto", 2.0) + runs_of(other, "ditto", 2.0)}
    assert f"{100 * np.mean(list(seeds.values())):.1f} ± " in rows["| ditto"][0]
    assert ["‡" in rows[name][0] for name in ("| ditto", "| fedper")] == [False, True]
    assert rows["| fedper"][1] == "– |"
    assert fedkin("report", "out", results.folder, "--figures", "out").status == 2
    assert Path("out/report.html").read_bytes() == before
    assert len(Results("out", results.folder).runs) == 12 + 3


def test_a_key_of_one_method_across_and_failures():
    results = run(BASE, {"sweep.method": ["local", "fedprox"], "sweep.method.mu": [0.01, 1e30]})
    lines = paper_table.render(ResultsGrid(results, ["method.mu"]), "text").splitlines()
    assert lines[1].split() == ["method", "mu=0.01", "mu=1e+30"]
    assert len(set(re.findall(r"[\d.]+ ± [\d.]+", lines[2]))) == 1
    assert re.fullmatch(r"fedprox .* ± .* failed", lines[3])


@pytest.mark.parametrize(("key", "words"), [("partition.alhpa", "partition.alpha"), ("seed", "means over splits")])
def test_a_wrong_key_is_refused(results, key, words):
    ended = fedkin("report", results.folder, "--by", key)
    assert (ended.status, words in ended.err) == (2, True)


def test_a_users_own_table_is_not_replaced(results, monkeypatch):
    monkeypatch.setattr("fedkin_pipelines.report.figure_folder.DRAWN", ())
    assert [fedkin("report", results.folder, "--figures", "paper").status for _ in range(2)] == [0, 0]
    Path("paper/table.tex").write_text("mine")
    assert fedkin("report", results.folder, "--figures", "paper").status == 2
    assert Path("paper/table.tex").read_text() == "mine"


def test_long_tables(results):
    rounds, clients = results.all_rounds().to_pandas(), results.all_clients().to_pandas()
    assert (len(rounds), len(clients)) == (12 * 3, 12 * 4)
    own = rounds.query("variant == 'ditto' and `partition.alpha` == 2 and seed == 1")
    assert own["accuracy"].tolist() == results.rounds(runs_of(results, "ditto", 2.0)[1]["id"])["accuracy"].to_pylist()
    means = clients.groupby("id")["accuracy"].mean()
    assert [means[found["id"]] for found in results.runs] == pytest.approx(results.table["mean_accuracy"].to_pylist())
