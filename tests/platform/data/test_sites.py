"""Sites whose files disagree, and `fedkin data`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedkin import InputError, load_export
from fedkin.data.loading import load
from fedkin.data.settings import Data, Split
from helpers import fedkin, plan, run

IDS = "{}", "{:04}"


def site(seed, rows=60):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "weight": random.normal(75, 12, rows).round(1),
            "sex": random.choice(["f", "m"], rows),
            "smoker": random.integers(0, 2, rows),
            "y": random.choice(["neg", "pos"], rows),
        }
    )


def save(**changed):
    Path("sites").mkdir(exist_ok=True)
    for seed, name in enumerate(["a", "b", "c"]):
        changed.get(name, lambda frame: frame)(site(seed)).to_csv(f"sites/{name}.csv", index=False)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"weight": lambda x: x.weight * 2.2046}, r"'weight': its median is 1\d\d.* at 'c'"),
        ({"weight": 0}, "'weight': its median is 0 at 'c'.*data.recode"),
        ({"sex": lambda x: x.sex.map({"f": "female", "m": "male"})}, "'sex': 'c' has 'female', 'male'.*data.recode"),
        ({"smoker": lambda x: x.smoker + 1}, "'smoker': 'c' has 2 and never 0"),
        ({"y": lambda x: x.y.str[0]}, "'y': 'c' has 'n', 'p'.*data.recode"),
    ],
)
def test_a_site_that_disagrees_draws_one_warning(change, said):
    save(c=lambda frame: frame.assign(**change))
    assert pd.Series(load(Data("sites", "y")).notices).str.contains(said).tolist() == [True]


def test_sites_that_agree_draw_none():
    for seed in range(30):
        frame = pd.concat([site(4 * seed + i, 15 + 20 * i).assign(site=i) for i in range(4)])
        assert load(Data(frame, "y", "site")).notices == []


def test_a_column_that_describes_the_site_draws_none():
    frame = pd.concat([site(i).assign(site=i, beds=10 * 1.5**i) for i in range(20)])
    assert not any("disagree" in notice for notice in load(Data(frame, "y", "site")).notices)


def test_rename_and_recode_give_the_clean_data_and_travel_with_the_export():
    save(c=lambda frame: frame.assign(weight=frame.weight.mask(frame.index < 9)))
    clean = load(Data("sites", "y"))
    Path("clean.csv").write_text(Path("sites/c.csv").read_text())
    odd = (
        pd.read_csv("clean.csv").fillna(-999).replace({"f": "Fem.", "pos": "+ve"}).rename(columns={"weight": "wt. kg"})
    )
    odd.to_parquet("sites/c.parquet")
    Path("sites/c.csv").unlink()
    with pytest.raises(
        InputError, match=r"a.csv has the column 'weight' and c.parquet does not, but has 'wt. kg'.*rename"
    ):
        load(Data("sites", "y"))
    recode = {"weight": {-999: None}, "sex": {"fem.": "f"}, "y": {"+ve": "pos"}}
    data = {"source": "sites", "label": "y", "rename": {"wt. kg": "weight"}, "recode": recode}
    results = run({"data": data, "method": "fedavg", "model": {"name": "mlp", "widths": [4]}, "train.rounds": 1})
    assert results.runs[0]["data_digest"] == clean.digest
    model = load_export(results.export("model", client="c")["c"])
    np.testing.assert_array_equal(model.probabilities("sites/c.parquet"), model.probabilities("clean.csv"))
    assert fedkin("run", next(results.folder.glob("runs/*/config.yaml")), "--dry-run", "--out", "out").status == 0
    assert "which no cell" in plan({"data": data}, {"data.recode.sex.x": "f"}).notices[0]


def test_fedkin_data_shows_what_was_understood():
    save(c=lambda frame: frame.assign(weight=np.where(frame.index < 6, np.nan, 1 + frame.index), sex="diverse"))
    ended = fedkin("data", "data.source=sites", "data.label=y", "split.newcomers=[b]")
    lines = [" ".join(line.split()) for line in ended.out.splitlines()]
    assert ended.status == 0
    assert lines[0].startswith("180 rows, 3 clients, 2 classes")
    assert "sex category 0% 'diverse', 'f', 'm'" in lines
    assert "c 10% 7 to 60" in lines
    assert "c 0% 'diverse' 'diverse'" in lines
    assert f"b (newcomer) 60 36 9 15 neg: {(site(1).y == 'neg').sum()}, pos: {(site(1).y == 'pos').sum()}" in lines
    assert "Note: The sites disagree in column 'sex'" in ended.err
    assert not Path("results").exists()
    assert "1,797 rows, 20 clients, 10 classes" in fedkin("data", "data=digits").out


def column(name, **settings):
    return next(found for found in load(Data("sites", "y", **settings)).inputs if found.name == name)


@pytest.mark.parametrize("written", ["99.9", "99,9", "99,90"])
def test_recode_finds_a_number_however_a_site_writes_it(written):
    def spelled(frame):
        weights = frame.weight.astype(str).str.replace(".", written[2])
        return frame.assign(weight=[written, *weights[1:]])

    save(c=spelled)
    assert np.flatnonzero(~column("weight", recode={"weight": {"99.9": None}}).known).tolist() == [120]


def test_a_patient_is_one_group_with_or_without_leading_zeros():
    plain, padded = (lambda frame, form=form: frame.assign(id=list(map(form.format, range(60)))) for form in IDS)
    save(a=plain, b=plain, c=padded)
    groups = load(Data("sites", "y"), Split(by="id")).groups
    assert groups[:60].tolist() == groups[120:].tolist() and len(set(groups)) == 60


def test_percentages_with_and_without_their_sign_are_refused():
    save(c=lambda frame: frame.assign(weight=frame.weight.astype(str) + "%"))
    with pytest.raises(InputError, match=r"a.csv, row 2, column 'weight'.* has no % sign"):
        column("weight")


def test_a_power_is_not_read_as_more_digits():
    save(c=lambda frame: frame.assign(weight=["10³", *frame.weight[1:]]))
    with pytest.raises(InputError, match=r"c.csv, row 2, column 'weight'"):
        column("weight")


@pytest.mark.parametrize(("one", "other"), [("None", ""), ("-", ""), ("250.0", "250")])
def test_categories_that_are_merged_draw_a_notice_and_can_be_kept_apart(one, other):
    save(**dict.fromkeys("abc", lambda frame: frame.assign(code=[one, other, "V12"] * 20)))
    assert sum(f"{one!r} and" in notice for notice in load(Data("sites", "y", categorical=["code"])).notices) == 1
    assert len(column("code", categorical=["code"], recode={"code": {one: "own"}}).names) == 3


@pytest.mark.parametrize("names", [("bonn_train_2024", "bonn_test_2024"), ("Bonn_train", "bonn_holdout")])
def test_two_files_of_one_site_are_its_split(names):
    Path("sites").mkdir()
    for seed, name in enumerate([*names, "ulm_train", "ulm_test"]):
        site(seed).to_csv(f"sites/{name}.csv", index=False)
    found = load(Data("sites", "y"))
    assert len(found.client_names) == 2 and np.bincount(found.parts).tolist() == [120, 0, 120]


def test_a_file_that_sounds_like_a_part_of_no_split_is_named():
    save()
    site(5).to_csv("sites/test_centre.csv", index=False)
    assert "'test_centre' is taken as a client" in load(Data("sites", "y")).notices[0]
    site(5).to_csv("sites/holdout.csv", index=False)
    with pytest.raises(InputError, match="'holdout' is named as test data"):
        load(Data("sites", "y"))


def test_a_patients_own_constant_is_no_copy_of_the_label():
    visits = site(0).assign(id=range(60), weight=np.arange(60) + 50.5).loc[np.repeat(range(60), 5)]
    visits.to_csv("visits.csv", index=False)
    dataset = load(Data("visits.csv", "y"), Split(by="id"))
    assert not dataset.notices and not dataset.leaks
