"""Independence proposals for θ: tempered profiles of the marginal, and refitted t mixtures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.optimise import Expansion
from bayesfound.linalg.triangular import invert

_TEMPER = 0.9  # The profiles' power, which makes them a little wider than the marginal.
_SIDE_POINTS, _REACH, _NOISE_SDS = 15, 12.0, 30  # A profile's grid, on each side of the mode.
_TAIL_LENGTH, _TAIL_FALL = 30, 20  # Its last cell, in θ and in log density.
_TAIL_FLOOR, _HIGHEST = -1.5, 100  # In log density, from the mode's.
_BY_MASS, _EVENLY = 0.8, 0.2  # How the modes share the proposals.
_WIDENED_SHARES = [0.5, 0.35, 0.15]
_BROAD_VARIANCE, _LEAST_CURVATURE = 3, 0.5
_REFITTED_SHARES = [0.25, 0.75]
_PATCHES, _PATCH_WIDTH = 10, 0.7  # The width is in the posterior's sds.
_IN_BULK, _IN_PATCHES = 0.8, 0.2
_EVEN_WEIGHT = 1e-3  # Keeps a covariance positive where a few points have all the weight.
_DRAWS_PER_AXIS, _MOST_PARTS, _EM_STEPS = 15, 6, 12  # Each part needs so many effective draws.
_DEGREES_OF_FREEDOM = 5
_T_SCALE = 0.85  # Of a covariance, since a t's own exceeds its scale matrix.


class Proposal(Protocol):
    def sample(self, rng: np.random.Generator, count: int) -> Array: ...

    def log_density(self, thetas: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class Mixture:
    parts: Sequence[Proposal]
    shares: Array

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        counts = rng.multinomial(count, self.shares)
        draws = [part.sample(rng, n) for part, n in zip(self.parts, counts, strict=True)]
        return np.concatenate(draws)[rng.permutation(count)]

    def log_joint(self, thetas: Array) -> Array:
        """Return log(share × density), of shape (parts, rows)."""
        return np.log(self.shares)[:, None] + [part.log_density(thetas) for part in self.parts]

    def log_density(self, thetas: Array) -> Array:
        return np.logaddexp.reduce(self.log_joint(thetas), axis=0)


class _NoAxes:
    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return np.empty((count, 0))

    def log_density(self, thetas: Array) -> Array:
        return np.zeros(len(thetas))


class Profiles:
    """The product of one piecewise-exponential density for each axis through a mode.

    The axes are log(τⱼ/σ), and log σ less its estimate at those ratios. On them the marginal is
    close to a product even where τ and σ trade off. The change of variables has Jacobian 1.
    Without `on_ratios`, the axes are those of θ.
    """

    def __init__(
        self, marginal: MarginalPosterior, mode: Expansion, on_ratios: bool = True
    ) -> None:
        size = len(mode.point)
        self._centre, self._has_noise = mode.point, on_ratios and marginal.learns_noise
        self._follows = ~marginal.space.is_bounded[1:, None]  # Which axes are ratios to σ.
        directions = np.eye(size)
        directions[0, 1:] = self._has_noise * self._follows[:, 0]
        self._turn = None if marginal.model.family.is_orthogonal else _uncorrelated(marginal, mode)
        directions = directions if self._turn is None else self._turn
        curvature = -np.einsum("ai,ij,aj->a", directions, mode.hessian, directions)
        sd = 1 / np.sqrt(np.maximum(curvature, 1.0))
        reach = np.full(size, _REACH)
        if self._has_noise:
            reach[0] = min(_REACH, _NOISE_SDS * sd[0])
        unit = np.linspace(-1, 1, 2 * _SIDE_POINTS + 1)
        offsets = sd[:, None] * np.sinh(np.arcsinh(reach / sd)[:, None] * unit)
        points = mode.point + offsets[:, :, None] * directions[:, None, :]

        heights, misfit = (
            x.reshape(offsets.shape) for x in marginal.evaluate(np.vstack(points))[:2]
        )
        noise_shift = np.zeros_like(offsets)
        if self._has_noise and size > 1:
            # σ̂² is proportional to the misfit, as far as σ's prior lets it move.
            here = misfit[0, _SIDE_POINTS]
            freedom = min(1.0, 2 * here / max(curvature[0], 1e-9))
            with np.errstate(all="ignore"):
                shift = 0.5 * freedom * np.log(misfit[1:] / here)
            noise_shift[1:] = np.nan_to_num(shift, nan=0, posinf=0, neginf=0)
            moved = points[1:] + noise_shift[1:, :, None] * directions[0]
            heights[1:] = marginal.evaluate(np.vstack(moved))[0].reshape(size - 1, -1)

        heights = _with_safe_tails(heights - heights[0, _SIDE_POINTS], offsets / sd[:, None])
        self._grid = np.column_stack(
            [offsets[:, 0] - _TAIL_LENGTH, offsets, offsets[:, -1] + _TAIL_LENGTH]
        )
        heights = np.column_stack(
            [heights[:, 0] - _TAIL_FALL, heights, heights[:, -1] - _TAIL_FALL]
        )
        self._noise_shift = np.pad(noise_shift, [(0, 0), (1, 1)], mode="edge")
        peaks = heights.max(axis=1, keepdims=True)
        heights -= peaks
        masses = np.diff(self._grid) * np.exp(heights[:, :-1]) * special.exprel(np.diff(heights))
        totals = masses.sum(axis=1, keepdims=True)
        self._cumulative = np.cumsum(masses, axis=1) / totals
        self._heights = heights - np.log(totals)
        self.log_mass = mode.value + float(np.log(totals).sum())

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        axes = np.empty((len(self._grid), count))
        for j, (grid, heights) in enumerate(zip(self._grid, self._heights, strict=True)):
            cell = np.searchsorted(self._cumulative[j, :-1], rng.random(count))
            rise = np.diff(heights)[cell]
            rise[rise == 0] = 1e-12
            within = np.log1p(rng.random(count) * np.expm1(rise)) / rise
            axes[j] = grid[cell] + within * np.diff(grid)[cell]
        if self._has_noise:
            axes[0] += self._along(axes, self._noise_shift, 0.0)
            axes[1:] += self._follows * axes[0]
        return self._centre + (axes.T if self._turn is None else axes.T @ self._turn)

    def log_density(self, thetas: Array) -> Array:
        axes = (thetas - self._centre).T.copy()
        axes = axes if self._turn is None else invert(self._turn).T @ axes
        if self._has_noise:
            axes[1:] -= self._follows * axes[0]
            axes[0] -= self._along(axes, self._noise_shift, 0.0)
        return self._along(axes, self._heights, -np.inf)

    def _along(self, axes: Array, table: Array, outside: float) -> Array:
        """Sum over the axes a function that is tabulated on each one's grid."""
        rows = zip(axes, self._grid, table, strict=True)
        return np.sum([np.interp(x, grid, y, outside, outside) for x, grid, y in rows], axis=0)


