"""Normal approximations to coefficient priors that are not normal (Laplace's method).

Each one gives the same mode and curvature as its prior. A coefficient at a corner of its
prior, such as a bound or the tip of a Laplace density, is held there.
"""

from dataclasses import dataclass

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.modes import find_modes
from bayesfound.inference.optimise import Expansion, maximise
from bayesfound.inference.prior_density import PriorDensity
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.triangular import invert, triangular_factor
from bayesfound.model.latent_model import LatentModel

_HOLD, _LEAST_PRECISION = 1e10, 1e-4  # Prior precisions, over the data's.
_GRID, _ZOOM = np.linspace(-1, 1, 501), 200  # Each grid spans a little over two cells of the last.
_THETA_REACHES, _THETA_TOLERANCE = 2 * 0.75 ** np.arange(50), 1e-6
_ITERATIONS, _SHARES = 100, (1, 0.3, 0.1, 0)
_KINK_JUMP = 10  # A change of slope, over what the curvature explains.
# These are in a coefficient's conditional sds.
_WIDEST_GRID, _FINEST_GRID = 5, 1e-7
_TOLERANCE, _DIFFERENCE, _INSET = 1e-6, 1e-6, 1e-12


@dataclass(frozen=True, eq=False)
class Approximation:
    """A marginal under normal priors, and its maxima. `cornered` lists the coordinates held."""

    marginal: MarginalPosterior
    modes: list[Expansion]
    cornered: list[int]
    log_mass: float  # The log marginal density at its best mode.


def other_priors(model: LatentModel) -> list[int]:
    """Return the latent coordinates whose prior is neither normal nor flat."""
    return [
        j
        for j in model.latent.with_prior("given")
        if model.latent.unpenalised[j].prior.normal is None
    ]


class OtherPriors:
    """What a Newton search over all the coefficients needs to know of those priors."""

    def __init__(self, model: LatentModel) -> None:
        self.coordinates = other_priors(model)
        self._prior = PriorDensity([model.latent.unpenalised[j].prior for j in self.coordinates])
        self._typical = np.array([model.typical_coefficient(j) for j in self.coordinates])

    def without(self, precision: Array) -> Array:
        precision = precision.copy()
        precision[self.coordinates] = 0
        return precision

    def inside(self, latent: Array, margin: float = 1e-13) -> Array:
        """Move the coefficients into their priors' supports, by a share of their typical size."""
        lower, upper, latent = self._prior.lower, self._prior.upper, latent.copy()
        inset = np.minimum(margin * self._typical, (upper - lower) / 4)
        own = latent[..., self.coordinates]
        latent[..., self.coordinates] = np.clip(own, lower + inset, upper - inset)
        return latent

    def density(self, latent: Array) -> float:
        return (
            float(self._prior(latent[None, self.coordinates])[0].sum()) if self.coordinates else 0
        )

    def excess(self, marginal: MarginalPosterior, latent: Array) -> float:
        """Return the log of the priors' density over that of the normal ones in `marginal`."""
        precision, gap = (
            marginal.precision[self.coordinates],
            (latent - marginal.mean)[self.coordinates],
        )
        return self.density(latent) + float((precision * gap**2 - np.log(precision)).sum() / 2)

    def over_vague(self, space: UnconstrainedSpace, latent: Array) -> Array | float:
        """Return, for each row, the log of the priors' density over the normal that `space` has."""
        if not self.coordinates:
            return 0.0
        values, precision = latent[:, self.coordinates], space.normal_priors[1][self.coordinates]
        vague = (np.log(precision / (2 * np.pi)) - precision * values**2) / 2
        return (self._prior(values)[0] - vague).sum(axis=1)

    def matching_normal(
        self, vague: MarginalPosterior, theta: Array, latent: Array
    ) -> tuple[MarginalPosterior, list[int]]:
        slice_ = _Slice(vague, self.coordinates, theta)
        return slice_.matching_normal(slice_.climb(latent[self.coordinates]))[:2]


def approximate(vague: MarginalPosterior, tolerance: float) -> list[Approximation]:
    """Return the exact marginal if there is one, else an approximation at each mode, best first.

    Where a prior and the data conflict, either may win, so the search starts from both.
    """
    others = other_priors(vague.model)
    if not others:
        modes = find_modes(vague, tolerance)
        return [Approximation(vague, modes, [], modes[0].value + vague.log_constant)]
    centres = np.array([vague.model.latent.unpenalised[j].prior.centre for j in others])
    at_centres = _with_priors(vague, others, centres, vague.precision[others] * _HOLD**2)
    found = []
    for first in (vague, at_centres):
        theta = find_modes(first, tolerance)[0].point
        values = first.to_latent(first.conditional(theta).mean)[others]
        found.append(_alternate(vague, others, theta, values, tolerance))
    return sorted(found, key=lambda approximation: -approximation.log_mass)


def _alternate(
    vague: MarginalPosterior, others: list[int], theta: Array, values: Array, tolerance: float
) -> Approximation:
    """Update the coefficients and θ in turn. θ's reach shrinks, so a cycle dies out."""
    lower, upper = vague.space.bounds
    for reach in _THETA_REACHES:
        slice_ = _Slice(vague, others, theta)
        values = slice_.climb(values)
        marginal, held, log_mass = slice_.matching_normal(values)
        box = np.maximum(lower, theta - reach), np.minimum(upper, theta + reach)
        previous, mode = theta, maximise(marginal.expand, theta, box, tolerance)
        theta = mode.point
        if np.allclose(theta, previous, rtol=0, atol=_THETA_TOLERANCE):
            break
    return Approximation(
        marginal, [mode], held, log_mass + vague.expand(theta).value + vague.log_constant
    )


