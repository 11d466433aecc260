"""The separate modes of the coefficients, each with Laplace's approximation around it."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.laplace.conditional_mode import ConditionalMode
from bayesfound.inference.laplace.method import ROUGH_GAIN, Laplace
from bayesfound.inference.laplace.starts import other_starts, start_without_far_rows
from bayesfound.inference.optimise import Expansion


@dataclass(frozen=True, eq=False)
class Peak:
    """`laplace` keeps to this mode of the coefficients, and `modes` are θ's there, best first."""

    laplace: Laplace
    modes: list[Expansion]
    settled: ConditionalMode

    @classmethod
    def of(cls, laplace: Laplace, modes: list[Expansion]) -> Peak | None:
        return cls(laplace, modes, laplace.settled(modes[0].point)) if modes else None

    @property
    def height(self) -> float:
        return self.modes[0].value

    def holds(self, latent: Array) -> bool:
        """Whether this point is no farther out than a usual draw from around this mode."""
        return bool(self.distances(latent) < self.settled.fit.edf.sum() + 2)

    def distances(self, latent: Array) -> Array:
        """Return the squared distance of latent vectors, on the last axis, in standard errors."""
        gaps = latent - self.settled.latent
        return np.vecdot(gaps, self.settled.positive_marginal().quadratic.gram.times(gaps))


def find_peaks(laplace: Laplace, tolerance: float) -> list[Peak]:
    """Return them best first. There are none if σ collapses from every start."""
    space, first = laplace.space, Peak.of(laplace, laplace.modes(tolerance))
    peaks = [first] if first else []
    if space.model.family.is_log_concave:
        return peaks

    def is_new(fit: ConditionalMode | None) -> bool:
        return fit is not None and not any(each.holds(fit.latent) for each in peaks)

    found = first.settled.latent if first else laplace.start
    starts = other_starts(space, laplace.passes, found), start_without_far_rows(laplace, tolerance)
    for theta, latent in chain(*starts):
        with suppress(BayesfoundError):  # A start need not lead to any mode.
            own = Laplace(space, latent, laplace.tolerance)
            # Most starts lead straight back to a known mode, which a rough fit shows.
            if is_new(own.settle(theta, ROUGH_GAIN)):
                peak = Peak.of(own, own.modes_near(theta, tolerance))
                peaks += [peak] if peak and is_new(peak.settled) else []
    return sorted(peaks, key=lambda peak: -peak.height)
