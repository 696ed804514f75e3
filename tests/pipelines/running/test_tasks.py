"""Each task from a table to its figures, its report and its export."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn import linear_model, metrics

from fedkin import InputError, load_export, methods
from fedkin.api.method import traits_of
from fedkin_pipelines import Results
from fedkin_pipelines.verdict.comparison import federations
from fedkin_pipelines.verdict.joining import JoiningVerdict
from grids import IN_GRIDS_ON_ANY_MODEL
from helpers import HERE, fedkin, finish, keys, light, near, plan, run, spawn, vector

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")
INPUTS = ["a", "b", "c"]
TASKS = {
    "classification": {"label": "ill"},
    "regression": {"label": "grams", "task": "regression"},
    "multilabel": {"label": ["ill", "lame"]},
    "survival": {"label": "died", "time": "days"},
}


def patients(rows=400):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=INPUTS).assign(site=random.choice(list("NSEW"), rows))
    risk, noise = (frame.a - 0.7 * frame.b).to_numpy(), random.normal(size=(3, rows))
    death, leaving = random.exponential(np.exp(-risk)), random.exponential(2, rows)
    return frame.assign(
        ill=np.where(risk + noise[0] > 1, "yes", "no"),
        lame=np.where(np.arange(rows) % 9, 1.0 * (frame.b + noise[1] > 0), np.nan),
        grams=(3200 + 400 * risk + 200 * noise[2]).round(),
        days=np.ceil(100 * np.minimum(death, leaving)),
        died=1 * (death < leaving),
    )


def study(task, **more):
    data = TASKS[task]
    patients()[[*INPUTS, "site", *np.ravel(data["label"]), *filter(None, [data.get("time")])]].to_csv(
        "t.csv", index=False
    )
    settings = {"data": {"source": "t.csv", "client": "site", **data}, "model": {"name": "mlp", "widths": [8]}}
    return settings | {"train.rounds": 4, "metric": "auroc" if task == "classification" else None} | more


def predictions(results, name=None, part="test", client=None):
    found = results.predictions(name).to_pandas()
    return found[(found.part == part) & (found.client == (client or found.client))]


def oracle(task, own):
    if task == "regression":
        return metrics.root_mean_squared_error(own.label, own.prediction)
    if task == "survival":
        return concordance_index(own.time, -own.prediction, own.label)
    if task == "classification":
        return metrics.roc_auc_score(own.label == "yes", own.p_yes)
    known = {name: own.dropna(subset=f"label_{name}") for name in ("ill", "lame")}
    return np.mean([metrics.roc_auc_score(x[f"label_{name}"], x[f"p_{name}"]) for name, x in known.items()])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.full
def test_figures_exports_and_the_verdict_follow_from_the_predictions(task):
    sweep = {"sweep.method": ["local", "fedavg", "pick"], "split.validation": 0.2, "train.lr": 0.2, "train.epochs": 4}
    assert fedkin("run", *keys(HERE, study(task), sweep), "--out", "out").status == 0
    results = Results("out")
    (verdict,) = json.loads(Path("out/verdict.json").read_text())["federations"]
    assert set(verdict["beats_trivial"]) >= {"fedavg", "pick"}
    for site in verdict["clients"]:
        chosen = site["alone_method"], site["method"]
        alone, joined = (predictions(results, name, client=site["client"]) for name in chosen)
        assert [site["alone"], site["joined"]] == near([oracle(task, alone), oracle(task, joined)])
        assert site["gain"] == near((site["joined"] - site["alone"]) * (-1 if task == "regression" else 1))
        assert site["rows"] == (patients().site == site["client"]).sum()
    for name in ("fedavg", "pick"):
        own = predictions(results, name, client="N")
        scores = results.clients(name).to_pandas().set_index("client")[results.find(name)["metric"]]
        assert scores["N"] == near(oracle(task, own))
        results.export(name, run=name, client="N")
        assert fedkin("predict", name, "t.csv", "--to", "p.csv").status == 0
        served = pd.read_csv("p.csv").iloc[own.row]
        numbers = served.filter(regex="^prob") if load_export(name).task.has_probabilities else served[["prediction"]]
        stored = own.filter(regex="^p_") if load_export(name).task.has_probabilities else own[["prediction"]]
        assert numbers.to_numpy() == pytest.approx(stored.to_numpy(), rel=1e-5, abs=1e-5)
    falls = pd.read_parquet(results.path(results.find(verdict["best"])["id"], "importance")).set_index("column")
    assert falls.importance[["a", "b"]].min() > abs(falls.importance["c"])


@pytest.mark.parametrize("task", list(TASKS)[1:])
def test_the_engines_agree_and_a_run_resumes(task):
    settings = study(task, method="ditto")
    run(settings, {"train.rounds": 2})
    resumed, whole, eager = run(settings), run(settings, out="whole"), run(settings, {"train.engine": "eager"}, out="e")
    assert resumed.runs[0]["digest"] == whole.runs[0]["digest"]
    assert whole.runs[0]["engine"] == "stacked"
    assert vector(whole) == near(vector(eager))


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_through_ray(task, head):
    ray = {"cluster.address": head.address, "cluster.actors": 2, "tracking.enabled": False}
    finish(spawn("run", *keys(study(task), ray), "--out", "ray", env=head.env))
    assert vector(Results("ray")) == near(vector(run(study(task))))


@pytest.mark.full
@pytest.mark.parametrize("task", list(TASKS)[1:])
@pytest.mark.parametrize("method", IN_GRIDS_ON_ANY_MODEL)
def test_a_method_serves_a_task_or_is_refused_by_name(task, method):
    settings = study(task, method=light(method)) | {"train.rounds": 2, "train.engine": "eager", "train.batch": 40}
    if task in traits_of(methods.find(method)).tasks:
        try:
            (found,) = run(settings).runs
        except InputError as refusal:  # for one of its options
            assert re.search(f"{method}.*{task}", str(refusal))
        else:
            assert np.isfinite(found[found["metric"]]), found
    else:
        with pytest.raises(InputError, match=f"{method}.*{task}"):
            plan(settings)


@pytest.mark.parametrize("task", ["classification", "regression", "survival"])
def test_the_linear_model_is_the_textbook_one(task):
    train = {"rounds": 1, "epochs": 300, "batch": 400, "lr": 0.4, "momentum": 0.7}
    results = run(study(task, method="central", model="linear", train=train, split={"validation": 0}))
    own, frame = predictions(results), patients()
    fitted, x = frame.drop(own.row), frame.loc[own.row, INPUTS]
    if task == "classification":
        expected = linear_model.LogisticRegression(C=1e9, tol=1e-9).fit(fitted[INPUTS], fitted.ill).predict_proba(x)
        assert own.p_yes.to_numpy() == near(expected[:, 1])
    elif task == "regression":
        expected = linear_model.LinearRegression().fit(fitted[INPUTS], fitted.grams).predict(x)
        assert own.prediction.to_numpy() == pytest.approx(expected, abs=0.01)
    else:  # lifelines breaks ties by Efron's rule, and we by Breslow's
        expected = CoxPHFitter().fit(fitted[[*INPUTS, "days", "died"]], "days", "died").predict_log_partial_hazard(x)
        assert np.diff(own.prediction) == pytest.approx(np.diff(expected), abs=0.15)


def test_a_head_with_one_output_is_a_layer_of_its_own():
    (model,) = plan(study("regression")).specs[0].setup.models.values()
    assert [value.shape for value in model.initial.head().values()] == [(1, 8), (1,)]


def test_a_site_without_labels_is_named_and_so_is_an_outcome_that_a_site_lacks():
    settings, frame = study("multilabel"), pd.read_csv("t.csv")
    frame.loc[frame.site == "N", ["ill", "lame"]] = frame.loc[frame.site == "S", "lame"] = None
    frame.to_csv("t.csv", index=False)
    results = run(settings)
    said = " ".join(results.runs[0]["notices"])
    assert "The client 'N' has no label" in said
    assert "'S' has no training label for 'lame'" in said
    assert 'never have `"lame"`' in (results.export("s", client="S")["S"] / "README.md").read_text()


def test_r2_gives_no_answer_from_a_few_rows():
    frame = patients()[[*INPUTS, "grams"]].assign(site=["big"] * 392 + ["tiny"] * 8)
    data = {"source": frame, "label": "grams", "task": "regression", "client": "site"}
    results = run(
        {"data": data, "metric": "r2", "split.folds": 4, "train.rounds": 1, "sweep.method": ["local", "fedavg"]}
    )
    big, tiny = JoiningVerdict(*federations(results)).sites
    assert (big.test_rows, tiny.test_rows, tiny.gain, tiny.answer) == (392, 0, None, "unclear")


def test_folds_test_each_patient_once_and_whole():
    frame = patients()[[*INPUTS, "ill"]].assign(patient=np.arange(400) // 4, site=np.arange(400) // 100)
    data = {"source": frame, "label": "ill", "client": "site"}
    results = run({"data": data, "split": {"folds": 3, "by": "patient", "validation": 0.2}, "train.rounds": 1})
    tested = [predictions(results, found["id"]).row for found in results.runs]
    assert sorted(pd.concat(tested)) == list(range(400))
    assert sum((rows // 4).nunique() for rows in tested) == 100


def test_the_threshold_comes_from_validation_rows():
    results = run(study("classification"), {"split.validation": 0.3})
    for site in results.clients().to_pylist():
        validation, test = (predictions(results, None, x, site["client"]) for x in ("validation", "test"))
        false, true, _ = metrics.roc_curve(validation.label == "yes", validation.p_yes)
        flagged = validation.p_yes > site["threshold"]
        assert flagged[validation.label == "yes"].mean() - flagged[validation.label == "no"].mean() == near(
            max(true - false)
        )
        assert site["sensitivity"] == near(metrics.recall_score(test.label == "yes", test.p_yes > site["threshold"]))


def test_class_weights_by_name_and_balanced():
    named, listed, balanced, plain = (
        run(study("classification"), {"train.class_weights": weights}, out=f"o{place}")
        for place, weights in enumerate([{"yes": 3}, [1, 3], "balanced", None])
    )
    assert vector(named).equal(vector(listed))
    assert balanced.runs[0]["sensitivity"] > plain.runs[0]["sensitivity"] + 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.task": None}, "'grams' looks like a measurement.*data.task"),
        ({"metric": "auroc"}, "cannot be auroc for regression. It can be rmse, mae, r2"),
        ({"train.class_weights": "balanced"}, "class_weights is not for regression"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        plan(study("regression"), settings)
