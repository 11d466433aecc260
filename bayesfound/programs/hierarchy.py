"""Which sites of a user's program a mode must integrate out, found by probing its density.

The joint mode of effects and their scale puts a centred scale at 0, and a non-centred one far too
high. The mode of the scale's marginal density is the same however the hierarchy is written.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.programs.bound import Bound, Samples
from bayesfound.programs.described import layers, log_density

Probe = Callable[[Samples], tuple[Samples, Samples]]
"""From the latent sites' values to each site's log density, and its distribution's location."""

# Ways to raise a scale, each with the factor by which an effect makes up for it: the site is an
# sd, a variance or a precision, or the logarithm of an sd or a variance.
_TRADES = [(2, 0, 0.5), (4, 0, 0.5), (0.25, 0, 0.5), (1, math.log(2), 0.5), (1, math.log(4), 0.5)]
_STEP = 0.1
_UNCHANGED = 1e-8  # Of the change that the effect makes alone.
_STRAIGHT = 1e-6  # A second difference, as a share of the first.


@dataclass(frozen=True)
class Hierarchy:
    """`multipliers` maps each scale that multiplies standardised effects to those effects."""

    integrated: list[str]
    multipliers: dict[str, list[str]]
    has_scales: bool


def find_hierarchy(bound: Bound, values: Samples) -> Hierarchy:
    """`values` must be in general position: a coefficient at 0 would hide what multiplies it."""
    sites, probe = {name: bound.sites[name] for name in values}, _probe(bound)
    # Laplace's method needs a density with no corner.
    real = [name for name, s in sites.items() if s.is_real and "Laplace" not in s.distribution]
    curves = [name for name in real if sites[name].curve]
    centred = [name for name in real if bound.parents[name]]
    if sum(sites[name].size for name in centred) < 2:
        centred = []
    multipliers = {}
    for scale, site in sites.items():
        vectors = (n for n in real if n != scale and sites[n].size > site.size)
        if site.note == "held":
            multipliers[scale] = curves
        elif own := [name for name in vectors if _multiplies(probe, values, scale, name)]:
            multipliers[scale] = own
    standardised = [name for own in multipliers.values() for name in own]
    gaps = [name for name in real if sites[name].note == "idle"]
    effects = [n for n in {*curves, *centred, *standardised, *gaps} if n not in multipliers]
    # As in REML, the plain coefficients go too, so that the scales allow for their being fitted.
    integrated = [
        name
        for name in real
        if name in effects or (effects and _is_coefficient(probe, values, name, effects))
    ]
    return Hierarchy(integrated, multipliers, bool(multipliers or set(centred) - set(gaps)))


def _probe(bound: Bound) -> Probe:
    @jax.jit
    def run(values: Samples) -> tuple[dict[str, AnyArray], dict[str, AnyArray]]:
        trace = bound.trace(values, jax.random.key(0))
        names = [*bound.named("latent"), *bound.named("observed"), *bound.named("factor")]
        return (
            {name: log_density(trace[name]).sum() for name in names},
            {name: _location(layers(trace[name]["fn"])[-1]) for name in names},
        )

    return lambda values: jax.device_get(run(values))


def _location(distribution: Any) -> AnyArray:
    for name in ("loc", "logits", "mean"):
        try:
            return jnp.asarray(getattr(distribution, name), float)
        except AttributeError, NotImplementedError:
            continue
    return jnp.zeros(())


def _multiplies(probe: Probe, values: Samples, scale: str, effect: str) -> bool:
    """Whether the other sites see these two only through their product."""

    def rest(**changes: Array) -> float:
        densities = probe({**values, **changes})[0]
        return sum(float(own) for name, own in densities.items() if name not in (scale, effect))

    before = rest()
    alone = abs(rest(**{effect: values[effect] / 2}) - before)
    trades = ({scale: a * values[scale] + b, effect: c * values[effect]} for a, b, c in _TRADES)
    changes = (abs(rest(**trade) - before) for trade in trades)
    return math.isfinite(alone) and any(change < _UNCHANGED * alone for change in changes)


def _is_coefficient(probe: Probe, values: Samples, name: str, effects: list[str]) -> bool:
    """Whether a site moves some locations, and these are linear in it and the effects together."""

    def moved(names: list[str], step: float) -> Samples:
        return probe({**values, **{n: values[n] * (1 + step) for n in names}})[1]

    low, middle, high = (moved([name, *effects], step) for step in (-_STEP, 0, _STEP))
    alone = moved([name], _STEP)
    reached = [n for n in middle if not np.array_equal(middle[n], alone[n], equal_nan=True)]
    return bool(reached) and all(_is_straight(low[n], middle[n], high[n]) for n in reached)


def _is_straight(*three: Array) -> bool:
    with np.errstate(all="ignore"):
        linked = [[link(x) for x in three] for link in (np.positive, np.log, special.logit)]
        return any(abs(a - 2 * b + c).max() < _STRAIGHT * abs(c - a).max() for a, b, c in linked)
