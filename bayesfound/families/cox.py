"""Proportional hazards: h₀(t)·exp η, where log h₀ is a penalised linear spline in log t.

Its knots are at u = 0, 1, ..., where u = (log t − origin)/unit. Before the first it is a Weibull's,
and at each its slope changes by a bend, which has a normal prior. After the last it is constant.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import special

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Means, Parameter, Values
from bayesfound.families.tails import MINIMUM
from bayesfound.families.transformed import TIMES, Transformed, expm1_ratio, log1p_ratio
from bayesfound.priors.scalar import bounded_normal, default_prior

_SEGMENTS = 6
_FIRST_KNOT = 0.05  # A quantile of the events' times. The last knot is at the latest time.
_LEAST_UNIT = 1e-3
_BEND = bounded_normal(0.5, 4.0)
_BENDS = tuple(f"bend[{k + 1}]" for k in range(_SEGMENTS))
_BEFORE = np.triu(np.ones((_SEGMENTS, _SEGMENTS + 1)), 1)  # Sums the segments before each knot.
_TO_SLOPES = np.triu(np.ones((_SEGMENTS + 1, _SEGMENTS)), -1)
_TO_HEIGHTS = _TO_SLOPES @ (_BEFORE - _BEFORE[:, [_SEGMENTS // 2]])
_EARLY_NODES, _SEGMENT_NODES = 8, 4  # Of Gauss–Legendre's rule, for the mean.


class _Spline(NamedTuple):
    """g = log dH₀/du, which is 0 at the middle knot. Arrays end in an axis of knots."""

    early: AnyArray  # Its slope before the first knot.
    slopes: AnyArray  # After each knot but the last.
    heights: AnyArray
    totals: AnyArray  # H₀.

    @classmethod
    def of(cls, values: Values) -> _Spline:
        xp = namespace(*values.values())
        own = xp.stack([values[name] for name in ("slope", *_BENDS)], axis=-1)
        slopes, heights = own @ _TO_SLOPES, own @ _TO_HEIGHTS
        parts = xp.exp(heights[..., :-1]) * expm1_ratio(slopes)
        totals = (xp.exp(heights[..., 0]) / own[..., 0])[..., None] + parts @ _BEFORE
        return cls(own[..., 0], slopes, heights, totals)

    def segment(self, knot: AnyArray, unit: AnyArray) -> list[AnyArray]:
        """Return the slope, height and total at these knots."""
        xp = namespace(knot, self.early)
        chosen = xp.stack([1.0 * (knot == k) for k in range(_SEGMENTS + 1)], axis=-1)
        slope, height, total = (
            xp.einsum("...k,...k->...", chosen[..., : x.shape[-1]], x) for x in self[1:]
        )
        return [xp.where(knot < _SEGMENTS, slope, unit), height, total]

    def at(self, u: AnyArray, unit: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return log H₀ and g."""
        xp = namespace(u, self.early)
        slope, height, total = self.segment(knot := xp.clip(xp.floor(u), 0, _SEGMENTS), unit)
        before, after = self.early * xp.minimum(u, 0), xp.maximum(u - knot, 0)
        total = total + xp.exp(height) * after * expm1_ratio(slope * after)
        return xp.log(total) + before, height + slope * after + before

    def inverse(self, log_total: AnyArray, unit: AnyArray) -> AnyArray:
        xp = namespace(log_total, self.early)
        wanted = xp.exp(log_total)
        knot = sum(1.0 * (wanted > self.totals[..., k]) for k in range(1, _SEGMENTS + 1))
        slope, height, total = self.segment(knot, unit)
        rest = xp.maximum(wanted - total, 0) / xp.exp(height)
        before = xp.minimum(log_total - xp.log(self.totals[..., 0]), 0) / self.early
        return knot + rest * log1p_ratio(slope * rest) + before


@record("family/cox", FAMILY_FIELDS)
@dataclass(frozen=True)
class Cox(Transformed):
    name = "cox"
    links = ("log",)
    ends = 0, np.inf
    standard = MINIMUM
    parameters = (
        Parameter("slope", default_prior(dist.LogNormal, -0.3, 1.0), 0.75, is_penalised=True),
        *(Parameter(name, _BEND, 0.0, link="identity", is_penalised=True) for name in _BENDS),
    )
    inputs = "origin", "unit"
    support = TIMES
    has_baseline = True
    has_scale = is_proportional = False

    def constants(self, observed: Array, is_exact: Array) -> dict[str, float]:
        origin = float(
            np.quantile(np.log(observed[is_exact] if is_exact.any() else observed), _FIRST_KNOT)
        )
        return {
            "origin": origin,
            "unit": max((np.log(observed.max()) - origin) / _SEGMENTS, _LEAST_UNIT),
        }

    def centres(self, means: Means) -> list[float]:
        return [-math.log(_SEGMENTS) - means.log_exposure]

    def standardised(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        xp, unit = namespace(y, eta), values["unit"]
        log_total, log_rate = _Spline.of(values).at((xp.log(y) - values["origin"]) / unit, unit)
        return log_total + eta, log_rate - log_total - xp.log(unit * y)

    def restored(self, z: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return self.inverse_link(
            values["origin"] + values["unit"] * _Spline.of(values).inverse(z - eta, values["unit"])
        )

    def mean_and_variance(
        self, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """Integrate the survival curve, whose last part is an exponential's."""
        xp, spline, risk = namespace(eta), _Spline.of(values), self.inverse_link(eta)
        origin, unit = values["origin"], values["unit"]
        early, inner = (special.roots_sh_legendre(n) for n in (_EARLY_NODES, _SEGMENT_NODES))
        # Each node's u, and its weight over its time. The early ones are even in √t.
        nodes = [(2 * math.log(x) / unit, 2 * w / x) for x, w in zip(*early, strict=True)]
        nodes += [(k + x, w * unit) for k in range(_SEGMENTS) for x, w in zip(*inner, strict=True)]
        end = xp.exp(origin + unit * _SEGMENTS)
        wait = end * unit / (risk * xp.exp(spline.heights[..., -1]))
        first = xp.exp(-risk * spline.totals[..., -1]) * wait
        second = 2 * first * (end + wait)
        for u, weight in nodes:
            time = xp.exp(origin + unit * u)
            part = weight * time * xp.exp(-risk * xp.exp(spline.at(u + 0 * unit, unit)[0]))
            first, second = first + part, second + 2 * time * part
        return first, second - first**2

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return 1 + 0 * eta

    def linked(self, observed: Array, precision: Array) -> Array:
        return -np.log(observed)
