"""The exact mode where the lasso's prior or the likelihood has a corner."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain

import jax
import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import added, progress_bar
from bayesfound.inference.conditional import Quadratic
from bayesfound.inference.folds import HELD_OUT_FOLDS, folds, folds_for_lam, without
from bayesfound.inference.gaussian import gaussian_quadratic
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.newton import Evaluated, Progress, Trials, backtracking, newton
from bayesfound.inference.nonsmooth.interior import Kinks, minimise
from bayesfound.inference.nonsmooth.lasso import solve_lasso, zeroed
from bayesfound.inference.optimise import Expansion, maximise
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import (
    RowPass,
    Totals,
    WeightedRowPass,
    positive_weights,
    working_weights,
)
from bayesfound.inference.rows.squares import Squares, anchored, squares_about
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Arrowhead
from bayesfound.model.latent_model import LatentModel

_TOLERANCE = 1e-13
_PATH_TOLERANCE = 1e-7
_PATH = 0.75 ** np.arange(48)
_PATH_START, _EMPTY_FIT = 1.5, 1e3  # Multiples of the λ at which a coefficient leaves 0.
_PATIENCE = 4  # The path stops after so many λ that do no better.
_ITERATIONS = 100
_SLACK = 1e3  # Of a Newton step's size over the tolerance of the subproblem that gives it.
_ALTERNATIONS, _PARAMETER_GAIN = 10, 1e-12  # Between the coefficients and the family's parameters.
_UNITS_CHANGE, _ROUGH_CHANGE, _FINAL_CHANGE = 3.0, 0.3, 1e-5  # In θ: where they stop.
_FREED, _HELD = 1e-9, 1e12  # Prior precisions, over the information, that give an edf of 1 and 0.


class NonsmoothMode:
    """The coefficients' mode, with the other terms' τ held at `theta`.

    The family's parameters maximise the likelihood there, with an allowance for the edf. If the
    likelihood has several modes, every search begins at `start`, which is the best of them.
    """

    def __init__(self, space: UnconstrainedSpace, theta: Array, start: Array | None = None) -> None:
        self._space, self._start, model = space, start, space.model
        self._likelihood = _whole(model)
        self._open = [
            b.hyperparameters[0]
            for b in model.sparse
            if model.hyperparameters[b.hyperparameters[0]].is_learned
        ]
        self._lam, self.latent = np.nan, np.zeros(model.latent.size)
        if self._open:
            self._lam = _EMPTY_FIT * self._greatest_lam(theta)
            settled = self._settle(theta, _ROUGH_CHANGE)
            theta = settled if start is None else theta
            self._lam = self._cross_validate(theta)
        self.latent = self.latent if start is None else start
        self._settle(theta, _FINAL_CHANGE)

    def _settle(self, theta: Array, tolerance: float) -> Array:
        """Solve for the coefficients and the family's parameters in turn, and return θ."""
        space = self._space
        # If every prior scales with φ, it only sets the solver's units.
        if (
            space.model.family.noise_power
            and space.is_family.all()
            and not space.normal_priors[1].any()
        ):
            tolerance = _UNITS_CHANGE
        for _ in range(_ALTERNATIONS):
            self.hyperparameters = self._hyperparameters(theta, self._lam)
            solver = _Solver(space, self._likelihood, theta)
            self.latent = solver.solve(
                _costs(self._space.model, self.hyperparameters), self.latent, _TOLERANCE
            )
            self.edf = self._degrees_of_freedom(theta)
            previous, theta = theta, self._fit_parameters(theta) if space.is_family.any() else theta
            if np.abs(theta - previous).max(initial=0) < tolerance:
                break
        self.hyperparameters = self._hyperparameters(theta, self._lam)
        return theta

    def _greatest_lam(self, theta: Array) -> float:
        """Return the λ below which a lasso coefficient would leave 0, from the present fit."""
        pulls = np.abs(
            self._likelihood.expand(self.latent, self._space.parameters(theta), None).gradient
        )
        unit = _costs(self._space.model, self._hyperparameters(theta, 1.0))
        is_open = self._space.members[self._open].any(axis=0)
        return float((pulls[is_open] / unit[is_open]).max()) or 1.0

    def _hyperparameters(self, theta: Array, lam: float) -> Array:
        hyperparameters, model = self._space.hyperparameters(theta), self._space.model
        for i in self._open:
            hyperparameters[i] = model.hyperparameters[i].at(lam, model.dispersion(hyperparameters))
        return hyperparameters

    def _cross_validate(self, theta: Array) -> float:
        """Return the λ with the best held-out likelihood, along a path down from the empty fit."""
        space, model = self._space, self._space.model
        trainings, tests = _split(model, folds_for_lam(model, "the lasso"), self.latent)
        solvers = [_Solver(space, each, theta) for each in trainings]
        parameters, fits = space.parameters(theta), [self.latent] * len(tests)
        is_open = space.members[self._open].any(axis=0)
        lams, scores, waited = _PATH_START * self._greatest_lam(theta) * _PATH, [], 0
        with progress_bar(len(lams), "Choosing lam") as bar:
            for lam in lams:
                costs = _costs(self._space.model, self._hyperparameters(theta, lam))
                fits = fits if self._start is None else [self._start] * len(fits)
                fits = [
                    s.solve(costs, fit, _PATH_TOLERANCE)
                    for s, fit in zip(solvers, fits, strict=True)
                ]
                pairs = zip(tests, fits, strict=True)
                scores.append(sum(test.value(fit, parameters) for test, fit in pairs))
                has_begun = all(fit[is_open].any() for fit in fits)
                waited = 0 if scores[-1] >= max(scores) else waited + has_begun
                bar.update()
                if waited == _PATIENCE and self._start is None:
                    break
        return float(lams[np.argmax(scores)])

    def _degrees_of_freedom(self, theta: Array) -> Array:
        """A lasso coefficient counts 1 unless it is 0 (Zou, Hastie and Tibshirani 2007)."""
        space, model = self._space, self._space.model
        is_sparse = _costs(self._space.model, self.hyperparameters) > 0
        is_used = ~is_sparse | (self.latent != 0)
        if len(model.penalised) == len(model.sparse) and not model.indexed:
            return is_used * 1.0
        totals = self._likelihood.expand(self.latent, space.parameters(theta), working_weights)
        noise = self.hyperparameters[0] if model.family.is_quadratic else 1.0
        gram = jax.tree.map(lambda part: part * noise**2, totals.gram)
        quadratic = Quadratic.at(self.latent, gram, totals.gradient)
        information = quadratic.gram.diagonal() / noise**2 + 1e-300
        mean, precision = space.normal_priors
        precision = precision + is_sparse * information * np.where(is_used, _FREED, _HELD)
        marginal = MarginalPosterior(space, quadratic, (mean, precision)).reweighted(~is_sparse)
        return np.where(is_sparse, is_used, marginal.conditional(theta).edf)

    def _fit_parameters(self, theta: Array) -> Array:
        space, model = self._space, self._space.model
        to_theta = space.spread[:, : len(model.family.free)]
        allowance = min(self.edf.sum(), model.count - 1) * model.family.noise_power / 2
        allowance = allowance * np.eye(1, to_theta.shape[1])[0] @ to_theta.T

        def expand(point: Array) -> Expansion:
            rows = self._likelihood.expand(self.latent, space.parameters(point), None)
            density, slope, curvature = space.expand_prior(point)
            if not np.isfinite(rows.value + density):
                return Expansion.impossible(point)
            gradient = to_theta @ rows.slope + slope + allowance
            hessian = to_theta @ rows.curvature @ to_theta.T + np.diag(curvature)
            return Expansion(point, rows.value + density + allowance @ point, gradient, hessian)

        return maximise(expand, theta, space.family_bounds(theta), _PARAMETER_GAIN).point


