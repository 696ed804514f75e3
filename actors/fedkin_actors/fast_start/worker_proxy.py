"""The script that Ray starts in place of each worker: `worker_proxy.py SOCKET HOME COMMAND...`.

It hands its command, environment and streams to the fork server, and lives as long as the worker
that the server forks for it. It has to start quickly, so it imports only the standard library.
"""

import json
import os
import socket
import sys

SETUP_FLAGS = ("--language", "--serialized-runtime-env-context=")
"""These are meant for Ray's script that sets a worker up, which is left out."""


def main(address: str, home: str, *command: str) -> None:
    """Have the fork server at `address` run `command`, and wait until that has ended."""
    arguments = [word for word in command if not word.startswith(SETUP_FLAGS)]
    request = [arguments, os.getcwd(), {**os.environ, "HOME": home}]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        connection.recv(1)  # Nothing is sent back, so this returns when the worker has ended.


if __name__ == "__main__":
    main(*sys.argv[1:])
