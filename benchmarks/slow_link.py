"""Sends a large answer and a large order through FLARE, over links that `tc` has slowed down.

Usage: slow_link.py [MEGABYTES [RATE]], with 50 and 1mbit as defaults. It needs root, for network namespaces.
The four cases run side by side, each with a consortium and a network of its own.
"""

import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import echoes
from fedkin_pipelines.network import provision
from namespaces import HUB, Network, until

DEADLINE = 20
"""Much shorter than a transfer, which therefore arrives only if moving bytes do not count as waiting."""
CASES = [("site", "answer"), ("site", "order"), ("analyst", "answer"), ("analyst", "order")]
"""Whose link is slow, and what is large."""
SMALL_EXCHANGES = 50


def start_consortium(network: Network, folder: Path) -> echoes.Analyst:
    """Start a server, one site and the analyst, and return when the site answers."""
    folder.mkdir()
    os.chdir(folder)
    provision.init(Path("kits"), HUB, ["north", "south"])
    network.fedkin("hub", "sites", "serve", "kits/server")
    echoes.join(network, "site", "kits/north")
    until(lambda: "Connected" in Path("site.log").read_text(), "the site")
    analyst = echoes.Analyst(network, "analyst", "kits/admin")
    assert analyst.exchange(["north"]) == {"north": True}
    return analyst


def seconds_for(analyst: echoes.Analyst, **sizes: int) -> float:
    analyst.send(["north"], **sizes)
    is_right, seconds = analyst.result()
    assert is_right == {"north": True}
    return seconds


def main(megabytes: str = "50", rate: str = "1mbit") -> None:
    size = int(float(megabytes) * 1e6)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as networks:
        with Network() as network:
            analyst = start_consortium(network, Path(scratch, "fast"))
            small = [seconds_for(analyst, order=10_000, answer=10_000) for _ in range(SMALL_EXCHANGES)]
            print(f"unthrottled, 10 kB each way: median {statistics.median(small) * 1000:.0f} ms")
            print(f"unthrottled, answer of {megabytes} MB: {seconds_for(analyst, answer=size):.1f} s", flush=True)

        analysts = {}
        for slow, large in CASES:
            network = networks.enter_context(Network())
            analyst = start_consortium(network, Path(scratch, f"{slow}-{large}"))
            network.throttle(slow, rate)
            analyst.send(["north"], deadline=DEADLINE, **{large: size})
            analysts[slow, large] = analyst
        for (slow, large), analyst in analysts.items():
            is_right, seconds = analyst.result()
            outcome = "arrived intact" if is_right == {"north": True} else "FAILED"
            print(
                f"the {slow}'s link at {rate}, {large} of {megabytes} MB: {outcome} after {seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
