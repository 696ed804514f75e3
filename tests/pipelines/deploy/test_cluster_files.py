"""The files that start a cluster, against Ray's and KubeRay's own rules."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from helpers import ROOT, fedkin

RAYJOB, LAUNCHER = "examples/deploy/rayjob.yaml", "cluster.yaml"
CRONJOB, DOCKERFILE = "examples/deploy/cronjob.yaml", "examples/deploy/Dockerfile"


@pytest.mark.parametrize("name", [RAYJOB, LAUNCHER, CRONJOB, DOCKERFILE])
def test_the_files_have_no_pitfall(name):
    ended = fedkin("cluster", "check", ROOT / name)
    assert (ended.status, ended.err) == (0, "")


@pytest.mark.parametrize(
    ("name", "old", "new", "status", "words"),
    [
        (RAYJOB, "authOptions: {mode: token}", "", 2, "without a token"),
        (RAYJOB, "fedkin:0.2.0", "fedkin", 2, "no fixed tag"),
        (RAYJOB, '"2.61.0"', '"2.40.0"', 2, "another Ray"),
        (CRONJOB, "fedkin:0.2.0", "example.org:5000/fedkin:latest", 2, "no fixed tag"),
        (LAUNCHER, "ImageId: *image", "", 2, "gpu needs an ImageId"),
        (LAUNCHER, "&install pip install", "&install pip install torch==2.13.0+cpu", 2, "installs torch for CPUs"),
        (LAUNCHER, "py311-cpu", "py311-gpu", 0, "cpu has no GPU, and fetches the CUDA image"),
        (LAUNCHER, "--index-url https://download.pytorch.org/whl/cpu", "", 0, "head has no GPU, and fetches 3 GB"),
        (RAYJOB, "workerGroupSpecs", "workerGroupSpec", 2, "No node offers a CPU"),
        (RAYJOB, "apiVersion", "kind: Namespace\n---\napiVersion", 0, ""),
        (LAUNCHER, "min_workers: 0", "min_workers: 6", 2, "gpu has more min_workers"),
        (LAUNCHER, "py311-gpu", "py310-gpu", 2, "before 3.11"),
        (DOCKERFILE, "python:3.11-slim", "python", 2, "no fixed tag"),
        (DOCKERFILE, "gcc libc6-dev ", "", 0, "no C compiler"),
    ],
)
def test_a_pitfall_is_caught(name, old, new, status, words):
    (copy := Path(Path(name).name)).write_text((ROOT / name).read_text().replace(old, new))
    ended = fedkin("cluster", "check", copy)
    assert (ended.status, words in ended.err) == (status, True), ended.err


def test_the_rayjob_holds_its_own_experiment():
    asked = ["cluster.actors=8", "cluster.cpus_per_actor=1", "cluster.gpus_per_actor=0.25"]
    assert all(word in (ROOT / RAYJOB).read_text() for word in asked)
    assert "(2 × gpu)" in fedkin("cluster", "check", ROOT / RAYJOB, *asked).out


def test_the_rayjob_fits_kuberays_schema():
    if not (schema := ROOT.parent / "shared/data/kuberay-rayjob-v1.schema.json").exists():
        pytest.skip("../shared/data/kuberay-rayjob-v1.schema.json is absent")
    jsonschema.validate(yaml.safe_load((ROOT / RAYJOB).read_text()), json.loads(schema.read_text()))


BOOTSTRAP = """
import json, sys, time
import moto, yaml
from ray.autoscaler._private import util
from ray.autoscaler._private.aws.config import bootstrap_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

time.sleep = lambda _: None  # it waits for IAM to settle
with moto.mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
    config = util.prepare_config(yaml.safe_load(open(sys.argv[1])))
    util.validate_config(config)
    config = bootstrap_aws(config)
    provider, found = AWSNodeProvider(config["provider"], config["cluster_name"]), {}
    for name, kind in config["available_node_types"].items():
        (node,) = provider.create_node(kind["node_config"], {"ray-user-node-type": name}, 1).values()
        setup = kind.get("worker_setup_commands", config["worker_setup_commands"])
        found[name] = node.instance_type, kind["node_config"]["ImageId"], " ".join(setup)
json.dump(found, open("nodes.json", "w"))
"""


@pytest.mark.full
def test_rays_own_aws_bootstrap_launches_each_kind_of_node(tmp_path, monkeypatch):
    """moto answers inside the process."""
    monkeypatch.setenv("HOME", str(tmp_path))
    subprocess.run([sys.executable, "-c", BOOTSTRAP, ROOT / LAUNCHER], check=True)
    nodes = json.loads(Path("nodes.json").read_text())
    assert [kind for kind, _, _ in nodes.values()] == ["m6i.xlarge", "g5.xlarge", "c7a.4xlarge"]
    assert all("nvidia-driver" in image for _, image, _ in nodes.values())
    assert {name: "whl/cpu" in setup for name, (_, _, setup) in nodes.items()} == {
        "head": True,
        "gpu": False,
        "cpu": True,
    }
