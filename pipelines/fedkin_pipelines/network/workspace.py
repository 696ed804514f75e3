"""The workspace is the scratch folder in which FLARE runs, with a copy of the keys and settings.

FLARE's own defaults are unsafe, so they are never used. A party's rows, policy and results are all
outside the workspace, and it is made anew at each start.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from fedkin.core.errors import InputError
from fedkin.storage import files
from fedkin_pipelines.network.kits import ANALYSTS_ROLE, KEYS, Kit, write_json

PREFIX = "fedkin-flare-"
SILENT_SECONDS = 35
"""The server drops a site that has sent no heartbeat for this long."""
REPLY_SECONDS = 3.5
"""The server's wait for a site's status. It must end before the analyst's own, of 5 s."""
RELAY = "fedkin_pipelines.network.relay"
ANALYSTS_RIGHTS = {
    "submit_job": "any",
    "view": "any",
    "manage_job": "any",
    "app_command": "any",
    "byoc": "none",  # A job may not bring its own code.
}
FILE_STORAGE = "app_common.storages.filesystem_storage.FilesystemStorage"
FILE_POLLING = {"poll_interval": 0.002, "max_poll_interval": 0.02}
"""A party's processes talk through files. By default, FLARE lets a message lie for up to 2 s."""
RESEND_SECONDS = 60
"""FLARE sends a message again if it is unconfirmed for this long. Its own 5 s flood a slow link."""
KIT_VARIABLE = "FEDKIN_KIT"
"""The environment variable that tells FLARE's processes where the party's folder is."""
NEWS_MARKER = "For the user: "
"""What follows this in a line of the server's log is shown to the user."""


@contextmanager
def temporary(kit: Kit) -> Iterator[Path]:
    """Make a workspace for a party, and remove it afterwards.

    Raises:
        InputError: If the kit has no keys, or FLARE could not run under TMPDIR.
    """
    if not (kit.folder / KEYS).is_dir():
        raise InputError(f"{kit.folder} has no {KEYS} folder, which holds its keys.")
    with tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as folder:
        if not re.fullmatch(r"[\w./-]{1,95}", folder):
            raise InputError(
                f"FLARE cannot run in {folder}. Set TMPDIR to a short path without spaces."
            )
        _fill(Path(folder), kit)
        yield Path(folder)


@contextmanager
def exclusive(kit: Kit) -> Iterator[Path]:
    """Make a workspace as `temporary` does, for one process of a party at a time.

    A link in the kit points to the workspace, so that one which a killed process has left behind
    is removed at the next start.

    Raises:
        InputError: If another process is running from the kit.
    """
    try:
        lock = files.lock(kit.folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another process is running from {kit.folder}.") from error
    link = kit.folder / ".scratch"
    with lock, temporary(kit) as folder:
        _remove_abandoned_workspace(link)
        link.symlink_to(folder)
        try:
            yield folder
        finally:
            link.unlink()


def environment(kit: Kit) -> dict[str, str]:
    """Return the environment for a party's FLARE, with fedkin's driver in it."""
    variables = os.environ | {
        "NVFLARE_COMM_DRIVER_PATH": str(Path(__file__).with_name("flare_plugin")),
        "NVFLARE_STREAMING_RETRY_WAIT": str(RESEND_SECONDS),
        KIT_VARIABLE: str(kit.folder.absolute()),
    }
    if kit.role == "server":
        variables["no_proxy"] = "*"  # Its processes dial only each other.
    return variables


def _remove_abandoned_workspace(link: Path) -> None:
    with suppress(OSError):
        abandoned = link.readlink()
        if abandoned.name.startswith(PREFIX):
            shutil.rmtree(abandoned, ignore_errors=True)
    link.unlink(missing_ok=True)


def _fill(folder: Path, kit: Kit) -> None:
    shutil.copytree(kit.folder / KEYS, folder / KEYS)
    settings = folder / "local"
    settings.mkdir()
    if kit.role == "admin":
        write_json(settings / "resources.json", format_version=1, admin={"idle_timeout": 86_400.0})
        return
    (folder / "audit.log").symlink_to(kit.folder / "flare-audit.log")
    resources = _server_resources(folder) if kit.role == "server" else _site_resources()
    write_json(
        settings / "resources.json",
        format_version=2,
        class_list_enforcement_mode="enforce",
        allow_log_streaming=False,
        **resources,
    )
    permissions = {ANALYSTS_ROLE: ANALYSTS_RIGHTS}
    write_json(settings / "authorization.json", format_version="1.0", permissions=permissions)
    exchange = {"root_dir": str(folder / "ipc"), **FILE_POLLING}
    write_json(
        settings / "comm_config.json", internal={"scheme": "shared-file", "resources": exchange}
    )
    _log_to_stdout(settings)


def _log_to_stdout(settings: Path) -> None:
    handler = {"class": "logging.StreamHandler", "formatter": "plain", "stream": "ext://sys.stdout"}
    write_json(
        settings / "log_config.json",
        version=1,
        disable_existing_loggers=False,
        formatters={"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
        handlers={"consoleHandler": handler},
        loggers={"root": {"level": "INFO", "handlers": ["consoleHandler"]}},
    )


def _component(name: str, path: str, **arguments: Any) -> dict[str, Any]:
    """Describe one of FLARE's own classes, by its path below `nvflare`."""
    return {"id": name, "path": f"nvflare.{path}", "args": arguments}


def _server_resources(folder: Path) -> dict[str, Any]:
    server = {
        "admin_storage": "transfer",
        "max_num_clients": 100,
        "heart_beat_timeout": SILENT_SECONDS,
        "admin_timeout": REPLY_SECONDS,
    }
    snapshots = {
        "path": f"nvflare.{FILE_STORAGE}",
        "args": {"root_dir": str(folder / "snapshots"), "uri_root": "/"},
    }
    persistor = "app_common.state_persistors.storage_state_persistor.StorageStatePersistor"
    return {
        "class_allow_list": [f"{RELAY}.Hub"],
        "servers": [server],
        "snapshot_persistor": {
            "path": f"nvflare.{persistor}",
            "args": {"uri_root": "/", "storage": snapshots},
        },
        "components": [
            _component(
                "job_scheduler",
                "app_common.job_schedulers.job_scheduler.DefaultJobScheduler",
                max_jobs=16,
            ),
            _component(
                "job_manager",
                "apis.impl.job_def_manager.SimpleJobDefManager",
                uri_root=str(folder / "jobs"),
                job_store_id="job_store",
            ),
            _component("job_store", FILE_STORAGE),
            _component(
                "process_launcher",
                "app_common.job_launcher.server_process_launcher.ServerProcessJobLauncher",
            ),
        ],
    }


def _site_resources() -> dict[str, Any]:
    return {
        "class_allow_list": [f"{RELAY}.Door"],
        "client": {"retry_timeout": 30, "compression": "Gzip"},
        "components": [
            _component(
                "resource_manager",
                "app_common.resource_managers.list_resource_manager.ListResourceManager",
                resources={},
            ),
            _component(
                "resource_consumer",
                "app_common.resource_consumers.list_resource_consumer.ListResourceConsumer",
            ),
            _component(
                "process_launcher",
                "app_common.job_launcher.client_process_launcher.ClientProcessJobLauncher",
            ),
        ],
    }
