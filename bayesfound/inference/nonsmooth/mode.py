"""The exact mode where the lasso's prior or the likelihood has a corner."""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import added, progress_bar
from bayesfound.inference.conditional import Quadratic
from bayesfound.inference.folds import HELD_OUT_FOLDS, folds, folds_for_lam, without
from bayesfound.inference.gaussian import gaussian_quadratic
from bayesfound.inference.marginal import Local, Target
from bayesfound.inference.nonsmooth.interior import Kinks, minimise
from bayesfound.inference.nonsmooth.lasso import solve_lasso, zeroed
from bayesfound.inference.optimise import maximise
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import Passes, PassesOver, positive_weights, working_weights
from bayesfound.inference.rows.squares import Squares, anchored, squares_about
from bayesfound.inference.unconstrained import Axes
from bayesfound.linalg.arrowhead import Bordered
from bayesfound.model.latent_model import Spec

_TOLERANCE = 1e-13
_PATH_TOLERANCE = 1e-7
_PATH = 0.75 ** np.arange(48)
_PATIENCE = 4


class KinkedMode:
    """The coefficients' mode, with the other terms' τ held at `theta`.

    The family's parameters maximise the likelihood there, with an allowance for the edf. If the
    likelihood has several modes, every search begins at `start`, which is the best of them.
    """

    def __init__(self, axes: Axes, theta: Array, start: Array | None = None) -> None:
        self._axes, self._start, spec = axes, start, axes.spec
        self._likelihood = _whole(spec)
        self._open = [b.scales[0] for b in spec.sparse if spec.scales[b.scales[0]].is_learned]
        self._lam, self.latent = np.nan, np.zeros(spec.size)
        if self._open:
            self._lam = 1e3 * self._greatest_lam(theta)
            settled = self._settle(theta, 0.3)
            theta = settled if start is None else theta
            self._lam = self._cross_validate(theta)
        self.latent = self.latent if start is None else start
        self._settle(theta, 1e-5)

    def _settle(self, theta: Array, tolerance: float) -> Array:
        """Solve for the coefficients and the family's parameters in turn, and return θ."""
        axes = self._axes
        # If every prior scales with φ, it only sets the solver's units.
        if (
            axes.spec.family.noise_power
            and axes.is_family.all()
            and not axes.normal_priors[1].any()
        ):
            tolerance = 3.0
        for _ in range(10):
            self.scales = self._scales(theta, self._lam)
            solver = _Solver(axes, self._likelihood, theta)
            self.latent = solver.solve(
                _costs(self._axes.spec, self.scales), self.latent, _TOLERANCE
            )
            self.edf = self._degrees_of_freedom(theta)
            previous, theta = theta, self._fit_parameters(theta) if axes.is_family.any() else theta
            if np.abs(theta - previous).max(initial=0) < tolerance:
                break
        self.scales = self._scales(theta, self._lam)
        return theta

    def _greatest_lam(self, theta: Array) -> float:
        """Return the λ below which a lasso coefficient would leave 0, from the present fit."""
        pulls = np.abs(
            self._likelihood.expand(self.latent, self._axes.parameters(theta), None).gradient
        )
        unit = _costs(self._axes.spec, self._scales(theta, 1.0))
        is_open = self._axes.members[self._open].any(axis=0)
        return float((pulls[is_open] / unit[is_open]).max()) or 1.0

    def _scales(self, theta: Array, lam: float) -> Array:
        scales, spec = self._axes.scales(theta), self._axes.spec
        for i in self._open:
            scales[i] = spec.scales[i].at(lam, spec.dispersion(scales))
        return scales

    def _cross_validate(self, theta: Array) -> float:
        """Return the λ with the best held-out likelihood, along a path down from the empty fit."""
        axes, spec = self._axes, self._axes.spec
        trainings, tests = _split(spec, folds_for_lam(spec, "the lasso"), self.latent)
        solvers = [_Solver(axes, each, theta) for each in trainings]
        parameters, fits = axes.parameters(theta), [self.latent] * len(tests)
        is_open = axes.members[self._open].any(axis=0)
        lams, scores, waited = 1.5 * self._greatest_lam(theta) * _PATH, [], 0
        with progress_bar(len(lams), "Choosing lam") as bar:
            for lam in lams:
                costs = _costs(self._axes.spec, self._scales(theta, lam))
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
        axes, spec = self._axes, self._axes.spec
        is_sparse = _costs(self._axes.spec, self.scales) > 0
        is_used = ~is_sparse | (self.latent != 0)
        if len(spec.shrunk) == len(spec.sparse) and not spec.pooled:
            return is_used * 1.0
        totals = self._likelihood.expand(self.latent, axes.parameters(theta), working_weights)
        noise = self.scales[0] if spec.family.is_quadratic else 1.0
        gram = Bordered(*(part * noise**2 for part in totals.gram))
        quadratic = Quadratic.at(self.latent, gram, totals.gradient)
        information = quadratic.gram.diagonal() / noise**2 + 1e-300
        mean, precision = axes.normal_priors
        precision = precision + is_sparse * information * np.where(is_used, 1e-9, 1e12)
        target = Target(axes, quadratic, (mean, precision)).reweighted(~is_sparse)
        return np.where(is_sparse, is_used, target.conditional(theta).edf)

    def _fit_parameters(self, theta: Array) -> Array:
        axes, spec = self._axes, self._axes.spec
        to_theta = axes.spread[:, : len(spec.family.free)]
        allowance = min(self.edf.sum(), spec.count - 1) * spec.family.noise_power / 2
        allowance = allowance * np.eye(1, to_theta.shape[1])[0] @ to_theta.T

        def expand(point: Array) -> Local:
            rows = self._likelihood.expand(self.latent, axes.parameters(point), None)
            density, slope, curvature = axes.expand_prior(point)
            if not np.isfinite(rows.value + density):
                return Local.impossible(point)
            gradient = to_theta @ rows.slope + slope + allowance
            hessian = to_theta @ rows.curvature @ to_theta.T + np.diag(curvature)
            return Local(point, rows.value + density + allowance @ point, gradient, hessian)

        return maximise(expand, theta, axes.family_bounds(theta), 1e-12).point


