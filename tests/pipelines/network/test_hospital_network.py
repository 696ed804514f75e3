"""FLARE in network namespaces, where the sites and the analyst can reach nothing but a proxy."""

from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("nvflare")

import echoes
import namespaces
import tinyproxy
from fedkin_pipelines.network import membership, provision, signing
from namespaces import BEHIND_HUB, HUB, Network, until
from tinyproxy import PASSWORD, USER

PROXY = {"HTTPS_PROXY": f"http://{USER}:{PASSWORD}@{HUB}:3128"}
BOTH = {"north": True, "east": True}


def log(machine):
    return Path(f"{machine}.log").read_text()


@pytest.mark.full
def test_through_a_proxy_over_slow_links_as_members_change():
    if reason := namespaces.why_not():
        pytest.skip(reason)
    if not tinyproxy.PROGRAM:
        pytest.skip(tinyproxy.MISSING)
    ours = Path("ours")
    provision.init(ours, BEHIND_HUB, ["north", "south"])
    membership.renew(ours, ["server", "admin"])

    with Network() as network:
        network.start("hub", *tinyproxy.command(HUB, 3128, allowed_port=8002))
        network.fedkin("behind", "sites", "serve", "ours/server")
        with mock.patch.object(signing, "CERTIFICATE_LIFE", timedelta(days=10)):
            membership.add(ours, "east")
        until(lambda: "Listening" in log("behind"), "the server")
        for site in BOTH:
            echoes.join(network, site, ours / site, env=PROXY)
        analyst = echoes.Analyst(network, "analyst", "ours/admin", env=PROXY)
        assert network.fedkin("viewer", "sites", "status", "ours/admin").wait(120) != 0
        assert "Network is unreachable" in log("viewer") and "set HTTPS_PROXY" in log("viewer")
        until(lambda: all("Connected" in log(site) for site in BOTH), "the sites")
        assert analyst.exchange(list(BOTH)) == BOTH
        assert "of the site 'east' expires on" in log("east") and "of site-east-" in log("behind")

        membership.remove(ours, "east")

        # At this rate, the order and the answer each take longer than the deadline.
        network.throttle("north", "1mbit")
        network.throttle("analyst", "8mbit")
        assert analyst.exchange(["north"], order=700_000, answer=700_000, deadline=5) == {"north": True}

        until(lambda: "has removed it" in log("east"), "the removed site to be told")
        assert "Refused site-east-" in log("behind")
        assert analyst.exchange(["east"], deadline=2) == {}

        sent = network.bytes_sent("north")
        analyst.send(["north"], answer=50_000_000, deadline=2)
        until(lambda: network.bytes_sent("north") > sent + 50_000, "the answer to set out")
        network.shell("north", "ip link set eth0 down")
        assert analyst.result()[0] == {}

    assert log("east").count("Connected") == 1 and "broke off" not in log("analyst")
    written = [path for path in Path().rglob("*.log") if path.name != "hub.log"]
    assert len(written) >= 9 and not [path for path in written if PASSWORD in path.read_text()]
