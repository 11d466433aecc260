"""The mode of a model with a network, by damped Gauss–Newton steps from several starts."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import progress_bar
from bayesfound.inference.folds import folds_for_lam, without
from bayesfound.inference.laplace.smooth_mode import smooth_mode
from bayesfound.inference.newton import Evaluated, Progress, Trials, newton
from bayesfound.inference.rows.likelihood import Derivatives, Likelihood
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.columns import Columns
from bayesfound.linalg.factor import solve
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import anchored, held

# The weights' prior sd in the predictor's unit. Paths run from supple to stiff, because all
# weights at 0 is a local mode that a stiff start would never leave.
_SIZES = 20 * 0.5 ** np.arange(8)
_STARTS, _ALTERNATIONS = 4, 3
_PATIENCE = 3  # Cross-validation stops so many sizes after its best.
# The most steps of each kind of descent, and the rise in log density at which it stops.
_SUPPLE_STEPS, _FOLD_STEPS, _ROUGH_RISE = 30, 60, 0.01
_START_STEPS, _START_RISE = 100, 1e-3
_FINAL_STEPS, _FINAL_RISE = 300, 1e-8
_EASING, _STIFFENING = 3.0, 4.0  # Of the damping, after a good step and a bad one.
# The damping does not hold the other coefficients back, so in the end the whole step is cut.
_SHARES = np.minimum(1, 0.5 ** np.arange(-6, 20))


class Networks:
    """`hyperparameters` are those of the tangent at random weights: near enough to start from."""

    def __init__(self, model: LatentModel) -> None:
        self._model, self._space = model, UnconstrainedSpace(held(model), sampling=False)
        self._parts = [each for each in model.nonlinear if not each.is_radial]
        self._points = [each.term.inputs(model.rows) for each in self._parts]
        self._remainders = [
            each.term.remainder(points)
            for each, points in zip(self._parts, self._points, strict=True)
        ]
        self._likelihood = Likelihood(self._space.model, model.family.smoothed())
        self._own = model.network_places
        self._is_weight = self._space.members[self._own].any(axis=0)
        priors = {i: model.hyperparameters[i].prior for i in self._own}
        # A τ with the user's own prior goes to its mode, as any other scale does.
        self._open = [
            i for i, prior in priors.items() if prior and prior.kind in ("default", "flat")
        ]
        self._first = smooth_mode(self._space, None, exact=False)
        self.hyperparameters = self._space.hyperparameters(self._first.expansion.point)

    def at_mode(self) -> tuple[LatentModel, Array]:
        """Return the model with each λ given and each network anchored at the mode; and that."""
        model, rng = self._model, np.random.default_rng(0)
        sized = (
            self.sized(self._cross_validate(np.random.default_rng(1)))
            if self._open
            else self.hyperparameters
        )
        hyperparameters, lams = list(model.hyperparameters), dict(model.lams)
        for i in self._open:
            lam = lams[hyperparameters[i].label] = float(model.dispersion(sized) / sized[i] ** 2)
            hyperparameters[i] = replace(hyperparameters[i], prior=None, lam=lam)
        model = replace(model, hyperparameters=tuple(hyperparameters), lams=lams)
        latent = max((self.fit(sized, rng) for _ in range(_STARTS)), key=lambda fit: fit[0])[1]
        for _ in range(_ALTERNATIONS):  # The hyperparameters and the weights depend on each other.
            space = UnconstrainedSpace(held(anchored(model, latent)), sampling=False)
            sized = space.hyperparameters(smooth_mode(space, latent, exact=False).expansion.point)
            latent = self._descend(self._likelihood, sized, latent, _FINAL_STEPS, _FINAL_RISE)[1]
        return anchored(model, latent), latent

    def fit(self, hyperparameters: Array, rng: np.random.Generator) -> tuple[float, Array]:
        """Return the log density and latent vector at one local mode."""
        supple = hyperparameters.copy()
        least = [_SIZES[1] * self._model.hyperparameters[i].typical for i in self._own]
        supple[self._own] = np.maximum(hyperparameters[self._own], least)
        latent = self._descend(
            self._likelihood, supple, self._start(rng), _SUPPLE_STEPS, _ROUGH_RISE
        )[1]
        return self._descend(self._likelihood, hyperparameters, latent, _START_STEPS, _START_RISE)

    def sized(self, size: float) -> Array:
        """Return the hyperparameters, with each τ to be cross-validated at this many units."""
        hyperparameters = self.hyperparameters.copy()
        hyperparameters[self._open] = [
            size * self._model.hyperparameters[i].typical for i in self._open
        ]
        return hyperparameters

    def _start(self, rng: np.random.Generator) -> Array:
        latent = self._first.latent.copy()
        for each in self._parts:
            latent[each.latent] = each.term.start(rng)
        return latent

    def _cross_validate(self, rng: np.random.Generator) -> float:
        """Return the size of the weights with the best held-out likelihood."""
        linear, family = self._space.model, self._likelihood.family
        folds = folds_for_lam(linear, self._parts[0].label)
        trainings = [Likelihood(linear, family, without(fold)) for fold in folds]
        tests = [Likelihood(linear, family, fold) for fold in folds]
        fits, scores = [self._start(rng) for _ in folds], list[float]()
        with progress_bar(len(_SIZES), "Choosing lam") as bar:
            for hyperparameters in map(self.sized, _SIZES):
                pairs = zip(trainings, fits, strict=True)
                fits = [
                    self._descend(own, hyperparameters, fit, _FOLD_STEPS, _ROUGH_RISE)[1]
                    for own, fit in pairs
                ]
                pairs = zip(tests, fits, strict=True)
                scores.append(
                    sum(self._expand(own, hyperparameters, fit)[1].value for own, fit in pairs)
                )
                bar.update()
                if len(scores) - np.argmax(scores) > _PATIENCE:
                    break
        return float(_SIZES[np.argmax(scores)])

    def _descend(
        self,
        likelihood: Likelihood,
        hyperparameters: Array,
        latent: Array,
        steps: int,
        tolerance: float,
    ) -> tuple[float, Array]:
        """Levenberg and Marquardt's method, with the damping on the networks' weights alone."""
        model, (mean, base) = self._model, self._space.normal_priors
        prior = self._space.joint_prior(base).at(model.supports.unconstrained(hyperparameters))
        resistance, damping = self._is_weight / model.latent.spreads**2, _EASING

        def height(at: Array) -> Evaluated[tuple[Likelihood, Derivatives]]:
            tangent, rows = self._expand(likelihood, hyperparameters, at)
            return Evaluated(
                at, rows.value - (at - mean) @ prior.times(at - mean) / 2, (tangent, rows)
            )

        def damped(current: Evaluated[tuple[Likelihood, Derivatives]]) -> Trials:
            nonlocal damping
            (tangent, rows), at = current.found, current.point
            curvature = prior.added_to(tangent.gram(rows.working))
            slope = tangent.transposed_times(rows.score) - prior.times(at - mean)
            damping /= _EASING
            for share in _SHARES:
                step = solve(curvature.plus_diagonal(damping * resistance).factor(), slope)
                yield at + share * step, np.nextafter(current.value, np.inf)
                damping *= _STIFFENING

        def trials(current: Evaluated[Any], last: Progress) -> Trials | None:
            return None if last.rise < tolerance else damped(current)

        found = newton(height(latent), height, trials, steps)[0]
        return found.value, found.point

    def _expand(
        self, likelihood: Likelihood, hyperparameters: Array, latent: Array
    ) -> tuple[Likelihood, Derivatives]:
        tangent = likelihood.with_columns(self._tangent(latent))
        return tangent, tangent.expand(latent, self._model.family.unconstrained(hyperparameters))

    def _tangent(self, latent: Array) -> Columns:
        first = self._likelihood.columns
        offset, dense = first.offset.copy(), [part.copy() for part in first.dense]
        for each, points, before in zip(self._parts, self._points, self._remainders, strict=True):
            term, k = replace(each.term, anchor=latent[each.latent]), each.predictor
            columns, start = term.columns(points), each.latent.start - first.runs[k].start
            dense[k][:, start : start + term.width] = columns
            offset[:, k] += term.values(points, term.anchor) - columns @ term.anchor - before
        return replace(first, offset=offset, dense=tuple(dense))
