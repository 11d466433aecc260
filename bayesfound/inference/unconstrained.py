"""θ: the log of each learned scale and the atanh of each learned correlation."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.inference.prior_density import PriorDensity
from bayesfound.model.latent_model import Spec
from bayesfound.priors.joint import Penalties
from bayesfound.priors.scalar import FLAT_SCALE

# Beyond this a covariance matrix is singular for all purposes, and its inverse loses its digits.
_GREATEST_ATANH = 10.0


def constrained(free: AnyArray, is_correlation: AnyArray) -> AnyArray:
    xp = namespace(free)
    with np.errstate(over="ignore"):
        return xp.where(is_correlation, xp.tanh(free), xp.exp(free))


def unconstrained(values: Array, is_correlation: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(is_correlation, np.arctanh(values), np.log(values))


def log_jacobian(free: AnyArray, is_correlation: AnyArray) -> AnyArray:
    xp = namespace(free)
    return xp.where(is_correlation, np.log(4) - 2 * xp.logaddexp(free, -free), free)


class Axes:
    """All the unconstrained scales are `offset` + θ·`spread`, fixed and tied ones included.

    For `sampling`, densities are of θ. Otherwise they are of the scales themselves.
    """

    def __init__(self, spec: Spec, sampling: bool) -> None:
        self.spec, self.sampling = spec, sampling
        self.learned = np.flatnonzero([scale.is_learned for scale in spec.scales])
        own = [spec.scales[i] for i in self.learned]
        self.is_correlation = spec.is_correlation[self.learned]
        self.is_family = self.learned < len(spec.family.free)
        joint = [range(len(spec.scales))[term.scales] for term in spec.pooled if term.is_correlated]
        self.is_joint = np.isin(self.learned, [i for own in joint for i in own])
        self.prior = PriorDensity(
            [FLAT_SCALE if s.is_flat_at_mode and not sampling else s.prior for s in own if s.prior]
        )
        values = np.array([scale.prior.value if scale.prior else 1.0 for scale in spec.scales])
        self.offset = unconstrained(values, spec.is_correlation)
        self.offset[self.learned] = 0
        self.spread = np.eye(len(spec.scales))[self.learned]
        for i, scale in enumerate(spec.scales):
            if scale.lam is not None:
                exponent = scale.power * spec.family.noise_power
                own_part = np.log(scale.at(scale.lam, 1.0))
                self.offset[i] = own_part + (exponent * self.offset[0] if exponent else 0)
                self.spread[:, i] = exponent * self.spread[:, 0]

    def __len__(self) -> int:
        return len(self.learned)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Where modes are sought: the priors' supports, above a floor that stands for zero."""
        scales = [self.spec.scales[i] for i in self.learned]
        floor = np.where(self.is_family, 1e-17, 1e-30) * [scale.typical for scale in scales]
        lower = np.log(np.maximum(self.prior.lower, floor)) + 1e-12
        upper = np.log(np.minimum(self.prior.upper, [scale.limit for scale in scales])) - 1e-12
        lower[self.is_correlation], upper[self.is_correlation] = -_GREATEST_ATANH, _GREATEST_ATANH
        return lower, upper

    @cached_property
    def typical(self) -> Array:
        return self.inside(np.log([self.spec.scales[i].typical for i in self.learned]))

    def inside(self, theta: Array) -> Array:
        lower, upper = self.bounds
        margin = np.minimum(0.01, (upper - lower) / 4)
        return np.clip(theta, lower + margin, upper - margin)

    def family_bounds(self, theta: Array) -> tuple[Array, Array]:
        """Return bounds that hold all but the family's parameters at θ."""
        lower, upper = (np.where(self.is_family, ends, theta) for ends in self.bounds)
        return lower, upper

    @cached_property
    def members(self) -> Array:
        """Shape (scales, latent): the weight of 1/τ² in each coordinate's prior precision."""
        members = np.zeros((len(self.spec.scales), self.spec.size))
        for block in self.spec.shrunk:
            members[list(block.scales[: len(block.weights)]), block.latent] = block.weights
        for run in (term.run for term in self.spec.pooled):
            own = slice(run.first_scale, run.first_scale + run.effects)
            members[own, run.latent] = np.repeat(np.eye(run.effects), run.levels, axis=1)
        return members

    @cached_property
    def _penalties(self) -> Penalties:
        weights = self.members.copy()
        correlated = tuple(term.run for term in self.spec.pooled if term.is_correlated)
        for run in correlated:
            weights[run.scales] = 0
        return Penalties(None, weights, correlated)

    def penalties(self, base: Array, sparse: bool = True) -> Penalties:
        """Return the prior, with each sparse block as a ridge of the same τ or else left out."""
        weights = self._penalties.weights
        for block in () if sparse else self.spec.sparse:
            weights = weights.copy()
            weights[:, block.latent] = 0
        return replace(self._penalties, base=base, weights=weights)

    @cached_property
    def normal_priors(self) -> tuple[Array, Array]:
        """The means and precisions that no scale governs. Other priors are left nearly flat."""
        spec = self.spec
        mean, precision = np.zeros(spec.size), spec.default_sd**-2
        for j in spec.coordinates("given"):
            vague = 0.0, 1e4 * spec.typical_coefficient(j)
            mean[j], deviation = spec.unpenalised[j].prior.normal or vague
            precision[j] = deviation**-2
        return mean, precision

    def free(self, theta: Array) -> Array:
        return self.offset + theta @ self.spread

    def parameters(self, theta: Array) -> Array:
        """Return the logs of the family's free parameters."""
        return self.free(theta)[..., : len(self.spec.family.free)]

    def scales(self, theta: Array) -> Array:
        return constrained(self.free(theta), self.spec.is_correlation)

    def theta(self, scales: Array) -> Array:
        return unconstrained(scales[..., self.learned], self.is_correlation)

    def log_prior(self, thetas: Array) -> Array:
        """Return the log prior density of each row of θ."""
        with np.errstate(over="ignore", invalid="ignore"):
            densities = self.prior(constrained(thetas, self.is_correlation))[0]
            return (densities + log_jacobian(thetas, self.is_correlation)).sum(axis=1)

    def expand_prior(self, theta: Array) -> tuple[float, Array, Array]:
        """Return the log prior at one θ, its gradient, and its Hessian's diagonal."""
        values, mask = constrained(theta, self.is_correlation), self.is_correlation
        density, slope, curvature = self.prior(values[None])[:, 0]
        rate, bend = np.where(mask, 1 - values**2, values), np.where(mask, -2 * values, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            gradient, hessian = rate * slope, rate * (bend * slope + rate * curvature)
        if self.sampling:
            density = density + log_jacobian(theta, mask)
            gradient, hessian = gradient + bend, hessian - 2 * mask * rate
        return float(density.sum()), gradient, hessian
