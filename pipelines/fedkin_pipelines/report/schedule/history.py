"""What a schedule's firings say together, as sentences and tables."""

from fedkin.core.errors import InputError
from fedkin.storage.stores import Place
from fedkin_pipelines.report.number_formats import NONE, format_optional
from fedkin_pipelines.report.schedule import shifts
from fedkin_pipelines.report.schedule.firings import Record, StoredFiring, firings_in
from fedkin_pipelines.report.tables.markup import Rows, one_line

NAMED_CLIENTS = 20
"""The number of clients that one sentence names."""


class History:
    """The firings in a schedule's folder.

    Attributes:
        firings: All of them, with the oldest first.
        latest: The scores of the latest firing that has any.
        scored: Each firing that has scores in the same metric, with those scores.
        profiled: The firings that have recorded their data.
        shifts: The figures that have shifted beyond the noise.

    Raises:
        InputError: No firing has results.
    """

    def __init__(self, folder: Place) -> None:
        self.firings = firings_in(folder)
        scored = {firing: firing.scores for firing in self.firings if firing.scores}
        if not scored:
            raise InputError(f"No firing in {folder} has results yet. Each has a log.txt.")
        self.latest: Record = list(scored.values())[-1]
        self.scored: dict[StoredFiring, Record] = {
            firing: scores
            for firing, scores in scored.items()
            if scores["metric"] == self.latest["metric"]
        }
        self.profiled = [firing for firing in self.firings if firing.profile]
        self.shifts = shifts.of_scores(list(self.scored)) + shifts.of_data(self.profiled)

    @property
    def clients(self) -> list[str]:
        """The clients that any firing has scored, with those that have shifted first."""
        names = {name for scores in self.scored.values() for name in scores["clients"]}
        shifted = {shift.client for shift in self.shifts}
        return sorted(names, key=lambda name: (name not in shifted, name))

    def findings(self) -> dict[str, str]:
        """Return the report's opening sentences, by their subjects."""
        findings = {
            "Scores": self._finding("score", len(self.scored)),
            "Data": self._finding("data", len(self.profiled)),
        }
        if missing := [name for name in self.clients if name not in self.latest["clients"]]:
            findings["Missing"] = f"The latest results have no score of {_listed(missing)}."
        if self.firings[-1] not in self.scored:
            findings["Latest firing"] = f"That of {self.firings[-1].label} UTC has no results."
        return findings

    def _finding(self, kind: str, firings: int) -> str:
        if firings < 2:
            return f"Fewer than two firings have recorded their clients' {kind}."
        clients = list(dict.fromkeys(shift.client for shift in self.shifts if shift.kind == kind))
        if not clients:
            return f"No client's {kind} has shifted beyond the noise."
        return f"The {kind} of {_listed(clients)} has shifted beyond the noise."

    def notices(self) -> list[str]:
        """Return what the reader should know of the comparison's limits."""
        notices = []
        if not self.latest["natural_clients"]:
            notices.append("These clients are generated, and are dealt anew when the data changes.")
        if self.latest["federations"] > 1:
            notices.append("A firing has several federations. This report follows the first.")
        if len({scores["method"] for scores in self.scored.values()}) > 1:
            notices.append("The firings chose different methods, which can move a score too.")
        if any(firing.scores and firing not in self.scored for firing in self.firings):
            notices.append("The scores of firings with another metric are left out.")
        return notices

    def shift_table(self) -> Rows:
        """Return a row for each figure that has shifted."""
        rows = [["client", "what", "compared with (UTC)", "was", "is"]]
        for shift in self.shifts:
            names = [one_line(shift.client), one_line(shift.what), shift.since.label]
            rows.append([*names, f"{shift.before:.4g}", f"{shift.after:.4g}"])
        return rows

    def firing_table(self) -> Rows:
        """Return a row for each firing, with the latest first."""
        rows = [["firing (UTC)", "status", "method", self.latest["metric_words"], "registered"]]
        for firing in reversed(self.firings):
            scores = self.scored.get(firing)
            rows.append(
                [
                    firing.label,
                    firing.record["status"] if firing.record else "unknown",
                    one_line(scores["method"]) if scores else NONE,
                    format_optional(scores["score"], ".4g") if scores else NONE,
                    _registered(firing.registration),
                ]
            )
        return rows

    def score_table(self) -> Rows:
        """Return a row for each client in each firing."""
        rows = [["firing", "client", "method", self.latest["metric"], "test_rows", "shifted"]]
        for firing, scores in self.scored.items():
            shifts_now = self.shifts if scores is self.latest else []
            for name, client in scores["clients"].items():
                kinds = dict.fromkeys(shift.kind for shift in shifts_now if shift.client == name)
                figures = [str(client["score"]), str(client["test_rows"])]
                rows.append([firing.folder.name, name, scores["method"], *figures, " ".join(kinds)])
        return rows


def _listed(clients: list[str]) -> str:
    text = ", ".join(map(one_line, clients[:NAMED_CLIENTS]))
    others = len(clients) - NAMED_CLIENTS
    return f"{text} and {others:,} more" if others > 0 else text


def _registered(registration: Record | None) -> str:
    if not registration:
        return NONE
    outcome = "became champion" if registration["is_champion"] else "not promoted"
    return f"version {registration['version']}, {outcome}"
