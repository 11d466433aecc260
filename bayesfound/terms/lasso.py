"""``lasso(a, b, ...)``: J = ‖β‖₁, which is a Laplace prior with standard deviation τ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray
from bayesfound.base.records import record
from bayesfound.formula.expressions import Call
from bayesfound.priors.scalar import Prior, half_t
from bayesfound.terms.base import Training, options
from bayesfound.terms.shrunken import Shrunken, learn_shrunken


@record("sparsity/lasso")
@dataclass(frozen=True)
class Lasso:
    """A normal with an exponential variance is a Laplace (Park and Casella 2008)."""

    slope = math.sqrt(2)
    is_heavy_tailed = False

    def unit(self, count: int) -> float:
        return 1.0

    def defaults(self, spread: float, count: int, observations: float) -> Mapping[str, Prior]:
        return {"tau": half_t(spread)}

    def local_prior(self) -> dist.Distribution:
        return dist.Weibull(1.0, 2.0, validate_args=False)

    def sd(self, local: AnyArray, scales: Sequence[AnyArray]) -> AnyArray:
        return scales[0] * local


def learn_lasso(call: Call, training: Training) -> Shrunken:
    given = options(call, {"lam": None, "standardize": True})
    return learn_shrunken(call, training, given, Lasso())
