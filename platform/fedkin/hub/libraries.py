"""Imports the libraries of the `pretrained` extra, quietly and only when they are needed."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

import torch

from fedkin.core.errors import InputError

INSTALL = (
    'pip install ".[pretrained]" in a clone of fedkin,'
    " or pip install transformers peft timm datasets"
)
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without this, transformers asks the hub to convert pickled weights.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}


def require(name: str) -> Any:
    """Import one of the extra's libraries. Raise `InputError` if it is not installed."""
    for variable, value in QUIET.items():
        os.environ.setdefault(variable, value)
    try:
        if importlib.util.find_spec(name) and name != "huggingface_hub":
            _import_torchvision()
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"`hf:` names need the `pretrained` extra, and {error.name} is missing: {INSTALL}"
        ) from error


@functools.cache
def _import_torchvision() -> torch.library.Library | None:
    """Import torchvision if it is installed, even where it does not fit the installed torch.

    Beside a CPU build of torch, PyPI's torchvision cannot load its compiled operators, and then
    fails to import for want of two names. timm and transformers import it, and use none of those
    operators. So the two are declared here, in a library that the cache keeps alive.
    """
    try:
        if importlib.util.find_spec("torchvision"):
            importlib.import_module("torchvision")
        return None
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        library = torch.library.Library("torchvision", "FRAGMENT")
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        importlib.import_module("torchvision")
        return library
