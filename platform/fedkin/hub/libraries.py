"""The libraries of the `pretrained` extra, imported quietly and only when they are needed."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

import torch

from fedkin.core.errors import InputError

INSTALL = 'pip install ".[pretrained]" in a clone of fedkin, or pip install transformers peft timm datasets'
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # or transformers asks the hub to convert pickled weights
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}


@functools.cache
def _torchvision() -> Any:
    """Beside a CPU build of torch, PyPI's torchvision cannot load its compiled operators, and then fails to import for
    want of two names. timm and transformers import it, and use none of those operators.
    """
    try:
        return importlib.util.find_spec("torchvision") and importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        library = torch.library.Library("torchvision", "FRAGMENT")
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        return library, importlib.import_module("torchvision")


def require(name: str) -> Any:
    for variable, value in QUIET.items():
        os.environ.setdefault(variable, value)
    try:
        if importlib.util.find_spec(name) and name != "huggingface_hub":
            _torchvision()
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"`hf:` names need the `pretrained` extra, and {error.name} is missing: {INSTALL}"
        ) from error
