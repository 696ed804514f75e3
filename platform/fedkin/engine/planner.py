"""Makes plans, and lets a model onto the stacked path only after its plan has matched the module itself."""

import copy

import torch
from torch import Tensor

from fedkin.architecture import Architecture, set_mode
from fedkin.engine import eager
from fedkin.engine.plan import Plan
from fedkin.engine.requests import Unstackable
from fedkin.engine.rules import Pass
from fedkin.engine.workspace import Workspace

CHECK_LENGTHS = (7, 4)
# Well above float32 rounding in a deep network, which may also flip a ReLU and with it a little of the gradient.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 5e-2


def check(model: Architecture, training: bool) -> None:
    """Raise `Unstackable` unless two clients, one with a short batch, get the module's outputs, buffers and gradients.

    This catches what a trace cannot show, such as a model that mixes rows or has a backward pass of its own.
    """
    batch, generator = CHECK_LENGTHS[0], torch.Generator().manual_seed(0)
    x = model.example[torch.randint(len(model.example), (2, batch), generator=generator)]
    if x.is_floating_point():
        x = x + 0.1 * torch.randn(x.shape, generator=generator)
    keys = list(model.initial.parameters())
    stack = {key: torch.stack([value, value]).requires_grad_(key in keys) for key, value in model.initial.items()}
    generators = [torch.Generator().manual_seed(slot) for slot in range(2)]
    module = copy.deepcopy(model.module)
    set_mode(module, training)
    pull = torch.randn(CHECK_LENGTHS[1], *model.output_shape, generator=generator)

    def slopes(outputs: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, ...]:
        leaves = [weights[key] for key in keys]
        return torch.autograd.grad(outputs, leaves, pull, materialize_grads=True) if training else ()

    with torch.set_grad_enabled(training), torch.random.fork_rng(devices=[]):
        try:
            plan = Plan(model.module, list(stack), model.example, batch, training)
            outputs = plan(Pass(CHECK_LENGTHS, batch, generators), x, stack)
            found = [slope[1] for slope in slopes(outputs[1, : len(pull)], stack)]
        except Unstackable:
            raise
        except Exception as error:
            raise Unstackable(f"its graph fails on a stack ({error!r:.160})") from error
        for slot, length in enumerate(CHECK_LENGTHS):
            tensors = eager.load(module, model.initial)
            torch.default_generator.manual_seed(slot)
            own = module(x[slot, :length].clone())
            pairs = [(own, outputs[slot, :length]), *((tensors[k], stack[k][slot]) for k in model.layout.buffers)]
            if not all(_close(*pair) for pair in pairs):
                raise Unstackable("its output for a row depends on more than that row and the weights")
        expected = slopes(own, tensors)
    floor = 1e-4 * sum(slope.norm() for slope in expected)
    if not all((a - b).norm() <= GRADIENT_TOLERANCE * a.norm() + floor for a, b in zip(expected, found)):
        raise Unstackable("its gradients are not those of its forward pass")


def _close(expected: Tensor, found: Tensor) -> bool:
    expected, found = expected.detach().float(), found.detach().float()
    return bool((expected - found).abs().max() <= VALUE_TOLERANCE * expected.abs().max() + 1e-6)


class Planner:
    def __init__(self, space: Workspace) -> None:
        self.space = space
        self._checked: set[tuple[str, bool]] = set()
        self._plans: dict[tuple[str, bool, int], Plan] = {}

    def plan(self, name: str, training: bool, batch: int) -> Plan:
        if (name, training, batch) not in self._plans:
            model = self.space.models[name]
            if (name, training) not in self._checked:
                check(model, training)
                self._checked.add((name, training))
            example = model.example.to(self.space.device)
            plan = Plan(self.space.module(name), list(model.initial), example, batch, training)
            self._plans[name, training, batch] = plan
        return self._plans[name, training, batch]
