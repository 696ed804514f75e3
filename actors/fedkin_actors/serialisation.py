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

from fedkin.inspection.module_tools import add_hooks, hooks_of
from fedkin.storage.packs import raw_bytes
from fedkin.user_code.code_origin import is_users

SharedMessage = tuple[bytes, list[np.ndarray]]
"""A pickle, and beside it the bytes of its arrays."""


def _tensor_from(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if len(buffer) == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, with a better way for a few types."""

    def reducer_override(self, value: Any) -> Any:
        """Return pickle's recipe for building `value` again."""
        if type(value) is torch.Tensor:
            # torch's own way is slow, and sends a slice's whole storage.
            buffer = pickle.PickleBuffer(raw_bytes(value))
            return _tensor_from, (buffer, value.dtype, tuple(value.shape))
        if type(value) is CodeType:
            # cloudpickle drops the name of the code's file, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is torch.nn.Parameter:
            hooks = hooks_of(value)
            if hooks:  # torch would drop them.
                arguments = (value.detach(), value.requires_grad)
                return torch.nn.Parameter, arguments, hooks, None, None, add_hooks
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            # torch refuses to pickle a parametrised module.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """Return a value as a message for `loads`."""
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


loads = pickle.loads


def dumps_shared(value: Any) -> SharedMessage:
    """Return a value as a message whose arrays stand apart.

    The actors of a node then map one copy of the arrays from Ray's object store.
    """
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def loads_shared(message: SharedMessage) -> Any:
    """Return the value that `dumps_shared` was given, without copying its arrays."""
    # torch warns of read-only memory, but rows are never written to.
    warnings.filterwarnings("ignore", "The given (buffer|NumPy array) is not writable")
    pickled, buffers = message
    return pickle.loads(pickled, buffers=buffers)


def send_users_code_by_value() -> None:
    """Have code that is not installed travel inside the messages.

    Workers share no folder with the driver, so they could not import it.
    """
    for name, module in list(sys.modules.items()):
        if name != "__main__" and is_users(module) and sys.modules.get(module.__name__) is module:
            cloudpickle.register_pickle_by_value(module)
