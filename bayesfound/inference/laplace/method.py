"""Laplace's method: the coefficients' mode at θ by penalised Newton steps, and θ's marginal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.conditional import Conditional
from bayesfound.inference.laplace.adjusted_profile import Balanced, balance
from bayesfound.inference.marginal import Local, Target
from bayesfound.inference.modes import climb_from, find_modes, require_modes, spread_starts
from bayesfound.inference.normal_approximation import OtherPriors
from bayesfound.inference.optimise import maximise, near_zero
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import Passes, Totals, observed_weights, working_weights
from bayesfound.inference.unconstrained import Axes

ROUGH_GAIN = 0.1
_ITERATIONS = 100
_HALVINGS = 40
_COLLAPSE = 16.0
_AMPLE = 100  # Rows for each coefficient.
_STALE_SKEW = 1e-4
_SAMPLED_ROWS = 8192
_DIFFERENCE = 2e-3  # In a log parameter: well above the noise of a gradient.


@dataclass(frozen=True, eq=False)
class Settled:
    """The mode at θ, to within `step`. `target` is the quadratic expansion about `latent`."""

    theta: Array
    latent: Array
    step: Array
    gain: float  # About twice what the step would add to the log density.
    totals: Totals
    is_observed: bool  # Whether the weights are the observed ones, or else the working ones.
    target: Target
    fit: Conditional
    cornered: list[int]
    passes: Passes

    @property
    def parameters(self) -> Array:
        return self.target.axes.parameters(self.theta)

    def positive_target(self) -> Target:
        """Return the expansion with positive weights, which can be factorised at any θ."""
        return self._working if self.is_observed and self.totals.indefinite else self.target

    @cached_property
    def _working(self) -> Target:
        working = self.passes.working_target(self.target.axes, self.latent, self.theta)
        return working.with_priors(self.target.mean, self.target.precision)

    @cached_property
    def skew(self) -> tuple[Array, Array]:
        """The gradient of −½ log|ZᵀWZ + P| in the latent vector and in the family's parameters."""
        return self.passes.skew(self.latent, self.parameters, self.fit.loadings)

    def is_within(self, tolerance: float) -> bool:
        """Among many rows the expansion is so good that more can be left to `step`."""
        allowance = np.clip(len(self.target.spec.rows) / (10 * len(self.step) + 1), 1, 1e3)
        return self.gain < tolerance or (
            self.gain < allowance * tolerance and self.shift(self.step) < 0.02
        )

    def shift(self, step: Array) -> float:
        """Return about how far a step moves a typical row's predictors, in their units."""
        squares = max(step @ self.totals.gram.times(step), 0) / max(self.totals.weight, 1e-300)
        return float(np.sqrt(squares)) / self.target.spec.predictors[0].spread


