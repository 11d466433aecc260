"""The log densities of the priors, for the fast engines."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.tree_util import Partial
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import padded, slices
from bayesfound.priors.scalar import (
    PositiveBeta,
    Prior,
    SymmetricBeta,
    Unvalidated,
    flat_positive,
    normal_within,
    standard_half_t,
)

_FEW, _BATCH = 16, 1024  # Values are padded to one of two sizes, since each shape compiles.


def _half_t(x: Array) -> Array:
    spread = 3 + x**2
    density = math.log(12 * math.sqrt(3) / math.pi) - 2 * np.log(spread)
    return np.array([density, -4 * x / spread, 4 * (1 - 6 / spread) / spread])


def _log_normal(x: Array, mean: float, sd: float) -> Array:
    z = (np.log(x) - mean) / sd
    density = -np.log(x * sd * math.sqrt(2 * math.pi)) - z**2 / 2
    return np.array([density, -(1 + z / sd) / x, (1 + z / sd - sd**-2) / x**2])


def _normal_within(x: Array, sd: float, reach: float) -> Array:
    constant = math.log(sd * math.sqrt(2 * math.pi) * math.erf(reach / sd / math.sqrt(2)))
    return np.array([-((x / sd) ** 2) / 2 - constant, -x / sd**2, 0 * x - sd**-2])


def _symmetric_beta(x: Array, concentration: float, log_factor: float = 0.0) -> Array:
    power, rest = concentration - 1, 1 - x**2
    density = power * np.log(rest) - special.betaln(0.5, concentration) + log_factor
    return np.array([density, -2 * power * x / rest, -2 * power * (1 + x**2) / rest**2])


# The commonest defaults, which a first fit would otherwise have to compile.
_CLOSED_FORMS: dict[Any, Callable[..., Any]] = {
    flat_positive: lambda x: 0.0,
    standard_half_t: _half_t,
    SymmetricBeta: _symmetric_beta,
    PositiveBeta: partial(_symmetric_beta, log_factor=math.log(2)),
    Unvalidated(dist.LogNormal): _log_normal,
    Unvalidated(dist.Uniform): lambda x, lower, upper: np.array(
        [0 * x - math.log(upper - lower), 0 * x, 0 * x]
    ),
    normal_within: _normal_within,
}


class PriorDensity:
    """The log densities of several priors, from the distributions that the program samples."""

    def __init__(self, priors: Sequence[Prior]) -> None:
        self.lower, self.upper = np.reshape([prior.bounds for prior in priors], (-1, 2)).T
        self._units = np.array([prior.unit for prior in priors])
        self.log_constant = -float(np.log(self._units).sum())  # What the densities leave out.
        self._factors = self._units ** -np.arange(3.0)[:, None, None]
        self._groups: dict[Any, list[int]] = {}
        for j, prior in enumerate(priors):
            self._groups.setdefault(prior.build, []).append(j)

    def __call__(self, values: Array) -> Array:
        """Map (rows, priors) values to (3, rows, priors): up to a constant, and two derivatives."""
        result, standardised = np.zeros((3, *values.shape)), values / self._units
        for build, members in self._groups.items():
            if closed_form := _CLOSED_FORMS.get(build.func):
                with np.errstate(all="ignore"):
                    result[:, :, members] = closed_form(standardised[:, members], *build.args)
                continue
            flat = standardised[:, members].ravel()
            size = _FEW if len(flat) <= _FEW else _BATCH
            batches = [
                _expand_density(build, padded(flat[s], size)) for s in slices(len(flat), size)
            ]
            found = np.concatenate([np.asarray(batch) for batch in batches], axis=1)
            result[:, :, members] = found[:, : len(flat)].reshape(3, -1, len(members))
        result[0][(values < self.lower) | (values > self.upper) | np.isnan(result[0])] = -np.inf
        return result * self._factors

    def total(self) -> Any:
        """Return a pytree function that sums the log densities of one vector inside a trace."""
        members = [np.array(members) for members in self._groups.values()]
        return Partial(
            _total_density, list(self._groups), members, self._units, self.lower, self.upper
        )


def _total_density(
    builds: Any, members: Any, units: AnyArray, lower: AnyArray, upper: AnyArray, values: AnyArray
) -> AnyArray:
    pairs = zip(builds, members, strict=True)
    total = sum(build().log_prob((values / units)[chosen]).sum() for build, chosen in pairs)
    return jnp.where(((values > lower) & (values < upper)).all(), total, -jnp.inf)


@jax.jit
def _expand_density(build: Any, values: AnyArray) -> AnyArray:
    ones = jnp.ones_like(values)

    def with_slope(x: AnyArray) -> tuple[AnyArray, AnyArray]:
        return jax.jvp(build().log_prob, (x,), (ones,))

    with jax.disable_jit():  # Tracing then takes half as long.
        (density, slope), (_, curvature) = jax.jvp(with_slope, (values,), (ones,))
    return jnp.stack([density, slope, curvature])
