"""A site's account of DP-SGD over all studies, which it keeps on its own disk."""

import functools
import math
from collections import Counter
from pathlib import Path

from fedkin.privacy import accounting
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.storage import files, formats

FILE = "budget.json"
Releases = Counter[tuple[float, float]]
"""Numbers of steps, by their noise multiplier and a row's chance of being in one."""


def epsilon(releases: Releases, delta: float) -> float:
    """Return the ε at `delta` of all these steps together."""
    taken = sorted((kind, steps) for kind, steps in releases.items() if steps > 0)
    return _composed_epsilon(tuple(taken), delta)


@functools.lru_cache(64)
def _composed_epsilon(releases: tuple[tuple[tuple[float, float], int], ...], delta: float) -> float:
    import dp_accounting as dp

    if len(releases) == 1:
        # This is how a run is planned, so one that was planned for the whole budget fits it.
        (noise, chance), steps = releases[0]
        return accounting.epsilon(noise, (chance, steps), delta)
    least_noise = min((noise for (noise, _), _ in releases), default=1.0)
    if least_noise < accounting.LEAST_NOISE:
        return math.inf
    total_steps = sum(steps for _, steps in releases)
    interval = _discretisation(least_noise, total_steps)
    accountant = dp.pld.PLDAccountant(value_discretization_interval=interval)
    for (noise, chance), steps in releases:
        accountant.compose(dp.PoissonSampledDpEvent(chance, dp.GaussianDpEvent(noise)), steps)
    return float(accountant.get_epsilon(delta))


def _discretisation(noise: float, steps: int) -> float:
    """Return the accountant's grid, which is finer for more steps and for more noise."""
    for_steps = min(1e-3 * (1000 / max(steps, 1)) ** 0.5, 2e-3)
    return for_steps * max(1, 1 / noise**3) / max(1, noise / 2) / 2


class Budget:
    """The steps of DP-SGD that a site has taken in each run, as they are stored in `file`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._runs: dict[str, dict[str, float]] = {}
        if file.exists():
            self._runs = files.read_versioned(file, formats.BUDGET, "runs")["runs"]
        # The last total that was found to fit, so that each call need not compute ε again.
        self._approved_limit: tuple[float, float] | None = None
        self._approved = Releases()

    def steps(self, run: str) -> int:
        """Return the steps that have been charged to a run."""
        return int(self._runs[run]["steps"]) if run in self._runs else 0

    def spent(self) -> Releases:
        """Return the steps of all runs."""
        releases = Releases()
        for run in self._runs.values():
            releases[run["noise"], run["chance"]] += int(run["steps"])
        return releases

    def require(
        self, noise: float, chance: float, steps: int, limit: float | None, delta: float
    ) -> None:
        """Check that further steps would keep the site's ε within its limit.

        Args:
            noise: The steps' noise multiplier.
            chance: A row's chance of being in one step.
            steps: The number of further steps.
            limit: The most ε that the site allows over all studies, or None for no limit.
            delta: The δ of that limit.

        Raises:
            SiteRefusal: If they would not.
        """
        if limit is None or steps <= 0:
            return
        wanted = self.spent() + Releases({(noise, chance): steps})
        if self._approved_limit == (limit, delta) and wanted <= self._approved:
            return
        total = epsilon(wanted, delta)
        if total > limit:
            raise SiteRefusal(
                f"its budget is ε = {limit:g} at δ = {delta:g} over all studies. It has spent"
                f" {epsilon(self.spent(), delta):.3g}, and this run would bring that to {total:.4g}"
            )
        self._approved_limit = (limit, delta)
        self._approved = wanted

    def charge(self, run: str, noise: float, chance: float, steps: int) -> None:
        """Add steps to a run's account on disk. This must come before their result leaves."""
        account = {"noise": noise, "chance": chance, "steps": self.steps(run) + steps}
        runs = self._runs | {run: account}
        files.write_versioned(self._file, formats.BUDGET, {"runs": runs})
        self._runs = runs
