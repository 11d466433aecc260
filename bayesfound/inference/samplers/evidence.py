"""The log of the posterior's normalising constant, by bridge sampling (Meng and Wong 1996).

The bridge runs between the posterior's draws and a density fitted to them. Under Gaussian noise
the coefficients are integrated out exactly, and it spans θ alone. Otherwise it spans θ and the
whitened coefficients, which are close to independent standard normals.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import linalg, special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import compiled, in_parallel, padded, slices, to_device
from bayesfound.data.table import Table
from bayesfound.inference.convergence import convergence
from bayesfound.inference.gaussian import gaussian_marginal
from bayesfound.inference.marginal import is_wide
from bayesfound.inference.normal_approximation import OtherPriors, other_priors
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.proposals import fit_mixture
from bayesfound.inference.samplers.sweeps import Problem, State, log_prior
from bayesfound.inference.samplers.whitened import build_problem
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.latent_model import LatentModel

FEWEST_DRAWS = 40  # In each chain.
_BATCH = 64  # Rows are padded to this, since each shape compiles.
_LOG_TWO_PI = math.log(2 * math.pi)
_PROPOSALS_PER_DRAW = 2
_ITERATIONS, _TOLERANCE = 1000, 1e-9

type Density = Callable[[Array], Array]
type Region = Callable[[Array], Array]


def log_evidence(
    model: LatentModel, draws: Draws, rng: np.random.Generator, within: Region | None = None
) -> tuple[float, float]:
    """Return the estimate and its standard error. A flat prior counts as a density of 1.

    `within` marks the latent vectors of a region that the draws keep to, whose mass is wanted.
    """
    space = UnconstrainedSpace(model, sampling=True)
    is_collapsed = model.is_collapsible and not other_priors(model)
    points, density = _collapsed(space, draws) if is_collapsed else _whitened(space, draws, within)
    if not points.shape[2]:
        return float(density(points[0, :1])[0]), 0.0
    # Fitting to the very draws that the bridge uses would bias it.
    half = points.shape[1] // 2
    proposal = _Fitted(np.concatenate(points[:, :half]), len(space), rng)
    own = np.concatenate(points[:, half:])
    fresh = proposal.sample(rng, _PROPOSALS_PER_DRAW * len(own))
    ratios = [density(each) - proposal.log_density(each) for each in (own, fresh)]
    value, error = _bridge(ratios[0].reshape(len(points), -1), ratios[1])
    return value + space.prior.log_constant, error


def _gaussian_constant(model: LatentModel) -> float:
    """What −n log σ − RSS/2σ² leaves out of the log likelihood."""
    response = model.response

    def logs(part: Table) -> float:
        own = np.log(response.precisions(part)) + 2 * response.log_jacobians(part)
        return float(response.counts(part) @ own)

    is_plain = not response.var_weights and model.family.transform == "identity"
    total = 0.0 if is_plain else model.rows.fold(logs, names=response.variables)
    return float(total - model.count * _LOG_TWO_PI) / 2


def _collapsed(space: UnconstrainedSpace, draws: Draws) -> tuple[Array, Density]:
    marginal = gaussian_marginal(space)
    constant = _gaussian_constant(space.model) + marginal.log_constant
    return space.theta(
        draws.hyperparameters
    ), lambda thetas: marginal.evaluate(thetas)[0] + constant


def _whitened(
    space: UnconstrainedSpace, draws: Draws, within: Region | None
) -> tuple[Array, Density]:
    """Return the draws as rows (θ, log local scales, z), and the log density of such rows."""
    model, thetas, others = (
        space.model,
        space.theta(draws.hyperparameters),
        OtherPriors(space.model),
    )
    host = build_problem(space, thetas.mean(axis=(0, 1)), draws.latent.mean(axis=(0, 1)))
    problem, cuts = to_device(host), np.cumsum([len(space), draws.local.shape[2]])
    constant = -model.latent.size * _LOG_TWO_PI / 2
    if model.family.is_quadratic and not is_wide(model):
        constant += _gaussian_constant(model)

    def by_rows(kernel: Any, rows: Array) -> Array:
        def run(part: slice) -> Array:
            state = State(*np.hsplit(padded(rows[part], _BATCH), cuts))
            return np.asarray(kernel(problem, state))[: part.stop - part.start]

        return np.concatenate(list(in_parallel(run, slices(len(rows), _BATCH), "Evidence")))

    def density(rows: Array) -> Array:
        values = by_rows(_coloured_density, rows)
        latent = host.mean + values[:, 1:]
        total = values[:, 0] + constant + others.over_vague(space, latent)
        return np.where(np.isfinite(total) & (within(latent) if within else True), total, -np.inf)

    points = np.concatenate([thetas, np.log(draws.local), draws.latent - host.mean], axis=2)
    whitened = by_rows(_whiten, np.concatenate(points))
    points[..., cuts[1] :] = whitened.reshape(draws.latent.shape)
    return points, density


@compiled
def _whiten(problem: Problem, states: State) -> AnyArray:
    return jax.lax.map(lambda state: problem.locate(state)[1], states)


@compiled
def _coloured_density(problem: Problem, states: State) -> AnyArray:
    """Take each state's x as z, and return rows (its log density, the coefficients)."""

    def row(state: State) -> AnyArray:
        frame = problem.frame(state.theta, problem.prior(state.theta, state.log_local)[0])
        state = state._replace(x=frame.coefficients(state.x))
        total = log_prior(problem, state) + problem.likelihood(state.x, state.theta)
        return jax.numpy.append(total + frame.log_volume, state.x)

    return jax.lax.map(row, states)