def _uncorrelated(marginal: MarginalPosterior, mode: Expansion) -> Array:
    """Return directions in which the family's parameters are uncorrelated, with determinant 1."""
    own, directions = slice(marginal.space.is_family.sum()), np.eye(len(mode.point))
    values, vectors = np.linalg.eigh(-mode.hessian[own, own])
    root = np.linalg.cholesky((vectors / np.maximum(values, _LEAST_CURVATURE)) @ vectors.T)
    directions[own, own] = (root / np.diag(root)).T
    return directions


def _with_safe_tails(heights: Array, distances: Array) -> Array:
    """Temper the profiles and give them tails like a t's, so that no weight is huge."""
    heights = np.clip(_TEMPER * heights, None, _HIGHEST)
    # A prior's support may end anywhere in the cell before the first point outside it.
    neighbours = np.fmax(np.roll(heights, 1, axis=1), np.roll(heights, -1, axis=1))
    edge = np.isneginf(heights)
    edge[:, [0, -1]] = False
    heights[edge] = neighbours[edge]
    return np.fmax(heights, _TAIL_FLOOR - 3 * np.log1p(distances**2 / 2))


def profile_mixture(marginal: MarginalPosterior, modes: Sequence[Expansion]) -> Proposal:
    """Mix the modes' profiles by their mass, but so that each is still tried often."""
    if not len(marginal.space):
        return _NoAxes()
    parts = [Profiles(marginal, mode) for mode in modes]
    if len(parts) == 1:
        return parts[0]
    return Mixture(
        parts, _BY_MASS * special.softmax([part.log_mass for part in parts]) + _EVENLY / len(parts)
    )


