"""One run as a site serves it: built from the site's own rows and its own installed code."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.api.method import traits_of
from fedkin.api.predictor import Blend, Predictor
from fedkin.core.errors import NOT_FINITE, InputError, RunError
from fedkin.core.threads import threads
from fedkin.core.weights import Weights
from fedkin.privacy import accounting
from fedkin.privacy.entropy import SystemNoise
from fedkin.rounds.messages import (
    CallOptions,
    CallOrder,
    HostReply,
    PredictorsOrder,
    ScoreOrder,
    SharedModelOrder,
)
from fedkin.rounds.phase import Activity, Phase
from fedkin.runtime.host import Host
from fedkin.sites.coordinator.hosts import CallRequest, RunManifest
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.functions import READS_FILES
from fedkin.sites.protocol.placeholder_data import LocalRows
from fedkin.sites.protocol.wire import SiteRefusal
from fedkin.tasks.scores import ClientMetrics
from fedkin_pipelines.planning import on_sites
from fedkin_pipelines.planning.run_spec import changed_fields


class SiteRuntime:
    def __init__(self, brief: RunManifest, rows: LocalRows, pool: Path | None) -> None:
        maker = on_sites.AtSite(brief, rows, pool)
        self.spec, self.functions = maker.made()
        self.client, self.rows = brief.agreement.names.index(rows.site), rows
        setup, traits = self.spec.setup, traits_of(self.spec.setup.method)
        conditions, train = setup.conditions, setup.train
        self.private = conditions.unit == "row" and not conditions.silent
        if train.engine == "auto" and not self.private:  # one client makes no stack
            setup = replace(setup, train=replace(train, engine="eager"))
        self.setup, self._host = setup, Host(setup)
        self.noise, self.chance = (
            conditions.noise,
            accounting.of_rows(len(rows.parts["train"]), train.batch, 0)[0],
        )
        options = changed_fields(setup.method, *traits.after_training, *traits.after_start)
        privacy = [brief.config.get("privacy"), conditions.silent]
        self.scope = wire.name_of(
            brief.agreement, self.spec.method.name, repr(options), list(setup.models), privacy
        )
        """A state is taken up only within it, so that no other method can upload what this one keeps private."""
        self.account = wire.name_of(
            brief.token, self.scope, repr(changed_fields(train, "rounds", "checkpoint_every"))
        )

    def _function(self, kind: str, turn: CallRequest) -> Any:
        if (kind, turn.function) not in self.functions:
            raise SiteRefusal(
                f"the method {self.spec.method.name} has no {kind} of {turn.function!r:.200}"
            )
        return self.functions[kind, turn.function]

    def _serve(self, order: Any, own: Any) -> HostReply:
        try:
            with threads(1):
                answer = self._host.serve(order, own)
        except (RunError, InputError) as error:
            if NOT_FINITE in str(error):
                raise SiteRefusal(
                    "its model is no longer finite. A lower train.lr may help"
                ) from error
            raise
        if answer.opened_files:
            raise SiteRefusal(READS_FILES)
        return answer

    def call(
        self, turn: CallRequest, state: dict[str, Any], args: tuple[Any, ...]
    ) -> tuple[HostReply, dict[str, Any]]:
        """The answer and the new state. DP-SGD's batches are keyed by a secret number."""
        terms, noise = CallOptions(secrets.randbits(128), turn.gather), SystemNoise()
        function = self._function("call", turn)
        order = CallOrder(
            function,
            args,
            (),
            turn.round,
            turn.evaluating,
            Phase(Activity.TRAINING),
            terms,
            turn.occasion,
        )
        self._host.states.put(self.client, state)
        with self._host.engine.using_noise(noise):
            answer = self._serve(order, {self.client: ()})
        if any(work.private_steps for work in answer.work.values()) and not noise.draws:
            raise RunError("DP-SGD did not draw its noise from the system.")
        if self.setup.conditions.silent and answer.bytes_up:
            raise SiteRefusal("the method sends something after it has trained without noise")
        return answer, self._host.states.get(self.client)

    def score(
        self, turn: CallRequest, state: dict[str, Any], args: tuple[Any, ...]
    ) -> tuple[ClientMetrics, HostReply]:
        order = ScoreOrder(
            self._function("score", turn),
            args,
            (),
            turn.round,
            turn.evaluating,
            Phase(final=turn.run is not None),
        )
        self._host.states.put(self.client, state)
        answer = self._serve(order, {self.client: ()})
        return answer.values[self.client], answer

    def predictions(self, round: int, shared: Weights | None) -> np.ndarray | None:
        """A shared model's, on the test rows."""
        if shared is None or not len(rows := self.rows.parts["test"]):
            return None
        return self._serve(SharedModelOrder(round, shared), rows).values[int(rows[0])]

    def predictor(self) -> Predictor | Blend | None:
        """Of the last scoring."""
        found = self._serve(PredictorsOrder(), None).values.get(0)
        return found and self.setup.unpacker()(found[0])[str(self.client)]
