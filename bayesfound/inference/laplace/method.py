"""Laplace's method: the coefficients' mode at θ by penalised Newton steps, and θ's marginal."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.laplace.adjusted_profile import AdjustedMode, adjusted_mode
from bayesfound.inference.laplace.conditional_mode import ConditionalMode
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.modes import climb_from, find_modes, require_modes, spread_starts
from bayesfound.inference.newton import Evaluated, Progress, Trials, backtracking, newton
from bayesfound.inference.normal_approximation import OtherPriors
from bayesfound.inference.optimise import Expansion, maximise, near_zero
from bayesfound.inference.rows.kernels import compile_together
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import RowPass, Totals, observed_weights, working_weights
from bayesfound.inference.unconstrained import UnconstrainedSpace

ROUGH_GAIN, _START_GAIN, TIGHT_GAIN = 0.1, 0.01, 1e-9  # Tolerances, in log density.
_ITERATIONS = 100
_HIDDEN_GAIN = 1e-3  # Rounding error can hide this much from a line search.
_COLLAPSE, _COLLAPSED_LEVERAGE = 16.0, 0.9  # A weight grows so much as σ falls to a quarter.
_AMPLE = 100  # Rows for each coefficient.
_STALE_SKEW = 1e-4  # In posterior sds.
_SAMPLED_ROWS, _MOST_SAMPLED = 8192, 2**18
_ROWS_PER_COLUMN, _ROWS_PER_SAMPLED, _MANY_SAMPLES = 20, 32, 4
_DIFFERENCE = 2e-3  # In a log parameter: well above the noise of a gradient.
# In a predictor's units: a start that is near, a move that can be predicted, and a wild start.
_NEAR_SHIFT, _PREDICTABLE_SHIFT, _WILD_START = 0.2, 0.3, 1e3
_NEAR_THETA = 2.01  # Just over `maximise`'s longest Newton step.
_SHORTEST_SECANT, _LONGEST_SECANT = 1e-5, 0.5
_SPREAD_STARTS = 3  # Those tried besides the adjusted mode.


class Laplace:
    """Each search starts from the last one's result."""

    def __init__(self, space: UnconstrainedSpace, start: Array | None, tolerance: float) -> None:
        self.space, self.tolerance, self.others = space, tolerance, OtherPriors(space.model)
        self.passes, self._given = RowPass(space.model, space.model.family.smoothed()), start
        self._last: ConditionalMode | None = None
        self._skewed: ConditionalMode | None = None
        self._visited: dict[bytes, Array] = {}
        self._secant: tuple[Expansion, Array] | None = None

    @cached_property
    def of_sample(self) -> Laplace | None:
        """The same method on a sample, if the rows are many."""
        model = self.space.model
        count = max(
            _SAMPLED_ROWS,
            _ROWS_PER_COLUMN * model.latent.dense_size,
            min(len(model.rows) // _ROWS_PER_SAMPLED, _MOST_SAMPLED),
        )
        if len(model.rows) <= _MANY_SAMPLES * count or model.family.modelled:
            return None
        sample = UnconstrainedSpace(
            replace(model, rows=model.rows.sample(count)), self.space.sampling
        )
        return Laplace(sample, self._given, self.tolerance)

    @cached_property
    def start(self) -> Array:
        """The given start, or else a sample's mode, which saves most of the passes."""
        model, start = self.space.model, self._given
        sample = self.of_sample if start is None else None
        if sample and (found := sample.settle(self.space.typical, ROUGH_GAIN)):
            start = found.latent + found.step
            start = (
                start if np.abs(start / model.latent.spreads).max(initial=0) < _WILD_START else None
            )
        return self.others.inside(np.zeros(model.latent.size) if start is None else start)

    def settle(self, theta: Array, tolerance: float | None = None) -> ConditionalMode | None:
        """Climb until a step would gain less than the tolerance. None if no mode is reached."""
        parameters, tolerance = self.space.parameters(theta), tolerance or self.tolerance
        compile_together(self.passes.family)
        last = self._last
        if last and last.is_within(tolerance) and np.array_equal(last.theta, theta):
            return last
        mean, base = self.space.normal_priors
        prior = self.space.joint_prior(self.others.without(base)).at(self.space.free(theta))

        settled: ConditionalMode | None = None

        def height(latent: Array) -> Evaluated[Totals]:
            rows, centred = self.passes.expand(latent, parameters, observed_weights), latent - mean
            total = rows.value - centred @ prior.times(centred) / 2 + self.others.density(latent)
            return Evaluated(latent, total, rows)

        def trials(current: Evaluated[Totals], _: Progress) -> Trials | None:
            nonlocal settled
            settled = self._expand(theta, current.point, current.found)
            if not settled or settled.is_within(tolerance):
                return None
            return backtracking(current.point, settled.step, current.value, settled.gain)

        starts = (each for each in map(height, self._starts(theta)) if np.isfinite(each.value))
        if not (start := next(starts, None)):
            return None
        outcome = newton(start, height, trials, _ITERATIONS)[1]
        is_lost = outcome == "stalled" and settled and settled.gain > _HIDDEN_GAIN
        if not settled or is_lost or outcome == "exhausted":
            return None
        self._last = settled
        if not self.space.model.family.is_log_concave:  # Another start could end at another mode.
            self._visited[theta.tobytes()] = settled.latent
        return settled

    def settled(self, theta: Array) -> ConditionalMode:
        settled = self.settle(theta)
        if not settled and self._last:  # With a formula for σ, the last result can lead astray.
            self._last = None
            settled = self.settle(theta)
        if not settled:
            raise BayesfoundError(
                "The coefficients have no mode that can be found. Check that the link can reach "
                "the response's values and that the priors allow them; with flat priors, look for "
                "separation or use the defaults."
            )
        return settled

    def expand(self, theta: Array) -> Expansion:
        """Expand log p(θ | y), with the observed Hessian in the determinant (Wood 2011).

        The gradient is exact. The Hessian is that of the quadratic expansion, plus what the
        changes in the gradient have shown it to lack.
        """
        if not (settled := self.settle(theta)):
            return Expansion.impossible(theta)
        space, fit, rows = self.space, settled.fit, settled.totals
        in_latent, in_parameters = self._skew_at(settled)
        to_theta = space.spread[:, : len(in_parameters)]
        # Scaling all the weights by this much changes the determinant as the parameters do.
        edf = fit.edf.sum()
        direction = to_theta @ in_parameters / edf if edf > 1e-9 else np.zeros(len(theta))
        frozen = settled.marginal.with_noise(direction, theta).expand(theta, fit)

        pull = fit.covariance_times(in_latent)
        joint = settled.marginal.joint_prior
        moved = (
            2 * space.spread @ joint.slopes(space.free(theta), joint.products(pull, fit.mean))[0]
        )
        moved += to_theta @ rows.mixed @ (pull + settled.step)
        own = self.others.excess(settled.marginal, settled.latent + settled.step)
        value = frozen.value + rows.value + in_latent @ settled.step + own
        tiny = near_zero(frozen) & ~space.is_family
        curvature = rows.curvature
        if not space.model.family.is_orthogonal:
            curvature = curvature + rows.mixed @ settled.shear.T
        hessian = frozen.hessian + to_theta @ curvature @ to_theta.T + np.diag(2 * tiny * moved)
        expansion = Expansion(
            theta, value, frozen.gradient + to_theta @ rows.slope + moved, hessian
        )
        return (
            self._corrected(expansion, tiny) if np.isfinite(value) else Expansion.impossible(theta)
        )

    def measured(self, theta: Array) -> Expansion:
        """Expand at a mode, with a Hessian that is fit for standard errors.

        Secant updates only steer a search. The family's parameters get differences of gradients.
        """

        def afresh(point: Array) -> Expansion:
            self._secant = None
            return self.expand(point)

        expansion = afresh(theta)
        for axis in np.flatnonzero(self.space.is_family):
            moved = afresh(theta - _DIFFERENCE * np.eye(len(theta))[axis])
            if np.isfinite(moved.value):
                slopes = (expansion.gradient - moved.gradient) / _DIFFERENCE
                expansion.hessian[axis], expansion.hessian[:, axis] = slopes, slopes
        return expansion

    @cached_property
    def adjusted(self) -> AdjustedMode:
        return adjusted_mode(self.space, self.passes, self.start)

    def modes(self, tolerance: float) -> list[Expansion]:
        """Return the distinct maxima of θ's marginal, best first; none if σ collapses in all."""
        space, family, theta, starts = self.space, self.space.model.family, self.space.typical, []
        if family.modelled:
            theta, self.start, self._last = self.adjusted.theta, self.adjusted.latent, None
        # If the start is near, the first expansion already shows where the modes lie.
        first = (
            self.settle(theta, np.inf)
            if len(space.model.rows) > _MANY_SAMPLES * _SAMPLED_ROWS
            else None
        )
        if not (first and first.shift(first.step) < _NEAR_SHIFT):
            first = self.settle(theta, ROUGH_GAIN)
        if first:
            if family.parameters:
                # The family's parameters decide what counts as noise, so they settle first.
                held = ~space.is_family if space.is_family.any() else None
                starts = [
                    (start, held) for start, _ in spread_starts(first.positive_marginal(), 1.0)
                ]
                if len(space.model.rows) > _AMPLE * space.model.latent.size and not family.modelled:
                    supple = max((start for start, _ in starts), key=np.sum)
                    return self.modes_near(supple, tolerance)
            else:
                starts = [(mode.point, None) for mode in find_modes(first.marginal, _START_GAIN)]
            self.start = self.start if family.modelled else first.latent
            self._last = None if family.parameters else first
        if not family.modelled:
            return require_modes(climb_from(starts, self.expand, space, tolerance))
        found = climb_from([(theta, None), *starts[:_SPREAD_STARTS]], self.expand, space, tolerance)
        return [mode for mode in found if not self._has_collapsed(mode.point)]

    def modes_near(self, start: Array, tolerance: float) -> list[Expansion]:
        """Return the maxima that the expansion at a start shows, once the noise has settled there.

        Among many rows even a supple fit shows the noise, so one such start is enough.
        """
        space = self.space
        theta = maximise(self.expand, start, space.family_bounds(start), ROUGH_GAIN).point
        found = find_modes(marginal := self.settled(theta).positive_marginal(), _START_GAIN)
        here = marginal.expand(np.where(space.is_family, found[0].point, theta))
        found = [here] if here.value > found[0].value else found
        starts = [(np.where(space.is_family, theta, mode.point), None) for mode in found]
        modes = require_modes(climb_from(starts, self.expand, space, tolerance))
        return [
            m for m in modes if not (space.model.family.modelled and self._has_collapsed(m.point))
        ]

    def _has_collapsed(self, theta: Array) -> bool:
        """Whether the mean passes through rows whose σ is far below the balanced fit's."""
        self._last = None
        if not (settled := self.settle(theta)):
            return True
        latent, parameters, covariance = settled.latent, settled.parameters, settled.fit.covariance
        before = self.adjusted.latent, self.space.parameters(self.space.typical)

        def collapsed(block: Likelihood) -> int:
            weights = block.expand(latent, parameters).working[0, 0]
            is_sharp = weights > _COLLAPSE * block.expand(*before).working[0, 0]
            leverages = weights * block.columns.covariances(covariance)[0, 0]
            return int((is_sharp & (leverages > _COLLAPSED_LEVERAGE)).any())

        return bool(self.passes.fold(collapsed))

    def _skew_at(self, settled: ConditionalMode) -> tuple[Array, Array]:
        """Among many rows the skew is slight and steady, and an earlier one saves a pass."""
        if (known := self._skewed) and not settled.parameters.size:
            size = np.sqrt(known.skew[0] @ known.fit.covariance_times(known.skew[0]))  # In sds.
            change = np.abs(settled.fit.edf - known.fit.edf).sum() / max(known.fit.edf.sum(), 1e-9)
            if size * (change + known.shift(settled.latent - known.latent)) < _STALE_SKEW:
                return known.skew
        self._skewed = settled
        return settled.skew

    def _starts(self, theta: Array) -> Iterator[Array]:
        if (known := self._visited.get(theta.tobytes())) is not None:
            yield known
        if last := self._last:
            predicted = last.marginal.to_latent(last.marginal.conditional(theta).mean)
            is_near = np.abs(theta - last.theta).max(initial=0) <= _NEAR_THETA
            if is_near or (
                not last.parameters.size
                and last.shift(predicted - last.latent) < _PREDICTABLE_SHIFT
            ):
                yield self.others.inside(predicted)
        yield self.start
        yield self.others.inside(np.zeros(self.space.model.latent.size))

    def _expand(self, theta: Array, latent: Array, totals: Totals) -> ConditionalMode | None:
        for is_observed in (True, False):
            if not is_observed:
                totals = self.passes.expand(latent, self.space.parameters(theta), working_weights)
            marginal = MarginalPosterior(self.space, totals.quadratic(latent))
            fit, cornered = marginal.conditional(theta), list[int]()
            if np.isfinite(fit.log_density):
                if self.others.coordinates:
                    marginal, cornered = self.others.matching_normal(marginal, theta, latent)
                    fit = marginal.conditional(theta)
                step = self.others.inside(marginal.to_latent(fit.mean)) - latent
                gain = step @ (marginal.quadratic.gram.times(step) + fit.prior.times(step))
                return ConditionalMode(
                    theta,
                    latent,
                    step,
                    gain,
                    totals,
                    is_observed,
                    marginal,
                    fit,
                    cornered,
                    self.passes,
                )
        return None

    def _corrected(self, expansion: Expansion, tiny: Array) -> Expansion:
        """Powell's symmetric secant update of the Hessian's error, from short steps only."""
        error = np.zeros_like(expansion.hessian)
        if self._secant:
            previous, error = self._secant
            step = np.where(tiny, 0, expansion.point - previous.point)
            size = np.sqrt(np.abs(np.diag(expansion.hessian)) + 1e-6)
            if not _SHORTEST_SECANT < np.abs(step).max(initial=0) < _LONGEST_SECANT:
                error = error * (np.abs(step).max(initial=0) < _LONGEST_SECANT)
            else:
                expected = ((expansion.hessian + previous.hessian) / 2 + error) @ step
                missed, along = expansion.gradient - previous.gradient - expected, step * size**2
                along /= along @ step
                error = error + np.outer(missed, along) + np.outer(along, missed)
                error -= missed @ step * np.outer(along, along)
            error = error * np.outer(~tiny, ~tiny)
        self._secant = expansion, error
        return replace(expansion, hessian=expansion.hessian + error)
