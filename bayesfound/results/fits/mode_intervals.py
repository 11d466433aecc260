"""What a mode's intervals make of σ's uncertainty, and those of its hyperparameters."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.map import Mode
from bayesfound.model.latent_model import LatentModel

LEAST_FREEDOM = 1e-6  # With less, the fit passes through every row.
_DELTA_STEP = 1e-6  # In sds.


class Noise(NamedTuple):
    """σ's estimate under least squares, and its degrees of freedom."""

    scale: float
    freedom: float


def students_t(model: LatentModel, mode: Mode) -> tuple[float, float]:
    """Return the intervals' degrees of freedom, and their scale over σ's mode.

    Those are n − edf and 1, as in least squares. A term with a given λ costs none: its prior scales
    with σ, and so tells of σ too. Nor does a series, which is part of the noise, as in generalised
    least squares. If σ's own prior makes its density σ⁻ᵃ·exp(−b/σ²) with a larger a,
    they are the exact a − 1 and √(a/(a − 1)).
    """
    prior = model.hyperparameters[0].prior if model.family.is_quadratic else None
    if prior is None or prior.kind == "fixed":
        return np.inf, 1.0
    tied = sum(
        mode.edf[block.latent].sum()
        for block in model.penalised
        if all(model.hyperparameters[i].lam for i in block.hyperparameters)
    )
    serial = sum(mode.edf[each.latent].sum() for each in model.series)
    spare = model.count - mode.edf.sum() + tied + serial
    power = spare + (prior.kind == "jeffreys")
    if prior.kind == "given" and not model.series:
        power = 0.5 / mode.free_sd[0] ** 2
    freedom = float(np.fmax(spare, power - 1))
    return freedom, float(np.sqrt(power / freedom)) if power > freedom > LEAST_FREEDOM else 1.0


def hyperparameter_summary(mode: Mode, values: Array, noise: Noise | None, prob: float) -> Array:
    """Least squares' σ has its chi-squared interval. The rest are normal in their log or atanh."""
    model, tail = mode.model, (1 - prob) / 2
    value, supports = model.jointly_shown(values), model.supports
    free_sd = free_sds(mode, noise)
    ends = supports.unconstrained(value) + np.outer(special.ndtri([tail, 1 - tail]), free_sd)
    ends = np.array(np.where(free_sd == 0, value, supports.constrained(ends)))
    if noise and model.hyperparameters[0].is_learned and not model.series:
        with np.errstate(divide="ignore", invalid="ignore"):
            squares = special.chdtri(noise.freedom, [tail, 1 - tail])
            ends[:, 0] = noise.scale * np.sqrt(noise.freedom / squares)
    sd, shown = free_sd * supports.slopes(value)[0], model.singly_shown(value)
    rise = model.singly_shown(value + _DELTA_STEP * np.nan_to_num(sd)) - shown
    sd = np.where(shown == value, sd, rise / _DELTA_STEP + 0 * sd)
    return np.column_stack([shown, sd, *model.singly_shown(ends)])


def free_sds(mode: Mode, noise: Noise | None) -> Array:
    """Return the sd of each hyperparameter's log or atanh. It is NaN at a bound."""
    hyperparameters = mode.model.hyperparameters
    sd = np.where([x.is_learned or x.kind == "width" for x in hyperparameters], mode.free_sd, 0)
    if noise and hyperparameters[0].is_learned and not mode.model.series:
        sd[0] = np.sqrt(0.5 / noise.freedom)
    return sd
