"""Where each fast engine starts its chains, and the attempts that it makes."""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.gaussian import gaussian_target
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.laplace.multimodal import Peak, find_peaks
from bayesfound.inference.laplace.propriety import require_noise
from bayesfound.inference.marginal import Local, Target, is_wide
from bayesfound.inference.normal_approximation import approximate
from bayesfound.inference.optimise import maximise
from bayesfound.inference.samplers.collapsed import (
    run_collapsed,
    run_exact,
    steps_per_draw,
    warm_up,
)
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.surrogate import Surrogate, least_efficiency, run_joint
from bayesfound.inference.samplers.tuning import Tuning, reference_about, reference_like
from bayesfound.inference.samplers.whitened import Chains, build_problem
from bayesfound.inference.unconstrained import Axes

_TOLERANCE = 0.02
# Chains start at every mode whose log density is this near the best.
_RIVAL_WINDOW = 6.0
# Wider, since a mode's height is only a rough guide to its mass.
_PEAK_WINDOW = 10.0

Starts = tuple[Array, Array]
"""Each chain's θ and latent vector."""


class CollapsedPlan:
    """The collapsed engine's attempts, each more careful than the last."""

    def __init__(self, axes: Axes, chains: int, rng: np.random.Generator):
        self.axes, self._chains, self._rng = axes, chains, rng
        self._approximations = approximate(gaussian_target(axes), _TOLERANCE)
        best = self._approximations[0]
        require_noise(axes.spec, axes.scales(best.modes[0].point)[0])

    def starts(self) -> Starts:
        best = self._approximations[0].log_mass
        homes = [
            (each.target, mode)
            for each in self._approximations
            for mode in each.modes
            if each.log_mass + mode.value - each.modes[0].value > best - _RIVAL_WINDOW
        ]
        return _scattered(homes, self._chains, self._rng)

    def attempts(self, draws: int) -> Iterator[Draws]:
        target, modes = self._approximations[0].target, self._approximations[0].modes
        if not len(target.axes):
            yield run_exact(target, draws, self._chains, self._rng)
            return
        for effort in (1, 4):  # A second attempt costs far less than NUTS does.
            trial = warm_up(target, modes, self._rng, explore=effort > 1)
            steps = effort * steps_per_draw(trial)
            yield run_collapsed(target, trial, draws, self._chains, steps, self._rng)


def weighty_peaks(laplace: Laplace) -> list[Peak]:
    """Return the coefficients' modes that may hold some mass, if the engine has a use for them."""
    spec = laplace.axes.spec
    # Finding a wide model's mode costs more than sampling it.
    if spec.family.is_quadratic or is_wide(spec) or (spec.sparse and spec.family.is_log_concave):
        return []
    peaks = find_peaks(laplace, _TOLERANCE)
    return [peak for peak in peaks if peak.height > peaks[0].height - _PEAK_WINDOW]


class WhitenedPlan:
    """Joint proposals where the surrogate is good enough, and otherwise sweeps."""

    def __init__(self, laplace: Laplace, peak: Peak | None, chains: int, rng: np.random.Generator):
        axes = laplace.axes
        self.axes, self._chains, self._rng = axes, chains, rng
        spec, self._modes = axes.spec, []
        self._theta, self._latent = axes.typical.copy(), np.zeros(spec.size)
        if spec.family.is_quadratic:
            self._theta[axes.is_family] = np.log(spec.rough_noise)
            self._theta = axes.inside(self._theta)
            return
        self._laplace = laplace
        if peak:
            self._theta, self._latent = peak.settled.theta, peak.settled.latent
            if not spec.sparse:  # Local scales have no useful mode.
                self._modes = [m for m in peak.modes if m.value > peak.height - _RIVAL_WINDOW]
            return
        if spec.sparse and axes.is_family.any() and not is_wide(spec):
            self._theta = maximise(
                laplace.local, self._theta, axes.family_bounds(self._theta), 1.0
            ).point
        if spec.family.modelled:
            self._theta, self._latent = laplace.balanced.theta, laplace.balanced.latent
        else:
            self._latent = laplace.settled(self._theta).latent

    def starts(self) -> Starts:
        if not self._modes:
            thetas = self._theta + self._rng.normal(0, 0.3, (self._chains, len(self._theta)))
            return self.axes.inside(thetas), np.tile(self._latent, (self._chains, 1))
        homes = [
            (self._laplace.settled(mode.point).positive_target(), mode) for mode in self._modes
        ]
        thetas, latent = _scattered(homes, self._chains, self._rng)
        # Where the likelihood has a wall, a draw from its expansion may lie far inside it.
        anchors = np.array([homes[i % len(homes)][0].anchor for i in range(self._chains)])
        return thetas, (latent + anchors) / 2

    def attempts(self, draws: int) -> Iterator[Draws]:
        axes, rng, spec = self.axes, self._rng, self.axes.spec
        reference = reference_about(self._theta, np.full(len(axes), 0.5))
        if self._modes:
            surrogate = Surrogate(self._laplace.settled(self._theta))
            proposal = warm_up(surrogate, self._modes, rng, explore=False).proposal
            trial = surrogate.propose(proposal, 512, rng)
            # The surrogate knows nothing of a rival mode, and its trial could not show that.
            is_even = trial.efficiency > least_efficiency(spec) and len(self._modes) == 1
            if is_even and (run := run_joint(surrogate, proposal, trial, draws, self._chains, rng)):
                yield run
            reference = reference_like(proposal.sample(rng, 10_000))
        problem = build_problem(axes, self._theta, self._latent)
        resolution = (problem.gram.diagonal() + 1e-300) ** -0.5
        for block in problem.sparse:
            resolution[block.start : block.stop] *= block.sparsity.is_heavy_tailed
        resolution = resolution[spec.sparse_coordinates]
        tuning = Tuning(reference, spec.size, resolution, bool(self._modes), not self._modes)
        yield from Chains(axes, problem, tuning, self.starts(), rng).draws(draws)


def _scattered(
    homes: Sequence[tuple[Target, Local]], chains: int, rng: np.random.Generator
) -> Starts:
    """Spread the chains over the plausible modes, so that R-hat shows it if they stay apart."""
    thetas, latent = [], []
    for chain in range(chains):
        target, mode = homes[chain % len(homes)]
        sd = np.maximum(-np.diag(mode.hessian), 4) ** -0.5
        thetas.append(target.axes.inside(rng.normal(mode.point, 2 * sd)))
        fit = target.conditional(thetas[-1])
        noise = fit.noise * fit.factor.backward(rng.standard_normal(len(fit.mean)))
        latent.append(target.to_latent(fit.mean + noise))
    return np.array(thetas), np.array(latent)
