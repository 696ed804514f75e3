"""A module's forward pass as a torch.fx graph of ATen operations, for one mode and one batch size."""

import copy

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from fedkin.architecture import set_mode, tensors_of
from fedkin.engine.requests import Unstackable

aten = torch.ops.aten
MAX_POOLS = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)


def trace(module: nn.Module, keys: list[str], x: Tensor, training: bool) -> fx.GraphModule:
    """The graph's placeholders are the input and then the tensors named by `keys`. Other tensors are constants."""
    module = copy.deepcopy(module)
    set_mode(module, training)
    tensors = tensors_of(module.requires_grad_(False))

    def forward(x: Tensor, *weights: Tensor) -> Tensor:
        return torch.func.functional_call(module, dict(zip(keys, weights)), (x,))

    try:
        with torch.random.fork_rng(devices=[]):
            traced = make_fx(forward, pre_dispatch=True)(x.clone(), *(tensors[key].detach() for key in keys))
    except Exception as error:
        raise Unstackable(f"its forward pass cannot be traced ({str(error).splitlines()[0][:160]})") from error
    _make_functional(traced.graph)
    _pool_before_relu(traced.graph)
    return traced


def shape_of(node: object) -> tuple[int, ...]:
    """The shape that one client's value has at a node."""
    return tuple(getattr(node.meta.get("val"), "shape", ())) if isinstance(node, fx.Node) else ()


def is_counter(node: fx.Node) -> bool:
    """Whether this node adds to an integer buffer, as BatchNorm does to count its batches."""
    first = node.args[0] if node.target == aten.add_.Tensor else None
    return isinstance(first, fx.Node) and first.op == "placeholder" and not first.meta["val"].is_floating_point()


def _make_functional(graph: fx.Graph) -> None:
    """Replace in-place operations, so that any value may be kept for the backward pass or shared by two layouts."""
    source = next(iter(graph.nodes))
    for node in graph.nodes:
        if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable or is_counter(node):
            continue
        name, overload = node.target.__name__.split(".")
        pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        written = node.args[0]
        if pure is None or not name.endswith("_") or (written.op != "call_function" and written is not source):
            raise Unstackable(f"it changes a tensor in place with {name}")
        if any(user > node for alias in _aliases(graph, written) if alias < node for user in alias.users):
            raise Unstackable(f"it changes a view of a tensor in place with {name}")
        node.target = pure


def _aliases(graph: fx.Graph, node: fx.Node) -> list[fx.Node]:
    def storage(other: fx.Node) -> object:
        value = other.meta.get("val")
        return StorageWeakRef(value.untyped_storage()).cdata if isinstance(value, Tensor) else other

    return [other for other in graph.nodes if other is not node and storage(other) == storage(node)]


def _pool_before_relu(graph: fx.Graph) -> None:
    """Max-pooling and ReLU commute, and ReLU costs less on the pooled maps."""
    for pool in [node for node in graph.nodes if node.target in MAX_POOLS]:
        relu = pool.args[0]
        if relu.target == aten.relu.default and len(relu.users) == 1:
            pool.update_arg(0, relu.args[0])
            pool.append(relu)
            pool.replace_all_uses_with(relu)
            relu.update_arg(0, pool)
            relu.meta["val"] = pool.meta["val"]
