"""One client's part in one call: what it has trained, and what leaves it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fedkin.aggregation.changes import UploadOrigins
from fedkin.aggregation.uplink import Uplink
from fedkin.core import trees
from fedkin.core.conditions import ConditionRefused
from fedkin.core.errors import NOT_FINITE, RunError
from fedkin.core.weights import Weights, averageable
from fedkin.engine.requests import Train, Trained
from fedkin.engine.stacked.results import Slot
from fedkin.rounds.messages import ENTRIES, OWN_PASSES, ClientWork, HostReply

NON_FINITE = f"the update is {NOT_FINITE}"


class Diverged(RunError):
    def __init__(self, message: str = NON_FINITE) -> None:
        super().__init__(message)


def _tensor_ids(tree: Any) -> set[int]:
    if isinstance(tree, Weights):
        return set(map(id, tree.values()))
    return {id(leaf) for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)}


class ClientCall:
    """`Client` writes it, and the host closes it. All of it goes into the host's answer."""

    def __init__(
        self,
        client: int,
        answer: HostReply,
        serial: int | None = None,
        origins: UploadOrigins | None = None,
        uplink: Uplink | None = None,
    ) -> None:
        self.client, self.answer, self._origins, self._uplink = client, answer, origins, uplink
        self.serial = serial
        """Under conditions, the number of a call, in which anything may leave the client. None while it is scored."""
        self.work = ClientWork()
        self._latest: tuple[Train, Trained] | None = None
        self._steps, self._uploaded = 0, list[Any]()
        self._loss: float | None = None

    def trained(self, request: Train, result: Trained, steps: int, counts_as_loss: bool) -> None:
        self._latest, self._steps = (request, result), self._steps + steps
        self._loss = result.loss if counts_as_loss else self._loss
        if self._origins:
            self._origins.trained([request.carry, request.anchor], result.carry)

    def count_passes(self, passes: float) -> None:
        """Note that the client has trained so many more times through its own rows."""
        by_client = self.answer.notes.setdefault(OWN_PASSES, {})
        by_client[self.client] = by_client.get(self.client, 0.0) + passes

    def send(
        self, weights: Weights, to: Hashable, share: float, mask: Weights | None = None
    ) -> None:
        if mask is None:
            if self._origins:  # conditions work on the upload as one vector of floats
                weights = averageable(weights)
            if self._origins and self.answer.exact:
                self.answer.starts[self.client, to] = self._origins.of(weights, to).place
            weights = self._upload(weights, to)
        elif self._uplink:
            raise ConditionRefused("compress", "its clients send only some entries of a tensor")
        else:
            weights, mask = weights * mask.parameters(), mask.only(weights.parameters())
            self._upload([weights.vector()[mask.vector() > 0], weights.without(mask)])
            self.answer.add(self.client, (ENTRIES, to), mask, share)
        self.answer.add(self.client, to, weights, share)

    def log(self, name: str, value: float | None) -> None:
        if value is not None:
            self.answer.notes.setdefault(name, {})[self.client] = float(value)

    def close(self, result: Any, with_drift: bool) -> Any:
        """From what the client's function returned, to what the server gets."""
        result = self._upload(result, "returned")
        self.work = self.work._replace(loss=self._loss or 0.0)
        self.log("client_steps", self._steps)
        self.log("train_loss", self._loss)
        self.log("client_drift", self._drift() if with_drift else None)
        return result

    def count(self, **amounts: int) -> None:
        if self.serial is not None:
            self.work = self.work.plus(ClientWork(**amounts))

    def _upload(self, value: Any, to: Hashable = None) -> Any:
        """Check and count what leaves the client. A tensor that is both sent and returned counts once."""
        if value is None:
            return None
        if (
            isinstance(value, Slot) and not self._uploaded
        ):  # `train` has checked it, and it stays in its stack
            size = value.ends.nbytes
        else:
            known = _tensor_ids(value) and _tensor_ids(self._uploaded)
            trained = _tensor_ids(value) and self._latest and _tensor_ids(self._latest[1].carry)
            if not trees.is_finite(value, skip=trained or ()):
                raise Diverged
            size = trees.nbytes(value, skip=known)
        self._uploaded.append(value)
        if self._uplink:
            value, saved = self._uplink.across(value, to)
            size -= saved
            self.count(compressed=int(any(trees.weights_in(value))))
        self.answer.bytes_up += size
        self.count(up=size)
        return value

    def _drift(self) -> float | None:
        """How far the latest training moved the parameters that were uploaded."""
        if self._latest is None or not self._uploaded:
            return None
        request, trained = self._latest
        uploaded = set().union(*map(_tensor_ids, self._uploaded))
        start = request.carry[0]
        ends = {key: value for key, value in trained.weights.items() if id(value) in uploaded}
        if not ends:
            return None
        keys = sorted(ends.keys() - start.layout.buffers)
        if not keys:
            return 0.0
        changes = torch._foreach_sub([ends[key] for key in keys], [start[key] for key in keys])
        return float(torch.cat([change.flatten() for change in changes]).norm())