def kinked_held_out(spec: Spec, scales: Array, latent: Array) -> Array:
    """Return each training row's predictors from the other folds, at these scales: (K, rows)."""
    axes, result = Axes(spec, sampling=False), np.empty((len(spec.predictors), len(spec.rows)))
    masks = folds(spec, HELD_OUT_FOLDS)
    for fold, training in zip(masks, _split(spec, masks, latent)[0], strict=True):
        solver = _Solver(axes, training, axes.theta(scales))
        fit = solver.solve(_costs(spec, scales), latent, _PATH_TOLERANCE)
        result[:, fold] = spec.training.take(fold).predictors(fit)
    return result


def _whole(spec: Spec) -> Passes | Squares:
    return (
        Squares(gaussian_quadratic(spec)) if spec.family.is_quadratic else Passes(spec, spec.family)
    )


def _split(
    spec: Spec, masks: list[Array], anchor: Array
) -> tuple[Sequence[Passes | Squares], Sequence[Passes | Squares]]:
    """Return the likelihoods of the rows outside each fold, and of those in it."""
    if not spec.family.is_quadratic:
        outside, inside = (
            [PassesOver(Likelihood(spec, spec.family, share(mask))) for mask in masks]
            for share in (without, np.asarray)
        )
        return outside, inside

    def sums(mask: Array) -> Quadratic:
        block = spec.rows.take(mask), spec.training.take(mask)
        return squares_about(anchor, Likelihood(spec, spec.family, block=block))

    def squares(total: Quadratic) -> Squares:
        return Squares(anchored(anchor, total))

    own, others = [sums(mask) for mask in masks], []
    for i, mask in enumerate(masks):
        rest = reduce(added, own[:i] + own[i + 1 :])
        others.append(jax.tree.map(partial(np.multiply, without(mask).max()), rest))
    return list(map(squares, others)), list(map(squares, own))


