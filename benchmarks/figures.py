"""Prints figures of a results folder as Markdown, each as its mean ± its standard deviation over seeds.

Usage: figures.py FOLDER FIGURE ...    A figure is one of:
    accuracy          a key of summary.json; a leading % shows any figure in percent
    accuracy@15       a column of rounds.parquet in that round
    accuracy@91-100   its mean over those rounds
    accuracy>0.7      the first round in which it is above that

The rows after the methods are the baselines that the command added, such as `local-longer`.
"""

import re
import statistics
import sys

from fedkin_pipelines import Results
from fedkin_pipelines.verdict import comparison


def figure(results: Results, run: dict, name: str) -> float | None:
    key, sign, rest = re.fullmatch(r"(\w+)([@>]?)(.*)", name).groups()
    if not sign:
        return run.get(key)
    curve = {row["round"]: row[key] for row in results.rounds(run["id"]).to_pylist() if row.get(key) is not None}
    if sign == ">":
        return next((round for round, value in curve.items() if value > float(rest)), None)
    first, _, last = rest.partition("-")
    values = [value for round, value in curve.items() if int(first) <= round <= int(last or first)]
    return statistics.fmean(values) if values else None


def cell(results: Results, runs: list[dict], name: str) -> str:
    found = [figure(results, run, name.removeprefix("%")) for run in runs]
    values = [value * (100 if name[0] == "%" else 1) for value in found if value is not None]
    if not values:
        return "–"
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    missing = f" ({len(values)} of {len(runs)})" if len(values) < len(runs) else ""
    return f"{statistics.fmean(values):.2f}{spread}{missing}"


def main(folder: str, *names: str) -> None:
    results = Results(folder)
    for federation in comparison.federations(results):
        print(f"{federation.title}\n\n| method | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
        for contender in (*federation.contenders, *federation.baselines):
            print("|", " | ".join([contender.label, *(cell(results, contender.runs, name) for name in names)]), "|")
        print()
    for run in (*results.runs, *results.baselines):
        if run["status"] != "finished":
            print(f"Failed: {run['id']}, seed {run['seed']}. {run['error']}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
