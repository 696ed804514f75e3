"""A network of its own: a hub, and machines that each have one cable to it and reach nothing else."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

HUB = "10.23.0.1"
BEHIND_HUB = "10.24.0.2"
"""The address of the machine named `behind`, which only the hub can reach."""


def why_not():
    probe = "ip link add name near type veth peer name far && nsenter --version && ss --version"
    try:
        failed = subprocess.run(["unshare", "--net", "sh", "-c", probe], capture_output=True).returncode
    except OSError:
        failed = True
    return "network namespaces need root, util-linux and iproute2" if failed else None


def until(condition, what, seconds=240):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, f"waited in vain for {what}"
        time.sleep(0.1)
    return found


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.machines = {}
        self._cables = {}

    def _keep(self, process):
        def end():
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()

        self.callback(end)
        return process

    def inside(self, machine):
        if machine not in self.machines:
            holder = self._keep(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
            until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"), "a namespace")
            self.machines[machine], number = holder.pid, len(self.machines)
            self.shell(machine, "ip link set lo up")
            if machine == "hub":
                # Without an address of its own, the bridge changes it with new cables, and machines lose it for 30 s.
                bridge = "ip link add name lan address 02:00:00:00:00:01 type bridge"
                self.shell("hub", f"{bridge}; ip addr add {HUB}/24 dev lan; ip link set lan up")
            elif machine == "behind":
                cable = f"ip link add name back type veth peer name eth0 netns {holder.pid}"
                self.shell("hub", f"{cable}; ip addr add 10.24.0.1/24 dev back; ip link set back up")
                self.shell(machine, f"ip addr add {BEHIND_HUB}/24 dev eth0; ip link set eth0 up")
            else:
                self._cables[machine] = f"c{number}"
                cable = f"ip link add name c{number} type veth peer name eth0 netns {holder.pid}"
                self.shell(
                    "hub", f"{cable}; ip link set c{number} master lan up; bridge link set dev c{number} isolated on"
                )
                self.shell(machine, f"ip addr add 10.23.0.{number + 2}/24 dev eth0; ip link set eth0 up")
        return ["nsenter", f"--net=/proc/{self.machines[machine]}/ns/net"]

    def shell(self, machine, line):
        return subprocess.run(
            [*self.inside(machine), "sh", "-ec", line], check=True, capture_output=True, text=True
        ).stdout

    def throttle(self, machine, rate):
        """Limit a machine's cable in both directions, to a rate such as `1mbit`."""
        limit = f"root tbf rate {rate} burst 8kb latency 200ms"
        self.shell(machine, f"tc qdisc replace dev eth0 {limit}")
        self.shell("hub", f"tc qdisc replace dev {self._cables[machine]} {limit}")

    def bytes_sent(self, machine):
        return json.loads(self.shell(machine, "ip -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]

    def start(self, machine, *command, env=None, **streams):
        """Its output goes to MACHINE.log. It has no proxy but one that `env` names."""
        own = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        with Path(f"{machine}.log").open("a") as log:
            line = [*self.inside(machine), *map(str, command)]
            streams = {"stdout": log, "stderr": log} | streams
            return self._keep(subprocess.Popen(line, env=own | (env or {}), **streams))

    def fedkin(self, machine, *arguments, env=None):
        return self.start(machine, sys.executable, "-m", "fedkin_pipelines", *arguments, env=env)