class Laplace:
    """Each search starts from the last one's result."""

    def __init__(self, axes: Axes, start: Array | None, tolerance: float) -> None:
        self.axes, self.tolerance, self.others = axes, tolerance, OtherPriors(axes.spec)
        self.passes, self._given = Passes(axes.spec, axes.spec.family.smoothed()), start
        self._last: Settled | None = None
        self._skewed: Settled | None = None
        self._visited: dict[bytes, Array] = {}
        self._secant: tuple[Local, Array] | None = None

    @cached_property
    def of_sample(self) -> Laplace | None:
        """The same method on a sample, if the rows are many."""
        spec = self.axes.spec
        count = max(_SAMPLED_ROWS, 20 * spec.dense_size, min(len(spec.rows) // 32, 2**18))
        if len(spec.rows) <= 4 * count or spec.family.modelled:
            return None
        sample = Axes(replace(spec, rows=spec.rows.sample(count)), self.axes.sampling)
        return Laplace(sample, self._given, self.tolerance)

    @cached_property
    def start(self) -> Array:
        """The given start, or else a sample's mode, which saves most of the passes."""
        spec, start = self.axes.spec, self._given
        sample = self.of_sample if start is None else None
        if sample and (found := sample.settle(self.axes.typical, ROUGH_GAIN)):
            start = found.latent + found.step
            start = start if np.abs(start / spec.spreads).max(initial=0) < 1e3 else None
        return self.others.inside(np.zeros(spec.size) if start is None else start)

    def settle(self, theta: Array, tolerance: float | None = None) -> Settled | None:
        """Climb until a step would gain less than the tolerance. None if no mode is reached."""
        parameters, tolerance = self.axes.parameters(theta), tolerance or self.tolerance
        last = self._last
        if last and last.is_within(tolerance) and np.array_equal(last.theta, theta):
            return last
        mean, base = self.axes.normal_priors
        prior = self.axes.penalties(self.others.without(base)).at(self.axes.free(theta))

        def height(latent: Array) -> tuple[float, Array, Totals]:
            rows, centred = self.passes.expand(latent, parameters, observed_weights), latent - mean
            total = rows.value - centred @ prior.times(centred) / 2 + self.others.density(latent)
            return total, latent, rows

        for latent in self._starts(theta):
            current, latent, rows = height(latent)
            if np.isfinite(current):
                break
        else:
            return None
        for _ in range(_ITERATIONS):
            if not (settled := self._expand(theta, latent, rows)):
                return None
            step, gain = settled.step, settled.gain
            if settled.is_within(tolerance):
                break
            for share in 0.5 ** np.arange(_HALVINGS):
                trial = height(latent + share * step)
                if trial[0] >= current - 1e-12 * abs(current) + 0.01 * share * gain:
                    break
            else:  # Rounding error hides what is left to gain.
                if gain > 1e-3:
                    return None
                break
            current, latent, rows = trial
        else:
            return None
        self._last = settled
        if not self.axes.spec.family.is_log_concave:  # Another start could end at another mode.
            self._visited[theta.tobytes()] = latent
        return settled

    def settled(self, theta: Array) -> Settled:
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

    def local(self, theta: Array) -> Local:
        """Expand log p(θ | y), with the observed Hessian in the determinant (Wood 2011).

        The gradient is exact. The Hessian is that of the quadratic expansion, plus what the
        changes in the gradient have shown it to lack.
        """
        if not (settled := self.settle(theta)):
            return Local.impossible(theta)
        axes, fit, rows = self.axes, settled.fit, settled.totals
        in_latent, in_parameters = self._skew_at(settled)
        to_theta = axes.spread[:, : len(in_parameters)]
        # Scaling all the weights by this much changes the determinant as the parameters do.
        edf = fit.edf.sum()
        direction = to_theta @ in_parameters / edf if edf > 1e-9 else np.zeros(len(theta))
        frozen = settled.target.with_noise(direction, theta).local(theta, fit)

        pull = fit.covariance_times(in_latent)
        moved = (
            2
            * settled.target.penalties.slopes(axes.free(theta), pull[:, None], fit.mean[:, None])[0]
        )
        moved = axes.spread @ moved
        moved += to_theta @ rows.mixed @ (pull + settled.step)
        own = self.others.excess(settled.target, settled.latent + settled.step)
        value = frozen.value + rows.value + in_latent @ settled.step + own
        tiny = near_zero(frozen) & ~axes.is_family
        hessian = (
            frozen.hessian + to_theta @ rows.curvature @ to_theta.T + np.diag(2 * tiny * moved)
        )
        local = Local(theta, value, frozen.gradient + to_theta @ rows.slope + moved, hessian)
        return self._corrected(local, tiny) if np.isfinite(value) else Local.impossible(theta)

    def measured(self, theta: Array) -> Local:
        """Expand at a mode, with a Hessian that is fit for standard errors.

        Secant updates only steer a search. The family's parameters get differences of gradients.
        """

        def afresh(point: Array) -> Local:
            self._secant = None
            return self.local(point)

        local = afresh(theta)
        for axis in np.flatnonzero(self.axes.is_family):
            moved = afresh(theta - _DIFFERENCE * np.eye(len(theta))[axis])
            if np.isfinite(moved.value):
                slopes = (local.gradient - moved.gradient) / _DIFFERENCE
                local.hessian[axis], local.hessian[:, axis] = slopes, slopes
        return local

    @cached_property
    def balanced(self) -> Balanced:
        return balance(self.axes, self.passes, self.start)

    def modes(self, tolerance: float) -> list[Local]:
        """Return the distinct maxima of θ's marginal, best first; none if σ collapses in all."""
        axes, family, theta, starts = self.axes, self.axes.spec.family, self.axes.typical, []
        if family.modelled:
            theta, self.start, self._last = self.balanced.theta, self.balanced.latent, None
        # If the start is near, the first expansion already shows where the modes lie.
        first = self.settle(theta, np.inf) if len(axes.spec.rows) > 4 * _SAMPLED_ROWS else None
        if not (first and first.shift(first.step) < 0.2):
            first = self.settle(theta, ROUGH_GAIN)
        if first:
            if family.parameters:
                # The family's parameters decide what counts as noise, so they settle first.
                held = ~axes.is_family if axes.is_family.any() else None
                starts = [(start, held) for start, _ in spread_starts(first.positive_target(), 1.0)]
                if len(axes.spec.rows) > _AMPLE * axes.spec.size and not family.modelled:
                    supple = max((start for start, _ in starts), key=np.sum)
                    return self.modes_near(supple, tolerance)
            else:
                starts = [(mode.point, None) for mode in find_modes(first.target, 0.01)]
            self.start = self.start if family.modelled else first.latent
            self._last = None if family.parameters else first
        if not family.modelled:
            return require_modes(climb_from(starts, self.local, axes, tolerance))
        found = climb_from([(theta, None), *starts[:3]], self.local, axes, tolerance)
        return [mode for mode in found if not self._has_collapsed(mode.point)]

    def modes_near(self, start: Array, tolerance: float) -> list[Local]:
        """Return the maxima that the expansion at a start shows, once the noise has settled there.

        Among many rows even a supple fit shows the noise, so one such start is enough.
        """
        axes = self.axes
        theta = maximise(self.local, start, axes.family_bounds(start), 0.1).point
        found = find_modes(target := self.settled(theta).positive_target(), 0.01)
        here = target.local(np.where(axes.is_family, found[0].point, theta))
        found = [here] if here.value > found[0].value else found
        starts = [(np.where(axes.is_family, theta, mode.point), None) for mode in found]
        modes = require_modes(climb_from(starts, self.local, axes, tolerance))
        return [
            m for m in modes if not (axes.spec.family.modelled and self._has_collapsed(m.point))
        ]

    def _has_collapsed(self, theta: Array) -> bool:
        """Whether the mean passes through rows whose σ is far below the balanced fit's."""
        self._last = None
        if not (settled := self.settle(theta)):
            return True
        latent, parameters, loadings = settled.latent, settled.parameters, settled.fit.loadings
        before = self.balanced.latent, self.axes.parameters(self.axes.typical)

        def collapsed(block: Likelihood) -> int:
            weights = block.expand(latent, parameters).working[0, 0]
            is_sharp = weights > _COLLAPSE * block.expand(*before).working[0, 0]
            leverages = weights * block.columns.covariances(loadings)[0, 0]
            return int((is_sharp & (leverages > 0.9)).any())

        return bool(self.passes.fold(collapsed))

    def _skew_at(self, settled: Settled) -> tuple[Array, Array]:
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
            predicted = last.target.to_latent(last.target.conditional(theta).mean)
            is_near = np.abs(theta - last.theta).max(initial=0) <= 2.01
            if is_near or (not last.parameters.size and last.shift(predicted - last.latent) < 0.3):
                yield self.others.inside(predicted)
        yield self.start
        yield self.others.inside(np.zeros(self.axes.spec.size))

    def _expand(self, theta: Array, latent: Array, totals: Totals) -> Settled | None:
        for is_observed in (True, False):
            if not is_observed:
                totals = self.passes.expand(latent, self.axes.parameters(theta), working_weights)
            target = Target(self.axes, totals.quadratic(latent))
            fit, cornered = target.conditional(theta), list[int]()
            if np.isfinite(fit.log_density):
                if self.others.coordinates:
                    target, cornered = self.others.stand_in(target, theta, latent)
                    fit = target.conditional(theta)
                step = self.others.inside(target.to_latent(fit.mean)) - latent
                gain = step @ (target.quadratic.gram.times(step) + fit.prior.times(step))
                return Settled(
                    theta,
                    latent,
                    step,
                    gain,
                    totals,
                    is_observed,
                    target,
                    fit,
                    cornered,
                    self.passes,
                )
        return None

    def _corrected(self, local: Local, tiny: Array) -> Local:
        """Powell's symmetric secant update of the Hessian's error, from short steps only."""
        error = np.zeros_like(local.hessian)
        if self._secant:
            previous, error = self._secant
            step = np.where(tiny, 0, local.point - previous.point)
            size = np.sqrt(np.abs(np.diag(local.hessian)) + 1e-6)
            if not 1e-5 < np.abs(step).max(initial=0) < 0.5:
                error = error * (np.abs(step).max(initial=0) < 0.5)
            else:
                expected = ((local.hessian + previous.hessian) / 2 + error) @ step
                missed, along = local.gradient - previous.gradient - expected, step * size**2
                along /= along @ step
                error = error + np.outer(missed, along) + np.outer(along, missed)
                error -= missed @ step * np.outer(along, along)
            error = error * np.outer(~tiny, ~tiny)
        self._secant = local, error
        return replace(local, hessian=local.hessian + error)
