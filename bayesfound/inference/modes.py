"""The maxima of the scales' marginal posterior, which may be several."""

from functools import partial
from itertools import combinations

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError
from bayesfound.inference.newton import is_same_maximum, maximise
from bayesfound.inference.target import Local, Target
from bayesfound.numerics.runtime import progress_bar

_OVERLAP = 0.3


def find_modes(target: Target, jacobian: bool, tolerance: float) -> list[Local]:
    """Return the distinct maxima, best first.

    A wiggly truth has one maximum that calls it noise and one that fits it, so the search starts
    from stiff, middling and supple curves. Terms that can stand in for each other have a maximum
    for each choice, so it also starts with each such term held near zero.
    """
    expand = partial(target.local, jacobian=jacobian)
    rivals = overlapping(target)
    starts: list[tuple[float, int | None]] = [(0.5, None)]
    if len(target.learned) > target.learns_noise:
        widest = max(
            block.latent.stop - block.latent.start for block in target.spec.layout.penalised
        )
        shares = [0.1, 0.9, *([3 / widest] if widest > 60 else [])]
        starts += [(share, None) for share in shares] + [(0.5, axis) for axis in rivals]
    modes: list[Local] = []
    with progress_bar(len(starts), "Finding the mode") as bar:
        for share, silenced in starts:
            start = _start(target, share, silenced)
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
            "The model cannot be solved in float64: its terms are too nearly redundant for the "
            "penalty. Raise lam, remove a term, or give the scales proper priors."
        )
    return sorted(modes, key=lambda mode: -mode.value)


def overlapping(target: Target) -> list[int]:
    """Return the axes of θ whose terms can explain much the same variation as another's."""
    columns = target.spec.reduced[0]
    blocks = {
        axis: columns[:, target.spec.layout.penalised[i - 1].latent][:, :8]
        for axis, i in enumerate(target.learned)
        if i > 0
    }
    own = {axis: np.linalg.norm(block.T @ block) for axis, block in blocks.items()}
    pairs = (
        (a, b)
        for a, b in combinations(blocks, 2)
        if np.square(blocks[a].T @ blocks[b]).sum() > _OVERLAP * own[a] * own[b]
    )
    return sorted({axis for pair in pairs for axis in pair})


def _start(target: Target, share: float, silenced: int | None) -> Array:
    """Put each learned term at a share of its greatest edf, and σ at its estimate there."""
    spec = target.spec
    ratios = np.zeros(len(target.learned))
    for axis, i in enumerate(target.learned):
        if i > 0:
            information = spec.information[spec.layout.penalised[i - 1].latent]
            ratios[axis] = _log_ratio(information, 1e-3 if axis == silenced else share)
    if not target.learns_noise:
        return np.clip(ratios + target.log_scales(ratios)[0], *target.bounds)
    noise = np.log(spec.scales[0].typical)
    misfit = target.conditional(ratios + noise).misfit
    spare = spec.count - len(target.mean)
    if spare > 0 and np.isfinite(misfit):
        noise += 0.5 * np.log(max(float(misfit), 1e-40) / spare)
    return np.clip(ratios + max(noise, target.bounds[0][0]), *target.bounds)


def _log_ratio(information: Array, share: float) -> float:
    """Solve Σ d/(d + σ²/τ²) = share × rank for log(τ/σ)."""
    information = information[information > 1e-24 * information.max()]
    if not len(information):
        return 0.0
    grid = np.linspace(-np.log(information.max()) - 8, 5 - np.log(information.min()), 50)
    shares = (1 - 1 / (1 + np.outer(np.exp(grid), information))).mean(axis=1)
    return 0.5 * float(np.interp(share, shares, grid))
