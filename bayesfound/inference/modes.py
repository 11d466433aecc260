"""The maxima of the scales' marginal posterior, which may be several."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError
from bayesfound.inference.newton import is_same_maximum, maximise
from bayesfound.inference.target import Local, Target
from bayesfound.numerics.runtime import progress_bar
from bayesfound.priors import Prior

_SCAN_POINTS = 128


def find_modes(target: Target, jacobian: bool, tolerance: float) -> list[Local]:
    """Return the distinct maxima, best first.

    A wiggly truth has one maximum that calls it noise and one that fits it, so the search starts
    from stiff, middling and supple curves. Terms that can stand in for each other have a maximum
    for each choice, so it also starts with each such term held near zero.
    """
    expand = partial(target.local, jacobian=jacobian)
    # The scan needs the sampler's kernel, which map() would have to compile for it alone.
    can_scan = jacobian and len(_information(target)) == 1
    starts: list[tuple[Array, int | None]] = []
    for noise in _noise_guesses(target):
        peaks = _scan(target, noise) if can_scan else ()
        starts += [(peak, None) for peak in peaks] or _spread_starts(target, noise)
    modes: list[Local] = []
    with progress_bar(len(starts), "Finding the mode") as bar:
        for start, silenced in starts:
            if silenced is not None:
                lower, upper = (ends.copy() for ends in target.bounds)
                lower[silenced] = upper[silenced] = start[silenced]
                start = maximise(expand, start, (lower, upper), 0.01).point
            mode = maximise(expand, start, target.bounds, tolerance, modes)
            if np.isfinite(mode.value) and not any(
                is_same_maximum(mode.point, other) and mode.value < other.value + 0.01
                for other in modes
            ):
                modes.append(mode)
            bar.update()
    if not modes:
        raise BayesfoundError(
            "The posterior density cannot be computed anywhere. Check that each scale's prior "
            "allows plausible values; if terms are nearly redundant, raise lam or remove one."
        )
    return sorted(modes, key=lambda mode: -mode.value)


def _information(target: Target) -> dict[int, Array]:
    """Return, for each learned term's axis, the eigenvalues d of its ZᵀZ that are not zero."""
    spectra = {axis: target.spec.information[latent] for axis, latent in target.blocks.items()}
    return {axis: d[d > 1e-24 * d[0]] for axis, d in spectra.items() if d[0] > 0}


def _noise_guesses(target: Target) -> list[float]:
    """A prior that conflicts with the data gives σ a second mode, which absorbs the conflict."""
    spec = target.spec
    priors: list[Prior | None] = [column.prior for column in spec.layout.unpenalised]
    priors += [scale.prior for scale in spec.scales[1:]]
    if target.learns_noise and any(prior and prior.kind in ("given", "fixed") for prior in priors):
        return [spec.scales[0].typical, spec.rough_noise]
    return [spec.scales[0].typical]


def _spread_starts(target: Target, noise: float) -> Sequence[tuple[Array, int | None]]:
    """Put every learned term at a share of its greatest edf, Σ d/(d + σ²/τ²)."""
    spectra = _information(target)
    widest = max(map(len, spectra.values()), default=0)
    shares = [0.5, *([0.1, 0.9] if widest else []), *([3 / widest] if widest > 60 else [])]
    plans: list[tuple[float, int | None]] = [(share, None) for share in shares]
    plans += [(share, axis) for axis in target.overlapping for share in (0.2, 0.9)]
    ratios = np.zeros((len(plans), len(target.learned)))
    for axis, d in spectra.items():
        wanted = [1e-3 if silenced == axis else share for share, silenced in plans]
        grid = _ratio_grid(d, 50)
        reached = (1 - 1 / (1 + np.outer(np.exp(2 * grid), d))).mean(axis=1)
        ratios[:, axis] = np.interp(wanted, reached, grid)
    misfit = np.array(
        [target.conditional(theta).misfit for theta in _at_noise(target, noise, ratios)]
    )
    return list(
        zip(_at_noise(target, noise, ratios, misfit), (axis for _, axis in plans), strict=True)
    )


def _scan(target: Target, noise: float) -> Array:
    """Return the peaks along the whole range of the only learned term's ratio."""
    ((axis, d),) = _information(target).items()
    ratios = np.zeros((_SCAN_POINTS, len(target.learned)))
    ratios[:, axis] = _ratio_grid(d, _SCAN_POINTS)
    thetas = _at_noise(target, noise, ratios, target.evaluate(_at_noise(target, noise, ratios))[1])
    density = np.pad(target.evaluate(thetas)[0], 1, constant_values=-np.inf)
    peaks = np.flatnonzero((density[1:-1] > density[:-2]) & (density[1:-1] >= density[2:]))
    return thetas[peaks[np.argsort(-density[1:-1][peaks])[:4]]]


def _ratio_grid(information: Array, count: int) -> Array:
    """Values of log(τ/σ) from a term that is all but absent to one that is all but free."""
    return np.linspace(-np.log(information[0]) / 2 - 4, 2.5 - np.log(information[-1]) / 2, count)


def _at_noise(target: Target, noise: float, ratios: Array, misfit: Array | None = None) -> Array:
    """Return θ for rows of log(τ/σ): at σ = `noise`, or given the misfit there, at its estimate."""
    lower, upper = target.bounds
    if not target.learns_noise:
        return np.clip(ratios + target.log_scales(ratios)[:, :1], lower, upper)
    log_noise = np.full(len(ratios), np.clip(np.log(noise), lower[0], upper[0]))
    spare = target.spec.count - len(target.mean)
    if misfit is not None and spare > 0:
        # A conflict's share of the misfit does not shrink with σ, so a small σ is hardly raised.
        most = 20 if noise == target.spec.scales[0].typical else 0.5
        log_noise += np.fmin(0.5 * np.log(np.maximum(misfit, 1e-40) / spare), most)
    return np.clip(ratios + np.maximum(log_noise, lower[0])[:, None], lower, upper)
