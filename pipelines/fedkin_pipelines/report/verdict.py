"""Which method is best here, for whom, and at what cost: in words."""

from collections.abc import Sequence

import numpy as np

from fedkin_pipelines.report.comparison import Contender, Contest, column
from fedkin_pipelines.report.tables import size


def _listed(items: Sequence[str], most: int = 4) -> str:
    shown = list(items) if len(items) <= most + 1 else [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _cost(contender: Contender) -> str:
    traffic = size(contender.traffic) if contender.traffic else "no"
    return f"{traffic}{' of' if contender.traffic else ''} traffic and {contender.mean('seconds') or 0:.1f} s"


def _clients(names: list[str], named: bool) -> str:
    noun = "client" if len(names) == 1 else "clients"
    if not named:
        return f"{len(names):,} {noun}"
    return f"{noun} {', '.join(names)}" if names[0].isdigit() else ", ".join(names)


def _for_whom(federation: Contest) -> str:
    leader, metric, parts = federation.leader, federation.metric, []
    if (share := leader.mean("above_local")) is not None and leader.runs[0]["method"] != "local":
        parts.append(f"Under {leader.label}, {share:.0%} of clients do better than by training alone.")
    kindest = max(federation.scored, key=lambda contender: contender.mean(f"worst_{metric}") or 0)
    parts.append(f"The worst-served tenth do best under {kindest.label} ({kindest.mean(f'worst_{metric}'):.3f}).")
    seed = leader.runs[0]["seed"]
    runs = {c.label: run for c in federation.scored for run in c.runs if run["seed"] == seed}
    if len(runs) > 1:
        name = f"validation_{metric}" if federation.on_validation else metric
        scores = np.stack([column(federation.results, run, name) for run in runs.values()])
        known = ~np.isnan(scores).any(0)
        table = federation.results.clients(leader.runs[0]["id"]).to_pydict()
        names = np.array(
            [c for c, new in zip(table["client"], table.get("newcomer") or [False] * len(table["client"])) if not new]
        )
        winners = scores[:, known].argmax(0)  # ties go to the method that is higher in the table
        groups = [(label, names[known][winners == place].tolist()) for place, label in enumerate(runs)]
        named = bool(known.sum() <= 12)
        won = [
            f"{label} for {_clients(clients, named)}"
            for label, clients in sorted(groups, key=lambda group: -len(group[1]))
            if clients
        ]
        basis = "on their validation rows" if federation.on_validation else "in hindsight"
        parts.append(
            f"Client by client ({basis}, seed {seed}), the best is: {'; '.join(won[:6])}{'; …' * (len(won) > 6)}."
        )
    return " ".join(parts)


def verdict(federation: Contest) -> dict[str, str]:
    if not federation.scored:
        return {"Best": "No run has a score, because there are no test rows."}
    leader, score = federation.leader, federation.score.replace("_", " ")
    figure = f"{leader.mean(federation.score):.3f}" + ("" if leader.interval is None else f" ± {leader.interval:.3f}")
    close = [contender for contender in federation.scored if contender.standing == "within noise"]
    if len(federation.scored) == 1:
        best = f"{leader.label} reaches a test {score} of {figure}. Add local and others to sweep.method to compare it."
    else:
        how = "is best on validation rows, with a" if federation.on_validation else "has the highest"
        best = f"{leader.label} {how} test {score}{' of' if federation.on_validation else ','} {figure}. "
        best += (
            f"It cannot be told apart from {_listed([c.label for c in close])}."
            if close
            else "Its lead is beyond the noise."
        )
    cost = f"{leader.label} takes {_cost(leader)} of training."
    cheapest = min([leader, *close], key=lambda contender: contender.traffic)
    if cheapest is not leader:
        cost += f" The cheapest within the noise of it is {cheapest.label}, with {_cost(cheapest)}."
    personal = federation.score == federation.metric
    return {"Best": best} | ({"For whom": _for_whom(federation)} if personal else {}) | {"Cost": cost}
