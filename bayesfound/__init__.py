"""Bayesian regression and smoothing: the exact posterior in about the time of a point estimate."""

from bayesfound.data.files import File
from bayesfound.errors import BayesfoundError, BayesfoundWarning
from bayesfound.families.quantile import Quantile
from bayesfound.fits.map_fit import MapFit
from bayesfound.fits.posterior import Posterior
from bayesfound.learning.averaging import average
from bayesfound.learning.comparison import compare
from bayesfound.learning.decomposition import bias_variance
from bayesfound.learning.local import local
from bayesfound.learning.neighbours import knn
from bayesfound.learning.risk import risk
from bayesfound.model import Model

__version__ = "0.3.0"
__all__ = [
    "BayesfoundError",
    "BayesfoundWarning",
    "File",
    "MapFit",
    "Model",
    "Posterior",
    "Quantile",
    "average",
    "bias_variance",
    "compare",
    "knn",
    "local",
    "risk",
]
