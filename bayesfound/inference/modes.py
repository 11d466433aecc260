"""The maxima of the hyperparameters' marginal posterior, which may be several."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import progress_bar
from bayesfound.data.table import Table, hashed
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.optimise import Expansion, is_same_maximum, maximise
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.priors.scalar import Prior

Start = tuple[Array, Array | None]
"""A point, and a mask of the axes to hold there until the others have settled."""

_SCAN_POINTS, _MOST_PEAKS = 128, 4
_BARRIERS, _BARRIER_PRECISION = (0.5, 0.1, 0.01, 0.001), 30  # Heights; a height over its tolerance.
_HELD_GAIN, _SAME_HEIGHT = 0.01, 0.01  # In log density.
_SMALL_RISE, _FREE_RISE = 0.5, 20.0  # In log σ, from a guess to a start.
_COPYING_NOISE, _COPYING_EDF = 0.01, 0.97  # Of a typical σ, and of the distinct rows.
_FIRST_ROWS = 1024
# Starts, as shares of a term's greatest edf. A term with many columns also starts at a few edf.
_MIDDLING, _STIFF, _SUPPLE, _RIVAL_SHARES, _SILENCED = 0.5, 0.1, 0.9, (0.2, 0.9), 1e-3
_MANY_COLUMNS, _FEW_EDF = 60, 3
_EDF_POINTS, _EDF_COORDINATES = 50, 500  # For interpolating the ratio that gives an edf.
_ABSENT, _FREE = 4, 2.5  # In log(τ/σ), beyond the ends of a term's spectrum.


def find_modes(marginal: MarginalPosterior, tolerance: float) -> list[Expansion]:
    """Return the distinct maxima, best first.

    A wiggly truth has one maximum that calls it noise and one that fits it, so the search starts
    from stiff, middling and supple curves. Terms that can stand in for each other have a maximum
    for each choice, so it also starts with each such term held near zero.
    """
    # The scan's densities include the Jacobian, which map()'s do not.
    can_scan = marginal.space.sampling and len(marginal.spectra) == 1
    starts: list[Start] = []
    for i, noise in enumerate(_noise_guesses(marginal)):
        # A conflict's share of the misfit does not shrink with σ, so a small σ is hardly raised.
        rise = _SMALL_RISE if i else _FREE_RISE
        peaks = _scan(marginal, noise, rise) if can_scan else ()
        starts += [(peak, None) for peak in peaks] or spread_starts(marginal, noise, rise)
    modes = require_modes(climb_from(starts, marginal.expand, marginal.space, tolerance))
    return [mode for mode in modes if not is_copying(marginal, mode)] or modes


def is_copying(marginal: MarginalPosterior, mode: Expansion) -> bool:
    """Whether σ is near 0 only because the fit passes through every row, and some are repeated.

    A row and its exact copy show no noise, so the density there grows without bound.
    """
    model = marginal.model
    if not marginal.learns_noise or mode.point[0] > np.log(
        _COPYING_NOISE * model.hyperparameters[0].typical
    ):
        return False
    most = model.latent.size + 1

    def keys(part: Table) -> Array:
        return np.unique(hashed(part.columns.values(), len(part)))[:most]

    # The first few rows mostly settle it.
    for rows in (model.rows.take(slice(_FIRST_ROWS)), model.rows):
        distinct = len(rows.fold(keys, lambda *both: np.union1d(*both)[:most]))
        if not distinct < min(model.count, most):
            return False
    return (
        marginal.degrees_of_freedom(marginal.conditional(mode.point)).sum()
        > _COPYING_EDF * distinct - 0.5
    )


def climb_from(
    starts: Sequence[Start],
    expand: Callable[[Array], Expansion],
    space: UnconstrainedSpace,
    tolerance: float,
) -> list[Expansion]:
    """Return the distinct maxima that these starts lead to, best first.

    An sd that reaches 0 too early leaves its correlations stuck wherever they were. So a barrier
    holds correlated effects off the boundary, and is lowered in steps.
    """
    for height in _BARRIERS if space.is_joint.any() and not space.sampling else ():
        barred = partial(_with_barrier, expand, space, height)
        starts = [
            (mode.point, None)
            for mode in _climb(starts, barred, space.bounds, height / _BARRIER_PRECISION)
        ]
    return _climb(starts, expand, space.bounds, tolerance)


def _with_barrier(
    expand: Callable[[Array], Expansion], space: UnconstrainedSpace, height: float, theta: Array
) -> Expansion:
    """Add `height` times the log determinant of each covariance's Cholesky factor."""
    is_sd, is_correlation = space.is_joint & ~space.is_bounded, space.is_joint & space.is_bounded
    expansion, correlations = expand(theta), np.tanh(theta) * is_correlation
    value = theta @ is_sd - np.logaddexp(theta, -theta) @ is_correlation
    return Expansion(
        theta,
        expansion.value + height * value,
        expansion.gradient + height * (is_sd - correlations),
        expansion.hessian - height * np.diag(is_correlation - correlations**2),
    )


def _climb(
    starts: Sequence[Start],
    expand: Callable[[Array], Expansion],
    bounds: tuple[Array, Array],
    tolerance: float,
) -> list[Expansion]:
    modes: list[Expansion] = []
    with progress_bar(len(starts), "Finding the mode") as bar:
        for start, held in starts:
            if held is not None:
                lower, upper = (np.where(held, start, ends) for ends in bounds)
                start = maximise(expand, start, (lower, upper), _HELD_GAIN).point
            mode = maximise(expand, start, bounds, tolerance, modes)
            if np.isfinite(mode.value) and not any(
                is_same_maximum(mode.point, other) and mode.value < other.value + _SAME_HEIGHT
                for other in modes
            ):
                modes.append(mode)
            bar.update()
    return sorted(modes, key=lambda mode: -mode.value)


