"""The minimiser of ½βᵀHβ − gᵀβ + Σ costs·|β|."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.nonsmooth.interior import Kinks, minimise
from bayesfound.linalg.arrowhead import Arrowhead
from bayesfound.linalg.factor import solve

_GUESSES = 30
_FEW_COLUMNS = 50  # So few are solved for all at once.
_ENTERING = 20  # Columns that may join in a round, or half as many as are in if that is more.
_VIOLATING, _PROMISING = 1 + 1e-9, 0.8  # A column's pull over its cost.
_LEAST_PIVOT = 1e-9  # Of a column's own square.


def solve_lasso(
    curvature: Arrowhead, moment: Array, costs: Array, start: Array, tolerance: float
) -> Array:
    """Guess the signs, and if that fails solve on a working set of columns that grows."""
    if (guessed := _by_signs(curvature, moment, costs, start)) is not None:
        return guessed
    kept = (costs == 0) | (start != 0) | (np.count_nonzero(costs) <= _FEW_COLUMNS)
    while True:
        latent, own = np.zeros(len(costs)), np.flatnonzero(kept)
        part = curvature.keeping(kept)
        solution = minimise(part, moment[own], Kinks.absolute(costs[own]), tolerance)
        latent[own] = zeroed(*solution, costs[own], part)
        pulls = np.abs(moment - curvature.times(latent)) / np.where(kept, np.inf, costs)
        entering = np.argsort(-pulls)[: max(_ENTERING, len(own) // 2)]
        if not pulls.max() > _VIOLATING:
            return latent
        kept[entering[pulls[entering] > _PROMISING]] = True


def _by_signs(curvature: Arrowhead, moment: Array, costs: Array, start: Array) -> Array | None:
    """With the right signs one linear solve gives the minimiser, as its own slopes then prove.

    Wrong ones are mostly put right in a few rounds (Hintermüller, Ito and Kunisch 2002).
    """
    is_free, signs = costs == 0, np.sign(start) * (costs > 0)
    for _ in range(_GUESSES):
        kept, latent = is_free | (signs != 0), np.zeros(len(costs))
        if kept.any():
            part = curvature.keeping(kept)
            with np.errstate(all="ignore"):
                factor = part.factor()
            # Where columns nearly repeat each other, the minimiser is not unique.
            if not (np.diag(factor.head.root) ** 2 > _LEAST_PIVOT * np.diag(part.dense)).all():
                return None
            latent[kept] = solve(factor, (moment - signs * costs)[kept])
        pulls = moment - curvature.times(latent)
        leaving, entering = signs * latent < 0, ~kept & (np.abs(pulls) > _VIOLATING * costs)
        if not (leaving.any() or entering.any()):
            return latent
        # Correlated columns all pull at first, and few of them stay.
        strengths, most = (
            entering * np.abs(pulls) / np.where(kept, 1, costs),
            max(_ENTERING, kept.sum() // 2),
        )
        entering[np.argsort(-strengths)[most:]] = False
        signs = np.where(entering, np.sign(pulls), signs * ~leaving)
    return None


def zeroed(latent: Array, slacks: Array, costs: Array, curvature: Arrowhead) -> Array:
    """Set to 0 each coefficient whose cost could hold it there, as soft thresholding would."""
    penalised = np.flatnonzero(costs)
    latent[
        penalised[slacks[: len(penalised)] > (curvature.diagonal() * np.abs(latent))[penalised]]
    ] = 0
    return latent
