"""Samplers that are broken on purpose, to show that the calibration can fail."""

from unittest import mock

import numpy as np
from cases import CURVE, Case

FAULTS = {
    "no Jacobian for the log scales": (
        Case("collapsed", "gaussian"),
        mock.patch("bayesfound.inference.axes.log_jacobian", lambda free, _: 0 * free),
    ),
    "proposals are kept without being weighed": (
        Case("whitened", "negative_binomial", CURVE, (400,)),
        mock.patch(
            "bayesfound.inference.surrogate.go_round", lambda _, steps, rng: 1 + np.arange(steps)
        ),
    ),
}
