"""A Gaussian surrogate for another likelihood, and proposals of all parameters at once from it.

The surrogate only proposes: each proposal is weighed by the true posterior density.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import slices
from bayesfound.inference.conditional import Conditional, Quadratic
from bayesfound.inference.laplace.conditional_mode import ConditionalMode
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.optimise import Expansion
from bayesfound.inference.rows.passes import RowPass
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.proposals import Proposal
from bayesfound.inference.summaries import efficiency, log_mean_exp, normalised
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.factor import solve
from bayesfound.model.latent_model import LatentModel

_WANTED_EFFICIENCY = 0.7  # Less even weights get more proposals for each draw.
_NOISE_RANGE = 0.35  # Of log σ.
_VALUES_AT_ONCE = 2**23
_RIVAL_DRAWS = 256
_RIVAL_ERROR, _RIVAL_WEIGHT = 0.5, 1.0  # In log density.
_LEAST_EFFICIENCY, _LEAST_ON_MANY, _MANY_ROWS = 0.45, 0.1, 100_000
_FEW_PARAMETERS = 2
_DIFFERENCE = 0.1  # In a log parameter.
_FREEDOM_PER_COEFFICIENT = 4  # Of the t that proposes the coefficients.


def least_efficiency(model: LatentModel) -> float:
    """Below this, sweeps do better. On many rows a sweep costs as much as ten joint proposals.

    And sweeps move slowly among many parameters that are tied to the coefficients.
    """
    is_tied = not model.family.is_orthogonal and len(model.family.free) > _FEW_PARAMETERS
    return _LEAST_ON_MANY if len(model.rows) > _MANY_ROWS or is_tied else _LEAST_EFFICIENCY


def noise_direction(
    space: UnconstrainedSpace, passes: RowPass, latent: Array, theta: Array
) -> Array:
    """Return d log σ/dθ, for a σ whose square the working weights are inversely proportional to."""
    direction, steps = np.zeros(len(space)), _DIFFERENCE * np.eye(len(space))[space.is_family]
    sides = space.parameters(theta + np.vstack([steps, -steps]))
    if len(steps):
        totals = passes.fold(
            lambda block: np.array([block.expand(latent, at).working[0, 0].sum() for at in sides])
        )
        direction[space.is_family] = np.log(totals[len(steps) :] / totals[: len(steps)]) / (
            4 * _DIFFERENCE
        )
    return direction


class Surrogate(MarginalPosterior):
    """The likelihood's weights frozen at a mode, with its slope averaged over the posterior.

    That average moves the surrogate from the mode to the mean, and gives its marginal the slope
    of Laplace's.
    """

    def __init__(self, mode: ConditionalMode) -> None:
        space, expansion = mode.marginal.space, mode.positive_marginal().quadratic
        self._exact, slope = RowPass(space.model, space.model.family), expansion.slope
        super().__init__(space, Quadratic.at(mode.latent, expansion.gram, slope + mode.skew[0]))
        direction = noise_direction(space, mode.passes, self.anchor, mode.theta)
        self.offset[0], self.spread[:, 0] = -direction @ mode.theta, direction
        self._smoothed, self._centre = mode.passes, mode.parameters
        self._mixed = None if space.model.family.is_orthogonal else mode.totals.mixed

    def _tilts(self, thetas: Array) -> Array:
        """Return how the family's parameters change the likelihood's slope at the anchor."""
        assert self._mixed is not None
        return (self.space.parameters(thetas) - self._centre) @ self._mixed

    def tilted(self, fit: Conditional, thetas: Array) -> Conditional:
        if self._mixed is None:
            return fit
        with np.errstate(all="ignore"):
            tilts = self._tilts(thetas)
            shifts = fit.noise[:, None] ** 2 * solve(fit.factor, tilts)
            gain = np.vecdot(tilts, self.to_latent(fit.mean) - self.anchor + shifts / 2)
        density = np.nan_to_num(fit.log_density + gain, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        return replace(fit, mean=fit.mean + shifts, log_density=density)

    def point(self, theta: Array) -> Array:
        """Keep σ near 1: true weights level off, and a sharp quadratic would make a false mode."""
        point = super().point(theta)
        point[..., 0] = _NOISE_RANGE * np.tanh(point[..., 0] / _NOISE_RANGE)
        return point

    def evaluate(self, thetas: Array, noise: Array | None = None) -> tuple[Array, Array, Array]:
        """Add what the family's parameters do to the likelihood at the anchor."""
        if self._mixed is not None:  # Then the anchor is far from the mode at other parameters.
            centres = np.zeros((len(thetas), self.model.latent.size))
            density, latent = self._true_density(thetas, centres)
            return density, np.zeros(len(thetas)), latent
        density, misfit, draws = super().evaluate(thetas, noise)
        if self.space.is_family.any():
            distinct, places = np.unique(self.space.parameters(thetas), axis=0, return_inverse=True)
            anchors = np.broadcast_to(self.anchor, (len(distinct), len(self.anchor)))
            density += self._smoothed.totals(anchors, distinct)[places]
        return density, misfit, draws

    def serves(
        self, modes: Sequence[Expansion], proposal: Proposal, rng: np.random.Generator
    ) -> bool:
        """Whether it proposes well at θ's rival modes too, which a trial of it might never visit.

        At each, the weights must be even, and their mean must agree with Laplace's method. And the
        proposal must go there about as often as the posterior does.
        """
        points, heights = np.array([m.point for m in modes]), np.array([m.value for m in modes])
        trials = [self.at(np.tile(point, (_RIVAL_DRAWS, 1)), proposal, rng) for point in points]
        means = log_mean_exp(np.array([trial.log_weights for trial in trials]))
        errors = means + proposal.log_density(points) - heights
        is_even = all(trial.efficiency > least_efficiency(self.model) for trial in trials)
        return is_even and np.ptp(errors) < _RIVAL_ERROR and means.max() < means[0] + _RIVAL_WEIGHT

    def propose(self, proposal: Proposal, count: int, rng: np.random.Generator) -> Proposed:
        return self.at(proposal.sample(rng, count), proposal, rng)

    def at(self, thetas: Array, proposal: Proposal, rng: np.random.Generator) -> Proposed:
        """Draw the coefficients given θ, with a t's tails so that weights stay bounded."""
        count, size = len(thetas), self.model.latent.size
        freedom = _FREEDOM_PER_COEFFICIENT * size + 2
        noise = rng.standard_normal((count, size))
        noise *= np.sqrt(freedom / rng.chisquare(freedom, (count, 1)))
        radius = np.einsum("ij,ij->i", noise, noise)
        density, latent = self._true_density(thetas, noise)
        own = proposal.log_density(thetas) - (freedom + size) / 2 * np.log1p(radius / freedom)
        return Proposed(thetas, latent, density, density - own)

    def _true_density(self, thetas: Array, noise: Array) -> tuple[Array, Array]:
        """Return the log posterior density of θ and these whitened coefficients, and the latent."""
        integrated, _, latent = super().evaluate(thetas, noise)
        with np.errstate(all="ignore"):
            frozen = (
                -self.quadratic.squares(latent - self.mean)
                / 2
                * np.exp(-2 * self.point(thetas)[:, 0])
            )
            if self._mixed is not None:
                frozen += np.vecdot(self._tilts(thetas), latent - self.anchor)
            exact = self._exact.totals(latent, self.space.parameters(thetas))
            density = integrated - np.vecdot(noise, noise) / 2 - frozen + exact
            density[~np.isfinite(density)] = -np.inf
        return density, latent


