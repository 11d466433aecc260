"""Samplers that are broken on purpose, to show that the calibration can fail."""

from dataclasses import replace
from unittest import mock

import numpy as np
import numpyro.distributions as dist
from cases import CURVE, Case

from bayesfound.inference.samplers.surrogate import Surrogate
from bayesfound.priors.hyperparameters import Supports

_propose = Surrogate.propose


def _propose_unweighted(*arguments):
    """With equal weights, the approximation is passed off as the posterior."""
    proposed = _propose(*arguments)
    return replace(proposed, log_weights=np.zeros_like(proposed.log_weights))


FAULTS = {
    "no Jacobian for the log scales": (
        Case("collapsed", "gaussian"),
        mock.patch.object(Supports, "log_jacobian", lambda _, free: 0 * free),
    ),
    "proposals are not weighed": (
        Case("whitened", "bernoulli", f"{CURVE} + (1|h)", (60,), {"1|h": dist.HalfNormal(3)}),
        mock.patch.object(Surrogate, "propose", _propose_unweighted),
    ),
}
