"""The environment variables that keep Ray quiet, and the embedded Ray to this machine.

Ray reads some of them only once, when it is imported. This module therefore does not import Ray
until it is asked to.
"""

import functools
import importlib
import os
import secrets
import sys

from fedkin.user_code.variables import environment

ALLOW_OTHER_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Despite its name, a 0 in this variable puts every listener on 127.0.0.1 on Linux too."""

FOR_EVERY_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
FOR_EMBEDDED_RAY = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",
    # With no dashboard to show them, metrics and task events would only take cores from training.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@functools.cache
def _random_token() -> str:
    """Return one token for all starts in this process, since Ray remembers the first it reads."""
    return secrets.token_hex(32)


def loopback_variables() -> dict[str, str]:
    """Return the variables under which Ray listens on loopback only, and asks for a token."""
    return {
        ALLOW_OTHER_NODES: "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _random_token(),
    }


@functools.cache
def import_ray_on_loopback() -> bool:
    """Import Ray under `loopback_variables`.

    Returns:
        Whether Ray has read them. It has not if other code imported it first.
    """
    is_first_import = "ray" not in sys.modules
    with environment(**loopback_variables()):
        importlib.import_module("ray")
    return is_first_import
