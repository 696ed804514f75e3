"""Results and data in object storage, against a real S3 server."""

import threading
from pathlib import Path

import numpy as np
import pytest

from clusters import Cluster, kill_tree, wait_for
from fedkin import InputError
from fedkin.storage import claims, files, mirror, stores
from fedkin.storage.stores import StoreLost, StorePath, place
from fedkin_pipelines import Results, backends
from fedkin_pipelines.config import loading
from fedkin_pipelines.deploy import schedules, submit
from fedkin_pipelines.tracking.mlflow_sync import tracking_uri
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import HERE, NARROW, TINY, fedkin, fedkin_run, finish, keys, run, spawn

MODEL = "from torch import nn\ndef net(shape, classes):\n    return nn.Linear(shape[0], classes)\n"
TABLE = b"x,y\n" + b"1,a\n2,b\n" * 20


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 0.5)
    monkeypatch.setattr(claims, "LEASE_SECONDS", 4.0)


@pytest.mark.parametrize(
    ("text", "words"),
    [("s3://key:secret@bucket/x", "no password"), ("s3:///x", "needs a bucket"), (Path("s3://b/x"), "lost a slash")],
)
def test_a_uri_that_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        place(text)


def test_a_file_uri_is_a_folder(tmp_path):
    assert place(f"file://{tmp_path}/a b") == tmp_path / "a b"


def test_a_job_that_is_too_large_says_so_before_it_is_sent(monkeypatch):
    monkeypatch.setattr(submit, "MAX_UPLOAD_BYTES", 1 << 20)
    for name in "ab":
        np.savez(name, x=np.zeros((1000, 80)), y=np.arange(1000) % 2)
    ended = fedkin("submit", "sweep.data.source=[a.npz, b.npz]", "--address", "http://127.0.0.1:1")
    assert (ended.status, "b.npz the job has 1.3 MiB" in ended.err) == (2, True), ended.err


def test_a_job_takes_the_linked_folders_that_are_read_here():
    for site in ("rows/a", "elsewhere"):
        files.write(Path(site, "table.csv"), TABLE)
    Path("rows/b").symlink_to(Path("elsewhere").absolute())
    raw = loading.read({"data": {"source": "rows", "label": "y"}})
    submit.bundle(raw, backends.plan(raw), Path("job"))
    assert len(list(Path("job").rglob("table.csv"))) == 2


def test_a_study_from_a_store_into_a_store(bucket):
    out, data, exported = (place(bucket) / name for name in ("my results", "rows.csv", "model"))
    files.write(data, TABLE)
    Path("net.py").write_text(MODEL)
    study = {"data": {"source": data, "label": "y"}, "partition": {"kind": "iid", "clients": 2}, "model": "net.py:net"}
    study |= {"sweep.method": ["ditto", "local", "pick"], "split.validation": 0.2, "train.select": "validation"}
    fedkin_run(study, {"train.rounds": 2}, out=out)
    there = fedkin_run(study, {"train.rounds": 4, "tracking.enabled": True}, out=out)
    here = fedkin_run(study, {"train.rounds": 4})
    assert [(x["id"], x["digest"]) for x in there.runs] == [(x["id"], x["digest"]) for x in here.runs]
    assert there.runs[0]["config"]["data"]["source"] == str(data)
    logged = import_mlflow().MlflowClient(tracking_uri(None)).list_artifacts(there.runs[0]["mlflow_run_id"])
    assert "rounds.parquet" in {found.path for found in logged}
    assert all(x["cached"] for x in fedkin_run(study, {"train.rounds": 4}, out=out).runs)
    assert fedkin("report", out, "--format", "csv").out.count("ditto") == 1
    for _ in range(2):
        assert fedkin("export", out, "--run", "ditto", "--client", "0", "--to", exported).status == 0
    assert fedkin("predict", exported, data).out.count("\n") == 41
    assert not list((out / claims.FOLDER).glob("*"))


def test_what_is_not_fedkins_stays(bucket):
    files.write(place(bucket) / "summary.json", '{"mine": 1}')
    ended = fedkin("run", *keys(HERE, TINY), "--out", bucket)
    assert (ended.status, "is not fedkin's" in ended.err) == (2, True)
    ended = fedkin("run", *keys(HERE, TINY), "--out", place(bucket) / "summary.json")
    assert (ended.status, "is an object" in ended.err) == (2, True)


