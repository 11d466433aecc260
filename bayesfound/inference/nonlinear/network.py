"""The mode of a model with a network, by damped Gauss–Newton steps from several starts."""

from dataclasses import replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import progress_bar
from bayesfound.inference.folds import folds_for_lam, without
from bayesfound.inference.laplace.smooth_mode import smooth_mode
from bayesfound.inference.rows.likelihood import Derivatives, Likelihood
from bayesfound.inference.unconstrained import Axes, unconstrained
from bayesfound.linalg.columns import Columns
from bayesfound.model.latent_model import Spec
from bayesfound.model.linearisation import anchored, held
from bayesfound.terms.dictionary import Nonlinear

# The weights' prior sd in the predictor's unit. Paths run from supple to stiff, because all
# weights at 0 is a local mode that a stiff start would never leave.
_SIZES = 20 * 0.5 ** np.arange(8)
_STARTS = 4


class Networks:
    """`scales` are those of the tangent at random weights, which is close enough to start from."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._axes = spec, Axes(held(spec), sampling=False)
        self._parts = [each for each in spec.flexible if not each.is_radial]
        self._points = [each.term.inputs(spec.rows) for each in self._parts]
        self._remainders = [
            each.term.remainder(points)
            for each, points in zip(self._parts, self._points, strict=True)
            if isinstance(each.term, Nonlinear)
        ]
        self._likelihood = Likelihood(self._axes.spec, spec.family.smoothed())
        self._own = spec.network_scales
        self._is_weight = self._axes.members[self._own].any(axis=0)
        priors = {i: spec.scales[i].prior for i in self._own}
        # A τ with the user's own prior goes to its mode, as any other scale does.
        self._open = [
            i for i, prior in priors.items() if prior and prior.kind in ("default", "flat")
        ]
        self._first = smooth_mode(self._axes, None, exact=False)
        self.scales = self._axes.scales(self._first.local.point)

    def at_mode(self) -> tuple[Spec, Array]:
        """Return the model with each λ given and each network anchored at the mode; and that."""
        spec, rng = self._spec, np.random.default_rng(0)
        sized = (
            self.sized(self._cross_validate(np.random.default_rng(1)))
            if self._open
            else self.scales
        )
        scales, lams = list(spec.scales), dict(spec.lams)
        for i in self._open:
            lam = lams[scales[i].label] = float(spec.dispersion(sized) / sized[i] ** 2)
            scales[i] = replace(scales[i], prior=None, lam=lam)
        spec = replace(spec, scales=tuple(scales), lams=lams)
        latent = max((self.fit(sized, rng) for _ in range(_STARTS)), key=lambda fit: fit[0])[1]
        for _ in range(3):  # The other scales and the weights depend on each other.
            axes = Axes(held(anchored(spec, latent)), sampling=False)
            sized = axes.scales(smooth_mode(axes, latent, exact=False).local.point)
            latent = self._descend(self._likelihood, sized, latent, 300, 1e-8)[1]
        return anchored(spec, latent), latent

    def fit(self, scales: Array, rng: np.random.Generator) -> tuple[float, Array]:
        """Return the log density and latent vector at one local mode."""
        supple = scales.copy()
        least = [_SIZES[1] * self._spec.scales[i].typical for i in self._own]
        supple[self._own] = np.maximum(scales[self._own], least)
        latent = self._descend(self._likelihood, supple, self._start(rng), 30, 0.01)[1]
        return self._descend(self._likelihood, scales, latent, 100, 1e-3)

    def sized(self, size: float) -> Array:
        """Return the scales with each τ that is to be cross-validated at this many of its units."""
        scales = self.scales.copy()
        scales[self._open] = [size * self._spec.scales[i].typical for i in self._open]
        return scales

    def _start(self, rng: np.random.Generator) -> Array:
        latent = self._first.latent.copy()
        for each in self._parts:
            assert isinstance(each.term, Nonlinear)
            latent[each.latent] = each.term.start(rng)
        return latent

    def _cross_validate(self, rng: np.random.Generator) -> float:
        """Return the size of the weights with the best held-out likelihood."""
        linear, family = self._axes.spec, self._likelihood.family
        folds = folds_for_lam(linear, self._parts[0].label)
        trainings = [Likelihood(linear, family, without(fold)) for fold in folds]
        tests = [Likelihood(linear, family, fold) for fold in folds]
        fits, scores = [self._start(rng) for _ in folds], list[float]()
        with progress_bar(len(_SIZES), "Choosing lam") as bar:
            for scales in map(self.sized, _SIZES):
                pairs = zip(trainings, fits, strict=True)
                fits = [self._descend(own, scales, fit, 60, 0.01)[1] for own, fit in pairs]
                pairs = zip(tests, fits, strict=True)
                scores.append(sum(self._expand(own, scales, fit)[1].value for own, fit in pairs))
                bar.update()
                if len(scores) - np.argmax(scores) > 3:
                    break
        return float(_SIZES[np.argmax(scores)])

    def _descend(
        self, likelihood: Likelihood, scales: Array, latent: Array, steps: int, tolerance: float
    ) -> tuple[float, Array]:
        """Levenberg and Marquardt's method, with the damping on the networks' weights alone."""
        spec, (mean, base) = self._spec, self._axes.normal_priors
        prior = self._axes.penalties(base).at(unconstrained(scales, spec.is_correlation))
        resistance, damping = self._is_weight / spec.spreads**2, 1.0

        def height(at: Array) -> tuple[float, Likelihood, Derivatives]:
            tangent, rows = self._expand(likelihood, scales, at)
            return rows.value - (at - mean) @ prior.times(at - mean) / 2, tangent, rows

        current, tangent, rows = height(latent)
        for _ in range(steps):
            curvature = prior.added_to(tangent.gram(rows.working))
            slope = tangent.transposed_times(rows.score) - prior.times(latent - mean)
            for share in np.minimum(1, 0.5 ** np.arange(-6, 20)):
                step = share * curvature.plus_diagonal(damping * resistance).factor().solve(slope)
                if (trial := height(latent + step))[0] > current:
                    break
                damping *= 4
            else:
                break
            gain, latent, (current, tangent, rows) = trial[0] - current, latent + step, trial
            damping /= 3
            if gain < tolerance:
                break
        return current, latent

    def _expand(
        self, likelihood: Likelihood, scales: Array, latent: Array
    ) -> tuple[Likelihood, Derivatives]:
        tangent = likelihood.with_columns(self._tangent(latent))
        return tangent, tangent.expand(latent, np.log(scales[: len(self._spec.family.free)]))

    def _tangent(self, latent: Array) -> Columns:
        first = self._likelihood.columns
        offset, dense = first.offset.copy(), [part.copy() for part in first.dense]
        for each, points, before in zip(self._parts, self._points, self._remainders, strict=True):
            assert isinstance(each.term, Nonlinear)
            term, k = replace(each.term, anchor=latent[each.latent]), each.predictor
            columns, start = term.columns(points), each.latent.start - first.runs[k].start
            dense[k][:, start : start + term.width] = columns
            offset[:, k] += term.values(points, term.anchor) - columns @ term.anchor - before
        return replace(first, offset=offset, dense=tuple(dense))
