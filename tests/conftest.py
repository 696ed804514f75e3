import gc
import os
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import heart_table
from clusters import Cluster
from fedkin.core.threads import keep_freed_memory
from s3 import CREDENTIALS, S3, WEED

os.environ.update(RAY_USAGE_STATS_ENABLED="0", MLFLOW_DISABLE_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1")
os.environ.update(CREDENTIALS)
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Idle threads would spin beside the other tests.
os.environ.setdefault("FEDKIN_KERNELS", str(Path(__file__).parents[1] / ".kernel_cache"))
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
torch.set_num_threads(1)
keep_freed_memory()
gc.set_threshold(50_000)
os.fsync = lambda _: None  # no test cuts the power
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"head", "s3_server", "fashion", "mlflow_server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    """Python's collector would walk torch's million objects again and again."""
    import torch._dynamo  # noqa: F401

    gc.freeze()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test has a working folder and a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FEDKIN_SCHEDULES", str(tmp_path / "schedules"))


@pytest.fixture(scope="session")
def head():
    """The Ray that the tests share. It declares more CPUs than it has, so that runs can go side by side."""
    with Cluster() as cluster:
        cluster.start_head(cpus=4, dashboard=True)
        yield cluster


@pytest.fixture(scope="session")
def s3_server():
    if not WEED:
        pytest.skip("seaweedfs is not installed (conda-forge); .ci/run installs it")
    with S3() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """A prefix of its own."""
    return s3_server.uri(uuid.uuid4().hex)


@pytest.fixture
def heart(tmp_path_factory):
    return heart_table.write(tmp_path_factory.mktemp("heart") / "heart.csv")


@pytest.fixture
def fashion():
    if not Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist")).exists():
        pytest.skip("Fashion-MNIST is not installed (Debian: dataset-fashion-mnist), and tests download nothing")
    return "fashion-mnist"
