"""A posterior's effective degrees of freedom: those given the scales, averaged over draws."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.gaussian import gaussian_target
from bayesfound.inference.normal_approximation import approximate, other_priors
from bayesfound.inference.rows.passes import Passes
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.surrogate import noise_direction
from bayesfound.inference.unconstrained import Axes
from bayesfound.model.latent_model import Spec
from bayesfound.model.linearisation import anchored, held, restated

_DRAWS = 250
_FLEXIBLE_DRAWS = 12


def mean_edf(spec: Spec, draws: Draws) -> Array:
    """Return each latent coordinate's. Working weights are those at the posterior mean."""
    if spec.flexible:
        return _flexible_edf(spec, draws)
    axes = Axes(spec, sampling=True)
    scales, local = np.concatenate(draws.scales), np.concatenate(draws.local)
    thetas = axes.theta(scales)
    if spec.family.is_quadratic:
        target = gaussian_target(axes)
        target = approximate(target, 1e-3)[0].target if other_priors(spec) else target
    else:
        passes, centre = Passes(spec, spec.family), np.median(thetas, axis=0)
        latent = draws.latent.mean(axis=(0, 1))
        target = passes.working_target(axes, latent, centre)
        target = target.with_noise(noise_direction(axes, passes, latent, centre), centre)

    # Evenly through the draws in order of suppleness, which removes most of the noise.
    points = target.point(thetas)
    order = np.argsort((points[:, 1:] - points[:, :1]) @ axes.members.any(axis=1))
    picks = order[((np.arange(_DRAWS) + 0.5) * len(order) / _DRAWS).astype(int)]
    is_cheap = spec.size * spec.dense_size < 300**2 and (spec.shrunk or spec.pooled)

    def at(i: int) -> Array:
        remaining, factors = local[i], np.ones(spec.size)
        for block in spec.sparse:
            first, remaining = np.split(remaining, [block.weights.shape[1]])
            factors[block.latent] = (scales[i, block.scales[0]] / block.sd(scales[i], first)) ** 2
        own = target.reweighted(factors) if spec.sparse else target
        return own.degrees_of_freedom(own.conditional(thetas[i]))

    picks = picks if is_cheap else picks[5::10]
    return np.nanmean([at(i) for i in (picks if len(order) > 1 else [0])], axis=0)


def _flexible_edf(spec: Spec, draws: Draws) -> Array:
    """Average the edf of the linear models that a few draws give, evenly through the widths."""
    arrays = [np.concatenate(each) for each in (draws.latent, draws.scales, draws.local)]
    order, results = np.argsort(arrays[1][:, spec.width_scales].sum(axis=1), kind="stable"), []
    for i in order[((np.arange(_FLEXIBLE_DRAWS) + 0.5) * len(order) / _FLEXIBLE_DRAWS).astype(int)]:
        latent, scales, local = (each[i] for each in arrays)
        linear = held(anchored(spec, latent), scales[spec.width_scales])
        latent = restated(latent, spec, linear)
        one = Draws(draws.engine, latent[None, None], scales[None, None], local[None, None], {})
        results.append(mean_edf(linear, one))
    return np.mean(results, axis=0)
