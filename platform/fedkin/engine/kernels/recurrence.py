"""One direction of a recurrent layer for a stack. A sequence is [clients, steps, rows, width]."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.engine.kernels import native

States = Sequence[Tensor]
"""The hidden state, and for an LSTM also the cell state. Each is [clients, rows, width]."""


class RecurrentLayer(NamedTuple):
    """The weights of one level and direction in torch's order, each [clients, ...]."""

    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * states[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_cell(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    input_reset, input_update, input_candidate = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_candidate = from_hidden.chunk(3, -1)
    reset = (input_reset + hidden_reset).sigmoid()
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    update = (input_update + hidden_update).sigmoid()
    return (candidate + update * (states[0] - candidate),)


CELLS: dict[str, Callable[[Tensor, Tensor, States], States]] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),),
}
GATES = {"lstm": 4, "gru": 3}
"""The cells that the kernel knows, each with its number of gates."""
JOINED_WIDTH = 2048
"""The most units in an LSTM that stands for several clients'. Its matrices then have 64 MB each."""


def run(cell: str, x: Tensor, states: States, layer: RecurrentLayer) -> tuple[Tensor, States]:
    """Run a layer over sequences.

    Args:
        cell: The kind of layer, as a key of `CELLS`.
        x: The inputs, [clients, steps, rows, in].
        states: The states before the first step.
        layer: Each client's weights.

    Returns:
        The outputs [clients, steps, rows, width], and the states after the last step.
    """
    if cell in GATES and layer.projection is None:
        kernels = _kernels(cell, x, states, layer)
        if all(kernels):
            y, last_cell = _Recurrence.apply(kernels, x, *layer[:4], *states)
            return y, (y[:, -1], last_cell)[: len(states)]
    if cell == "lstm" and layer.projection is None:
        if x.is_cpu:
            return _lstm_client_by_client(x, states, layer)
        if len(x) * max(x.shape[-1], states[0].shape[-1]) <= JOINED_WIDTH:
            return _lstm_of_all_clients(x, states, layer)
    return _step_by_step(cell, x, states, layer)


def _kernels(
    cell: str, x: Tensor, states: States, layer: RecurrentLayer
) -> list[native.Kernel | None]:
    """Return the kernel for the forward pass, and that for the backward one if it is needed."""
    operands = [x, *states, *layer]
    tile_rows = 10 if x.shape[2] % 10 == 0 else 5
    sizes = {"GATES": GATES[cell], "H": layer.hidden_weight.shape[2], "TALL": tile_rows}
    kernels = [native.kernel("recurrence", operands, BACKWARD=0, **sizes)]
    if torch.is_grad_enabled():
        kernels.append(native.kernel("recurrence", operands, BACKWARD=1, **sizes))
    return kernels


def _fused_lstm(
    x: Tensor, states: States, weights: Sequence[Tensor], layer: RecurrentLayer
) -> tuple[Tensor, ...]:
    """Apply torch's LSTM to [steps, rows, width]. Return its output and its two final states."""
    return torch.lstm(
        x,
        list(states),
        list(weights),
        has_biases=layer.input_bias is not None,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=False,
    )


def _lstm_client_by_client(
    x: Tensor, states: States, layer: RecurrentLayer
) -> tuple[Tensor, States]:
    """Use torch's fused LSTM, which takes one client at a time."""
    weights = [tensor for tensor in layer if tensor is not None]
    results = [
        _fused_lstm(sequence, [hidden[None], cell[None]], client_weights, layer)
        for sequence, hidden, cell, *client_weights in zip(x, *states, *weights)
    ]
    y, *final_states = map(torch.stack, zip(*results))
    return y, [state[:, 0] for state in final_states]


def _lstm_of_all_clients(x: Tensor, states: States, layer: RecurrentLayer) -> tuple[Tensor, States]:
    """Use torch's fused LSTM once, as one wide layer in which no client's units reach another's.

    That multiplies mostly zeros. For a narrow stack on a GPU, it still costs less than launching
    each position's operations from Python.
    """
    clients = len(x)
    weights = [_block_diagonal(layer.input_weight), _block_diagonal(layer.hidden_weight)]
    for bias in (layer.input_bias, layer.hidden_bias):
        if bias is not None:
            weights.append(bias.unflatten(1, (4, -1)).transpose(0, 1).flatten())

    def joined(value: Tensor) -> Tensor:
        return value.movedim(0, -2).flatten(-2).contiguous()

    def apart(value: Tensor) -> Tensor:
        return value.unflatten(-1, (clients, -1)).movedim(-2, 0)

    with warnings.catch_warnings():  # cuDNN warns that it has to copy the weights together.
        warnings.filterwarnings("ignore", "RNN module weights")
        y, *final_states = _fused_lstm(
            joined(x), [joined(state)[None] for state in states], weights, layer
        )
    return apart(y), [apart(state[0]) for state in final_states]


