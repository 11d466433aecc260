"""The log density of the priors that a user chooses, which power-scaling varies."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.prior_density import PriorDensity
from bayesfound.inference.samplers.draws import Draws
from bayesfound.model.latent_model import LatentModel


def log_prior(model: LatentModel, draws: Draws) -> Array:
    """Return it for each (chain, draw), up to a constant.

    It covers the hyperparameters and the unpenalised coefficients. The distribution of a smooth or
    of group effects, given their scale, is part of the model (Kallioinen et al. 2024).
    """
    latent, hyperparameters = (
        np.concatenate(each) for each in (draws.latent, draws.hyperparameters)
    )
    learned = {i: h.prior for i, h in enumerate(model.hyperparameters) if h.prior and h.is_learned}
    given = {j: model.latent.unpenalised[j].prior for j in model.latent.with_prior("given")}
    density = PriorDensity([*learned.values(), *given.values()])
    total = density(np.hstack([hyperparameters[:, list(learned)], latent[:, list(given)]]))[0].sum(
        axis=1
    )
    total -= (
        np.square(latent[:, : model.latent.width])
        @ model.latent.default_sd[: model.latent.width] ** -2
        / 2
    )
    return total.reshape(draws.hyperparameters.shape[:2])
