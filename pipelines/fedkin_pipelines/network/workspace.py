"""The scratch folder in which FLARE runs, and its settings. FLARE's own defaults are unsafe, so they are never used.

A party's rows, policy and results are all outside it, and it is made anew at each start.
"""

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
from fedkin_pipelines.network.kits import KEYS, Kit, write_json

PREFIX, SILENT_SECONDS = "fedkin-flare-", 35
REPLY_SECONDS = 3.5
"""The server's wait for a site's status. It must end before the analyst's own, of 5 s."""
RELAY = "fedkin_pipelines.network.relay"
RIGHTS = dict.fromkeys(["submit_job", "view", "manage_job", "app_command"], "any") | {
    "byoc": "none"
}


def _part(name: str, path: str, **arguments: Any) -> dict[str, Any]:
    return {"id": name, "path": f"nvflare.{path}", "args": arguments}


def _of_server(home: Path) -> dict[str, Any]:
    disk = "app_common.storages.filesystem_storage.FilesystemStorage"
    snapshots = {
        "path": f"nvflare.{disk}",
        "args": {"root_dir": str(home / "snapshots"), "uri_root": "/"},
    }
    waits = {"heart_beat_timeout": SILENT_SECONDS, "admin_timeout": REPLY_SECONDS}
    return {
        "class_allow_list": [f"{RELAY}.Hub"],
        "servers": [{"admin_storage": "transfer", "max_num_clients": 100, **waits}],
        "snapshot_persistor": {
            "path": "nvflare.app_common.state_persistors.storage_state_persistor.StorageStatePersistor",
            "args": {"uri_root": "/", "storage": snapshots},
        },
        "components": [
            _part(
                "job_scheduler",
                "app_common.job_schedulers.job_scheduler.DefaultJobScheduler",
                max_jobs=16,
            ),
            _part(
                "job_manager",
                "apis.impl.job_def_manager.SimpleJobDefManager",
                uri_root=str(home / "jobs"),
                job_store_id="job_store",
            ),
            _part("job_store", disk),
            _part(
                "process_launcher",
                "app_common.job_launcher.server_process_launcher.ServerProcessJobLauncher",
            ),
        ],
    }


def _of_site() -> dict[str, Any]:
    return {
        "class_allow_list": [f"{RELAY}.Door"],
        "client": {"retry_timeout": 30, "compression": "Gzip"},
        "components": [
            _part(
                "resource_manager",
                "app_common.resource_managers.list_resource_manager.ListResourceManager",
                resources={},
            ),
            _part(
                "resource_consumer",
                "app_common.resource_consumers.list_resource_consumer.ListResourceConsumer",
            ),
            _part(
                "process_launcher",
                "app_common.job_launcher.client_process_launcher.ClientProcessJobLauncher",
            ),
        ],
    }


def _fill(home: Path, kit: Kit) -> None:
    shutil.copytree(kit.folder / KEYS, home / KEYS)
    (local := home / "local").mkdir()
    if kit.role == "admin":
        write_json(local / "resources.json", format_version=1, admin={"idle_timeout": 86_400.0})
        return
    (home / "audit.log").symlink_to(kit.folder / "flare-audit.log")
    own = _of_server(home) if kit.role == "server" else _of_site()
    strict = {"class_list_enforcement_mode": "enforce", "allow_log_streaming": False}
    write_json(local / "resources.json", format_version=2, **strict, **own)
    write_json(local / "authorization.json", format_version="1.0", permissions={"lead": RIGHTS})
    write_json(
        local / "comm_config.json",
        internal={"scheme": "shared-file", "resources": {"root_dir": str(home / "ipc")}},
    )
    handler = {"class": "logging.StreamHandler", "formatter": "plain", "stream": "ext://sys.stdout"}
    write_json(
        local / "log_config.json",
        version=1,
        disable_existing_loggers=False,
        formatters={"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
        handlers={"consoleHandler": handler},
        loggers={"root": {"level": "INFO", "handlers": ["consoleHandler"]}},
    )


@contextmanager
def made(kit: Kit) -> Iterator[Path]:
    if not (kit.folder / KEYS).is_dir():
        raise InputError(f"{kit.folder} has no {KEYS} folder, which holds its keys.")
    with tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as home:
        if not re.fullmatch(r"[\w./-]{1,95}", home):
            raise InputError(
                f"FLARE cannot run in {home}. Set TMPDIR to a short path without spaces."
            )
        _fill(Path(home), kit)
        yield Path(home)


@contextmanager
def held(kit: Kit) -> Iterator[Path]:
    """For one process of a party at a time. What a killed one left behind is removed."""
    try:
        lock = files.lock(kit.folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another process is running from {kit.folder}.") from error
    with lock, made(kit) as home:
        with suppress(OSError):
            if (old := (kit.folder / ".scratch").readlink()).name.startswith(PREFIX):
                shutil.rmtree(old, ignore_errors=True)
        (link := kit.folder / ".scratch").unlink(missing_ok=True)
        link.symlink_to(home)
        try:
            yield home
        finally:
            link.unlink()
