"""A torch device named `standin`, which behaves towards its caller as a GPU does and computes on the CPU.

Its tensors cannot be mixed with the CPU's, or be given to NumPy. It counts what would cost time on a card: operations,
bytes that cross, and the reads and blocking copies that wait for the device. It has no cuDNN, no autocast, no pinned
memory and no generator of its own, so it says nothing about those.

Importing this module changes torch for the whole process. Tests reach it through `apart.on_stand_in`.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import backend_registration


class _DeviceModule(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        """torch asks this even of an autocast that is switched off."""
        return [torch.bfloat16]


NAME = "standin"
backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
DEVICE = torch.device(NAME, 0)
CPU = torch.device("cpu")

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

ONLY_METADATA = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
"""The operations that touch no element, so that the CPU's kernel serves as it is."""
NOT_TAKEN_APART = {
    "copy_",
    "convolution",
    "_convolution",
    "convolution_backward",
    "native_group_norm",
    "native_layer_norm",
}
"""The operations that have no kernel under the CPU's own key, but are one launch on a GPU."""
INDEXING = {"index", "index_put_", "_index_put_impl_"}
READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
"""The operations whose result, or its shape, the host can only learn by waiting."""


@dataclass
class Counts:
    """What the device has been asked to do."""

    operations: int = 0
    waits: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    waited_at: Counter = field(default_factory=Counter)
    """The number of waits at each line of fedkin."""

    @property
    def bytes_crossed(self):
        return self.bytes_up + self.bytes_down


_open_counts = []


@contextmanager
def counting():
    """Count what a block asks of the device."""
    _open_counts.append(Counts())
    try:
        yield _open_counts[-1]
    finally:
        _open_counts.pop()


def _count(**amounts):
    for counts in _open_counts:
        for name, amount in amounts.items():
            setattr(counts, name, getattr(counts, name) + amount)


def _count_wait():
    _count(waits=1)
    frames = (frame for frame, _ in traceback.walk_stack(None) if "/fedkin/" in frame.f_code.co_filename)
    frame = next(frames, None)
    place = f"{frame.f_code.co_filename.rpartition('/fedkin/')[2]}:{frame.f_lineno}" if frame else "elsewhere"
    for counts in _open_counts:
        counts.waited_at[place] += 1


# A tensor of the device is a second view of a CPU tensor's memory. Its storage keeps that memory alive.


def _point_at(tensor, backing):
    memory = backing.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.backing = memory
    geometry = (backing.storage_offset(), backing.shape, backing.stride())
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *geometry)
    return tensor


def _backing_of(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    memory = tensor.untyped_storage().backing
    backing = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return backing.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Call:
    """One operation, whose arguments are taken to the CPU and whose results are brought back."""

    def __init__(self):
        self.on_device = {}
        """Each argument of the device with its backing, by the backing's `id`."""
        self.on_cpu = []

    def to_cpu(self, value):
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                self.on_cpu.append(value)
                return value
            backing = _backing_of(value)
            self.on_device[id(backing)] = (value, backing)
            return backing
        if isinstance(value, list | tuple):
            return [self.to_cpu(item) for item in value]
        return CPU if isinstance(value, torch.device) else value

    def to_device(self, value):
        if isinstance(value, list | tuple):
            return type(value)([self.to_device(item) for item in value])
        if not isinstance(value, torch.Tensor) or any(value is given for given in self.on_cpu):
            return value
        if id(value) in self.on_device:
            return self.on_device[id(value)][0]
        return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    def follow_resizes(self):
        for tensor, backing in self.on_device.values():
            if tensor.shape != backing.shape:
                _point_at(tensor, backing)


def _account(name, args, kwargs, on_cpu):
    """Count an operation, and refuse it where CUDA would."""
    _count(operations=not name.startswith("empty"))
    if name == "copy_" and on_cpu:
        _count(**{"bytes_down" if args[0].is_cpu else "bytes_up": args[0].nbytes})
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        if not non_blocking:
            _count_wait()
        return
    if name in INDEXING and not args[0].is_cpu:
        indices = [index for index in args[1] if index is not None]
        on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in indices)]
        for index in indices:
            if index.is_cpu:
                _count(bytes_up=index.nbytes)
            if index.is_cpu or index.dtype == torch.bool:
                _count_wait()
    writes_to_cpu = name.endswith("_") and any(tensor is args[0] for tensor in on_cpu)
    if writes_to_cpu or any(tensor.dim() for tensor in on_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and cpu")
    if name in READING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _count_wait()


def _serve(operation, name, *args, **kwargs):
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        call = _Call()
        cpu_args = call.to_cpu(args)
        cpu_kwargs = {key: call.to_cpu(value) for key, value in kwargs.items()}
        _account(name, args, kwargs, call.on_cpu)
        result = operation(*cpu_args, **cpu_kwargs)
        call.follow_resizes()
        return call.to_device(result)


# Off the CPU, torch's recurrent layers call a fused cell that only GPUs have.


def _plus_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _plus_bias(from_input, input_bias) + _plus_bias(from_hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    from_input = _plus_bias(from_input, input_bias).chunk(3, 1)
    from_hidden = _plus_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset = (from_input[0] + from_hidden[0]).sigmoid()
    update = (from_input[1] + from_hidden[1]).sigmoid()
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return torch.lerp(candidate, hidden, update), candidate


def _needs_kernel(qualified, name, overload):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    is_foreach = name.startswith("_foreach") and "out" not in overload
    is_launch = has_kernel("CPU") or is_foreach or (name in NOT_TAKEN_APART and not overload)
    return is_launch and not has_kernel("CompositeImplicitAutograd")


def _register():
    library = torch.library.Library("aten", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten" and _needs_kernel(qualified, name, overload):
            operation = getattr(getattr(aten, name), overload or "default")
            if name in ONLY_METADATA:
                library.impl(full_name, partial(operation.redispatch, CPU_KERNEL), "PrivateUse1")
            else:
                library.impl(full_name, partial(_serve, operation, name), "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    return library


_LIBRARY = _register()  # The kernels last as long as this object does.
