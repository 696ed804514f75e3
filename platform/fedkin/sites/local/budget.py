"""A site's account of DP-SGD over all studies, on its own disk."""

import functools
import math
from collections import Counter
from pathlib import Path

from fedkin.privacy import accounting
from fedkin.sites.protocol.wire import SiteRefusal
from fedkin.storage import files, formats

Releases = Counter[tuple[float, float]]
"""Steps, by their noise and a row's chance of being in one."""


@functools.lru_cache(64)
def _composed(releases: tuple[tuple[tuple[float, float], int], ...], delta: float) -> float:
    import dp_accounting as dp

    if (
        len(releases) == 1
    ):  # as planning has it, so that a run that was planned for the whole budget fits
        ((noise, chance), steps) = releases[0]
        return accounting.epsilon(noise, (chance, steps), delta)
    if any(noise < accounting.LEAST_NOISE for (noise, _), _ in releases):
        return math.inf
    least = min((noise for (noise, _), _ in releases), default=1.0)
    grid = min(1e-3 * (1000 / max(sum(x for _, x in releases), 1)) ** 0.5, 2e-3) * max(
        1, 1 / least**3
    )
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid / max(1, least / 2) / 2)
    for (noise, chance), steps in releases:
        accountant.compose(dp.PoissonSampledDpEvent(chance, dp.GaussianDpEvent(noise)), steps)
    return float(accountant.get_epsilon(delta))


def epsilon(releases: Releases, delta: float) -> float:
    return _composed(tuple(sorted((+releases).items())), delta)


class Budget:
    def __init__(self, file: Path) -> None:
        self._file = file
        known = (
            files.read_versioned(file, formats.BUDGET, "runs") if file.exists() else {"runs": {}}
        )
        self._runs: dict[str, dict[str, float]] = known["runs"]
        self._approved: tuple[object, Releases] = None, Releases()

    def steps(self, run: str) -> int:
        return int(self._runs.get(run, {"steps": 0})["steps"])

    def spent(self) -> Releases:
        found = Releases()
        for own in self._runs.values():
            found[own["noise"], own["chance"]] += int(own["steps"])
        return found

    def require(
        self, noise: float, chance: float, steps: int, most: float | None, delta: float
    ) -> None:
        """That so many more steps keep ε within `most`."""
        wanted = self.spent() + Releases({(noise, chance): steps})
        if (
            most is None
            or steps <= 0
            or (self._approved[0] == (most, delta) and wanted <= self._approved[1])
        ):
            return
        if (total := epsilon(wanted, delta)) > most:
            raise SiteRefusal(
                f"its budget is ε = {most:g} at δ = {delta:g} over all studies. It has spent"
                f" {epsilon(self.spent(), delta):.3g}, and this run would bring that to {total:.4g}"
            )
        self._approved = (most, delta), wanted

    def charge(self, run: str, noise: float, chance: float, steps: int) -> None:
        """Before the answer leaves."""
        runs = self._runs | {
            run: {"noise": noise, "chance": chance, "steps": self.steps(run) + steps}
        }
        files.write_versioned(self._file, formats.BUDGET, {"runs": runs})
        self._runs = runs
