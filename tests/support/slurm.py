"""Debian's real Slurm with two nodes, each in a network namespace. It needs no systemd and no cgroups."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from namespaces import HUB, Network, until, why_not

CONFIG = """
ClusterName=test
SlurmctldHost={host}({hub})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}/control
SlurmctldPidFile={state}/control.pid
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=n1 NodeHostname=n1 NodeAddr={hub} Port=17001 Gres=gpu:2 {hardware}
NodeName=n2 NodeHostname=n2 NodeAddr=10.23.0.3 Port=17002 Gres=gpu:2 {hardware}
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
"""
GPUS = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"
"""Slurm only hands the devices out, so any will do."""


class Slurm:
    """The controller, the login node and n1 are the network's hub. n2 is a machine of its own."""

    def __init__(self, network, state):
        self.network = network
        self.state = state
        self.env = {"SLURM_CONF": str(state / "slurm.conf")}

    def start(self):
        state = self.state
        hardware = subprocess.check_output(["slurmd", "-C"], text=True).splitlines()[0].split(" ", 1)[1]
        host = socket.gethostname().partition(".")[0]
        (state / "slurm.conf").write_text(CONFIG.format(host=host, hub=HUB, state=state, hardware=hardware))
        (state / "gres.conf").write_text(GPUS)
        for name in ("control", "n1", "n2"):
            (state / name).mkdir()
        (state / "munge.key").touch(0o600)
        (state / "munge.key").write_bytes(os.urandom(128))
        self.network.inside("hub")
        self.network.inside("n2")
        paths = [f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("hub", "munged", "--foreground", f"--socket={state}/munge.socket", *paths)
        until((state / "munge.socket").exists, "munged", 30)
        self._daemon("hub", "slurmctld", "-D", "-c")
        self._daemon("hub", "slurmd", "-D", "-N", "n1")
        self._daemon("n2", "slurmd", "-D", "-N", "n2")
        until(lambda: self.call("sinfo", "--noheader", "--format=%D %T") == "2 idle", "Slurm's nodes", 60)

    def _daemon(self, machine, *command):
        with (self.state / "daemons.log").open("a") as log:
            self.network.start(machine, *command, env=self.env, stdout=log, stderr=log)

    def call(self, *command):
        line = [*self.network.inside("hub"), *command]
        return subprocess.run(line, env=os.environ | self.env, capture_output=True, text=True).stdout.strip()

    def submit(self, *arguments, env=None):
        """`fedkin submit` on the login node. Its output goes to hub.log."""
        return self.network.fedkin("hub", "submit", "--address", "slurm", *arguments, env=self.env | (env or {}))

    def jobs(self):
        return self.call("squeue", "--noheader", "--format=%i").split()

    def cancel_jobs(self):
        """They would outlive their nodes' daemons."""
        if jobs := self.jobs():
            self.call("scancel", *jobs)
            until(lambda: not self.jobs(), "the jobs to end", 60)


@contextmanager
def running_slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("Slurm is not installed (Debian: slurm-wlm and munge)")
    if reason := why_not():
        pytest.skip(reason)
    # The folder's path is short, since sockets live in it, and munged wants it open to all.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder, Network() as network:
        Path(folder).chmod(0o755)
        slurm = Slurm(network, Path(folder))
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                slurm.start()
        except AssertionError:
            pytest.skip(f"Slurm cannot start here: {Path(folder, 'daemons.log').read_text()[-1500:]}")
        try:
            yield slurm
        finally:
            slurm.cancel_jobs()
