"""Debian's tinyproxy, as a hospital's proxy that wants a password and allows CONNECT to one port."""

import shutil
from pathlib import Path

PROGRAM = shutil.which("tinyproxy")
MISSING = "tinyproxy is not installed (Debian's tinyproxy-bin); .ci/run installs it"
USER = "hospital"
PASSWORD = "Kx7-never-shown"


def command(host, port, allowed_port):
    settings = [f"Listen {host}", f"Port {port}", f"ConnectPort {allowed_port}", f"BasicAuth {USER} {PASSWORD}"]
    Path("tinyproxy.conf").write_text("\n".join(settings) + "\n")
    return [PROGRAM, "-d", "-c", "tinyproxy.conf"]
