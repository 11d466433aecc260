"""The fit that `Program.sample()` returns."""

from functools import cached_property

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.inference.samplers.draws import Mixing, mixing_columns, slowest
from bayesfound.programs.bound import Bound, Samples
from bayesfound.programs.described import log_density
from bayesfound.programs.fits import Entries, ProgramFit
from bayesfound.programs.mode_fit import ProgramMode
from bayesfound.results.checks.distribution import check_uniform
from bayesfound.results.checks.findings import Checks, check_mixing
from bayesfound.results.fits.diagnostics import Diagnostics

_MOST_WATCHED = 256


class ProgramPosterior(ProgramFit):
    """Draws from the posterior, with a `Posterior`'s `engine`, `problems`, `verdict`, `seed`."""

    def __init__(
        self, bound: Bound, samples: Samples, statistics: Samples, seed: int, engine: str
    ) -> None:
        super().__init__(bound, samples, seed)
        self.engine, self._statistics = engine, statistics
        judged = {name: v for name, v in self._flat.items() if bound.sites[name].note != "idle"}
        names, _, series = Entries.of(judged, self._shape)
        # A constant entry, such as a Cholesky factor's zero, has no R-hat.
        moving = np.flatnonzero((np.ptp(series, axis=(0, 1)) > 0) | ~np.ptp(series, axis=1).any())
        watched = {
            names[j]: series[..., j] for j in moving[slowest(series[..., moving], _MOST_WATCHED)]
        }
        self._mixing = Mixing.of(statistics["diverging"], watched)
        self.problems, self.verdict = tuple(self._mixing.problems), self._mixing.verdict
        self._heading = f"Posterior ({self._shape[0]} × {self._shape[1]:,} draws, {engine})"
        self._remarks = [self.verdict]

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        return super().summary(prob).assign(**self._mixing_columns)

    def check(self) -> Checks:
        """Check the chains, and that the observations' leave-one-out ranks are uniform."""
        found, left_out = check_mixing(self._mixing), self._some_left_out
        has_ranks = left_out is not None and np.isfinite(left_out.ranks).all()
        return Checks(
            [*found, check_uniform(left_out.ranks)] if left_out and has_ranks else found, None
        )

    def _diagnostics(self) -> Diagnostics:
        series = dict(
            zip(self._entries.names, np.moveaxis(self._entries.series, 2, 0), strict=True)
        )
        return Diagnostics(series, self._scales, *self._sampling(), self._some_left_out)

    def _refit_mode(self) -> ProgramMode:
        """Return the mode of the same program."""
        return ProgramMode(self._bound)

    @cached_property
    def _mixing_columns(self) -> dict[str, Array]:
        return mixing_columns(self._entries.series)

    def _efficiency(self) -> float:
        sizes = self._mixing_columns["ess_bulk"]
        return float(np.nanmean(sizes)) / self._draw_count if np.isfinite(sizes).any() else 1.0

    def _sampling(self) -> tuple[Samples, Array | None]:
        """As for a model, the prior leaves out the sites that other parameters govern."""
        names = self._bound.top_level(self._flat)
        total = self._bound.over(
            lambda trace, _: sum(log_density(trace[name]).sum() for name in names), self._flat, 0
        )
        return self._statistics, np.reshape(total, self._shape)
