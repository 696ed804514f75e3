"""A real S3 server on loopback: seaweedfs."""

import json
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pyarrow.fs

from clusters import BIN, free_port, wait_for

WEED = shutil.which("weed", path=BIN.parent / "s3/bin") or shutil.which("weed")
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "fedkin",
    "AWS_SECRET_ACCESS_KEY": "only-for-tests",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class S3:
    """It needs `CREDENTIALS` in the environment."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="s3-"))
        self.ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.endpoint = f"127.0.0.1:{self.ports['s3.port']}"
        keys = {"accessKey": CREDENTIALS["AWS_ACCESS_KEY_ID"], "secretKey": CREDENTIALS["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def uri(self, key):
        return f"s3://studies/{key}?scheme=http&endpoint_override={self.endpoint}"

    def start(self):
        options = self.ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": self.folder, "s3": "true"}
        options |= {"s3.config": "users.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
        options |= {"master.volumeSizeLimitMB": 256, "volume.max": 40, "master.electionTimeout": "1s"}
        options |= {"filer.localSocket": self.folder / "filer", "s3.localSocket": self.folder / "s3"}
        with (self.folder / "log").open("a") as log:
            line = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(line, cwd=self.folder, stdout=log, stderr=log)
        wait_for(self._listens, "the S3 server")

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.ports["s3.port"]))

    def stop(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        self.start()
        store = pyarrow.fs.S3FileSystem(endpoint_override=self.endpoint, scheme="http", allow_bucket_creation=True)
        store.create_dir("studies")
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
