"""Laplace's method: the coefficients' mode at θ by penalised Newton steps, and θ's marginal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError
from bayesfound.inference.axes import Axes
from bayesfound.inference.balance import Balanced, balance
from bayesfound.inference.likelihood import Derivatives, Likelihood
from bayesfound.inference.modes import climb_from, find_modes, require_modes, spread_starts
from bayesfound.inference.newton import near_zero
from bayesfound.inference.stand_ins import OtherPriors
from bayesfound.inference.target import Local, Target
from bayesfound.numerics.marginal import Conditional

_ITERATIONS = 100
_HALVINGS = 40
_COLLAPSE = 16.0


@dataclass(frozen=True, eq=False)
class Settled:
    """The mode at θ, to within `step`. `target` is the quadratic expansion about `latent`."""

    theta: Array
    latent: Array
    step: Array
    gain: float  # About twice what the step would add to the log density.
    rows: Derivatives
    weights: Array
    target: Target
    fit: Conditional
    cornered: list[int]
    likelihood: Likelihood

    @cached_property
    def covariances(self) -> Array:
        return self.likelihood.columns.covariances(self.fit.loadings)

    def positive_target(self) -> Target:
        """Return the expansion with positive weights, which can be factorised at any θ."""
        if self.rows.positive is self.weights:
            return self.target
        quadratic = self.likelihood.quadratic(self.latent, self.rows, self.rows.positive)
        return Target(self.target.axes, quadratic, (self.target.mean, self.target.precision))

    @cached_property
    def skew(self) -> tuple[Array, Array]:
        """The gradient of −½ log|ZᵀWZ + P| in the latent vector and in the family's parameters."""
        return self.likelihood.skew(self.rows, self.covariances)


class Laplace:
    """Each search starts from the last one's result."""

    def __init__(self, axes: Axes, start: Array | None, tolerance: float) -> None:
        self.axes, self.tolerance, self.others = axes, tolerance, OtherPriors(axes.spec)
        self.likelihood = Likelihood(axes.spec, axes.spec.family.smoothed())
        self.start = self.others.inside(np.zeros(axes.spec.size) if start is None else start)
        self._last: Settled | None = None
        self._secant: tuple[Local, Array] | None = None

    def settle(self, theta: Array, tolerance: float | None = None) -> Settled | None:
        """Climb until a step would gain less than the tolerance. None if no mode is reached."""
        likelihood, parameters = self.likelihood, self.axes.parameters(theta)
        mean, base = self.axes.normal_priors
        prior = self.axes.penalties(self.others.without(base)).at(self.axes.free(theta))
        if self._last and tolerance is None and np.array_equal(self._last.theta, theta):
            return self._last

        def height(latent: Array) -> tuple[float, Array, Derivatives]:
            rows, centred = likelihood.expand(latent, parameters), latent - mean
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
            if gain < (tolerance or self.tolerance):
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
        return settled

    def settled(self, theta: Array) -> Settled:
        if not (settled := self.settle(theta)):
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
        axes, fit, rows = self.axes, settled.fit, settled.rows
        in_latent, in_parameters = settled.skew
        to_theta = axes.spread[:, : len(in_parameters)]
        # Scaling all the weights by this much changes the determinant as the parameters do.
        edf = np.einsum("kli,kli->", settled.covariances, settled.weights)
        direction = to_theta @ in_parameters / edf if edf > 1e-9 else np.zeros(len(theta))
        frozen = settled.target.with_noise(direction, theta).local(theta, fit)

        pull = fit.covariance_times(in_latent)
        moved = (
            2
            * settled.target.penalties.slopes(axes.free(theta), pull[:, None], fit.mean[:, None])[0]
        )
        moved = axes.spread @ moved
        if len(in_parameters):
            shifts = self.likelihood.columns.times(pull + settled.step)
            moved += to_theta @ np.einsum("fki,ki->f", rows.mixed, shifts)
        own = self.others.excess(settled.target, settled.latent + settled.step)
        value = frozen.value + rows.value + in_latent @ settled.step + own
        tiny = near_zero(frozen) & ~axes.is_family
        hessian = (
            frozen.hessian + to_theta @ rows.curvature @ to_theta.T + np.diag(2 * tiny * moved)
        )
        local = Local(theta, value, frozen.gradient + to_theta @ rows.slope + moved, hessian)
        return self._corrected(local, tiny) if np.isfinite(value) else Local.impossible(theta)

    @cached_property
    def balanced(self) -> Balanced:
        return balance(self.axes, self.likelihood, self.start)

    def modes(self, tolerance: float) -> list[Local]:
        """Return the distinct maxima of θ's marginal, best first; none if σ collapses in all."""
        axes, family, theta, starts = self.axes, self.axes.spec.family, self.axes.typical, []
        if family.modelled:
            theta, self.start, self._last = self.balanced.theta, self.balanced.latent, None
        if first := self.settle(theta, 0.1):
            if family.parameters:
                # The family's parameters decide what counts as noise, so they settle first.
                held = ~axes.is_family if axes.is_family.any() else None
                starts = [(start, held) for start, _ in spread_starts(first.positive_target(), 1.0)]
            else:
                starts = [(mode.point, None) for mode in find_modes(first.target, 0.01)]
            self._last, self.start = None, self.start if family.modelled else first.latent
        if not family.modelled:
            return require_modes(climb_from(starts, self.local, axes, tolerance))
        found = climb_from([(theta, None), *starts[:3]], self.local, axes, tolerance)
        return [mode for mode in found if not self._has_collapsed(mode.point)]

    def _has_collapsed(self, theta: Array) -> bool:
        """Whether the mean passes through rows whose σ is far below the balanced fit's."""
        self._last = None
        if not (settled := self.settle(theta)):
            return True
        weights = settled.rows.working[0, 0]
        is_sharp = weights > _COLLAPSE * self.balanced.weights
        return bool((is_sharp & (weights * settled.covariances[0, 0] > 0.9)).any())

    def _starts(self, theta: Array) -> Sequence[Array]:
        if not (last := self._last):
            return [self.start]
        predicted = last.target.to_latent(last.target.conditional(theta).mean)
        is_near = np.abs(theta - last.theta).max(initial=0) <= 2.01
        return [*[self.others.inside(predicted)] * int(is_near), self.start]

    def _expand(self, theta: Array, latent: Array, rows: Derivatives) -> Settled | None:
        for weights in (rows.observed, rows.working):
            target = Target(self.axes, self.likelihood.quadratic(latent, rows, weights))
            fit, cornered = target.conditional(theta), list[int]()
            if np.isfinite(fit.log_density):
                if self.others.coordinates:
                    target, cornered = self.others.stand_in(target, theta, latent)
                    fit = target.conditional(theta)
                step = self.others.inside(target.to_latent(fit.mean)) - latent
                gain = step @ (target.quadratic.gram.times(step) + fit.prior.times(step))
                return Settled(
                    theta, latent, step, gain, rows, weights, target, fit, cornered, self.likelihood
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
