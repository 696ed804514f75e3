"""A party is told why it cannot connect, and what will stop it soon. The server here only speaks TLS."""

import socket
import ssl
import subprocess
import threading
import traceback
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("nvflare")

import tinyproxy
from fedkin.core.errors import InputError, RunError
from fedkin_pipelines.network import certificates, launcher, probe, provision, proxy, signing, transport, watch
from fedkin_pipelines.network.signing import Signer
from helpers import fedkin
from namespaces import until
from tinyproxy import PASSWORD, USER


def clock(days):
    return mock.patch.object(certificates, "now", lambda: datetime.now(UTC) + timedelta(days=days))


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(self.server.status)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    with clock(-1000):
        return Signer.create(tmp_path_factory.mktemp("signing"))


@pytest.fixture
def consortium(signer):
    """Start a server, and return the kits. Each keyword says how many days ago that party's keys were made."""

    def start(status=400, **ages):
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Greeter))
        server.status = status
        parties = provision.folders(Path("ours").absolute(), f"127.0.0.1:{server.server_port}", ["north", "south"])
        for kit in parties[:3]:
            kit.write()
            with clock(-ages.get(kit.name, 0)):
                signer.issue(kit)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=parties[0].root_file)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(parties[0].certificate_file, parties[0].key_file)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return {kit.name: kit for kit in parties}

    with ExitStack() as stack:
        yield start


def test_expiry_is_announced_thirty_days_ahead(consortium, signer):
    parties = consortium(north=329, server=329)
    assert probe.examine(parties["north"]) == probe.examine(parties["server"]) == probe.Diagnosis(None)
    parties = consortium(north=331, server=331)
    own, servers = probe.examine(parties["north"]).notices
    end = datetime.now(UTC) + timedelta(days=29)
    assert f"of the site 'north' expires on {end:%Y}" in own and "fedkin sites renew" in own
    assert probe.examine(parties["server"]).notices == [servers]


def test_keys_whose_root_ends_with_them_cannot_be_renewed(monkeypatch):
    monkeypatch.setattr(signing, "ROOT_LIFE", signing.CERTIFICATE_LIFE)
    server = provision.folders(Path("old"), "localhost", ["north", "south"])[0]
    Signer.create(Path("lost")).issue(server)
    with clock(340):
        assert "`fedkin sites init` again" in probe.examine(server).notices[0]


def test_a_site_is_told_once_a_day(consortium, monkeypatch):
    said = []
    watching = watch.Watch(consortium(north=340)["north"], said.append)
    watching.check()
    watching.check()
    assert len(said) == 1
    monkeypatch.setattr(watch, "REPEAT_SECONDS", 0)
    watching.check()
    assert len(said) == 2


def test_the_analyst_is_told_before_logging_in(consortium, monkeypatch):
    monkeypatch.setattr(transport.FlareTransport, "_ask_session", lambda *_: {"result": []})
    consortium(admin=340)
    assert "of the analyst expires on" in fedkin("sites", "status", "ours/admin").err
    flare = transport.FlareTransport(consortium(server=361)["admin"], 1, 1, print)
    with pytest.raises(RunError, match="of the server expired on"):
        flare.exchange({"north": b"order"}, 1)


def test_a_party_with_an_expired_certificate_does_not_start(consortium):
    with pytest.raises(InputError, match="of the site 'north' expired on"):
        launcher.join(consortium(north=361)["north"], bytes, 100, print)
    with pytest.raises(InputError, match="of the server expired on"):
        launcher._start_watch(consortium(server=361)["server"], print)


@pytest.mark.parametrize(("days", "stops"), [(-3, True), (400, True), (-0.5, False), (0.5, False)])
def test_a_wrong_clock_is_named(consortium, days, stops):
    site = consortium()["north"]
    with clock(days):
        diagnosis = probe.examine(site)
    assert bool(diagnosis.obstacle) == stops
    assert (diagnosis.obstacle or diagnosis.notices[0]).startswith("A clock is wrong")


def test_the_server_names_its_own_slow_clock(consortium):
    server = consortium()["server"]
    with clock(-3):
        assert probe.examine(server).obstacle.startswith("This machine's clock is wrong")


def test_other_obstacles(consortium):
    assert "has removed it" in probe.examine(consortium(status=403)["north"]).obstacle
    assert "admits nobody" in probe.examine(consortium(status=503)["north"]).obstacle
    site = consortium()["north"]
    Signer.create(Path("foreign")).issue(site)
    assert "another `fedkin sites init`" in probe.examine(site).obstacle
    site.key_file.write_text("")
    with pytest.raises(InputError, match="damaged"):
        probe.examine(site)


@contextmanager
def running_proxy(allowed_port):
    if not tinyproxy.PROGRAM:
        pytest.skip(tinyproxy.MISSING)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as knock:
            return knock.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(tinyproxy.command("127.0.0.1", port, allowed_port), stdout=subprocess.DEVNULL) as process:
        try:
            until(listens, "the proxy")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_proxys_refusals_are_named(consortium, monkeypatch):
    site = consortium()["north"]

    def obstacle(url):
        monkeypatch.setenv("HTTPS_PROXY", url)
        return probe.examine(site).obstacle

    with running_proxy(site.server.rpartition(":")[2]) as address:
        assert obstacle(f"http://{USER}:{PASSWORD.replace('-', '%2D')}@{address}") is None
        assert "wants a user and password (407)" in obstacle(address)
        assert "does not accept the user and password" in obstacle(f"{USER}:wrong@{address}")
    with running_proxy(443) as address:
        refused = obstacle(f"http://{USER}:{PASSWORD}@{address}/")
    assert f"The proxy {address} refuses CONNECT to {site.server} (403)" in refused
    gone = obstacle(f"http://{USER}:{PASSWORD}@{address}")
    assert "does not answer: Connection refused" in gone
    assert PASSWORD not in refused + gone + repr(proxy.for_server(site.server))


@pytest.mark.parametrize(
    ("no_proxy", "server", "is_direct"),
    [
        ("", "hub.example.org:8002", False),
        ("*", "hub.example.org:8002", True),
        ("localhost, .example.org", "hub.example.org:8002", True),
        ("ample.org", "hub.example.org:8002", False),
        ("hub.example.org:443", "hub.example.org:8002", False),
        ("10.0.0.0/8", "10.1.2.3:8002", True),
        ("10.0.0.0/16", "10.1.2.3:8002", False),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, server, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://gate.example.org:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy.for_server(server) is None) == is_direct


@pytest.mark.parametrize(
    "url", ["socks5://me:{}@gate:1080", "http://me:{}/x@gate:3128", "http://me:{}", "http://me:{}@"]
)
def test_an_unusable_proxy_is_not_quoted(monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url.format(PASSWORD))
    with pytest.raises(InputError, match="HTTPS_PROXY must be") as caught:
        proxy.for_server("hub.example.org:8002")
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