def widened(profiles: Proposal, marginal: MarginalPosterior, mode: Expansion) -> Mixture:
    """Add parts for what profiles on the ratios miss: σ shrinking alone, and curved ridges."""
    values, vectors = np.linalg.eigh(-mode.hessian)
    broad = StudentT(
        mode.point,
        np.linalg.cholesky(
            _BROAD_VARIANCE * (vectors / np.maximum(values, _LEAST_CURVATURE)) @ vectors.T
        ),
    )
    return Mixture(
        [profiles, Profiles(marginal, mode, on_ratios=False), broad], np.array(_WIDENED_SHARES)
    )


@dataclass(frozen=True, eq=False)
class StudentT:
    centre: Array
    root: Array  # Lower triangular.

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        stretch = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        return self.centre + stretch * rng.standard_normal((count, len(self.centre))) @ self.root.T

    def log_density(self, thetas: Array) -> Array:
        size, nu = len(self.centre), _DEGREES_OF_FREEDOM
        whitened = invert(self.root.T).T @ (thetas.T - self.centre[:, None])
        constant = special.gammaln((nu + size) / 2) - special.gammaln(nu / 2)
        constant -= size / 2 * np.log(nu * np.pi) + np.log(np.diag(self.root)).sum()
        return constant - (nu + size) / 2 * np.log1p(np.einsum("ij,ij->j", whitened, whitened) / nu)


def refitted(
    first: Proposal, thetas: Array, density: Array, weights: Array, rng: np.random.Generator
) -> Mixture:
    """Improve on `first` from importance-weighted points and the target's log density there.

    A fitted mixture takes the bulk. The points that it still covers worst, where a chain would
    stick, get a part each; round by round these creep along whatever ridge they lie on.
    """
    capped = np.minimum(weights, len(thetas) ** -0.5)
    bulk = Mixture(
        [first, fit_mixture(thetas, capped / capped.sum(), rng)], np.array(_REFITTED_SHARES)
    )
    excess = np.where(np.isfinite(density), density - bulk.log_density(thetas), -np.inf)
    spread = np.sqrt(
        np.diag(np.atleast_2d(np.cov(thetas.T, aweights=capped + _EVEN_WEIGHT / len(thetas))))
    )
    patches = [
        StudentT(point, np.diag(_PATCH_WIDTH * spread))
        for point in thetas[np.argsort(-excess)[:_PATCHES]]
    ]
    return Mixture([bulk, *patches], np.array([_IN_BULK, *[_IN_PATCHES / _PATCHES] * _PATCHES]))


def fit_mixture(thetas: Array, weights: Array, rng: np.random.Generator) -> Mixture:
    """Fit a mixture of t distributions to weighted points by expectation–maximisation."""
    size, effective = thetas.shape[1], 1 / np.square(weights).sum()
    count = int(np.clip(effective / (_DRAWS_PER_AXIS * size), 1, _MOST_PARTS))
    overall = np.atleast_2d(
        np.cov(thetas.T, aweights=weights + _EVEN_WEIGHT / len(weights), ddof=0)
    )
    seeds = thetas[rng.choice(len(thetas), count, p=weights)]
    root = np.linalg.cholesky(overall)
    mixture = Mixture([StudentT(seed, root) for seed in seeds], np.full(count, 1 / count))
    for _ in range(1 if count == 1 else _EM_STEPS):
        claims = special.softmax(mixture.log_joint(thetas), axis=0) * weights + 1e-300
        parts = []
        for claim in claims:
            centre = np.average(thetas, axis=0, weights=claim)
            scatter = (thetas - centre).T * claim @ (thetas - centre)
            # One extra point at the overall spread stops a part from closing on a few draws.
            covariance = (effective * scatter + overall) / (effective * claim.sum() + 1)
            parts.append(StudentT(centre, np.linalg.cholesky(_T_SCALE * covariance)))
        mixture = Mixture(parts, claims.sum(axis=1) / claims.sum())
    return mixture
