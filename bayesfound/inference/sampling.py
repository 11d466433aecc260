"""Choosing an engine, checking its draws, and falling back when they mixed badly."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError
from bayesfound.inference.axes import Axes
from bayesfound.inference.draws import Draws, Mixing, slowest
from bayesfound.inference.lattice import run_lattice, suits_lattice
from bayesfound.inference.network import Networks
from bayesfound.inference.nuts import run_nuts
from bayesfound.inference.plans import CollapsedPlan, WhitenedPlan
from bayesfound.inference.propriety import require_proper_posterior
from bayesfound.inference.stand_ins import OtherPriors, other_priors
from bayesfound.reshaping import held
from bayesfound.scales import add_flexible
from bayesfound.spec import Spec

ENGINES = ("auto", "collapsed", "whitened", "nuts")
_WATCHED_ROWS = 32
_WATCHED_COEF = 16


@dataclass(frozen=True, eq=False)
class Run:
    """What the user asked of `sample()`."""

    chains: int
    engine: str
    warmup: int
    target_accept: float | None
    rng: np.random.Generator


def fast_engine(spec: Spec) -> str:
    if other_priors(spec) or (spec.flexible and not suits_lattice(spec)):
        return "nuts"
    return "collapsed" if spec.is_collapsible else "whitened"


def sample_posterior(
    spec: Spec, pilot: Array | None, draws: int, run: Run
) -> tuple[Draws, Mixing, list[str]]:
    """Return the draws, their diagnostics, and a note if the first engine was given up."""
    result, mixing, notes = _sample(spec, pilot, draws, run)
    # The collapsed engine's coefficients are exact given the scales. A network's can swap places.
    if result.engine == "collapsed" or spec.has_network:
        return result, mixing, notes
    # Engines watch their own coordinates, and a reader sees the coefficients.
    varying = np.flatnonzero(spec.coef_map[1].any(axis=1))
    if len(varying):
        coef = spec.coef(result.latent)[..., varying]
        shown = {spec.coef_names[varying[j]]: coef[..., j] for j in slowest(coef, _WATCHED_COEF)}
        mixing = mixing.with_worst_of(shown)
    return result, mixing, notes


def _sample(
    spec: Spec, pilot: Array | None, draws: int, run: Run
) -> tuple[Draws, Mixing, list[str]]:
    fast, axes = fast_engine(spec), Axes(held(spec), sampling=True)
    if run.engine not in ("auto", "nuts", fast):
        raise BayesfoundError(
            f"The {run.engine} engine does not suit this model, which needs {fast!r}. The "
            "collapsed engine is for Gaussian noise with normal or flat coefficient priors, and "
            "the whitened one for other families, lasso and horseshoe. Use engine='auto'."
        )
    if not spec.size and not len(axes):
        raise BayesfoundError("Every parameter is fixed, so there is nothing to sample. Use map().")
    if run.engine == "nuts":
        spec.rows.loaded_for("NUTS")
    elif fast == "nuts":
        spec.rows.loaded_for("Sampling under a coefficient prior that is not normal or flat")
    elif spec.sparse and not spec.family.is_quadratic:
        spec.rows.loaded_for(f"Sampling {spec.sparse[0].label} for the {spec.family.name} family")
    require_proper_posterior(axes, pilot)
    if "nuts" not in (run.engine, fast):
        if not spec.flexible:
            return _sample_linear(axes, pilot, draws, run)
        if mixed := run_lattice(spec, partial(_sample_held, run), draws, run.rng):
            return *_checked(spec, mixed), []
    return *_checked(spec, _nuts(spec, _starts(spec, axes, pilot, run), draws, run)), []


def _sample_held(run: Run, linear: Spec, draws: int) -> Draws:
    return _sample_linear(Axes(linear, sampling=True), None, draws, run)[0]


def _sample_linear(
    axes: Axes, pilot: Array | None, draws: int, run: Run
) -> tuple[Draws, Mixing, list[str]]:
    spec, fast = axes.spec, fast_engine(axes.spec)
    for attempt in _plan(axes, pilot, run).attempts(draws):
        result, mixing = _checked(spec, attempt)
        if not (mixing.is_poor or (fast == "whitened" and mixing.is_short)):
            break
    if not mixing.is_poor or run.engine == fast:
        return result, mixing, []
    last = result.latent[:, -1], result.scales[:, -1], result.local[:, -1]
    second, second_mixing = _checked(spec, _nuts(spec, last, draws, run))
    cause = f"The {fast} engine mixed badly (ESS {mixing.ess:.0f}, R-hat {mixing.r_hat:.3f})"
    if (len(second_mixing.problems), -second_mixing.ess) > (len(mixing.problems), -mixing.ess):
        return result, mixing, [f"{cause}, and NUTS did no better."]
    return second, second_mixing, [f"{cause}, so NUTS was used instead."]


def _plan(axes: Axes, pilot: Array | None, run: Run) -> CollapsedPlan | WhitenedPlan:
    if axes.spec.is_collapsible:
        return CollapsedPlan(axes, run.chains, run.rng)
    return WhitenedPlan(axes, pilot, run.chains, run.rng)


def _starts(spec: Spec, axes: Axes, pilot: Array | None, run: Run) -> tuple[Array, Array, Array]:
    """Return each chain's latent vector, scales and local scales."""
    if spec.has_network:
        networks = Networks(spec)
        scales = np.tile(networks.sized(2.0), (run.chains, 1))
        latent = np.array([networks.fit(each, run.rng)[1] for each in scales])
    else:
        thetas, latent = _plan(axes, pilot, run).starts()
        scales = axes.scales(thetas)
    latent = np.array([OtherPriors(spec).inside(each, 1e-3) for each in latent])
    return latent, scales, np.ones((run.chains, len(spec.sparse_coordinates)))


