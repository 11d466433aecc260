"""Bayesian regression and smoothing: the exact posterior in about the time of a point estimate."""

import gc

# The imports make many lasting objects. Searching them for cycles would add a third to the time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from bayesfound.agreement import map_vs_mcmc
    from bayesfound.custom.program import Program
    from bayesfound.custom.smooth import Smooth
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
    from bayesfound.storage.netcdf import load
    from bayesfound.version import __version__
finally:
    if not gc.get_freeze_count():  # This pair marks them as old, with no search.
        gc.freeze()
        gc.unfreeze()
    if _was_collecting:
        gc.enable()

__all__ = [
    "BayesfoundError",
    "BayesfoundWarning",
    "File",
    "MapFit",
    "Model",
    "Posterior",
    "Program",
    "Quantile",
    "Smooth",
    "__version__",
    "average",
    "bias_variance",
    "compare",
    "knn",
    "load",
    "local",
    "map_vs_mcmc",
    "risk",
]
