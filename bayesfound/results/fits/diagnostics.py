"""What a report needs of a posterior, whether a formula's or a user's own program's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import listing
from bayesfound.results.checks.findings import Finding
from bayesfound.results.fits.psis import FEWEST_DRAWS, LeftOut

_SENSITIVE = 0.05  # ArviZ's threshold.
_SWAYED = 0.15  # The sensitivity at which a check fails.
_POWERS = 0.99, 1.01
_TAIL = 0.05  # The quantile whose effective sample size sets how many weights are smoothed.
_CONSTANT = 1e-9  # A log density with no wider range over the draws moves nothing.


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """`series` has the summary's rows by (chain, draw). `scales` names the hyperparameters."""

    series: Mapping[str, Array]
    scales: Collection[str]
    statistics: Mapping[str, Array]
    log_prior: Array | None
    left_out: LeftOut | None

    def sensitivity(self, names: Collection[str]) -> pd.DataFrame | None:
        """Return how far each posterior moves when the prior's or likelihood's power does.

        The likelihood's is NaN where only a sample of the rows was scored.
        """
        from arviz_stats.base import array_stats

        names = [name for name in names if np.ptp(self.series[name]) > 0]
        if self.log_prior is None or self.log_prior.size < FEWEST_DRAWS or not names:
            return None
        table = pd.DataFrame(np.nan, names, ["prior", "likelihood"])
        totals = self.left_out.totals if self.left_out else None
        for part, density in zip(table, (self.log_prior, totals), strict=True):
            if density is None:
                continue
            if not np.ptp(density) > _CONSTANT:
                table[part] = 0.0
                continue
            lower, upper = (
                np.exp(array_stats.power_scale_lw(density.ravel(), power, prob=_TAIL)[0])[None]
                for power in _POWERS
            )
            table[part] = [
                float(array_stats.power_scale_sense(series.reshape(1, -1), lower, upper, *_POWERS))
                for series in map(self.series.__getitem__, names)
            ]
        is_moved, is_informed = (table[part] >= _SENSITIVE for part in table)
        readings = [is_moved & is_informed, is_moved & table["likelihood"].notna(), is_moved]
        texts = ["possible conflict", "the prior outweighs the data", "sensitive to the prior"]
        return table.assign(reading=np.select(readings, texts, ""))

    def check_sensitivity(self, table: pd.DataFrame) -> Finding:
        """A hyperparameter that the data say little about follows its prior, and does no harm."""
        own = table["prior"].drop(list(self.scales), errors="ignore")
        swayed = own.index[own > _SWAYED]
        return Finding("prior sensitivity", f"at most {max(own, default=0):.2f}").failing(
            len(swayed),
            f"The result for {listing(swayed, 5)} depends on the priors.",
            "If they express what you know, say so when you report it. Otherwise widen them, or "
            "check that they are in the data's units.",
        )
