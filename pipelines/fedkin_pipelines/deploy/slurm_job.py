"""What a Slurm job runs on its first node: `python -m` this module, with a config and an `--out`.

On several nodes it starts Ray across them. It then runs `fedkin run`, and puts the job back into
the queue shortly before its time limit. Every start of the job resumes from the checkpoints.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from fedkin.core.errors import InputError, RunError
from fedkin.storage.stores import Place, place
from fedkin.user_code.variables import environment
from fedkin_actors import ray_environment
from fedkin_pipelines.deploy import slurm_commands, slurm_node
from fedkin_pipelines.deploy.slurm_commands import SlurmError

MARGIN_SECONDS = 20.0
"""How long before its time limit the job goes back into the queue."""
LONGEST_WAIT_SECONDS = 300.0
"""How often the time limit is read again, since an administrator can change it."""
SHORTEST_WAIT_SECONDS = 2.0
MOST_RESTARTS = 50
"""A run whose id differs at each start never finishes, and must not use up the user's hours."""
GRACE_SECONDS = 3.0
"""For how long a process may clean up once it has been told to end."""
TASK_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_TRES_PER_TASK",
)
"""These describe the whole job or its first node, and `srun` would apply them to another node."""


def run(config: Path, out: Place) -> int:
    """Run an experiment in this job's allocation, and return the exit status of `fedkin run`."""
    job_id = os.environ["SLURM_JOB_ID"]
    cores = slurm_commands.cores_by_node(
        os.environ["SLURM_JOB_NODELIST"], os.environ["SLURM_JOB_CPUS_PER_NODE"]
    )
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    verb = "resumes" if restarts else "starts"
    _say(f"Slurm job {job_id} {verb} with {sum(cores.values())} core(s) on {len(cores)} node(s).")
    os.environ.pop("RAY_ADDRESS", None)  # The job never computes outside its allocation.
    stored_before = _stored_work(out)
    with ExitStack() as stack:
        variables = {}
        if len(cores) > 1 and _uses_ray(config):  # On one node, `fedkin run` starts its own Ray.
            variables = stack.enter_context(_ray_across(cores))
        arguments = ["run", str(config), "--out", str(out), "--no-table"]
        driver = subprocess.Popen(
            [sys.executable, "-m", "fedkin_pipelines", *arguments], env=os.environ | variables
        )
        stack.callback(_wait_or_kill, driver)
        if restarts < MOST_RESTARTS:
            _requeue_in_time(driver, job_id, out, stored_before)
        status = driver.wait()
    return status if status >= 0 else 128 - status  # A shell tells of a signal in this way.


def _uses_ray(config: Path) -> bool:
    cluster = yaml.safe_load(config.read_bytes()).get("cluster") or {}
    return cluster.get("backend") != "inprocess"


@contextmanager
def _ray_across(cores: dict[str, int]) -> Iterator[dict[str, str]]:
    """Run Ray on all of the job's nodes, and give the variables by which the driver joins it.

    The token is new for each start. It is passed only in the environment, which no file holds and
    no other user can read.
    """
    workers = dict(cores)
    own_cores = workers.pop(os.environ["SLURMD_NODENAME"])
    shared = ray_environment.FOR_EVERY_RAY | {
        ray_environment.ALLOW_OTHER_NODES: "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    own_ip = _own_ip_towards(slurm_commands.host_of(next(iter(workers))))
    with environment(**shared), ExitStack() as stack:
        address = stack.enter_context(slurm_node.head(own_ip, own_cores))
        steps = {
            node: stack.enter_context(_worker_step(node, count, address))
            for node, count in workers.items()
        }
        for node, step in steps.items():
            _await_worker(node, step)
        _say(f"Ray runs on {', '.join(cores)}, with its head at {address}.")
        # The head has a home folder of its own, so its actors are given the user's back.
        job_config = {"runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
        yield {
            "RAY_ADDRESS": address,
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job_config),
            "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # The driver may set variables of its own.
        }


def _own_ip_towards(host: str) -> str:
    """Return this node's address in the network through which it reaches another node."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This only looks up the route, and sends nothing.
        return probe.getsockname()[0]


@contextmanager
def _worker_step(node: str, cores: int, address: str) -> Iterator[subprocess.Popen[str]]:
    """Run one of Ray's workers on a node, as a step of this job."""
    placement = [f"--nodelist={node}", "--nodes=1", "--ntasks=1", f"--cpus-per-task={cores}"]
    program = [sys.executable, "-P", "-m", slurm_node.__name__, address, str(cores)]
    step = subprocess.Popen(
        ["srun", *placement, "--export=ALL", *program],
        env={name: value for name, value in os.environ.items() if name not in TASK_VARIABLES},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert step.stdin
    try:
        yield step
    finally:
        step.stdin.close()  # The worker then cleans up. A signal to `srun` would kill it outright.
        _wait_or_kill(step)


def _await_worker(node: str, step: subprocess.Popen[str]) -> None:
    assert step.stdout
    for line in step.stdout:  # A cluster's own prolog may print lines first.
        if line.strip() == slurm_node.READY:
            return
    raise RunError(f"Ray did not start on {node}.")


def _wait_or_kill(process: subprocess.Popen) -> None:
    """Give a child some time to end. When Slurm ends a job, it signals all of its processes."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    process.wait()


def _stored_work(out: Place) -> set[Place]:
    """Return the files that mark a finished run, or a checkpoint after at least one round."""
    while True:
        with suppress(FileNotFoundError):  # The driver has removed a folder meanwhile.
            return {*out.rglob("round-*[1-9]*.json"), *out.rglob("result.json")}


def _requeue_in_time(
    driver: subprocess.Popen[bytes], job_id: str, out: Place, stored_before: set[Place]
) -> None:
    """Wait until the driver has ended, or the job has been requeued because its time is up.

    A job that has stored nothing new is not requeued, since it would start over for ever.
    """
    while driver.poll() is None:
        try:
            spare_seconds = slurm_commands.seconds_left(job_id) - MARGIN_SECONDS
        except SlurmError:  # The controller may be restarting.
            spare_seconds = MARGIN_SECONDS / 2
        if spare_seconds <= 0 and _stored_work(out) - stored_before:
            _say(f"Slurm job {job_id} is near its time limit, and goes back into the queue.")
            try:
                slurm_commands.call("scontrol", "requeue", job_id)
            except SlurmError as error:
                _say(f"Slurm does not requeue it: {error}")
            return
        with suppress(subprocess.TimeoutExpired):
            driver.wait(min(max(spare_seconds, SHORTEST_WAIT_SECONDS), LONGEST_WAIT_SECONDS))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main(config: str, out: str) -> int:
    """Be the job's process, and return its exit status."""
    signal.signal(signal.SIGTERM, slurm_node.exit_once)
    try:
        return run(Path(config), place(out))
    except (InputError, RunError, OSError) as error:
        _say(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
