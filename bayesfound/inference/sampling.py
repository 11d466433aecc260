"""Choosing an engine, checking its draws, and falling back when they mixed badly."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError, listing
from bayesfound.inference.collapsed import run_collapsed, run_exact, steps_per_draw, warm_up
from bayesfound.inference.draws import Draws, Mixing
from bayesfound.inference.nuts import run_nuts
from bayesfound.inference.propriety import require_noise, require_proper_posterior
from bayesfound.inference.stand_ins import Approximation, approximate, other_priors
from bayesfound.inference.target import Local, Target
from bayesfound.spec import Spec

ENGINES = ("auto", "collapsed", "nuts")


def sample_posterior(
    spec: Spec,
    draws: int,
    chains: int,
    engine: str,
    warmup: int,
    target_accept: float,
    rng: np.random.Generator,
) -> tuple[Draws, Mixing, list[str]]:
    """Return the draws, their diagnostics, and a note if the first engine was given up."""
    others = other_priors(spec)
    if others and engine == "collapsed":
        names = [spec.layout.column(j).name for j in others]
        raise BayesfoundError(
            f"The collapsed engine needs normal or flat coefficient priors, which {listing(names)} "
            "lacks. Use engine='auto'."
        )
    if not spec.layout.size and not any(scale.is_learned for scale in spec.scales):
        raise BayesfoundError("Every parameter is fixed, so there is nothing to sample. Use map().")
    require_proper_posterior(spec)
    approximations = approximate(spec, jacobian=True, tolerance=0.02)
    target, modes = approximations[0].target, approximations[0].modes
    require_noise(spec, float(np.exp(target.log_scales(modes[0].point)[0])))
    nuts = partial(run_nuts, spec, draws=draws, warmup=warmup, target_accept=target_accept, rng=rng)
    if others or engine == "nuts":
        return *_checked(spec, nuts(_scattered_starts(approximations, chains, rng))), []
    if not target.learned:
        return *_checked(spec, run_exact(target, draws, chains, rng)), []

    for effort in (1, 4):  # A second, more careful attempt costs far less than NUTS does.
        trial = warm_up(target, modes, rng, explore=effort > 1)
        steps = effort * steps_per_draw(trial)
        result, mixing = _checked(spec, run_collapsed(target, trial, draws, chains, steps, rng))
        if not mixing.is_poor:
            break
    if not mixing.is_poor or engine == "collapsed":
        return result, mixing, []
    second, second_mixing = _checked(spec, nuts((result.latent[:, -1], result.scales[:, -1])))
    cause = f"The collapsed engine mixed badly (ESS {mixing.ess:.0f}, R-hat {mixing.r_hat:.3f})"
    if (len(second_mixing.problems), -second_mixing.ess) > (len(mixing.problems), -mixing.ess):
        return result, mixing, [f"{cause}, and NUTS did no better."]
    return second, second_mixing, [f"{cause}, so NUTS was used instead."]


def _checked(spec: Spec, draws: Draws) -> tuple[Draws, Mixing]:
    watched = {s.name: draws.scales[..., i] for i, s in enumerate(spec.scales) if s.is_learned}
    # The collapsed engine's coefficients are exact given the scales, and mix at least as well.
    if draws.engine == "nuts" or not watched:
        count = spec.layout.size if draws.engine == "nuts" else 1
        labels = spec.layout.labels[:count]
        watched |= {f"{label} ({j + 1})": draws.latent[..., j] for j, label in enumerate(labels)}
    return draws, Mixing.of(draws, watched)


def _scattered_starts(
    approximations: Sequence[Approximation], chains: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Spread the chains over the plausible modes, so that R-hat shows it if they stay apart."""
    homes = [
        (each.target, mode)
        for each in approximations
        for mode in each.modes
        if each.log_mass + mode.value - each.modes[0].value > approximations[0].log_mass - 6
    ]
    latent, scales = zip(
        *(_start_near(*homes[i % len(homes)], rng) for i in range(chains)), strict=True
    )
    return np.array(latent), np.array(scales)


def _start_near(target: Target, mode: Local, rng: np.random.Generator) -> tuple[Array, Array]:
    spec, (lower, upper) = target.spec, target.bounds
    margin = np.minimum(0.01, (upper - lower) / 4)
    sd = np.maximum(-np.diag(mode.hessian), 4) ** -0.5
    theta = np.clip(rng.normal(mode.point, 2 * sd), lower + margin, upper - margin)
    latent = target.evaluate(theta[None], rng.standard_normal((1, spec.layout.size)))[2][0]
    for j in spec.layout.coordinates("given"):
        low, high = spec.layout.column(j).prior.bounds
        inset = min(1e-3 * spec.typical_coefficient(j), (high - low) / 4)
        latent[j] = np.clip(latent[j], low + inset, high - inset)
    return latent, np.exp(target.log_scales(theta))
