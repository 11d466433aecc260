"""Bayesian regression and smoothing: the exact posterior in about the time of a point estimate."""

from bayesfound.data.files import File
from bayesfound.errors import BayesfoundError, BayesfoundWarning
from bayesfound.families.quantile import Quantile
from bayesfound.fits.map_fit import MapFit
from bayesfound.fits.posterior import Posterior
from bayesfound.model import Model

__version__ = "0.2.0"
__all__ = [
    "BayesfoundError",
    "BayesfoundWarning",
    "File",
    "MapFit",
    "Model",
    "Posterior",
    "Quantile",
]
