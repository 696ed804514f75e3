"""From a config's conditions to a run's: what cannot go together, a rehearsal, and the noise that gives ε."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedkin.core.conditions import SECTIONS, Conditions
from fedkin.core.errors import InputError
from fedkin.data.population import EVERYONE
from fedkin.participation import profiles, sampling
from fedkin.privacy import accounting
from fedkin.runtime import accounts
from fedkin.runtime.dry_run import DryRunResult, rehearse
from fedkin.runtime.setup import RunSetup
from fedkin_pipelines.config import schema
from fedkin_pipelines.planning.run_spec import RunSpec

OUTSIDE = (
    "Outside ε: preprocessing (means, categories, class weights), row counts, scores and diagnostics, tuning, `pick`,"
    " and {}. This is a simulation: its noise and sampling come from the seed, so it protects nobody."
)
ON_SITES = (
    "Outside ε: preprocessing, row counts, scores and diagnostics, tuning, and each site's own predictor. Each site"
    " draws its noise from its system's entropy, so a repeat of this run gives other figures."
)
UNITS = {
    "row": "whatever a client fine-tunes or stores from its rows for its own predictor after training",
    "client": "each client's own personal part, which is private only towards the others",
}


def _objections(setup: RunSetup) -> Iterator[str]:
    own, train, population = setup.conditions, setup.train, setup.population
    time, models = own.time, [setup.models[name] for name in setup.dealt]
    if own.unit == "row":
        if not setup.task.by_row:
            yield f"privacy.unit=row cannot serve {setup.task.name}, whose loss mixes rows. privacy.unit=client can"
        for model in (
            model for model in setup.models.values() if model.batch_norm or model.written[True]
        ):
            yield f"privacy.unit=row cannot take {model.name}: running statistics, as in BatchNorm, mix rows"
        for model in (model for model in models if model.changes[True]):
            yield f"privacy.unit=row cannot take {model.name}, whose pass keeps state from one row to the next"
        if train.engine == "stacked" or train.precision != "float32":
            yield "DP-SGD has a path of its own, in float32. Leave train.engine and train.precision as they are"
    if own.privacy and population.change and population.change.kind == "swap":
        yield "privacy cannot go with partition.drift.kind=swap, which passes rows from one account to another"
    if own.privacy and time and time.select != "random":
        yield f"privacy cannot go with time.select={time.select}, which reads each client's loss without noise"
    if own.privacy and own.privacy.turns and not own.picks:
        yield "privacy.turns has no effect, since `time` does not pick the clients. Remove it"
    if own.robust and own.unit == "client":
        yield "privacy.unit=client cannot go with a robust aggregate.rule: its noise is sized for a sum"
    if own.robust and time and time.mode == "fedasync":
        yield "aggregate.rule has no effect under time.mode=fedasync, which takes one update at a time"
    if (
        own.faulty
        and own.faulty.kind == "alie"
        and (own.unit == "client" or (time and time.mode == "fedasync"))
    ):
        yield "faulty.kind=alie needs a round's honest updates, which privacy.unit=client and fedasync do not allow"
    if own.faulty and own.faulty.kind == "label-flip" and not setup.task.has_classes:
        yield f"faulty.kind=label-flip turns classes round, and {setup.task.name} has none"
    wanted = sampling.wanted(train, len(population.members))
    if time and (time.target or 0) > 1 and setup.task.sign > 0:
        yield f"time.target is {time.target:g}, and {setup.task.metric} is at most 1"
    if time and time.quorum > wanted:
        yield f"time.quorum is {time.quorum}, and a round takes only {wanted} replies"
    if time and wanted == len(population.members) and (time.invite > 1 or time.select != "random"):
        yield "time.invite and time.select have no effect where every client is wanted. Set train.per_round"


def _people(spec: RunSpec) -> np.ndarray:
    """Return a number for the person of each row. A row that `split.by` does not cover is a person of its own."""
    federated = spec.federated
    population = spec.setup.population
    people = -1 - np.arange(len(population.labels))
    if federated.dataset.groups is not None:
        covered = np.flatnonzero(federated.origins < len(federated.dataset.groups))
        people[covered] = federated.dataset.groups[federated.origins[covered]]

    training = population.shares["train"]
    pairs = np.unique(np.stack([people[training.index], training.owners()]), axis=1)
    persons, clients_of_each = np.unique(pairs[0], return_counts=True)
    shared = (persons >= 0) & (clients_of_each > 1)
    if shared.any():
        raise InputError(
            f"privacy.unit=row cannot protect each {spec.config.split.by}: {shared.sum():,} of them have training rows"
            " at several clients, each of which would spend the whole ε. Keep each person at one client; or, if clients"
            " only reuse each other's numbers, make the column unique across clients."
        )
    return people


def _turns(setup: RunSetup) -> np.ndarray:
    """The most that each client will have."""
    population, train = setup.population, setup.train
    turns = np.full(len(population.names), setup.conditions.most_turns or 0)
    if not setup.conditions.most_turns:
        drawn = (
            sampling.fixed(setup.seed, r, train, population.members)
            for r in range(1, train.rounds + 1)
        )
        counts = Counter(client for cohort in drawn for client in cohort)
        turns[list(counts)] = list(counts.values())
    turns[population.newcomers] = setup.newcomer_rounds
    return turns


def _with_noise(setup: RunSetup, seen: DryRunResult) -> Conditions:
    own, train, privacy = setup.conditions, setup.train, setup.conditions.privacy
    assert privacy
    if seen.silent:
        return replace(own, silent=True)
    if privacy.epsilon is None:
        return replace(own, noise=privacy.noise or 0.0, newcomer_noise=privacy.noise or 0.0)
    if privacy.unit == "client":
        events = [accounts.of_clients(setup, train.rounds)]
        return replace(own, noise=accounting.noise_for(privacy.epsilon, events, privacy.delta))
    sizes = np.append(
        setup.population.shares["train"].sizes, len(setup.population.index(EVERYONE, "train"))
    )
    turns = np.append(_turns(setup) * (not seen.central), train.rounds * seen.central)
    distinct, places = np.unique(sizes, return_inverse=True)
    per_epoch = np.array(list(map(train.steps, distinct.tolist())))[places]
    steps = np.ceil((seen.extra_epochs + turns * seen.epochs_per_turn) * per_epoch - 1e-6).astype(
        np.int64
    )
    steps[-1] *= seen.central
    late, noises = np.isin(np.arange(len(sizes)), setup.population.newcomers), []
    for side in (~late, late):
        events = [
            accounting.of_rows(rows, train.batch, x)
            for rows, x in {*zip(sizes[side].tolist(), steps[side].tolist())}
        ]
        noises.append(accounting.noise_for(privacy.epsilon, events, privacy.delta))
    return replace(own, noise=noises[0], newcomer_noise=noises[1], most_steps=steps)


def _notices(spec: RunSpec) -> Iterator[str]:
    own, population = spec.setup.conditions, spec.setup.population
    if (privacy := own.privacy) and not own.silent:
        yield (
            ON_SITES
            if spec.config.cluster.backend == "sites"
            else OUTSIDE.format(UNITS[privacy.unit])
        )
        units = (
            len(population.members)
            if privacy.unit == "client"
            else int(population.shares["train"].sizes.max())
        )
        if privacy.delta >= 1 / units:
            yield f"privacy.delta is at least 1 in {units:,}, which lets a {privacy.unit} be shown whole."
        if privacy.unit == "client" and own.picks:
            yield "`time` picks the clients, so ε hides what a client sent, but not that it took part."
        if own.people is not None:
            where = " at one site" if spec.config.cluster.backend == "sites" else ""
            yield f"ε holds for all rows of one {spec.config.split.by}{where}, which are drawn and clipped together."
        elif privacy.unit == "row" and spec.federated.dataset.groups is not None:
            yield "ε holds for one row. A person with several rows is protected less."
        if privacy.noise is not None and privacy.noise < accounting.LEAST_NOISE:
            yield f"With privacy.noise under {accounting.LEAST_NOISE}, no ε is stated."
    if own.time and own.time.mode == "fedbuff":
        train, members = spec.setup.train, len(population.members)
        if (
            sampling.wanted(train, members) + sampling.wanted(train, members, own.time)
            > members + 1
        ):
            yield (
                "A client whose update is in the buffer waits for the step, and there are too few others to take its"
                " place, so fedbuff is nearer to sync than it could be. Lower train.per_round or time.buffer."
            )
    if own.time and own.time.target is not None and not len(population.shares["validation"].index):
        yield "There are no validation rows, so seconds_to_target goes by the test score."


def planned(spec: RunSpec, once: Callable[[Any, Callable[[], Any]], Any]) -> RunSpec:
    """`once(key, make)` shares what runs have in common."""
    config, setup, train = spec.config, spec.setup, spec.setup.train
    own = Conditions(**{name: getattr(config, name) for name in SECTIONS})
    if not own or spec.is_pick:
        return spec
    if own.privacy and spec.role == "alone":
        own = replace(own, silent=True)
    if own.time:
        made = partial(profiles.of, own.time.devices, setup.population.names, config.seed)
        own = replace(own, profiles=once((spec.partition_key, own.time.devices), made))
    if own.privacy and own.time and own.picks:
        each = sampling.wanted(train, members := len(setup.population.members), own.time)
        own = replace(
            own,
            most_turns=own.privacy.turns
            or max(1, min(train.rounds, math.ceil(2 * train.rounds * each / members))),
        )
    if own.unit == "row" and config.split.by and not own.silent:
        own = replace(own, people=once(("people", spec.federated), partial(_people, spec)))
    setup = replace(setup, conditions=own)
    for objection in _objections(setup):
        raise InputError(f"{objection}.")
    named = [
        spec.method.options[k]
        for k, x in schema.settings_of(spec.method.target).items()
        if x.about.get("names") == "round"
    ]
    kinds = (
        own.unit,
        own.gathered_for,
        bool(own.faulty),
        own.compress,
        own.picks,
        own.time and own.time.mode,
    )
    alike = repr(
        [
            spec.method.identity(),
            list(setup.models),
            spec.data_key,
            config.split,
            replace(train, lr=1),
            kinds,
        ]
    )
    seen = once(alike, partial(rehearse, setup, spec.method.name, max(named, default=0)))
    setup = replace(setup, conditions=replace(own, cost=seen.cost))
    spec = replace(
        spec, setup=replace(setup, conditions=_with_noise(setup, seen)) if own.privacy else setup
    )
    return replace(spec, cautions=list(_notices(spec)))
