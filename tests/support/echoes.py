"""A site and an analyst that exchange made-up bytes over FLARE, and run no study.

An order starts with the size of the answer that it wants. The answer is drawn from the whole order, so a right
answer shows that both arrived intact.
"""

import hashlib
import json
import random
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial

from fedkin_pipelines.network import kits, launcher, transport

say = partial(print, file=sys.stderr, flush=True)


def answer_to(order):
    return hashlib.shake_128(order).digest(int(order.partition(b"\n")[0]))


def join(network, machine, folder, env=None):
    return network.start(machine, sys.executable, __file__, "site", folder, env=env)


class Analyst:
    """The analyst, as a process on a machine of the network."""

    def __init__(self, network, machine, folder, env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = network.start(machine, sys.executable, __file__, "admin", folder, env=env, **pipes)

    def send(self, sites, order=0, answer=1, deadline=60):
        """Start an exchange, with an order and an answer of about these sizes."""
        print(json.dumps([sites, order, answer, deadline]), file=self.process.stdin, flush=True)

    def result(self):
        """Return for each site that answered whether it did so rightly, and the seconds that it all took."""
        return json.loads(self.process.stdout.readline())

    def exchange(self, *arguments, **options):
        self.send(*arguments, **options)
        return self.result()[0]


def _be_analyst(kit):
    with closing(transport.FlareTransport(kit, 60, 60, say)) as flare:
        for number, line in enumerate(sys.stdin):
            sites, order_size, answer_size, deadline = json.loads(line)
            draw = random.Random(number)
            orders = {site: b"%d\n" % answer_size + draw.randbytes(order_size + 8) for site in sites}
            started = time.monotonic()
            answers = flare.exchange(orders, deadline)
            seconds = time.monotonic() - started
            is_right = {site: answer == answer_to(orders[site]) for site, answer in answers.items()}
            print(json.dumps([is_right, seconds]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    role, folder = sys.argv[1:]
    with suppress(KeyboardInterrupt):
        if role == "site":
            launcher.join(kits.read(folder, role), answer_to, 256 << 20, say)
        else:
            _be_analyst(kits.read(folder, role))
