"""A first fit for a model with a formula for σ, which does not let σ collapse.

The joint mode ignores what the mean's own flexibility takes out of the residuals. Where the mean
can pass through some rows, σ runs to 0 there. Adding the slope of −½ log|information| for the
mean, as REML does, stops that (Smyth 2002).
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.conditional import Quadratic
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.modes import spread_starts
from bayesfound.inference.optimise import maximise
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import RowPass, working_weights
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Covariance

_ITERATIONS = 40
_HELD_ITERATIONS, _EARLY_ITERATIONS = 3, 5  # θ moves after the first, and may stop after the other.
_THETA_REACH, _THETA_GAIN = 0.7, 0.1  # Of each step on θ.
_TOLERANCE = 0.03  # In the predictors of the family's parameters.


@dataclass(frozen=True, eq=False)
class AdjustedMode:
    theta: Array
    latent: Array


def adjusted_mode(space: UnconstrainedSpace, passes: RowPass, latent: Array) -> AdjustedMode:
    """Alternate damped scoring steps with steps on θ, from supple curves."""
    theta, tilt = space.typical, np.zeros_like(latent)
    parameters = space.parameters(theta)
    totals = passes.expand(latent, parameters, working_weights)
    for iteration in range(_ITERATIONS):
        marginal = MarginalPosterior(
            space, Quadratic.at(latent, totals.gram, totals.gradient + tilt)
        )
        if iteration == 0:
            theta = max((start for start, _ in spread_starts(marginal, 1.0)), key=np.sum)
        elif iteration > _HELD_ITERATIONS:
            reach = np.where(space.is_family, 0, _THETA_REACH)
            box = (
                np.maximum(space.bounds[0], theta - reach),
                np.minimum(space.bounds[1], theta + reach),
            )
            theta = maximise(marginal.expand, theta, box, _THETA_GAIN).point
        fit = marginal.conditional(theta)
        step = marginal.to_latent(fit.mean) - latent
        change = passes.reach(step)[1:].max()
        moved = latent + step / max(1.0, change)
        totals = passes.expand(moved, parameters, working_weights)
        if not np.isfinite(totals.value):
            break
        tilt, latent = passes.fold(partial(_tilt, latent, parameters, fit.covariance)), moved
        if change < _TOLERANCE and iteration > _EARLY_ITERATIONS:
            break
    return AdjustedMode(theta, latent)


def _tilt(latent: Array, parameters: Array, covariance: Covariance, block: Likelihood) -> Array:
    covariances = block.columns.covariances(covariance)
    covariances[1:], covariances[:, 1:] = 0, 0
    return block.skew(block.columns.predictors(latent), parameters, covariances)[0]
