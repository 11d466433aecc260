"""``horseshoe(a, b, ...)``: the regularised horseshoe (Piironen and Vehtari 2017).

βⱼ has precision 1/(τλⱼ)² + 1/c², with half-Cauchy local scales λⱼ and a slab of width c.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpyro.distributions as dist
from numpyro.distributions import transforms

from bayesfound.base.arrays import AnyArray
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.formula.expressions import Call
from bayesfound.priors.scalar import Prior, default_prior
from bayesfound.terms.base import Training, options
from bayesfound.terms.shrunken import Shrunken, learn_shrunken

_SLAB_WIDTH = 2.0  # In the predictor's units.
_ONE_MATTERS_IN = 5  # Of the coefficients, unless `expected` says otherwise.


@record("prior/slab")
def slab_prior(validate_args: bool) -> dist.Distribution:
    """c² is inverse-gamma(2, 2), so the largest coefficients are Student-t with 4 degrees."""
    precision = dist.Gamma(2.0, 2.0, validate_args=validate_args)
    root = transforms.PowerTransform(-0.5)
    return dist.TransformedDistribution(precision, root, validate_args=validate_args)


@record("sparsity/horseshoe", "expected")
@dataclass(frozen=True)
class Horseshoe:
    expected: float | None
    slope = None
    is_heavy_tailed = True

    def unit(self, count: int) -> float:
        return math.sqrt(count)

    def defaults(self, spread: float, count: int, observations: float) -> Mapping[str, Prior]:
        expected = self.expected or min(count, observations) / _ONE_MATTERS_IN
        size, slab = (
            expected / (count - expected) * spread / observations**0.5,
            _SLAB_WIDTH * spread,
        )
        return {
            "tau": default_prior(dist.HalfCauchy, 1.0, unit=size, text=f"HalfCauchy({size:.4g})"),
            "slab": default_prior(slab_prior, unit=slab, text=f"{slab:.4g}·√InverseGamma(2, 2)"),
        }

    def local_prior(self) -> dist.Distribution:
        return dist.HalfCauchy(1.0, validate_args=False)

    def sd(self, local: AnyArray, scales: Sequence[AnyArray]) -> AnyArray:
        tau, slab = scales
        return tau * local * (1 + (tau * local / slab) ** 2) ** -0.5


def learn_horseshoe(call: Call, training: Training) -> Shrunken:
    given = options(call, {"expected": None, "standardize": True})
    expected = given["expected"]
    term = learn_shrunken(call, training, given, Horseshoe(expected))
    if expected is not None and not (
        isinstance(expected, int | float) and 0 < expected < term.width
    ):
        raise BayesfoundError(
            f"In {call.text}, expected is a guess at how many coefficients matter, and must lie "
            f"between 0 and the {term.width} columns."
        )
    return term
