"""A first fit for a model with a formula for σ, which does not let σ collapse.

The joint mode ignores what the mean's own flexibility takes out of the residuals. Where the mean
can pass through some rows, σ runs to 0 there. Adding the slope of −½ log|information| for the
mean, as REML does, stops that (Smyth 2002).
"""

from dataclasses import dataclass

import numpy as np

from bayesfound.arrays import Array
from bayesfound.inference.axes import Axes
from bayesfound.inference.likelihood import Likelihood
from bayesfound.inference.modes import spread_starts
from bayesfound.inference.newton import maximise
from bayesfound.inference.target import Target
from bayesfound.numerics.marginal import Quadratic

_ITERATIONS = 40


@dataclass(frozen=True, eq=False)
class Balanced:
    theta: Array
    latent: Array
    weights: Array  # Each row's working weight for the mean.


def balance(axes: Axes, likelihood: Likelihood, latent: Array) -> Balanced:
    """Alternate damped scoring steps with steps on θ, from supple curves."""
    theta, tilt, columns = axes.typical, np.zeros_like(latent), likelihood.columns
    rows = likelihood.expand(latent, axes.parameters(theta))
    for iteration in range(_ITERATIONS):
        slope = likelihood.transposed_times(rows.score) + tilt
        target = Target(axes, Quadratic.at(latent, likelihood.gram(rows.working), slope))
        if iteration == 0:
            theta = max((start for start, _ in spread_starts(target, 1.0)), key=np.sum)
        elif iteration > 3:
            reach = np.where(axes.is_family, 0, 0.7)
            box = (
                np.maximum(axes.bounds[0], theta - reach),
                np.minimum(axes.bounds[1], theta + reach),
            )
            theta = maximise(target.local, theta, box, 0.1).point
        fit = target.conditional(theta)
        step = target.to_latent(fit.mean) - latent
        change = np.abs(columns.times(step)[1:]).max()
        moved = latent + step / max(1.0, change)
        trial = likelihood.expand(moved, rows.parameters)
        if not np.isfinite(trial.value):
            break
        covariances = columns.covariances(fit.loadings)
        covariances[1:], covariances[:, 1:] = 0, 0
        tilt = likelihood.skew(rows, covariances)[0]
        latent, rows = moved, trial
        if change < 0.03 and iteration > 5:
            break
    return Balanced(theta, latent, rows.working[0, 0])