def _block_diagonal(weight: Tensor) -> Tensor:
    """Join matrices [clients, 4 × width, in] into [4 × clients × width, clients × in]."""
    by_gate = weight.unflatten(1, (4, -1)).movedim(0, -1)  # [4, width, in, clients]
    return torch.diag_embed(by_gate, dim1=1, dim2=3).flatten(0, 2).flatten(1)


def _step_by_step(
    cell: str, x: Tensor, states: States, layer: RecurrentLayer
) -> tuple[Tensor, States]:
    from_inputs = _affine(x.flatten(1, 2), layer.input_weight, layer.input_bias)
    outputs = []
    for from_input in from_inputs.unflatten(1, x.shape[1:3]).unbind(1):
        from_hidden = _affine(states[0], layer.hidden_weight, layer.hidden_bias)
        states = CELLS[cell](from_input, from_hidden, states)
        if layer.projection is not None:
            states = [_affine(states[0], layer.projection, None), *states[1:]]
        outputs.append(states[0])
    return torch.stack(outputs, 1), states


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.bmm(x, weight.mT)
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


class _Recurrence(torch.autograd.Function):
    """An LSTM or a GRU, whose kernel does only what must wait for the step before.

    All the rest is a few large products in torch. recurrence.c describes the arrays.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kernels: list[native.Kernel],
        x: Tensor,
        input_weight: Tensor,
        hidden_weight: Tensor,
        input_bias: Tensor | None,
        hidden_bias: Tensor | None,
        *states: Tensor,
    ) -> tuple[Tensor, Tensor]:
        clients, steps, rows, _ = x.shape
        x = x.flatten(1, 2)
        hidden_weight = hidden_weight.contiguous()
        gates = torch.bmm(x, input_weight.mT)
        hidden = x.new_empty(clients, steps + 1, rows, hidden_weight.shape[2])
        cell = torch.empty_like(hidden)
        hidden[:, 0] = states[0]
        cell[:, 0] = states[-1]
        biases = [
            x.new_zeros(hidden_weight.shape[:2]) if bias is None else bias
            for bias in (input_bias, hidden_bias)
        ]
        arrays = (gates, hidden, cell, hidden_weight, torch.stack(biases, 1))
        kernels[0](*arrays, clients, steps, rows, None, None, None, None)

        ctx.kernel = kernels[-1]
        ctx.is_lstm = len(states) == 2
        ctx.activations = (gates, hidden, cell)
        ctx.save_for_backward(x, input_weight, hidden_weight)
        return hidden[:, 1:], cell[:, -1]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        x, input_weight, hidden_weight = ctx.saved_tensors
        gates, hidden, cell = ctx.activations
        clients, steps, rows, _ = grad_y.shape

        # An LSTM adds the gates' two parts, so that they have the same gradient.
        grad_from_input = torch.empty_like(gates)
        grad_from_hidden = grad_from_input if ctx.is_lstm else torch.empty_like(gates)
        grad_biases = x.new_zeros(clients, 2, gates.shape[2])
        grad_states = torch.stack([grad_cell, grad_cell], 1).contiguous()
        arrays = (gates, hidden, cell, hidden_weight, grad_biases)
        gradients = (grad_y.contiguous(), grad_states, grad_from_input, grad_from_hidden)
        ctx.kernel(*arrays, clients, steps, rows, *gradients)

        needs = ctx.needs_input_grad
        result: list[Tensor | None] = [None] * 6  # They are in the order of `forward`'s arguments.
        if needs[1]:
            result[1] = torch.bmm(grad_from_input, input_weight).unflatten(1, (steps, rows))
        if needs[2]:
            result[2] = torch.bmm(grad_from_input.mT, x)
        if needs[3]:
            result[3] = torch.bmm(grad_from_hidden.mT, hidden[:, :-1].flatten(1, 2))
        if needs[4]:
            result[4] = grad_biases[:, 0]
        if needs[5]:
            result[5] = grad_biases[:, 0 if ctx.is_lstm else 1].clone()
        if ctx.is_lstm:
            return *result, *grad_states.unbind(1)
        return *result, grad_states.sum(1)
