"""Installs fedkin's driver in each of FLARE's processes, which import every file in this folder."""

import os
import traceback

try:
    from fedkin_pipelines.network import flare_driver

    flare_driver.install()
except Exception:
    # FLARE would go on with its own driver, which lets a removed site in.
    traceback.print_exc()
    os._exit(1)
