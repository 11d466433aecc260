"""θ: the unconstrained coordinates of the hyperparameters that are learned."""

from functools import cached_property

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.prior_density import PriorDensity
from bayesfound.model.latent_model import LatentModel
from bayesfound.priors.joint import JointPrior, Placed
from bayesfound.priors.scalar import FLAT_SCALE

# Beyond this a covariance matrix is singular for all purposes, and its inverse loses its digits.
_GREATEST_ATANH = 10.0
_LEAST_PARAMETER, _LEAST_SCALE = 1e-17, 1e-30  # Shares of a typical value that stand for zero.
_INSET = 1e-12  # So that rounding cannot take a bound outside the prior's support.
_VAGUE = 1e4  # A prior sd, in typical coefficients, that changes no fit.
_START_MARGIN = 0.01  # In θ, from its bounds.


class UnconstrainedSpace:
    """All the unconstrained hyperparameters, fixed and tied ones too, are `offset` + θ·`spread`.

    For `sampling`, densities are of θ. Otherwise they are of the hyperparameters themselves.
    """

    def __init__(self, model: LatentModel, sampling: bool) -> None:
        self.model, self.sampling = model, sampling
        self.learned = np.flatnonzero([hyper.is_learned for hyper in model.hyperparameters])
        own = [model.hyperparameters[i] for i in self.learned]
        self.supports = model.supports.take(self.learned)
        self.is_bounded = self.supports.is_bounded
        self.is_family = self.learned < len(model.family.free)
        linked = (run for run in model.gaussian_runs if len(run.prior.neighbours))
        self._structured = [
            Placed(run.prior, run.latent.start, run.hyperparameters) for run in linked
        ]
        self.is_joint = np.isin(
            self.learned, [i for own in self._structured for i in own.hyperparameters]
        )
        self.prior = PriorDensity(
            [FLAT_SCALE if h.is_flat_at_mode and not sampling else h.prior for h in own if h.prior]
        )
        values = np.array(
            [hyper.prior.value if hyper.prior else 1.0 for hyper in model.hyperparameters]
        )
        self.offset = model.supports.unconstrained(values)
        self.offset[self.learned] = 0
        self.spread = np.eye(len(model.hyperparameters))[self.learned]
        for i, hyper in enumerate(model.hyperparameters):
            if hyper.lam is not None:
                exponent = hyper.power * model.family.noise_power
                own_part = np.log(hyper.at(hyper.lam, 1.0))
                self.offset[i] = own_part + (exponent * self.offset[0] if exponent else 0)
                self.spread[:, i] = exponent * self.spread[:, 0]

    def __len__(self) -> int:
        return len(self.learned)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Where modes are sought: the priors' supports, above a floor that stands for zero."""
        hyperparameters = [self.model.hyperparameters[i] for i in self.learned]
        floor = np.where(self.is_family, _LEAST_PARAMETER, _LEAST_SCALE) * [
            hyper.typical for hyper in hyperparameters
        ]
        lower = np.maximum(self.prior.lower, np.where(self.is_bounded, -np.inf, floor))
        upper = np.minimum(self.prior.upper, [hyper.limit for hyper in hyperparameters])
        reach = np.where(self.is_bounded, _GREATEST_ATANH, np.inf)
        lower, upper = map(self.supports.unconstrained, (lower, upper))
        return np.fmax(lower + _INSET, -reach), np.fmin(upper - _INSET, reach)

    @cached_property
    def typical(self) -> Array:
        return self.inside(
            self.theta(np.array([each.typical for each in self.model.hyperparameters]))
        )

    def inside(self, theta: Array) -> Array:
        lower, upper = self.bounds
        margin = np.minimum(_START_MARGIN, (upper - lower) / 4)
        return np.clip(theta, lower + margin, upper - margin)

    def family_bounds(self, theta: Array) -> tuple[Array, Array]:
        """Return bounds that hold all but the family's parameters at θ."""
        lower, upper = (np.where(self.is_family, ends, theta) for ends in self.bounds)
        return lower, upper

    @cached_property
    def members(self) -> Array:
        """Shape (hyperparameters, latent): the weight of 1/τ² in each coordinate's precision."""
        members = np.zeros((len(self.model.hyperparameters), self.model.latent.size))
        for run in self.model.gaussian_runs:
            penalties = run.prior.penalties
            members[list(run.hyperparameters[: len(penalties)]), run.latent] = penalties
        return members

    @cached_property
    def _joint_prior(self) -> JointPrior:
        return JointPrior.of(
            self.members, self.model.supports, self._structured, self.model.latent.tail
        )

    def joint_prior(self, base: Array, sparse: bool = True) -> JointPrior:
        """Return the prior, with each sparse block as a ridge of the same τ or else left out."""
        weights = self._joint_prior.weights
        for block in () if sparse else self.model.sparse:
            weights = weights.copy()
            weights[:, block.latent] = 0
        return self._joint_prior._replace(base=base, weights=weights)

    @cached_property
    def normal_priors(self) -> tuple[Array, Array]:
        """The means and precisions that no hyperparameter governs. Other priors are nearly flat."""
        model = self.model
        mean, precision = np.zeros(model.latent.size), model.latent.default_sd**-2
        for j in model.latent.with_prior("given"):
            vague = 0.0, _VAGUE * model.typical_coefficient(j)
            mean[j], deviation = model.latent.unpenalised[j].prior.normal or vague
            precision[j] = deviation**-2
        return mean, precision

    def free(self, theta: Array) -> Array:
        return self.offset + theta @ self.spread

    def parameters(self, theta: Array) -> Array:
        """Return the coordinates of the family's free parameters."""
        return self.free(theta)[..., : len(self.model.family.free)]

    def hyperparameters(self, theta: Array) -> Array:
        return self.model.supports.constrained(self.free(theta))

    def theta(self, hyperparameters: Array) -> Array:
        return self.supports.unconstrained(hyperparameters[..., self.learned])

    def log_prior(self, thetas: Array) -> Array:
        """Return the log prior density of each row of θ."""
        with np.errstate(over="ignore", invalid="ignore"):
            densities = self.prior(self.supports.constrained(thetas))[0]
            return (densities + self.supports.log_jacobian(thetas)).sum(axis=1)

    def expand_prior(self, theta: Array) -> tuple[float, Array, Array]:
        """Return the log prior at one θ, its gradient, and its Hessian's diagonal."""
        values = self.supports.constrained(theta)
        density, slope, curvature = self.prior(values[None])[:, 0]
        rate, bend = self.supports.slopes(values)
        with np.errstate(over="ignore", invalid="ignore"):
            gradient, hessian = rate * slope, rate * (bend * slope + rate * curvature)
        if self.sampling:
            density = density + self.supports.log_jacobian(theta)
            gradient, hessian = (
                gradient + bend,
                hessian - 2 * self.is_bounded * rate / self.supports.half,
            )
        return float(density.sum()), gradient, hessian
