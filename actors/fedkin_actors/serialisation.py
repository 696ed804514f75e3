"""Messages between the processes of one run. They are pickled in memory, and never touch a disk."""

import copyreg
import io
import marshal
import pickle
import sys
import warnings
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
import torch

from fedkin.inspection.handling import add_hooks, hooks_of
from fedkin.storage.packs import raw_bytes
from fedkin.user_code.code_origin import is_users


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return (
        torch.frombuffer(buffer, dtype=dtype).view(shape)
        if len(buffer)
        else torch.empty(shape, dtype=dtype)
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is torch.Tensor
        ):  # torch's own way is slow, and sends a slice's whole storage
            return _tensor, (pickle.PickleBuffer(raw_bytes(value)), value.dtype, tuple(value.shape))
        if (
            type(value) is CodeType
        ):  # cloudpickle drops the name of its file, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is torch.nn.Parameter and (hooks := hooks_of(value)):
            return (
                torch.nn.Parameter,
                (value.detach(), value.requires_grad),
                hooks,
                None,
                None,
                add_hooks,
            )
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


loads = pickle.loads


def share(value: Any) -> tuple[bytes, list[np.ndarray]]:
    """As `dumps`, with the arrays apart, so that the actors of a node map one copy from the object store."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def shared(parts: tuple[bytes, list[np.ndarray]]) -> Any:
    warnings.filterwarnings(
        "ignore", "The given (buffer|NumPy array) is not writable"
    )  # rows are never written to
    return pickle.loads(parts[0], buffers=parts[1])


def send_users_code_by_value() -> None:
    """Workers share no folder with the driver, so code that is not installed travels inside the messages."""
    for name, module in list(sys.modules.items()):
        if name != "__main__" and is_users(module) and sys.modules.get(module.__name__) is module:
            cloudpickle.register_pickle_by_value(module)
