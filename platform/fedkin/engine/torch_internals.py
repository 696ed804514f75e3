"""The only module that uses torch's private names.

Importing it checks that every one of them exists, and raises `ImportError` or `AttributeError` if
one is gone. `device_policy.require_torch_internals` turns that into a step down to the eager path.
So only the fast paths may import this module, and they are themselves imported after that check.
"""

import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.vmap import lazy_load_decompositions
from torch._ops import OpOverload
from torch.utils import _python_dispatch, _pytree

# Walks over nested arguments, which know torch.fx's containers as well as Python's.
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Contexts in which `__torch_function__` is not called: that of modes too, or of subclasses alone.
without_torch_functions = torch._C.DisableTorchFunction
without_tensor_subclasses = torch._C.DisableTorchFunctionSubclass

is_any_autocast_enabled = torch._C._is_any_autocast_enabled

safe_softmax = torch.ops.aten._safe_softmax
"""A softmax that gives zeros, and not NaN, where all scores are minus infinity."""

FOREACH: dict[str, Any] = {
    "+": torch._foreach_add,
    "-": torch._foreach_sub,
    "*": torch._foreach_mul,
    "/": torch._foreach_div,
}
"""Arithmetic on whole lists of tensors, each of which is one launch on a GPU."""

# The names under which two private operations appear in traces and transcripts.
UNSAFE_VIEW = "_unsafe_view"
SET_GRAD_ENABLED = "_set_grad_enabled"


# ATen operations and storages


def is_aten_operation(target: object) -> bool:
    """Say whether the target of a graph's node is one overload of an ATen operation."""
    return isinstance(target, OpOverload)


def parameters_of(operation: Any) -> Sequence[Any]:
    """Return an ATen operation's parameters, each with a `name` and a `default_value`."""
    return operation._schema.arguments


def is_in_place(operation: Any) -> bool:
    """Say whether an ATen operation writes to one of its arguments."""
    return operation._schema.is_mutable


def storage_id(tensor: Tensor) -> int:
    """Return a number that tensors share exactly when they are views of the same memory."""
    return tensor.untyped_storage()._cdata


# Modules


def is_compiled(module: nn.Module) -> bool:
    """Say whether a module is the wrapper that `torch.compile` returns."""
    return hasattr(module, "_orig_mod")


def has_backward_hooks(module: nn.Module) -> bool:
    """Say whether a module has a hook on its backward pass, or torch has one for all modules."""
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._global_backward_hooks
    )


# The dispatcher

_AUTOGRAD_KEYS = (
    torch._C.DispatchKey.AutogradFunctionality,
    torch._C.DispatchKey.ADInplaceOrView,
)
_included_keys = torch._C._dispatch_tls_local_include_set
_excluded_keys = torch._C._dispatch_tls_local_exclude_set
_force_keys: Any = torch._C._ForceDispatchKeyGuard


def autograd_dispatch(enabled: bool) -> AbstractContextManager[None]:
    """Return a context that switches the dispatcher's autograd stage on or off.

    That stage is where torch takes an operation such as `linear` apart. Without it, the operation
    reaches a dispatch mode whole.
    """
    excluded = _excluded_keys()
    for key in _AUTOGRAD_KEYS:
        excluded = excluded.remove(key) if enabled else excluded.add(key)
    return _force_keys(_included_keys(), excluded)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A base for contexts whose `__torch_dispatch__` intercepts every ATen operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch would load its compiler, only to tell it to stay out.


_saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks


class DropoutFrom(DispatchMode):
    """Makes a pass take its dropout masks from a function, in place of torch's generator.

    A part of the pass that is checkpointed is left to torch, which draws its masks again on the way
    back.

    Args:
        draw: Takes a mask's shape and the chance that an element is kept, and gives booleans.
    """

    def __init__(self, draw: Callable[[Sequence[int], float], Tensor]) -> None:
        super().__init__()
        self._draw = draw
        self._began_with_grad = torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func is aten.native_dropout.default and self._may_draw(args[0]):
            x, p, training = args
            if training is not False and 0 < p < 1:
                mask = self._draw(x.shape, 1 - p)
                return x * (mask.to(x.dtype) / (1 - p)), mask
        elif func is aten.bernoulli_.float and not kwargs and self._may_draw(args[0]):
            keep = args[1] if len(args) > 1 else 0.5
            return args[0].copy_(self._draw(args[0].shape, keep))
        return func(*args, **(kwargs or {}))

    def _may_draw(self, like: Tensor) -> bool:
        has_lost_grad = self._began_with_grad and not torch.is_grad_enabled()
        return not (like.is_cpu or has_lost_grad or _saved_tensor_hooks(True))


# The steps of `torch.vmap`, without its checks of the arguments

_functorch: Any = torch._C._functorch
_set_fallback_warning = _functorch._set_vmap_fallback_warning_enabled
enter_vmap = _functorch._vmap_increment_nesting
exit_vmap = _functorch._vmap_decrement_nesting
add_batch_dim = _functorch._add_batch_dim
remove_batch_dim = _functorch._remove_batch_dim


def prepare_vmap() -> None:
    """Load vmap's rules, and silence the warning that it gives whenever it has to loop."""
    lazy_load_decompositions()
    _set_fallback_warning(False)


# oneDNN

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_ONEDNN = _IS_X86 and torch.backends.mkldnn.is_available()
_linear_pointwise: Any = torch.ops.mkldnn._linear_pointwise if HAS_ONEDNN else None


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` from oneDNN, for float32 on the CPU. It needs `HAS_ONEDNN`."""
    return _linear_pointwise(x, weight, None, "none", [], "")


def _try_attributes() -> None:
    """Read each private attribute of an object once, so that a missing one fails the import."""
    parameters_of(torch.ops.aten.add.Tensor)
    is_in_place(torch.ops.aten.add.Tensor)
    storage_id(torch.empty(0))
    has_backward_hooks(nn.Module())


_try_attributes()
