import errno
import json
import os
from pathlib import Path

import pytest

from fedkin.storage import files, packs
from fedkin.storage.checkpoints import Checkpoints
from fedkin_pipelines import Results
from fedkin_pipelines.running import command
from helpers import HERE, NARROW, TINY, fedkin, keys, run

SETTINGS = (
    TINY | NARROW | {"method": "ditto", "train": {"rounds": 6, "checkpoint_every": 1, "per_round": 2, "momentum": 0.5}}
)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return run(SETTINGS, out=tmp_path_factory.mktemp("undisturbed"))


def assert_undisturbed(results, undisturbed):
    assert results.runs[0]["digest"] == undisturbed.runs[0]["digest"]
    assert results.rounds().select(["round", "loss", "bytes_up"]) == undisturbed.rounds().select(
        ["round", "loss", "bytes_up"]
    )


@pytest.mark.parametrize("writes", range(3, 30, 2))
def test_an_end_inside_any_write_loses_nothing(writes, undisturbed, monkeypatch):
    write, done = files.write, []

    def dying(path, content):
        if len(done) >= writes:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_name(".torn.part").write_bytes(b"half")
            raise SystemExit
        done.append(write(path, content))

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(files, "write", dying)
        patched.setattr(Checkpoints, "_tidy", lambda self: None)  # a killed process tidies nothing
        run(SETTINGS, {"train.rounds": 9})
    assert_undisturbed(run(SETTINGS, {"train.rounds": 9}), longer(undisturbed))


def longer(undisturbed):
    return run(SETTINGS, {"train.rounds": 9}, out=undisturbed.folder.with_name("longer"))


@pytest.mark.parametrize("torn", ["manifest", "pack"])
def test_a_torn_newest_checkpoint_falls_back_with_a_notice(torn, undisturbed):
    folder = Path("out/runs", run(SETTINGS).runs[0]["id"])
    newest = folder / "checkpoint/round-00000006.json"
    victim = newest if torn == "manifest" else newest.with_name(json.loads(newest.read_text())["server"])
    victim.write_bytes(victim.read_bytes()[:-20])
    (folder / "result.json").unlink()
    ended = fedkin("run", *keys(HERE, SETTINGS), "--out", "out")
    assert "is damaged" in ended.err
    assert "resumes after round 5" in ended.err
    assert_undisturbed(Results("out"), undisturbed)


def test_a_full_disk_is_a_clear_error_that_keeps_the_last_checkpoint(undisturbed, monkeypatch):
    sync = os.fsync

    def full(descriptor):
        if list(Path("out").glob("runs/*/checkpoint/round-00000003.json")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", full)
        ended = fedkin("run", *keys(HERE, SETTINGS), "--out", "out")
    assert (ended.status, "No space left on device" in ended.err, "Traceback" in ended.err) == (1, True, False)
    assert "resumes after round 3" in fedkin("run", *keys(HERE, SETTINGS), "--out", "out").err
    assert_undisturbed(Results("out"), undisturbed)


def test_raising_the_rounds_continues_a_finished_run(undisturbed):
    short = run(SETTINGS, {"train.rounds": 4})
    began = short.rounds()["timestamp"].to_pylist()
    continued = run(SETTINGS)
    assert continued.rounds()["timestamp"].to_pylist()[:4] == began
    assert_undisturbed(continued, undisturbed)
    assert run(SETTINGS, {"train.rounds": 4}).runs[0]["cached"]


def test_two_are_kept_and_only_what_changed_is_written(monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 0)  # a pack for each client
    folder = Path("out/runs", run(SETTINGS, {"train.per_round": 1, "train.rounds": 12}).runs[0]["id"], "checkpoint")
    older, newer = (json.loads(path.read_text()) for path in sorted(folder.glob("*.json")))
    assert len(newer["clients"].keys() - older["clients"].keys()) == 1
    named = {name for manifest in (older, newer) for name in (manifest["server"], *manifest["clients"])}
    assert {path.name for path in folder.glob("*.safetensors")} == named


def test_a_second_command_on_one_folder_is_refused():
    with command.locked(Path("out")):
        ended = fedkin("run", *keys(HERE, SETTINGS), "--out", "out")
    assert (ended.status, "Another command" in ended.err) == (2, True)


def test_a_later_format_is_refused_and_left_alone():
    Path("out").mkdir()
    Path("out/summary.json").write_text('{"format": 2}')
    for arguments in (["report", "out"], ["run", *keys(HERE, SETTINGS), "--out", "out"]):
        ended = fedkin(*arguments)
        assert (ended.status, "has format 2" in ended.err) == (2, True)
    assert Path("out/summary.json").read_text() == '{"format": 2}'