def test_a_store_that_cannot_be_used_is_bad_input(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    ended = fedkin("run", *keys(HERE, TINY), "--out", f"{bucket}&region=us-east-1")  # not the store that is open
    assert (ended.status, "ACCESS_DENIED" in ended.err) == (2, True), ended.err


def test_a_copy_follows_its_prefix(bucket):
    prefix = place(bucket)
    for name, content in {"a": b"1", "deep/b": b"2"}.items():
        files.write(prefix / name, content)
    assert (mirror.local(prefix) / "deep/b").read_bytes() == b"2"
    (prefix / "deep/b").unlink()
    files.write(prefix / "a", b"3")
    assert [path.read_bytes() for path in mirror.local(prefix).rglob("*") if path.is_file()] == [b"3"]


def test_of_commands_that_start_together_one_gets_the_prefix(bucket, brief):
    held, refused = [], []

    def command():
        try:
            with claims.claimed(place(bucket), print):
                held.append(1)
                wait_for(lambda: len(held + refused) == 4, "the others")
        except InputError as error:
            refused.append(str(error))

    threads = [threading.Thread(target=command) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (len(held), ["Another command" in words for words in refused]) == (1, [True] * 3)


def test_a_dead_claim_is_waited_out_and_its_owner_writes_no_more(bucket, brief):
    prefix, said = place(bucket), []
    sleeper = claims._Claim(prefix)
    with claims.claimed(prefix, said.append):
        assert not sleeper.path.exists()
    assert "is claimed" in said[0]
    prefix.store.fences[prefix.key] = sleeper.fence
    with pytest.raises(StoreLost, match="another has claimed"):
        files.write(prefix / "summary.json", "late")
    assert not (prefix / "summary.json").exists()


def test_an_outage_is_waited_for_but_not_for_ever(bucket, monkeypatch):
    put, failures = StorePath.put, []

    def failing(path, content):
        if "checkpoint" in path.key.parts and failures:
            raise failures.pop()
        put(path, content)

    monkeypatch.setattr(StorePath, "put", failing)
    failures += [OSError("AWS Error NETWORK_CONNECTION")] * 3
    assert run(TINY, NARROW, out=bucket).ok and not failures
    monkeypatch.setattr(stores, "OUTAGE_SECONDS", 0.3)
    failures += [OSError("AWS Error NETWORK_CONNECTION")] * 99
    ended = fedkin("run", *keys(HERE, TINY, NARROW), "train.rounds=5", "--out", bucket)
    assert (ended.status, "What was saved before is kept" in ended.err) == (1, True)
    failures.clear()
    assert (
        run(TINY, NARROW, {"train.rounds": 5}, out=bucket).runs[0]["digest"]
        == (run(TINY, NARROW, {"train.rounds": 5}).runs[0]["digest"])
    )


def test_a_job_whose_head_is_lost_resumes_on_a_fresh_cluster(bucket, head):
    long = TINY | NARROW | {"method": "ditto", "train": {"rounds": 60, "checkpoint_every": 2, "eval_every": 0}}
    placement = {"cluster.actors": 1, "cluster.wait": 20}  # So long does `submit` try to reach a lost head.
    line, out = ["submit", *keys(long, placement), "--out", bucket, "--address"], place(bucket)
    with Cluster() as doomed:
        doomed.start_head(cpus=1, dashboard=True)
        process = spawn(*line, doomed.url, env=doomed.env)
        wait_for(lambda: list(out.rglob("round-*.json")) or process.poll() is not None, "a checkpoint")
        kill_tree(doomed.nodes[0])
        assert "Submit again" in finish(process, 1)
    assert "resumes after round" in finish(spawn(*line, head.url, env=head.env))
    (found,) = Results(bucket).runs
    assert (found["digest"], found["config"]["cluster"]["address"]) == (run(long).runs[0]["digest"], None)


def test_a_firing_goes_into_a_store_with_its_log(bucket):
    Path("c.yaml").write_text("\n".join(key.replace("=", ": ", 1) for key in keys(HERE, TINY, NARROW)))
    assert fedkin("schedule", "add", "night", "c.yaml", "--cron", "0 2 * * *", "--out", bucket).status == 0
    store = schedules.ScheduleStore()
    schedules._finish(store, "night", schedules._launch(store, store.get("night"), print), print)
    out = place(store.last("night")["out"])
    assert (out.parent, store.last("night")["status"], Results(out).ok) == (place(bucket), "finished", True)
    assert b"3 rounds in" in (out / "log.txt").read_bytes()
