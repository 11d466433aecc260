"""Choosing an engine, checking its draws, and falling back when they mixed badly."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError
from bayesfound.inference.axes import Axes
from bayesfound.inference.collapsed import run_collapsed, run_exact, steps_per_draw, warm_up
from bayesfound.inference.draws import Draws, Mixing, slowest
from bayesfound.inference.gaussian import gaussian_target
from bayesfound.inference.laplace import Laplace
from bayesfound.inference.newton import maximise
from bayesfound.inference.nuts import run_nuts
from bayesfound.inference.propriety import require_noise, require_proper_posterior
from bayesfound.inference.stand_ins import OtherPriors, approximate, other_priors
from bayesfound.inference.surrogate import LEAST_EFFICIENCY, Surrogate, run_joint
from bayesfound.inference.target import Local, Target
from bayesfound.inference.tuning import Tuning, reference_about, reference_like
from bayesfound.inference.whitened import Chains, build_problem, is_wide
from bayesfound.spec import Spec

ENGINES = ("auto", "collapsed", "whitened", "nuts")
_TOLERANCE = 0.02
# Chains start at every mode whose log density is this near the best.
_RIVAL_WINDOW = 6.0

Starts = tuple[Array, Array]
"""Each chain's θ and latent vector."""


def fast_engine(spec: Spec) -> str:
    if other_priors(spec):
        return "nuts"
    return "collapsed" if spec.family.is_quadratic and not spec.sparse else "whitened"


def sample_posterior(
    spec: Spec,
    pilot: Array | None,
    draws: int,
    chains: int,
    engine: str,
    warmup: int,
    target_accept: float,
    rng: np.random.Generator,
) -> tuple[Draws, Mixing, list[str]]:
    """Return the draws, their diagnostics, and a note if the first engine was given up."""
    fast, axes = fast_engine(spec), Axes(spec, sampling=True)
    if engine not in ("auto", "nuts", fast):
        raise BayesfoundError(
            f"The {engine} engine does not suit this model, which needs {fast!r}. The collapsed "
            "engine is for Gaussian noise with normal or flat coefficient priors, and the whitened "
            "one for other families, lasso and horseshoe. Use engine='auto'."
        )
    if not spec.size and not len(axes):
        raise BayesfoundError("Every parameter is fixed, so there is nothing to sample. Use map().")
    require_proper_posterior(axes, pilot)
    nuts = partial(run_nuts, spec, draws=draws, warmup=warmup, target_accept=target_accept, rng=rng)
    sampler = _Gaussian if spec.family.is_quadratic and not spec.sparse else _Whitened
    plan = sampler(axes, pilot, chains, rng)
    if "nuts" in (engine, fast):
        thetas, latent = plan.starts()
        latent = np.array([OtherPriors(spec).inside(each, 1e-3) for each in latent])
        local = np.ones((chains, len(spec.sparse_coordinates)))
        return *_checked(spec, nuts((latent, axes.scales(thetas), local))), []

    for attempt in plan.attempts(draws):
        result, mixing = _checked(spec, attempt)
        if not (mixing.is_poor or (fast == "whitened" and mixing.is_short)):
            break
    if not mixing.is_poor or engine == fast:
        return result, mixing, []
    last = result.latent[:, -1], result.scales[:, -1], result.local[:, -1]
    second, second_mixing = _checked(spec, nuts(last))
    cause = f"The {fast} engine mixed badly (ESS {mixing.ess:.0f}, R-hat {mixing.r_hat:.3f})"
    if (len(second_mixing.problems), -second_mixing.ess) > (len(mixing.problems), -mixing.ess):
        return result, mixing, [f"{cause}, and NUTS did no better."]
    return second, second_mixing, [f"{cause}, so NUTS was used instead."]


class _Gaussian:
    """The collapsed engine's attempts, each more careful than the last."""

    def __init__(self, axes: Axes, pilot: Array | None, chains: int, rng: np.random.Generator):
        self._chains, self._rng = chains, rng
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


class _Whitened:
    """Joint proposals where the surrogate is good enough, and otherwise sweeps."""

    def __init__(self, axes: Axes, pilot: Array | None, chains: int, rng: np.random.Generator):
        self._axes, self._chains, self._rng = axes, chains, rng
        spec, self._modes = axes.spec, []
        self._theta, self._latent = axes.typical.copy(), np.zeros(spec.size)
        if spec.family.is_quadratic:
            self._theta[axes.is_family] = np.log(spec.rough_noise)
            self._theta = axes.inside(self._theta)
            return
        self._laplace = laplace = Laplace(axes, pilot, 1e-3)
        # Local scales have no useful mode, and finding a wide model's costs more than sampling it.
        if not (spec.sparse or is_wide(spec)):
            found = laplace.modes(_TOLERANCE)
            self._modes = [mode for mode in found if mode.value > found[0].value - _RIVAL_WINDOW]
            self._theta = found[0].point if found else self._theta
        elif axes.is_family.any() and not is_wide(spec):
            self._theta = maximise(
                laplace.local, self._theta, axes.family_bounds(self._theta), 1.0
            ).point
        if spec.family.modelled and not self._modes:
            self._theta, self._latent = laplace.balanced.theta, laplace.balanced.latent
        else:
            self._latent = laplace.settled(self._theta).latent

    def starts(self) -> Starts:
        if not self._modes:
            thetas = self._theta + self._rng.normal(0, 0.3, (self._chains, len(self._theta)))
            return self._axes.inside(thetas), np.tile(self._latent, (self._chains, 1))
        homes = [
            (self._laplace.settled(mode.point).positive_target(), mode) for mode in self._modes
        ]
        thetas, latent = _scattered(homes, self._chains, self._rng)
        # Where the likelihood has a wall, a draw from its expansion may lie far inside it.
        anchors = np.array([homes[i % len(homes)][0].anchor for i in range(self._chains)])
        return thetas, (latent + anchors) / 2

    def attempts(self, draws: int) -> Iterator[Draws]:
        axes, rng, spec = self._axes, self._rng, self._axes.spec
        reference = reference_about(self._theta, np.full(len(axes), 0.5))
        if self._modes:
            surrogate = Surrogate(self._laplace.settled(self._theta))
            proposal = warm_up(surrogate, self._modes, rng, explore=False).proposal
            trial = surrogate.propose(proposal, 512, rng)
            # The surrogate knows nothing of a rival mode, and its trial could not show that.
            is_even = trial.efficiency > LEAST_EFFICIENCY and len(self._modes) == 1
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


def _checked(spec: Spec, draws: Draws) -> tuple[Draws, Mixing]:
    shown = spec.shown_scales(np.moveaxis(draws.scales, 2, 0))
    watched = {
        s.shown: values for s, values in zip(spec.scales, shown, strict=True) if s.is_learned
    }
    # The collapsed engine's coefficients are exact given the scales, and mix at least as well.
    if draws.engine != "collapsed" or not watched:
        for j in slowest(draws.latent, {"nuts": 64, "whitened": 6}.get(draws.engine, 1)):
            watched[f"{spec.labels[j]} ({j + 1})"] = draws.latent[..., j]
    return draws, Mixing.of(draws, watched)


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