def nonsmooth_held_out(model: LatentModel, hyperparameters: Array, latent: Array) -> Array:
    """Return each training row's predictors from the other folds, with θ held: (K, rows)."""
    space, result = (
        UnconstrainedSpace(model, sampling=False),
        np.empty((len(model.predictors), len(model.rows))),
    )
    masks = folds(model, HELD_OUT_FOLDS)
    for fold, training in zip(masks, _split(model, masks, latent)[0], strict=True):
        solver = _Solver(space, training, space.theta(hyperparameters))
        fit = solver.solve(_costs(model, hyperparameters), latent, _PATH_TOLERANCE)
        result[:, fold] = model.training.take(fold).predictors(fit)
    return result


def _whole(model: LatentModel) -> RowPass | Squares:
    return (
        Squares(gaussian_quadratic(model))
        if model.family.is_quadratic
        else RowPass(model, model.family)
    )


def _split(
    model: LatentModel, masks: list[Array], anchor: Array
) -> tuple[Sequence[RowPass | Squares], Sequence[RowPass | Squares]]:
    """Return the likelihoods of the rows outside each fold, and of those in it."""
    if not model.family.is_quadratic:
        outside, inside = (
            [WeightedRowPass(Likelihood(model, model.family, share(mask))) for mask in masks]
            for share in (without, np.asarray)
        )
        return outside, inside

    def sums(mask: Array) -> Quadratic:
        block = model.rows.take(mask), model.training.take(mask)
        return squares_about(anchor, Likelihood(model, model.family, block=block))

    def squares(total: Quadratic) -> Squares:
        return Squares(anchored(anchor, total))

    own, others = [sums(mask) for mask in masks], []
    for i, mask in enumerate(masks):
        rest = reduce(added, own[:i] + own[i + 1 :])
        others.append(jax.tree.map(partial(np.multiply, without(mask).max()), rest))
    return list(map(squares, others)), list(map(squares, own))


