"""Where each fast engine starts its chains, and the attempts that it makes."""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.gaussian import gaussian_marginal
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.laplace.multimodal import Peak, find_peaks
from bayesfound.inference.laplace.propriety import require_noise
from bayesfound.inference.marginal import MarginalPosterior, is_wide
from bayesfound.inference.normal_approximation import approximate
from bayesfound.inference.optimise import Expansion, maximise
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
from bayesfound.inference.unconstrained import UnconstrainedSpace

_TOLERANCE, _PARAMETER_GAIN = 0.02, 1.0  # In log density. A mode only places proposals and starts.
# Chains start at every mode whose log density is this near the best.
_RIVAL_WINDOW = 6.0
# Wider, since a mode's height is only a rough guide to its mass.
_PEAK_WINDOW = 10.0
_EFFORTS = 1, 4  # Multiples of the usual number of proposals.
_TRIAL_DRAWS = 512
_REFERENCE_DRAWS = 10_000
_START_SD, _REFERENCE_SD = 0.3, 0.5  # Of θ, where no mode shows its spread.
_OVERDISPERSION, _LEAST_CURVATURE = 2, 4  # Of the starts around a mode.

Starts = tuple[Array, Array]
"""Each chain's θ and latent vector."""


class CollapsedPlan:
    """The collapsed engine's attempts, each more careful than the last."""

    def __init__(self, space: UnconstrainedSpace, chains: int, rng: np.random.Generator):
        self.space, self._chains, self._rng = space, chains, rng
        self._approximations = approximate(gaussian_marginal(space), _TOLERANCE)
        best = self._approximations[0]
        require_noise(space.model, space.hyperparameters(best.modes[0].point)[0])

    def starts(self) -> Starts:
        best = self._approximations[0].log_mass
        homes = [
            (each.marginal, mode)
            for each in self._approximations
            for mode in each.modes
            if each.log_mass + mode.value - each.modes[0].value > best - _RIVAL_WINDOW
        ]
        return _scattered(homes, self._chains, self._rng)

    def attempts(self, draws: int) -> Iterator[Draws]:
        marginal, modes = self._approximations[0].marginal, self._approximations[0].modes
        if not len(marginal.space):
            yield run_exact(marginal, draws, self._chains, self._rng)
            return
        for effort in _EFFORTS:  # A second attempt costs far less than NUTS does.
            trial = warm_up(marginal, modes, self._rng, explore=effort > 1)
            steps = effort * steps_per_draw(trial)
            yield run_collapsed(marginal, trial, draws, self._chains, steps, self._rng)


def weighty_peaks(laplace: Laplace) -> list[Peak]:
    """Return the coefficients' modes that may hold some mass, if the engine has a use for them."""
    model = laplace.space.model
    # Finding a wide model's mode costs more than sampling it.
    if (
        model.family.is_quadratic
        or is_wide(model)
        or (model.sparse and model.family.is_log_concave)
    ):
        return []
    peaks = find_peaks(laplace, _TOLERANCE)
    return [peak for peak in peaks if peak.height > peaks[0].height - _PEAK_WINDOW]


class WhitenedPlan:
    """Joint proposals where the surrogate is good enough, and otherwise sweeps."""

    def __init__(self, laplace: Laplace, peak: Peak | None, chains: int, rng: np.random.Generator):
        space = laplace.space
        self.space, self._chains, self._rng = space, chains, rng
        model, self._modes = space.model, []
        self._theta, self._latent = space.typical.copy(), np.zeros(model.latent.size)
        if model.family.is_quadratic:
            self._theta[space.is_family] = np.log(model.least_squares.rough_noise)
            self._theta = space.inside(self._theta)
            return
        self._laplace = laplace
        if peak:
            self._theta, self._latent = peak.settled.theta, peak.settled.latent
            if not model.sparse:  # Local scales have no useful mode.
                self._modes = [m for m in peak.modes if m.value > peak.height - _RIVAL_WINDOW]
            return
        if model.sparse and space.is_family.any() and not is_wide(model):
            self._theta = maximise(
                laplace.expand, self._theta, space.family_bounds(self._theta), _PARAMETER_GAIN
            ).point
        if model.family.modelled:
            self._theta, self._latent = laplace.adjusted.theta, laplace.adjusted.latent
        else:
            self._latent = laplace.settled(self._theta).latent

    def starts(self) -> Starts:
        if not self._modes:
            thetas = self._theta + self._rng.normal(0, _START_SD, (self._chains, len(self._theta)))
            return self.space.inside(thetas), np.tile(self._latent, (self._chains, 1))
        homes = [
            (self._laplace.settled(mode.point).positive_marginal(), mode) for mode in self._modes
        ]
        thetas, latent = _scattered(homes, self._chains, self._rng)
        # Where the likelihood has a wall, a draw from its expansion may lie far inside it.
        anchors = np.array([homes[i % len(homes)][0].anchor for i in range(self._chains)])
        return thetas, (latent + anchors) / 2

    def attempts(self, draws: int) -> Iterator[Draws]:
        space, rng, model = self.space, self._rng, self.space.model
        reference = reference_about(self._theta, np.full(len(space), _REFERENCE_SD))
        if self._modes:
            surrogate = Surrogate(self._laplace.settled(self._theta))
            proposal = warm_up(surrogate, self._modes, rng, explore=False).proposal
            trial = surrogate.propose(proposal, _TRIAL_DRAWS, rng)
            is_even = trial.efficiency > least_efficiency(model)
            if is_even and (len(self._modes) == 1 or surrogate.serves(self._modes, proposal, rng)):
                for effort in _EFFORTS:  # A second attempt costs less than compiling the sweeps.
                    run = run_joint(surrogate, proposal, trial, draws, self._chains, effort, rng)
                    if not run:
                        break
                    yield run
            reference = reference_like(proposal.sample(rng, _REFERENCE_DRAWS))
        problem = build_problem(space, self._theta, self._latent)
        resolution = (problem.gram.diagonal() + 1e-300) ** -0.5
        for block in problem.sparse:
            resolution[block.start : block.stop] *= block.sparsity.is_heavy_tailed
        resolution = resolution[model.latent.sparse_coordinates]
        tuning = Tuning(
            reference, model.latent.size, resolution, bool(self._modes), not self._modes
        )
        yield from Chains(space, problem, tuning, self.starts(), rng).draws(draws)


def _scattered(
    homes: Sequence[tuple[MarginalPosterior, Expansion]], chains: int, rng: np.random.Generator
) -> Starts:
    """Spread the chains over the plausible modes, so that R-hat shows it if they stay apart."""
    thetas, latent = [], []
    for chain in range(chains):
        marginal, mode = homes[chain % len(homes)]
        sd = np.maximum(-np.diag(mode.hessian), _LEAST_CURVATURE) ** -0.5
        thetas.append(marginal.space.inside(rng.normal(mode.point, _OVERDISPERSION * sd)))
        fit = marginal.conditional(thetas[-1])
        latent.append(marginal.to_latent(fit.draw(rng.standard_normal(len(fit.mean)))))
    return np.array(thetas), np.array(latent)
