"""One direction of a recurrent layer for a stack of clients. Sequences are [clients, steps, rows, width]."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.engine.kernels import native

States = Sequence[Tensor]
"""The output, and for an LSTM also the cell: [clients, rows, width]."""


class RecurrentLayer(NamedTuple):
    """Each with a first axis of clients, in torch's order."""

    of_input: Tensor
    of_state: Tensor
    input_bias: Tensor | None = None
    state_bias: Tensor | None = None
    projection: Tensor | None = None


def _lstm(given: Tensor, own: Tensor, states: States) -> States:
    admit, keep, fresh, out = (given + own).chunk(4, -1)
    cell = keep.sigmoid() * states[1] + admit.sigmoid() * fresh.tanh()
    return out.sigmoid() * cell.tanh(), cell


def _gru(given: Tensor, own: Tensor, states: States) -> States:
    (reset, keep, fresh), mine = given.chunk(3, -1), own.chunk(3, -1)
    fresh = (fresh + (reset + mine[0]).sigmoid() * mine[2]).tanh()
    return (fresh + (keep + mine[1]).sigmoid() * (states[0] - fresh),)


CELLS: dict[str, Callable[[Tensor, Tensor, States], States]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, own, _: ((given + own).tanh(),),
    "rnn_relu": lambda given, own, _: ((given + own).relu(),),
}
GATES = {"lstm": 4, "gru": 3}


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (
        torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)
    )


def run(cell: str, x: Tensor, states: States, layer: RecurrentLayer) -> tuple[Tensor, States]:
    """The output at every step, and the last states."""
    if cell in GATES and layer.projection is None:
        operands, tall = [x, *states, *layer], 10 if x.shape[2] % 10 == 0 else 5
        sizes = {"GATES": GATES[cell], "H": layer.of_state.shape[2], "TALL": tall}
        kernels = [
            native.kernel("recurrence", operands, BACKWARD=i, **sizes)
            for i in range(1 + torch.is_grad_enabled())
        ]
        if all(kernels):
            y, last = _Recurrence.apply(kernels, x, *layer[:4], *states)
            return y, (y[:, -1], last)[: len(states)]
    if (
        cell == "lstm" and layer.projection is None and x.is_cpu
    ):  # torch has a fused one, for one client at a time
        own = [value for value in layer if value is not None]
        options = layer.input_bias is not None, 1, 0.0, torch.is_grad_enabled(), False, False
        found = [
            torch.lstm(rows, (h[None], c[None]), mine, *options)
            for rows, h, c, *mine in zip(x, *states, *own)
        ]
        y, *ends = map(torch.stack, zip(*found))
        return y, [end[:, 0] for end in ends]
    outputs = []
    for given in (
        _affine(x.flatten(1, 2), layer.of_input, layer.input_bias)
        .unflatten(1, x.shape[1:3])
        .unbind(1)
    ):
        states = CELLS[cell](given, _affine(states[0], layer.of_state, layer.state_bias), states)
        if layer.projection is not None:
            states = _affine(states[0], layer.projection, None), *states[1:]
        outputs.append(states[0])
    return torch.stack(outputs, 1), states


class _Recurrence(torch.autograd.Function):
    """All that does not wait for the step before is a few large products, outside the kernel."""

    @staticmethod
    def forward(
        ctx: Any, kernels: list[native.Kernel], x: Tensor, *given: Any
    ) -> tuple[Tensor, Tensor]:
        (of_input, of_state, input_bias, state_bias, *states), (clients, steps, rows, _) = (
            given,
            x.shape,
        )
        x, of_state = x.flatten(1, 2), of_state.contiguous()
        gates = torch.bmm(x, of_input.mT)
        h, c = (x.new_empty(clients, steps + 1, rows, of_state.shape[2]) for _ in range(2))
        h[:, 0], c[:, 0] = states[0], states[-1]
        biases = [
            x.new_zeros(of_state.shape[:2]) if bias is None else bias
            for bias in (input_bias, state_bias)
        ]
        kernels[0](
            gates,
            h,
            c,
            of_state,
            torch.stack(biases, 1),
            clients,
            steps,
            rows,
            None,
            None,
            None,
            None,
        )
        ctx.kernel, ctx.lstm, ctx.held = kernels[-1], len(states) == 2, (gates, h, c)
        ctx.save_for_backward(x, of_input, of_state)
        return h[:, 1:], c[:, -1]

    @staticmethod
    def backward(ctx: Any, slope: Tensor, of_cell: Tensor) -> tuple[Tensor | None, ...]:
        (x, of_input, of_state), (gates, h, c), wanted = (
            ctx.saved_tensors,
            ctx.held,
            ctx.needs_input_grad[1:],
        )
        (clients, steps, rows, _), of_given = slope.shape, torch.empty_like(gates)
        of_own, biases = (
            of_given if ctx.lstm else torch.empty_like(gates),
            x.new_zeros(clients, 2, gates.shape[2]),
        )
        states = torch.stack([of_cell, of_cell], 1).contiguous()
        ctx.kernel(
            gates,
            h,
            c,
            of_state,
            biases,
            clients,
            steps,
            rows,
            slope.contiguous(),
            states,
            of_given,
            of_own,
        )
        return (
            None,
            torch.bmm(of_given, of_input).unflatten(1, (steps, rows)) if wanted[0] else None,
            torch.bmm(of_given.mT, x) if wanted[1] else None,
            torch.bmm(of_own.mT, h[:, :-1].flatten(1, 2)) if wanted[2] else None,
            biases[:, 0] if wanted[3] else None,
            biases[:, 0 if ctx.lstm else 1].clone() if wanted[4] else None,
            *(states.unbind(1) if ctx.lstm else [states.sum(1)]),
        )
