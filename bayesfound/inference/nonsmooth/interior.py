"""One exact solver for convex problems with kinks: the lasso, absolute loss and the check loss.

It minimises ½βᵀHβ − gᵀβ + Σᵢ max(lowerᵢ·rᵢ, upperᵢ·rᵢ) with r = c − Jβ, by Mehrotra's
primal–dual interior-point method. Each step is one weighted least-squares solve.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.linalg.arrowhead import Arrowhead
from bayesfound.linalg.factor import solve

_ITERATIONS = 150
_START_MARGIN = 0.1  # Keeps the start inside the bounds where the residuals are 0.
_TO_BOUNDARY = 0.995  # The share of the way that a step may go.


@dataclass(frozen=True, eq=False)
class Kinks:
    """The piecewise-linear part. `added_to(H, d)` returns H + Jᵀdiag(d)J."""

    targets: Array  # c
    lower: Array
    upper: Array
    times: Callable[[Array], Array]
    transposed_times: Callable[[Array], Array]
    added_to: Callable[[Arrowhead, Array], Arrowhead]

    @classmethod
    def absolute(cls, costs: Array) -> Kinks:
        """Return Σ costs·|β|, with a kink for each cost that is not zero."""
        penalised = np.flatnonzero(costs)

        def spread(values: Array) -> Array:
            return np.bincount(penalised, values, len(costs))

        return cls(
            np.zeros(len(penalised)),
            -costs[penalised],
            costs[penalised],
            lambda latent: latent[penalised],
            spread,
            lambda matrix, weights: matrix.plus_diagonal(spread(weights)),
        )

    def followed_by(self, other: Kinks) -> Kinks:
        cut = len(self.targets)
        return Kinks(
            np.append(self.targets, other.targets),
            np.append(self.lower, other.lower),
            np.append(self.upper, other.upper),
            lambda latent: np.append(self.times(latent), other.times(latent)),
            lambda u: self.transposed_times(u[:cut]) + other.transposed_times(u[cut:]),
            lambda matrix, d: other.added_to(self.added_to(matrix, d[:cut]), d[cut:]),
        )


def minimise(
    curvature: Arrowhead, moment: Array, kinks: Kinks, tolerance: float
) -> tuple[Array, Array]:
    """Return the minimiser, and how far each term's slope there is from both of its limits.

    That slack is 0 unless the term sits at its kink. `tolerance` bounds a term's mean duality gap.
    """
    if not len(kinks.targets):
        return solve(curvature.factor(), moment), np.zeros(0)
    width = kinks.upper - kinks.lower
    factor = kinks.added_to(curvature, width**2).factor()
    latent = solve(factor, moment + kinks.transposed_times(width**2 * kinks.targets))
    residual = kinks.targets - kinks.times(latent)
    start = float(np.abs(residual) @ width) / len(width) + _START_MARGIN
    # Row 0 is the positive part of r with the dual's distance from `upper`; row 1 mirrors it.
    signs = np.array([[1.0], [-1.0]])
    parts, slacks = np.maximum(signs * residual, 0) + start / width, np.tile(width / 2, (2, 1))

    for _ in range(_ITERATIONS):
        gap = float((parts * slacks).mean())
        if gap < tolerance:
            break
        weights = 1 / (parts / slacks).sum(axis=0)
        with np.errstate(all="ignore"):
            factor = kinks.added_to(curvature, weights).factor()
        # Where the minimiser is not unique, the matrix turns singular as the gap closes.
        if not np.isfinite(factor.log_determinant):
            break
        residual = kinks.targets - kinks.times(latent)
        pull = moment - curvature.times(latent)
        wanted = np.zeros_like(parts)
        for is_corrector in (False, True):
            aim = residual - (signs * wanted / slacks).sum(axis=0)
            dual = kinks.upper - slacks[0] + weights * aim
            step = solve(factor, pull + kinks.transposed_times(dual))
            slack_step = -signs * weights * (aim - kinks.times(step))
            part_step = (wanted - parts * slack_step) / slacks - parts
            fastest = -min((part_step / parts).min(), (slack_step / slacks).min(), -1e-9)
            share = min(1.0, (_TO_BOUNDARY if is_corrector else 1) / fastest)
            reached = ((parts + share * part_step) * (slacks + share * slack_step)).mean()
            wanted = gap * (reached / gap) ** 3 - part_step * slack_step
        latent = latent + share * step
        parts, slacks = parts + share * part_step, slacks + share * slack_step
    return latent, slacks.min(axis=0)