def _costs(spec: Spec, scales: Array) -> Array:
    costs = np.zeros(spec.size)
    for block in spec.sparse:
        assert block.sparsity is not None
        costs[block.latent] = block.sparsity.slope / scales[block.scales[0]]
    return costs


class _Solver:
    """Minimises −log likelihood + ½βᵀPβ + Σ costs·|β| at one θ."""

    def __init__(self, axes: Axes, likelihood: Passes | Squares, theta: Array) -> None:
        self._spec, self._likelihood = axes.spec, likelihood
        self._parameters = axes.parameters(theta)
        self._mean, base = axes.normal_priors
        self._prior = axes.penalties(base, sparse=False).at(axes.free(theta))
        self._expansion: tuple[Bordered, Array] | None = None

    def solve(self, costs: Array, start: Array, tolerance: float) -> Array:
        family, likelihood, latent = self._spec.family, self._likelihood, start
        if family.has_corner:
            return self._with_kinked_loss(costs, tolerance)
        # The last solve's expansion gives the first step.
        totals = (
            None
            if self._expansion
            else likelihood.expand(latent, self._parameters, positive_weights)
        )
        for _ in range(100):
            if totals:
                quadratic = totals.quadratic(latent).about(self._mean)
                self._expansion = self._prior.added_to(quadratic.gram), quadratic.moment
            assert self._expansion is not None
            goal = self._mean + solve_lasso(*self._expansion, costs, latent - self._mean, tolerance)
            step = goal - latent
            if family.is_quadratic or (
                totals and step @ self._expansion[0].times(step) < 1e3 * tolerance
            ):
                return goal
            value = totals.value if totals else likelihood.value(latent, self._parameters)
            current = value - self._penalty(latent, costs)
            for share in [*0.5 ** np.arange(40), 0.0]:
                trial = goal if share == 1 else latent + share * step
                totals = likelihood.expand(trial, self._parameters, positive_weights)
                if totals.value - self._penalty(trial, costs) >= current - 1e-13 * abs(current):
                    break
            latent = trial
        return latent

    def _penalty(self, latent: Array, costs: Array) -> float:
        centred = latent - self._mean
        return float(centred @ self._prior.times(centred) / 2 + costs @ np.abs(latent))

    def _with_kinked_loss(self, costs: Array, tolerance: float) -> Array:
        assert isinstance(self._likelihood, Passes)
        likelihood = self._likelihood.whole
        observed, precision, power = likelihood.data
        used, spec = power > 0, likelihood.spec
        columns = likelihood.columns if used.all() else likelihood.columns.take(used)
        corners = spec.family.corners(observed[used], precision[used], np.exp(self._parameters))
        lower, upper = power[used] * corners.lower, power[used] * corners.upper

        def added_to(matrix: Bordered, row_weights: Array) -> Bordered:
            gram = columns.gram(row_weights[None, None], spec.size, spec.last)
            return Bordered(*map(np.add, matrix, gram, strict=True))

        loss = Kinks(
            corners.targets - columns.predictors(self._mean)[0],
            lower,
            upper,
            lambda latent: columns.times(latent)[0],
            lambda duals: columns.transposed_times(duals[None], spec.size),
            added_to,
        )
        curvature = self._prior.added_to(likelihood.gram(np.zeros((1, 1, len(used)))))
        kinks = Kinks.absolute(costs).followed_by(loss)
        latent, slacks = minimise(curvature, np.zeros(spec.size), kinks, tolerance)
        if costs.any():
            latent = zeroed(latent, slacks, costs, added_to(curvature, (upper - lower) ** 2))
        return self._mean + latent