def _with_priors(
    vague: MarginalPosterior, others: list[int], means: Array, precisions: Array
) -> MarginalPosterior:
    mean, precision = vague.mean.copy(), vague.precision.copy()
    mean[others], precision[others] = means, precisions
    return vague.with_priors(mean, precision)


class _Slice:
    """The posterior of these coefficients at one θ, with all the others integrated out."""

    def __init__(self, vague: MarginalPosterior, others: list[int], theta: Array) -> None:
        self.vague, self.others = vague, others
        priors = [vague.model.latent.unpenalised[j].prior for j in others]
        self.centres = np.array([prior.centre for prior in priors])
        self.prior, self.each = PriorDensity(priors), [PriorDensity([p]) for p in priors]
        fit = vague.conditional(theta)
        self.peak = vague.to_latent(fit.mean)[others]
        self.whitening = invert(triangular_factor(vague.covariance(fit).shared[others].T))
        self.precision = self.whitening @ self.whitening.T
        self.sd = np.diag(self.precision) ** -0.5
        self.lower, self.upper = (
            self.prior.lower + _INSET * self.sd,
            self.prior.upper - _INSET * self.sd,
        )

    def slope(self, values: Array) -> Array:
        """The gradient of the log likelihood: the vague posterior's, less the vague prior's."""
        pull = self.whitening @ ((self.peak - values) @ self.whitening)
        return pull + self.vague.precision[self.others] * values

    def height(self, values: Array) -> float:
        vague = self.vague.precision[self.others] @ values**2
        misfit = np.square((values - self.peak) @ self.whitening).sum() - vague
        return float(self.prior(values[None])[0].sum() - misfit / 2)

    def climb(self, start: Array) -> Array:
        """Search along each axis, which finds corners; then step across the smooth ones."""
        values = np.clip(start, self.lower, self.upper)
        for _ in range(_ITERATIONS):
            previous = values.copy()
            for j in range(len(values)):
                values[j] = self._search(values, j)
            slope, curvature, held = self._expand(values)
            hessian = self.precision + np.diag(curvature - self.vague.precision[self.others])
            step, sd = np.zeros(len(values)), self.sd[~held]
            scaled = hessian[np.ix_(~held, ~held)] * np.outer(sd, sd)
            step[~held] = sd * np.linalg.lstsq(scaled, (self.slope(values) + slope)[~held] * sd)[0]
            trials = (np.clip(values + share * step, self.lower, self.upper) for share in _SHARES)
            values = max(trials, key=self.height)
            if (np.abs(values - previous) < _TOLERANCE * self.sd).all():
                break
        return values

    def matching_normal(self, values: Array) -> tuple[MarginalPosterior, list[int], float]:
        """Return the matching marginal, the held coordinates, and the mode's relative log mass."""
        _, curvature, held = self._expand(values)
        precisions = 1 / np.square(invert(self.whitening)).sum(axis=0)
        precision = np.where(
            held, _HOLD / self.sd**2, np.maximum(curvature, _LEAST_PRECISION * precisions)
        )
        marginal = _with_priors(
            self.vague, self.others, values - self.slope(values) / precision, precision
        )
        # At a corner the density falls away at the rate of the forces that meet there.
        tightness = np.where(held, self.slope(values) ** 2, curvature)
        volumes = [
            np.linalg.slogdet(self.precision + np.diag(extra))[1]
            for extra in (0 * tightness, tightness)
        ]
        log_mass = self.height(values) + (volumes[0] - volumes[1]) / 2
        return marginal, np.array(self.others)[held].tolist(), log_mass

    def _search(self, values: Array, j: int) -> float:
        """Return the best value on one axis, by ever finer grids that span data and prior."""
        sd, best = self.sd[j], values[j]
        peak = best + self.slope(values)[j] * sd**2
        marks = np.clip([best, self.centres[j], peak], self.lower[j], self.upper[j])
        reach = np.ptp(marks) + _WIDEST_GRID * sd
        while reach > _FINEST_GRID * sd:
            grid = np.clip([best, *marks, *(best + reach * _GRID)], self.lower[j], self.upper[j])
            prior = self.each[j](grid[:, None])[0, :, 0]
            gain = prior - (grid - best) * (grid + best - 2 * peak) / (2 * sd**2)
            best, reach = grid[gain.argmax()], reach / _ZOOM
        return float(best)

    def _expand(self, values: Array) -> tuple[Array, Array, Array]:
        """Return the log prior's slope, its curvature where it is concave, and the corners."""
        gap = _DIFFERENCE * self.sd
        _, slope, second = np.nan_to_num(self.prior(np.array([values - gap, values, values + gap])))
        jump = np.abs(slope[2] - slope[0])
        is_kink = jump > _KINK_JUMP * gap * np.abs(second).max(axis=0) + 1e-6 / self.sd
        held = is_kink | (values - gap < self.lower) | (values + gap > self.upper)
        return slope[1], np.maximum(-second[1], 0), held