def _costs(model: LatentModel, hyperparameters: Array) -> Array:
    costs = np.zeros(model.latent.size)
    for block in model.sparse:
        assert block.sparsity is not None
        costs[block.latent] = block.sparsity.slope / hyperparameters[block.hyperparameters[0]]
    return costs


class _Solver:
    """Minimises −log likelihood + ½βᵀPβ + Σ costs·|β| at one θ."""

    def __init__(
        self, space: UnconstrainedSpace, likelihood: RowPass | Squares, theta: Array
    ) -> None:
        self._model, self._likelihood = space.model, likelihood
        self._parameters = space.parameters(theta)
        self._mean, base = space.normal_priors
        self._prior = space.joint_prior(base, sparse=False).at(space.free(theta))
        self._expansion: tuple[Arrowhead, Array] | None = None

    def solve(self, costs: Array, start: Array, tolerance: float) -> Array:
        """Each Newton step solves a lasso on the likelihood's expansion."""
        family, goal = self._model.family, start
        if family.has_corner:
            return self._with_nonsmooth_loss(costs, tolerance)

        def height(latent: Array, is_expanded: bool = True) -> Evaluated[Totals | None]:
            totals = None
            if is_expanded:
                totals = self._likelihood.expand(latent, self._parameters, positive_weights)
            value = totals.value if totals else np.nan
            return Evaluated(latent, value - self._penalty(latent, costs), totals)

        def trials(current: Evaluated[Totals | None], _: Progress) -> Trials | None:
            nonlocal goal
            latent, value, totals = current
            if totals:
                quadratic = totals.quadratic(latent).about(self._mean)
                self._expansion = self._prior.added_to(quadratic.gram), quadratic.moment
            assert self._expansion is not None
            goal = self._mean + solve_lasso(*self._expansion, costs, latent - self._mean, tolerance)
            step = goal - latent
            is_near = totals and step @ self._expansion[0].times(step) < _SLACK * tolerance
            if family.is_quadratic or is_near:
                return None
            if totals:
                return backtracking(latent, step, value)
            value = self._likelihood.value(latent, self._parameters) - self._penalty(latent, costs)
            return chain(backtracking(latent, step, value), [(latent, -np.inf)])

        # The last solve's expansion gives the first step.
        last, outcome = newton(height(start, not self._expansion), height, trials, _ITERATIONS)
        return goal if outcome == "converged" else last.point

    def _penalty(self, latent: Array, costs: Array) -> float:
        centred = latent - self._mean
        return float(centred @ self._prior.times(centred) / 2 + costs @ np.abs(latent))

    def _with_nonsmooth_loss(self, costs: Array, tolerance: float) -> Array:
        assert isinstance(self._likelihood, RowPass)
        likelihood = self._likelihood.whole
        observed, precision, power = likelihood.data
        used, model = power > 0, likelihood.model
        columns = likelihood.columns if used.all() else likelihood.columns.take(used)
        corners = model.family.corners(
            observed[used], precision[used], model.family.supports.constrained(self._parameters)
        )
        lower, upper = power[used] * corners.lower, power[used] * corners.upper

        def added_to(matrix: Arrowhead, row_weights: Array) -> Arrowhead:
            return matrix.plus(
                columns.gram(row_weights[None, None], model.latent.size, model.latent.tail)
            )

        loss = Kinks(
            corners.targets - columns.predictors(self._mean)[0],
            lower,
            upper,
            lambda latent: columns.times(latent)[0],
            lambda duals: columns.transposed_times(duals[None], model.latent.size),
            added_to,
        )
        curvature = self._prior.added_to(likelihood.gram(np.zeros((1, 1, len(used)))))
        kinks = Kinks.absolute(costs).followed_by(loss)
        latent, slacks = minimise(curvature, np.zeros(model.latent.size), kinks, tolerance)
        if costs.any():
            latent = zeroed(latent, slacks, costs, added_to(curvature, (upper - lower) ** 2))
        return self._mean + latent
