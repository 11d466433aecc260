"""Choosing an engine, checking its draws, and falling back when they mixed badly."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError, listing
from bayesfound.inference.collapsed import run_collapsed, run_exact, steps_per_draw, warm_up
from bayesfound.inference.draws import Draws, Mixing
from bayesfound.inference.map import approximate, other_priors
from bayesfound.inference.nuts import run_nuts
from bayesfound.inference.propriety import require_noise, require_proper_posterior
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
    target, modes, _ = approximate(spec, jacobian=True, tolerance=0.02)
    require_noise(spec, float(np.exp(target.log_scales(modes[0].point)[0])))
    nuts = partial(run_nuts, spec, draws=draws, warmup=warmup, target_accept=target_accept, rng=rng)
    if others or engine == "nuts":
        return *_checked(spec, nuts(_scattered_starts(target, modes, chains, rng))), []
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
    if second_mixing.ess < mixing.ess:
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
    target: Target, modes: Sequence[Local], chains: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Spread the chains over the plausible modes, so that R-hat shows it if they stay apart."""
    plausible = [mode for mode in modes if mode.value > modes[0].value - 6]
    homes = [plausible[chain % len(plausible)] for chain in range(chains)]
    centres = np.array([home.point for home in homes])
    sd = np.array([np.maximum(-np.diag(home.hessian), 4) ** -0.5 for home in homes])
    lower, upper = target.bounds
    margin = np.minimum(0.01, (upper - lower) / 4)
    thetas = np.clip(
        centres + 2 * sd * rng.standard_normal(sd.shape), lower + margin, upper - margin
    )
    layout = target.spec.layout
    latent = target.evaluate(thetas, rng.standard_normal((chains, layout.size)))[2]
    for j in layout.coordinates("given"):
        low, high = layout.column(j).prior.bounds
        inset = min(
            0.1 * target.spec.rough_noise / np.sqrt(target.spec.information[j]), (high - low) / 4
        )
        latent[:, j] = np.clip(latent[:, j], low + inset, high - inset)
    return latent, np.exp(target.log_scales(thetas))
