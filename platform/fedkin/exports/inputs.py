"""New inputs, read and encoded as a run's own were."""

from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data import images, loading
from fedkin.data.dataset import as_inputs
from fedkin.data.settings import Data
from fedkin.data.tabular import sheets
from fedkin.data.tabular.columns import Parser
from fedkin.data.tabular.preprocessing import Preprocessing


def prepare(inputs: Any, fitted: Preprocessing, reading: dict[str, Any]) -> tuple[np.ndarray, list[str] | None]:
    """Stored rows, and the file of each if they are images. `reading` has the run's `decimal` and `channels`."""
    path = Path(inputs) if isinstance(inputs, str | Path) else None
    if path and not path.exists():
        raise InputError(f"{path} does not exist.")
    if fitted.columns:
        names = [column["name"] for column in fitted.columns]
        if not path and not loading.is_table(inputs):
            raise InputError(f"This predictor takes a table with the columns {', '.join(names)}.")
        sheet = sheets.read(path, names, Data()) if path else loading.sheet_of(inputs)
        parser = Parser(sheet, None, fallback=reading.get("decimal"))
        return fitted.encode([parser.column(sheet.column(c["name"]), c["kind"]) for c in fitted.columns]), None
    if path and path.suffix.lower() == ".npz":
        arrays = {name.lower(): array for name, array in loading.read_arrays(path).items()}
        if "x" not in arrays:
            raise InputError(f"{path} needs an array x. It has {', '.join(arrays)}.")
        inputs = arrays["x"]
    elif path:
        found = images.visible_files(path, images.SUFFIXES) if path.is_dir() else [path]
        if not fitted.pixels or not found:
            wanted = "images or " if fitted.pixels else ""
            raise InputError(f"This predictor takes {wanted}an .npz file with x of shape [rows, *{fitted.shape}].")
        return images.read_inputs(found, fitted.shape)
    x = np.asarray(inputs)
    if x.ndim == 4 and (x.shape[3], *x.shape[1:3]) == tuple(fitted.shape):  # where both fit, training's layout holds
        x = x.transpose(0, 3, 1, 2) if x.shape[1:] != tuple(fitted.shape) or reading.get("channels") == "last" else x
    stored, _ = as_inputs(x, fitted.kind == "tokens")
    if [n for n in stored.shape[1:] if n > 1] != [n for n in fitted.shape if n > 1]:
        raise InputError(f"This predictor takes rows of shape {tuple(fitted.shape)}, not {stored.shape[1:]}.")
    if fitted.kind == "image" and fitted.pixels != (stored.dtype == np.uint8):
        raise InputError(
            f"This predictor was trained on {'uint8' if fitted.pixels else 'float'} images; give the same."
        )
    return stored.reshape(-1, *fitted.shape), None