def _nuts(spec: Spec, starts: tuple[Array, Array, Array], draws: int, run: Run) -> Draws:
    rate = run.target_accept or (0.99 if spec.has_network else None)
    return run_nuts(spec, starts, draws, run.warmup, rate, run.rng)


def _checked(spec: Spec, draws: Draws) -> tuple[Draws, Mixing]:
    shown = spec.shown_scales(np.moveaxis(draws.scales, 2, 0))
    watched = {
        scale.shown: shown[i]
        for i, scale in enumerate(spec.scales)
        if scale.is_learned and i not in spec.network_scales
    }
    if spec.network_scales:  # Its units can swap places or signs, so only their sum can converge.
        watched |= _predictions(spec, draws)
    # The collapsed engine's coefficients are exact given the scales, and mix at least as well.
    elif draws.engine != "collapsed" or not watched:
        for j in slowest(draws.latent, {"nuts": 64, "whitened": 6}.get(draws.engine, 1)):
            watched[_coordinate_name(spec, j)] = draws.latent[..., j]
    return draws, Mixing.of(draws.statistics["diverging"], watched)


def _coordinate_name(spec: Spec, j: int) -> str:
    is_alike = spec.labels == spec.labels[j]
    return spec.labels[j] + f" (its part {is_alike[: j + 1].sum()})" * int(is_alike.sum() > 1)


def _predictions(spec: Spec, draws: Draws) -> dict[str, Array]:
    """Return the draws of the predictors at some training rows."""
    table = spec.rows.take(np.unique(np.linspace(0, len(spec.rows) - 1, _WATCHED_ROWS).astype(int)))
    latent, scales = (np.concatenate(each).T for each in (draws.latent, draws.scales))
    predictors = spec.columns(table).predictors(latent)
    add_flexible(predictors, spec.flexible, table, latent, scales)
    return {
        f"{predictor.named('prediction')} at row {label}": values.reshape(draws.scales.shape[:2])
        for predictor, own in zip(spec.predictors, predictors, strict=True)
        for label, values in zip(table.index, own, strict=True)
    }