@dataclass(frozen=True, eq=False)
class Proposed:
    """`density` is the log posterior density of θ and the whitened coefficients."""

    thetas: Array
    latent: Array
    density: Array
    log_weights: Array

    @property
    def efficiency(self) -> float:
        return efficiency(self.log_weights) if np.isfinite(self.log_weights).any() else 0.0

    def take(self, rows: Array) -> Proposed:
        return Proposed(*(values[rows] for values in vars(self).values()))

    @classmethod
    def joined(cls, parts: list[Proposed], axis: int = 0) -> Proposed:
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(values, axis) for values in fields))


def run_joint(
    surrogate: Surrogate,
    proposal: Proposal,
    trial: Proposed,
    draws: int,
    chains: int,
    effort: float,
    rng: np.random.Generator,
) -> Draws | None:
    """Run chains on independent proposals, unless their weights are less even than in the trial."""
    effort *= max(1.0, _WANTED_EFFICIENCY / trial.efficiency)
    state = trial.take(rng.choice(len(trial.thetas), chains, p=normalised(trial.log_weights)))
    kept, moved = [], []
    at_once = max(1, int(_VALUES_AT_ONCE / (chains * effort * surrogate.model.latent.size)))
    for part in slices(draws, at_once):
        length = part.stop - part.start
        count = chains * math.ceil(effort * length)
        pool = Proposed.joined([state, surrogate.propose(proposal, count, rng)])
        if pool.efficiency < least_efficiency(surrogate.model) / 2:
            return None
        members = np.arange(chains + count).reshape(-1, chains).T
        states = np.array([own[go_round(pool.log_weights[own], length, rng)] for own in members])
        moved.append(np.diff(states, prepend=members[:, :1]) != 0)
        kept.append(pool.take(states))
        state = pool.take(states[:, -1])
    run = Proposed.joined(kept, axis=1)
    latent, hyperparameters = (
        np.concatenate(run.latent),
        surrogate.space.hyperparameters(np.concatenate(run.thetas)),
    )
    return Draws.of(
        "whitened",
        chains,
        latent,
        hyperparameters,
        run.density.ravel(),
        1.0 * np.hstack(moved).ravel(),
    )


def go_round(log_weights: Array, steps: int, rng: np.random.Generator) -> Array:
    """Return a chain's next states, among its current one (the first) and independent proposals.

    Lay them round a circle, each with an arc as long as its importance weight, and take equal
    steps from a uniform point in the current arc. If the current state has the target's
    distribution, that point is uniform on the circle, and so is every later one (Suwa and Todo
    2010; Calderhead 2014). States repeat far less often than under Metropolis's rule.
    """
    ends = np.cumsum(normalised(log_weights))
    points = rng.uniform(0, ends[0]) + np.arange(1, steps + 1) / (steps + 1)
    return np.searchsorted(ends[:-1], points % 1, side="right")
