"""The collapsed engine: Metropolis on θ's marginal, then exact draws of the coefficients.

Proposals do not depend on the chain's state, so all of them are evaluated in batches first,
and the accept–reject pass is a scan over numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.optimise import Expansion
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.proposals import (
    Mixture,
    Proposal,
    profile_mixture,
    refitted,
    widened,
)
from bayesfound.inference.summaries import efficiency, normalised

_MODE_WINDOW = 10.0  # Modes whose log density is this near the best get a part of the proposal.
_GOOD_EFFICIENCY = 0.6
_MOST_STEPS = 16  # For each draw that is kept.
_FEW_AXES, _FAIR_EFFICIENCY = 6, 0.2  # With more axes, this efficiency will do at first.
_SPARE_ROWS = 20  # With fewer beyond its coefficients, a model can nearly interpolate.
_FIRST_DRAWS, _REFIT_DRAWS = 256, 1024
_FEWEST_REFITS, _MOST_REFITS = 3, 5


@dataclass(frozen=True, eq=False)
class Trial:
    """Draws from a proposal, with the target's log density and the log importance weights."""

    proposal: Proposal
    thetas: Array
    density: Array
    log_weights: Array

    @classmethod
    def run(
        cls, marginal: MarginalPosterior, proposal: Proposal, count: int, rng: np.random.Generator
    ) -> Trial:
        thetas = proposal.sample(rng, count)
        density = marginal.evaluate(thetas)[0]
        return cls(proposal, thetas, density, density - proposal.log_density(thetas))

    @property
    def weights(self) -> Array:
        return normalised(self.log_weights)

    @property
    def efficiency(self) -> float:
        return efficiency(self.log_weights)


def warm_up(
    marginal: MarginalPosterior, modes: Sequence[Expansion], rng: np.random.Generator, explore: bool
) -> Trial:
    """Choose the proposal. It is fixed from here on, so the chains are exact."""
    first = profile_mixture(marginal, [m for m in modes if m.value > modes[0].value - _MODE_WINDOW])
    # A region that a proposal never visits costs it no efficiency, so a trial cannot show these.
    can_interpolate = (
        len(marginal.spectra) > 1
        and marginal.model.count < marginal.model.latent.size + _SPARE_ROWS
    )
    if not len(marginal.space):
        return Trial(first, np.empty((1, 0)), np.zeros(1), np.zeros(1))
    if not (explore or can_interpolate or marginal.overlapping or marginal.joint_prior.structured):
        trial = Trial.run(marginal, first, _FIRST_DRAWS, rng)
        if trial.efficiency > (
            _GOOD_EFFICIENCY if len(marginal.space) <= _FEW_AXES else _FAIR_EFFICIENCY
        ):
            return trial

    first = widened(first, marginal, modes[0])
    trials = [Trial.run(marginal, first, _REFIT_DRAWS, rng)]
    for _ in range(_MOST_REFITS):
        pooled = _pool(trials)
        proposal = refitted(first, pooled.thetas, pooled.density, pooled.weights, rng)
        trials.append(Trial.run(marginal, proposal, _REFIT_DRAWS, rng))
        if len(trials) > _FEWEST_REFITS and trials[-1].efficiency > _GOOD_EFFICIENCY:
            break
    # Judged on all the trials' draws: E[w] under the target is 1/efficiency.
    pooled = _pool(trials)
    seen = pooled.weights > 0

    def cost(trial: Trial) -> float:
        log_weights = pooled.density[seen] - trial.proposal.log_density(pooled.thetas[seen])
        return float(special.logsumexp(log_weights, b=pooled.weights[seen]))

    return min(trials, key=cost)


def _pool(trials: Sequence[Trial]) -> Trial:
    mixture = Mixture([trial.proposal for trial in trials], np.full(len(trials), 1 / len(trials)))
    thetas = np.concatenate([trial.thetas for trial in trials])
    density = np.concatenate([trial.density for trial in trials])
    return Trial(mixture, thetas, density, density - mixture.log_density(thetas))


def steps_per_draw(trial: Trial) -> int:
    """Return how many proposals to spend on each draw that is kept."""
    return min(_MOST_STEPS, math.ceil(_GOOD_EFFICIENCY / trial.efficiency))


def run_collapsed(
    marginal: MarginalPosterior,
    trial: Trial,
    draws: int,
    chains: int,
    steps: int,
    rng: np.random.Generator,
) -> Draws:
    total, size = chains * draws, marginal.model.latent.size
    proposed = trial.proposal.sample(rng, total * steps)
    is_kept_slot = np.arange(total * steps) % steps == steps - 1
    density = np.empty(total * steps)
    density[~is_kept_slot] = marginal.evaluate(proposed[~is_kept_slot])[0]
    noise = rng.standard_normal((total, size))
    density[is_kept_slot], _, latent = marginal.evaluate(proposed[is_kept_slot], noise)
    log_weights = density - trial.proposal.log_density(proposed)

    # The chains start apart, at warm-up draws picked by their weights; those are listed last.
    starts = rng.choice(len(trial.thetas), chains, p=trial.weights)
    thetas = np.concatenate([proposed, trial.thetas[starts]])
    density = np.append(density, trial.density[starts])
    states = _metropolis(np.append(log_weights, trial.log_weights[starts]), chains, rng)
    accepted = states == np.arange(total * steps)
    kept = states[is_kept_slot]

    # A draw whose own proposal was rejected needs fresh coefficients at the state it stayed in.
    stale = ~accepted[is_kept_slot]
    noise = rng.standard_normal((int(stale.sum()), size))
    latent[stale] = marginal.evaluate(thetas[kept[stale]], noise)[2]
    rate = accepted.reshape(total, steps).mean(axis=1)
    hyperparameters = marginal.space.hyperparameters(thetas[kept])
    return Draws.of("collapsed", chains, latent, hyperparameters, density[kept], rate)


def run_exact(
    marginal: MarginalPosterior, draws: int, chains: int, rng: np.random.Generator
) -> Draws:
    """Draw independently from the Gaussian posterior where all hyperparameters are fixed."""
    thetas = np.empty((chains * draws, 0))
    noise = rng.standard_normal((len(thetas), marginal.model.latent.size))
    density, _, latent = marginal.evaluate(thetas, noise)
    hyperparameters = marginal.space.hyperparameters(thetas)
    return Draws.of("collapsed", chains, latent, hyperparameters, density, np.ones(len(thetas)))


def _metropolis(log_weights: Array, chains: int, rng: np.random.Generator) -> Array:
    """Return the state after each proposal. The last `chains` weights are the starts'."""
    count = len(log_weights) - chains
    thresholds = (log_weights[:count] + rng.standard_exponential(count)).reshape(chains, -1)
    states = np.arange(count).reshape(chains, -1)
    # A threshold above every weight is accepted from any state, so only the rest need a look.
    for chain, doubtful in enumerate(thresholds <= log_weights.max()):
        own = states[chain]
        for i in np.flatnonzero(doubtful).tolist():
            previous = own[i - 1] if i else count + chain
            if not thresholds[chain, i] > log_weights[previous]:
                own[i] = previous
    return states.ravel()