def require_modes(modes: list[Expansion]) -> list[Expansion]:
    if not modes:
        raise BayesfoundError(
            "The posterior density cannot be computed anywhere. Check that each scale's prior "
            "allows plausible values; if terms are nearly redundant, raise lam or remove one. If "
            "many responses are tied, a model for outliers takes sigma to 0: fix nu in priors, or "
            "use a family of counts."
        )
    return modes


def _noise_guesses(marginal: MarginalPosterior) -> list[float]:
    """A prior that conflicts with the data gives σ a second mode, which absorbs the conflict."""
    model = marginal.model
    if not marginal.learns_noise:
        return [1.0]
    priors: list[Prior | None] = [c.prior for layout in model.layouts for c in layout.unpenalised]
    priors += [hyper.prior for hyper in model.hyperparameters[1:]]
    if any(prior and prior.kind in ("given", "fixed") for prior in priors):
        return [model.hyperparameters[0].typical, model.least_squares.rough_noise]
    return [model.hyperparameters[0].typical]


def spread_starts(marginal: MarginalPosterior, noise: float, rise: float = 0.0) -> Sequence[Start]:
    """Put every learned term at a share of its greatest edf, Σ d/(d + σ²/τ²)."""
    spectra, size = marginal.spectra, len(marginal.space)
    curves = (d for axis, d in spectra.items() if not _is_indexed(marginal, axis))
    widest = max(map(len, curves), default=0)
    shares = [
        _MIDDLING,
        *([_STIFF, _SUPPLE] if spectra else []),
        *([_FEW_EDF / widest] if widest > _MANY_COLUMNS else []),
    ]
    plans: list[tuple[float, int | None]] = [(share, None) for share in shares]
    rivals = [axis for axis in marginal.overlapping if not marginal.space.is_joint[axis]]
    plans += [(share, axis) for axis in rivals for share in _RIVAL_SHARES]
    ratios = np.zeros((len(plans), size))
    for axis, d in spectra.items():
        wanted = [_SILENCED if silenced == axis else share for share, silenced in plans]
        grid, d = _ratio_grid(d, _EDF_POINTS), d[:: 1 + len(d) // _EDF_COORDINATES]
        reached = (1 - 1 / (1 + np.outer(np.exp(2 * grid), d))).mean(axis=1)
        ratios[:, axis] = np.interp(wanted, reached, grid)
    thetas = _at_noise(marginal, np.log(noise), ratios)
    if marginal.learns_noise:
        misfit = np.array([marginal.conditional(theta).misfit for theta in thetas])
        thetas = _at_noise(marginal, _estimated_noise(marginal, thetas, misfit, rise), ratios)
    held = (None if axis is None else np.arange(size) == axis for _, axis in plans)
    return list(zip(thetas, held, strict=True))


def _is_indexed(marginal: MarginalPosterior, axis: int) -> bool:
    return bool(
        marginal.space.members[marginal.space.learned[axis], marginal.model.latent.width :].any()
    )


def _scan(marginal: MarginalPosterior, noise: float, rise: float) -> Array:
    """Return the peaks along the whole range of the only learned term's ratio."""
    ((axis, d),) = marginal.spectra.items()
    ratios = np.zeros((_SCAN_POINTS, len(marginal.space)))
    ratios[:, axis] = _ratio_grid(d, _SCAN_POINTS)
    thetas = _at_noise(marginal, np.log(noise), ratios)
    if marginal.learns_noise:
        misfit = marginal.evaluate(thetas)[1]
        thetas = _at_noise(marginal, _estimated_noise(marginal, thetas, misfit, rise), ratios)
    density = np.pad(marginal.evaluate(thetas)[0], 1, constant_values=-np.inf)
    peaks = np.flatnonzero((density[1:-1] > density[:-2]) & (density[1:-1] >= density[2:]))
    return thetas[peaks[np.argsort(-density[1:-1][peaks])[:_MOST_PEAKS]]]


def _ratio_grid(information: Array, count: int) -> Array:
    """Values of log(τ/σ) from a term that is all but absent to one that is all but free."""
    return np.linspace(
        -np.log(information[0]) / 2 - _ABSENT, _FREE - np.log(information[-1]) / 2, count
    )


def _estimated_noise(
    marginal: MarginalPosterior, thetas: Array, misfit: Array, rise: float
) -> Array:
    """Return the best log σ at each row's ratios, but no more than `rise` above the row's own."""
    spare = marginal.model.count - len(marginal.model.latent.unpenalised)
    if spare <= 0:
        return thetas[:, :1]
    return thetas[:, :1] + np.fmin(0.5 * np.log(np.maximum(misfit, 1e-40) / spare), rise)[:, None]


def _at_noise(marginal: MarginalPosterior, log_noise: Array | float, ratios: Array) -> Array:
    """Return θ for rows of log(τ/σ), with σ as given if it is learned."""
    space, is_ratio = marginal.space, np.isin(np.arange(ratios.shape[1]), list(marginal.spectra))
    if marginal.learns_noise:
        is_ratio[0], log_noise = True, np.clip(log_noise, space.bounds[0][0], space.bounds[1][0])
    else:
        log_noise = marginal.point(space.typical)[0]
    return np.clip(np.where(is_ratio, ratios + log_noise, space.typical), *space.bounds)