class _Fitted:
    """A t mixture for θ, times a normal for the rest, correlated if the draws can show how."""

    def __init__(self, points: Array, axes: int, rng: np.random.Generator) -> None:
        thetas, rest = np.hsplit(points, [axes])
        even = np.full(len(points), 1 / len(points))
        self._axes, self._mixture = axes, fit_mixture(thetas, even, rng) if axes else None
        self._mean, self._sd, self._root = rest.mean(axis=0), rest.std(axis=0) + 1e-12, None
        if 1 < rest.shape[1] ** 2 < len(points) / 2:
            self._root = np.linalg.cholesky(np.corrcoef(rest.T) + 1e-9 * np.eye(rest.shape[1]))

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        thetas = self._mixture.sample(rng, count) if self._mixture else np.empty((count, 0))
        noise = rng.standard_normal((count, len(self._mean)))
        noise = noise if self._root is None else noise @ self._root.T
        return np.hstack([thetas, self._mean + self._sd * noise])

    def log_density(self, points: Array) -> Array:
        thetas, rest = np.hsplit(points, [self._axes])
        noise, volume = (rest - self._mean) / self._sd, np.log(self._sd).sum()
        if self._root is not None:
            noise = linalg.solve_triangular(self._root, noise.T, lower=True).T
            volume += np.log(np.diag(self._root)).sum()
        density = -(np.square(noise) + _LOG_TWO_PI).sum(axis=1) / 2 - volume
        return density + (self._mixture.log_density(thetas) if self._mixture else 0)


def _bridge(own: Array, fresh: Array) -> tuple[float, float]:
    """Solve for log Z from log(posterior/proposal) at (chain, draw) draws and at fresh proposals.

    The error is Frühwirth-Schnatter's (2004), with the draws' effective sample size.
    """
    effective = float(np.fmin(convergence(own[None])[0, 0], own.size))
    odds, value = math.log(effective / len(fresh)), float(np.median(own))
    for _ in range(_ITERATIONS):
        at_own, at_fresh = (
            -np.logaddexp(0, own - value + odds),
            special.log_expit(fresh - value + odds),
        )
        step = special.logsumexp(at_fresh) - math.log(len(fresh)) - odds
        step -= special.logsumexp(at_own) - math.log(own.size)
        value += step
        if not abs(step) > _TOLERANCE:
            break
    spreads = [np.var(x.size * special.softmax(x)) for x in (at_own, at_fresh)]
    return float(value), math.sqrt(spreads[0] / effective + spreads[1] / len(fresh))
