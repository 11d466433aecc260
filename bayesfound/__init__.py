"""Bayesian regression and smoothing: the exact posterior in about the time of a point estimate."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

# The imports make many lasting objects. Searching them for cycles would add a third to the time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from bayesfound.api import plots as _plots  # noqa: F401
    from bayesfound.api.model import Model
    from bayesfound.base.errors import BayesfoundError, BayesfoundWarning
    from bayesfound.data.files import File
    from bayesfound.families.custom import custom_family as Family
    from bayesfound.families.ordinal import Ordinal
    from bayesfound.families.quantile import Quantile
    from bayesfound.results.fits.map_fit import MapFit
    from bayesfound.results.fits.posterior import Posterior
    from bayesfound.version import __version__
finally:
    if not gc.get_freeze_count():  # This pair marks them as old, with no search.
        gc.freeze()
        gc.unfreeze()
    if _was_collecting:
        gc.enable()

if TYPE_CHECKING:
    from bayesfound.api.deferred import (
        Program,
        Smooth,
        average,
        bias_variance,
        compare,
        knn,
        load,
        local,
        map_vs_mcmc,
        risk,
    )


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("bayesfound.api.deferred"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "BayesfoundError",
    "BayesfoundWarning",
    "Family",
    "File",
    "MapFit",
    "Model",
    "Ordinal",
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
