import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from clusters import wait_for
from fedkin_pipelines import Results
from fedkin_pipelines.deploy import schedules
from fedkin_pipelines.tracking.mlflow_sync import tracking_uri
from fedkin_pipelines.tracking.store import import_mlflow
from helpers import fedkin, finish, spawn

CONFIG = """
data: {source: rows.csv, label: y}
partition: {kind: iid, clients: 2}
train: {rounds: 2}
cluster: {backend: inprocess}
"""


@pytest.fixture(autouse=True)
def config(scratch):
    Path("c.yaml").write_text(CONFIG)
    Path("rows.csv").write_text("x,y\n" + "1,a\n2,b\n" * 10)


def test_add_list_and_remove():
    assert fedkin("schedule", "add", "nightly", "c.yaml", "--cron", "0 2 * * *", "--timezone", "Asia/Tokyo").status == 0
    assert "02:00 JST\tnever fired" in fedkin("schedule", "list").out
    refused = {
        "already": ["nightly", "c.yaml", "--cron", "* * * * *"],
        "not a cron expression": ["a", "c.yaml", "--cron", "0 25 * * *"],
        "Unknown time zone": ["a", "c.yaml", "--cron", "* * * * *", "--timezone", "Mars/Olympus"],
        "name takes": ["../a", "c.yaml", "--cron", "* * * * *"],
        "Cannot read": ["a", "gone.yaml", "--cron", "* * * * *"],
    }
    for cause, line in refused.items():
        ended = fedkin("schedule", "add", *line)
        assert (ended.status, cause in ended.err) == (2, True), ended.err
    assert [fedkin("schedule", "remove", "nightly").status for _ in range(2)] == [0, 2]
    assert fedkin("schedule", "list").out == ""


def firings(cron, after, count):
    schedule, moment, found = (
        schedules.CronSchedule("s", "", cron, "Europe/Berlin", "", "", ""),
        datetime.fromisoformat(after),
        [],
    )
    for _ in range(count):
        moment = schedule.after(moment)
        found.append(f"{moment.astimezone(UTC):%d %H:%M}")
    return found


def test_clock_changes():
    assert firings("30 2 * * *", "2027-03-27T12:00Z", 2) == ["28 01:00", "29 00:30"]  # skipped: right after the change
    assert firings("30 2 * * *", "2027-10-30T12:00Z", 2) == ["31 00:30", "01 01:30"]  # repeated: once
    assert firings("30 2 * * *", "2027-10-31T01:10Z", 1) == ["01 01:30"]
    assert firings("0 * * * *", "2027-10-30T23:30Z", 3) == ["31 00:00", "31 01:00", "31 02:00"]


def test_missed_firings_become_one_and_a_running_one_is_not_overlapped(monkeypatch):
    store, launched = schedules.ScheduleStore(), []
    store.add(schedules.CronSchedule("s", "c.yaml", "0 2 * * *", "UTC", "out", ".", "2020-01-01T00:00:00+00:00"))
    monkeypatch.setattr(schedules, "_launch", lambda *_: launched.append(1) or 1 / 0)
    monkeypatch.setattr(schedules.time, "sleep", lambda _: [][0])
    with store.lock("s"), pytest.raises(IndexError):
        schedules.serve(store, print)
    assert not launched
    with pytest.raises(ZeroDivisionError):
        schedules.serve(store, print)
    store.record("s", {"started": "2020-03-01T09:00:00+00:00", "out": "out/x"})
    assert store.due("s").isoformat() == "2020-03-02T02:00:00+00:00"


@pytest.mark.full
def test_the_service_fires_records_a_failure_and_survives_a_restart():
    def ended(count):
        found = [json.loads(path.read_text()) for path in sorted(Path("results/often").glob("*/firing.json"))]
        return len(found) >= count and found[count - 1]["status"] != "running" and found

    assert (
        fedkin("schedule", "add", "often", "c.yaml", "--cron", "*/2 * * * * *").status == 0
    )  # six fields: seconds first
    Path("rows.csv").write_text("x,z\n1,a\n")
    service = spawn("schedule", "serve")
    try:
        assert wait_for(lambda: ended(1), "a firing")[0]["exit"] == 2
        Path("rows.csv").write_text("x,y\n" + "1,a\n2,b\n" * 12)
        assert fedkin("schedule", "serve").status == 2
        assert wait_for(lambda: ended(2), "a second firing")[1]["status"] == "finished"
        Path("rows.csv").write_text("x,y\n" + "1,a\n2,b\n" * 14)
        wait_for(lambda: len(ended(2)) == 3 and schedules.ScheduleStore().is_firing("often"), "a third firing")
        service.kill()
        service.wait()
        service = spawn("schedule", "serve")
        found = wait_for(lambda: ended(3), "the third firing, which outlives its service")
        wait_for(lambda: len(ended(3)) == 4, "the new service to fire")
    finally:
        service.terminate()
        finish(service)
    second, third, fourth = (Path(firing["out"]) for firing in [*found[1:3], ended(4)[3]])
    assert (third / "summary.json").stat().st_mtime < datetime.strptime(
        fourth.name, "%Y-%m-%dT%H%M%S%z"
    ).timestamp() + 1
    runs = [Results(folder).runs[0] for folder in (second, third)]
    assert [run["rows"] for run in runs] == [24, 28]
    client = import_mlflow().MlflowClient(tracking_uri(None))
    assert len({client.get_run(run["mlflow_run_id"]).data.tags["mlflow.parentRunId"] for run in runs}) == 2
    assert "last failed" in fedkin("schedule", "list").out
