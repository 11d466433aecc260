"""What every sampler returns, and the check of whether it can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.records import record
from bayesfound.base.runtime import slices
from bayesfound.inference.convergence import convergence

GREATEST_R_HAT = 1.01
LEAST_ESS = 400
# An engine is at fault below this efficiency, or at an R-hat over 1 by this much over its draws.
_POOR_EFFICIENCY, _R_HAT_NOISE = 0.1, 40
_FEWEST_JUDGED, _AMPLE_DRAWS = 200, 5 * LEAST_ESS
_SERIES_AT_ONCE = 16
_BATCHES, _VARIANCE_DRAWS = 40, 200  # Of each chain, to find the slowest series.


@record("draws", "engine latent hyperparameters local statistics evidence sampled")
@dataclass(frozen=True, eq=False)
class Draws:
    """Arrays whose leading axes are (chain, draw)."""

    engine: str
    latent: Array
    hyperparameters: Array
    local: Array  # The sparse blocks' local scales.
    statistics: Mapping[str, Array]
    evidence: tuple[float, float] | None = None  # Its log and standard error, if already known.
    sampled: Array | None = None  # `latent` as the engine drew it, if it has since been adjusted.

    @classmethod
    def of(
        cls,
        engine: str,
        chains: int,
        latent: Array,
        hyperparameters: Array,
        density: Array,
        acceptance: Array,
        local: Array | None = None,
    ) -> Draws:
        """Split arrays that hold one chain after another."""

        def by_chain(values: Array) -> Array:
            return values.reshape(chains, len(values) // chains, *values.shape[1:])

        diverging = np.zeros(len(latent), bool)
        statistics = {"lp": density, "acceptance_rate": acceptance, "diverging": diverging}
        return cls(
            engine,
            by_chain(latent),
            by_chain(hyperparameters),
            by_chain(np.empty((len(latent), 0)) if local is None else local),
            {name: by_chain(values) for name, values in statistics.items()},
        )


@record("mixing", "ess ess_of r_hat r_hat_of divergences total")
@dataclass(frozen=True)
class Mixing:
    """The worst diagnostics of a run, with the parameters that have them."""

    ess: float
    ess_of: str
    r_hat: float
    r_hat_of: str
    divergences: int
    total: int

    @classmethod
    def of(cls, diverging: Array, watched: Mapping[str, Array]) -> Mixing:
        names = list(watched)
        bulk, tail, r_hat = convergence(np.stack(list(watched.values())))
        ess, r_hat = np.nan_to_num(np.minimum(bulk, tail)), np.nan_to_num(r_hat, nan=np.inf)
        worst_ess, worst_r_hat = int(ess.argmin()), int(r_hat.argmax())
        return cls(
            float(ess[worst_ess]),
            names[worst_ess],
            float(r_hat[worst_r_hat]),
            names[worst_r_hat],
            int(diverging.sum()),
            diverging.size,
        )

    def with_worst_of(self, watched: Mapping[str, Array]) -> Mixing:
        both = self, Mixing.of(np.zeros(0), watched)
        least, most = min(both, key=attrgetter("ess")), max(both, key=attrgetter("r_hat"))
        return replace(
            self, ess=least.ess, ess_of=least.ess_of, r_hat=most.r_hat, r_hat_of=most.r_hat_of
        )

    @property
    def is_poor(self) -> bool:
        """Whether the engine is at fault, rather than a run too short to show anything."""
        if self.total < _FEWEST_JUDGED:
            return False
        return self.ess < min(LEAST_ESS, _POOR_EFFICIENCY * self.total) or self.r_hat > max(
            GREATEST_R_HAT, 1 + _R_HAT_NOISE / self.total
        )

    @property
    def is_short(self) -> bool:
        """Whether more sweeps between these draws would clear the problems."""
        return self.total >= _AMPLE_DRAWS and bool(self.problems)

    @property
    def problems(self) -> list[str]:
        found = []
        if self.r_hat > GREATEST_R_HAT:
            found.append(
                f"the chains disagree (R-hat {self.r_hat:.3f} for {self.r_hat_of}; "
                f"it should be at most {GREATEST_R_HAT})"
            )
        if self.ess < LEAST_ESS:
            found.append(
                f"there are too few effective draws ({self.ess:.0f} for {self.ess_of}; "
                f"there should be {LEAST_ESS})"
            )
        if self.divergences:
            found.append(f"{self.divergences} of the transitions diverged")
        return found

    @property
    def verdict(self) -> str:
        if not self.problems:
            return (
                f"The chains mixed well: R-hat is at most {self.r_hat:.3f}, and the effective "
                f"sample size at least {self.ess:,.0f}."
            )
        remedy = "Take more draws"
        if self.divergences:
            remedy = "Raise target_accept to 0.999"
        if self.divergences or self.is_poor:
            remedy += ", use tighter priors on scales, or remove terms that duplicate each other"
        return f"These draws cannot be trusted: {'; '.join(self.problems)}. {remedy}."


def mixing_columns(draws: Array) -> dict[str, Array]:
    """Return a summary's diagnostics for draws of shape (chain, draw, parameters)."""
    series = np.moveaxis(draws, -1, 0)
    parts = [convergence(series[part]) for part in slices(len(series), _SERIES_AT_ONCE)]
    return dict(zip(("ess_bulk", "ess_tail", "r_hat"), np.hstack(parts), strict=True))


def slowest(series: Array, count: int) -> Array:
    """Return the columns of (chain, draw, k) series that seem to mix worst, by batch means."""
    chains, length, size = series.shape
    batch = max(1, length // _BATCHES)
    if size <= count:
        return np.arange(size)
    batches = series[:, : length - length % batch].reshape(chains, -1, batch, size).mean(axis=2)
    within = series[:, :: 1 + length // _VARIANCE_DRAWS].var(axis=(0, 1))
    share = batches.var(axis=(0, 1)) + 2 * batches.mean(axis=1).var(axis=0)
    return np.argsort(-share / np.maximum(within, 1e-300))[:count]
