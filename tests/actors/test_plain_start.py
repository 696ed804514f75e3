"""Without Ray's private names, or on another release, Ray starts in the plain way."""

import contextlib
import ipaddress
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from clusters import is_alive, wait_for
from fedkin_actors import ray_environment, startup
from fedkin_actors.fast_start import fork_server, ray_internals
from fedkin_pipelines import Results
from helpers import ROOT, TINY, finish, keys, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fast start is for Linux")

WITH_ALL_NAMES_HIDDEN = """
from fedkin_actors.fast_start import ray_internals
from fedkin_pipelines.cli import main

def gone(name):
    raise AttributeError(name)

ray_internals.resolve_name = gone
main()
"""


def gone(name):
    raise AttributeError(name)


def hide(monkeypatch, name):
    """Take a name out of Ray itself."""
    module, _, path = name.partition(":")
    if not path:
        monkeypatch.setitem(sys.modules, module, None)
        monkeypatch.delattr(module, raising=False)
    elif module == "ray._raylet":  # A compiled class cannot lose an attribute, so it goes whole.
        monkeypatch.delattr(f"{module}.{path.partition('.')[0]}")
    else:
        monkeypatch.delattr(f"{module}.{path}")


@pytest.fixture
def start(monkeypatch):
    """Starts the embedded Ray as far as `ray.init`, and gives what that call would have seen."""
    ray_environment.import_ray_on_loopback()
    for name in ray_internals.FAST_START_NEEDS:
        pkgutil.resolve_name(name)
    call = {}

    def init(address, **options):
        launcher_file = Path.home() / startup.LAUNCHER_FILE
        call.update(options, variables=dict(os.environ), launcher_file=launcher_file.read_text())

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    monkeypatch.setattr(fork_server, "take", lambda: pytest.fail("The fast start was taken."))
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")

    def start():
        with startup.connected(None):
            return call

    return start


def assert_plain_and_quiet(call):
    variables = call["variables"]
    assert variables["RAY_USAGE_STATS_ENABLED"] == variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert variables["RAY_AUTH_MODE"] == "token" and variables["RAY_AUTH_TOKEN"]
    assert call["launcher_file"] == "{}" and variables["HOME"] != str(Path.home())
    assert call["runtime_env"] == {"env_vars": {"HOME": str(Path.home())}}
    assert not call["include_dashboard"]
    assert not [option for option in call if option.startswith("_")]


def test_only_one_module_names_what_is_private_to_ray():
    private = re.compile(r"\bray(\.\w+)*\._|\bfrom ray\S* import .*\b_|_system_config|ray\.autoscaler")
    files = [file for folder in ("platform", "actors", "pipelines") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_internals.py"]


def test_the_fast_start_serves_on_the_ray_that_the_tests_are_held_to():
    assert f"\nray=={ray_internals.TESTED_RAY}." in (ROOT / "constraints.txt").read_text()
    assert ray_internals.why_no_fast_start() is None


@pytest.mark.parametrize("name", ray_internals.FAST_START_NEEDS)
def test_without_a_private_name_the_start_is_plain_and_says_so(name, start, monkeypatch, capsys):
    hide(monkeypatch, name)
    fork_server.start_early()
    assert not fork_server._started_early
    assert_plain_and_quiet(start())
    notices = capsys.readouterr().err
    assert "Note: Ray starts in the plain way" in notices and name.replace(":", ".") in notices


def test_on_another_release_the_start_is_plain_and_says_so(start, monkeypatch, capsys):
    monkeypatch.setattr(ray_internals, "version", lambda _: "2.610.0")
    assert_plain_and_quiet(start())
    assert "and this is Ray 2.610.0" in capsys.readouterr().err


@pytest.mark.parametrize("fedkin_came_first", [True, False])
def test_a_ray_that_cannot_be_kept_to_loopback_gets_a_warning(fedkin_came_first, start, monkeypatch, capsys):
    monkeypatch.setattr(ray_internals, "resolve_name", gone)
    monkeypatch.setattr(ray_environment, "import_ray_on_loopback", lambda: fedkin_came_first)
    assert_plain_and_quiet(start())
    assert ("may listen beyond this machine" in capsys.readouterr().err) != fedkin_came_first


def test_without_the_autoscalers_status_no_nodes_are_expected(monkeypatch):
    monkeypatch.setattr(ray_internals, "resolve_name", gone)
    assert not ray_internals.is_launching_nodes("127.0.0.1:0")


@pytest.mark.full
def test_with_all_private_names_hidden_a_study_gives_the_same_figures_quietly():
    home = Path("home").absolute()
    home.mkdir()
    settings = TINY, {"method": "fedper", "train.engine": "eager", "cluster.actors": 2}
    untracked = keys(*settings, {"tracking.enabled": False})
    line = [sys.executable, "-c", WITH_ALL_NAMES_HIDDEN, "run", *untracked, "--out", "ray"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with open("log", "w") as log:
        process = subprocess.Popen(line, env=variables | {"HOME": str(home)}, stdout=log, stderr=log)
    members, addresses, heads = set(), set(), []

    def has_ended():
        with contextlib.suppress(psutil.Error):
            for member in psutil.Process(process.pid).children(recursive=True):
                sockets = [s for s in member.net_connections("tcp") if s.status != psutil.CONN_CLOSE]
                addresses.update(address.ip for s in sockets for address in (s.laddr, s.raddr) if address)
                members.add(member)
                # The dashboard's process is the one that would report usage and probe for a cloud.
                if not heads and any(word.endswith("dashboard.py") for word in member.cmdline()):
                    its = member.environ()
                    heads.append((its["RAY_USAGE_STATS_ENABLED"], Path(its["HOME"], startup.LAUNCHER_FILE).exists()))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        return process.returncode is not None

    try:
        wait_for(has_ended, "the study", 400)
    finally:
        process.terminate()
    log = finish(process)
    assert "Note: Ray starts in the plain way" in log and "may listen" not in log
    assert heads == [("0", True)]
    assert addresses
    for address in map(ipaddress.ip_address, addresses):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, addresses
    assert not list(home.glob("*ray*"))
    wait_for(lambda: not any(map(is_alive, members)), "Ray's processes to end", 90)
    assert Results("ray").runs[0]["digest"] == run(*settings, out="here").runs[0]["digest"]
