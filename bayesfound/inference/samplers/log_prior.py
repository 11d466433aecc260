"""The log density of the priors that a user chooses, which power-scaling varies."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.prior_density import PriorDensity
from bayesfound.inference.samplers.draws import Draws
from bayesfound.model.latent_model import Spec


def log_prior(spec: Spec, draws: Draws) -> Array:
    """Return it for each (chain, draw), up to a constant.

    It covers the scales and the unpenalised coefficients. The distribution of a smooth or of
    group effects, given their scale, is part of the model (Kallioinen et al. 2024).
    """
    latent, scales = (np.concatenate(each) for each in (draws.latent, draws.scales))
    learned = {i: s.prior for i, s in enumerate(spec.scales) if s.prior and s.is_learned}
    given = {j: spec.unpenalised[j].prior for j in spec.coordinates("given")}
    density = PriorDensity([*learned.values(), *given.values()])
    total = density(np.hstack([scales[:, list(learned)], latent[:, list(given)]]))[0].sum(axis=1)
    total -= np.square(latent[:, : spec.width]) @ spec.default_sd[: spec.width] ** -2 / 2
    return total.reshape(draws.scales.shape[:2])
