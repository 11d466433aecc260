"""A posterior's effective degrees of freedom: those given θ, averaged over draws."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.gaussian import gaussian_marginal
from bayesfound.inference.normal_approximation import approximate, other_priors
from bayesfound.inference.rows.passes import RowPass
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.surrogate import noise_direction
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import anchored, held, restated

_DRAWS, _CHEAP_VALUES = 250, 300**2  # A larger factorisation gets a tenth of the draws.
_NONLINEAR_DRAWS = 12  # Each needs a linear model of its own.
_TOLERANCE = 1e-3


def mean_edf(model: LatentModel, draws: Draws) -> Array:
    """Return each latent coordinate's. Working weights are those at the posterior mean."""
    if model.nonlinear:
        return _nonlinear_edf(model, draws)
    space = UnconstrainedSpace(model, sampling=True)
    hyperparameters, local = np.concatenate(draws.hyperparameters), np.concatenate(draws.local)
    thetas = space.theta(hyperparameters)
    if model.family.is_quadratic:
        marginal = gaussian_marginal(space)
        marginal = (
            approximate(marginal, _TOLERANCE)[0].marginal if other_priors(model) else marginal
        )
    else:
        passes, centre = RowPass(model, model.family), np.median(thetas, axis=0)
        latent = draws.latent.mean(axis=(0, 1))
        marginal = passes.working_marginal(space, latent, centre)
        marginal = marginal.with_noise(noise_direction(space, passes, latent, centre), centre)

    # Evenly through the draws in order of suppleness, which removes most of the noise.
    points = marginal.point(thetas)
    order = np.argsort((points[:, 1:] - points[:, :1]) @ space.members.any(axis=1))
    picks = order[((np.arange(_DRAWS) + 0.5) * len(order) / _DRAWS).astype(int)]
    is_cheap = model.latent.size * model.latent.dense_size < _CHEAP_VALUES and (
        model.penalised or model.indexed
    )

    def at(i: int) -> Array:
        remaining, factors = local[i], np.ones(model.latent.size)
        for block in model.sparse:
            first, remaining = np.split(remaining, [block.weights.shape[1]])
            factors[block.latent] = (
                hyperparameters[i, block.hyperparameters[0]] / block.sd(hyperparameters[i], first)
            ) ** 2
        own = marginal.reweighted(factors) if model.sparse else marginal
        return own.degrees_of_freedom(own.conditional(thetas[i]))

    picks = picks if is_cheap else picks[5::10]
    return np.nanmean([at(i) for i in (picks if len(order) > 1 else [0])], axis=0)


def _nonlinear_edf(model: LatentModel, draws: Draws) -> Array:
    """Average the edf of the linear models that a few draws give, evenly through the widths."""
    arrays = [np.concatenate(each) for each in (draws.latent, draws.hyperparameters, draws.local)]
    order, results = np.argsort(arrays[1][:, model.width_places].sum(axis=1), kind="stable"), []
    for i in order[
        ((np.arange(_NONLINEAR_DRAWS) + 0.5) * len(order) / _NONLINEAR_DRAWS).astype(int)
    ]:
        latent, hyperparameters, local = (each[i] for each in arrays)
        linear = held(anchored(model, latent), hyperparameters[model.width_places])
        latent = restated(latent, model, linear)
        one = Draws(
            draws.engine, latent[None, None], hyperparameters[None, None], local[None, None], {}
        )
        results.append(mean_edf(linear, one))
    return np.mean(results, axis=0)
