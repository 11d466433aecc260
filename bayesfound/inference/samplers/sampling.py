"""Choosing an engine, checking its draws, and falling back when they mixed badly."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.laplace.multimodal import Peak
from bayesfound.inference.laplace.propriety import require_proper_posterior
from bayesfound.inference.nonlinear.network import Networks
from bayesfound.inference.normal_approximation import OtherPriors, other_priors
from bayesfound.inference.samplers.draws import Draws, Mixing, slowest
from bayesfound.inference.samplers.lattice import run_lattice, suits_lattice
from bayesfound.inference.samplers.nuts import run_nuts
from bayesfound.inference.samplers.plans import CollapsedPlan, WhitenedPlan, weighty_peaks
from bayesfound.inference.samplers.pooling import Confine, Result, sample_peaks
from bayesfound.inference.samplers.sandwich import adjusted
from bayesfound.inference.unconstrained import Axes
from bayesfound.model.hyperparameters import add_flexible
from bayesfound.model.latent_model import Spec
from bayesfound.model.linearisation import held

ENGINES = ("auto", "collapsed", "whitened", "nuts")
_WATCHED_ROWS = 32
_WATCHED_COEF = 16
_LAPLACE_TOLERANCE = 1e-3

type Plan = CollapsedPlan | WhitenedPlan
type Starts = tuple[Array, Array, Array]
"""Each chain's latent vector, scales and local scales."""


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


def sample_posterior(spec: Spec, pilot: Array | None, draws: int, run: Run) -> Result:
    """Return the draws, their diagnostics, and notes on what a reader must know of the run."""
    result, mixing, notes = _sample(spec, pilot, draws, run)
    if level := spec.family.sandwich_level:
        if spec.flexible and not result.evidence:
            notes.append(
                "With a network, or a width that NUTS samples, a quantile's draws have no sandwich "
                "adjustment, and its intervals may be too narrow. Use s() or te(), or give width."
            )
        else:
            result = adjusted(spec, result, level)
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


def _sample(spec: Spec, pilot: Array | None, draws: int, run: Run) -> Result:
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
    if not spec.flexible:
        return _sample_linear(axes, pilot, draws, run)
    if "nuts" not in (run.engine, fast) and (
        mixed := run_lattice(spec, partial(_sample_held, run), draws, run.rng)
    ):
        return *_checked(spec, mixed), []
    return *_checked(spec, _nuts(spec, _starts(spec, axes, pilot, run), draws, run)), []


def _sample_held(run: Run, linear: Spec, draws: int) -> Draws:
    return _sample_linear(Axes(linear, sampling=True), None, draws, run)[0]


def _sample_linear(axes: Axes, pilot: Array | None, draws: int, run: Run) -> Result:
    laplace = Laplace(axes, pilot, _LAPLACE_TOLERANCE)

    def around(peak: Peak | None, count: int, confine: Confine = lambda own: own) -> Result:
        return _follow(axes.spec, _plan(laplace, peak, run), count, run, confine)

    if len(peaks := weighty_peaks(laplace)) > 1:
        return sample_peaks(axes.spec, peaks, around, draws, run.rng)
    return around(next(iter(peaks), None), draws)


def _follow(spec: Spec, plan: Plan, draws: int, run: Run, confine: Confine) -> Result:
    """Make a plan's attempts until one mixes, and then try NUTS."""
    fast = fast_engine(spec)
    if "nuts" in (run.engine, fast):
        return *_checked(spec, confine(_nuts(spec, _planned_starts(spec, plan), draws, run))), []
    for attempt in plan.attempts(draws):
        result, mixing = _checked(spec, confine(attempt))
        if not (mixing.is_poor or (fast == "whitened" and mixing.is_short)):
            break
    if not mixing.is_poor or run.engine == fast:
        return result, mixing, []
    last = result.latent[:, -1], result.scales[:, -1], result.local[:, -1]
    second, second_mixing = _checked(spec, confine(_nuts(spec, last, draws, run)))
    cause = f"The {fast} engine mixed badly (ESS {mixing.ess:.0f}, R-hat {mixing.r_hat:.3f})"
    if (len(second_mixing.problems), -second_mixing.ess) > (len(mixing.problems), -mixing.ess):
        return result, mixing, [f"{cause}, and NUTS did no better."]
    return second, second_mixing, [f"{cause}, so NUTS was used instead."]


def _plan(laplace: Laplace, peak: Peak | None, run: Run) -> Plan:
    if laplace.axes.spec.is_collapsible:
        return CollapsedPlan(laplace.axes, run.chains, run.rng)
    return WhitenedPlan(peak.laplace if peak else laplace, peak, run.chains, run.rng)


def _starts(spec: Spec, axes: Axes, pilot: Array | None, run: Run) -> Starts:
    """Start NUTS on a model with a network or a learned width."""
    if not spec.has_network:
        laplace = Laplace(axes, pilot, _LAPLACE_TOLERANCE)
        return _planned_starts(spec, _plan(laplace, next(iter(weighty_peaks(laplace)), None), run))
    networks = Networks(spec)
    scales = np.tile(networks.sized(2.0), (run.chains, 1))
    return _inside(spec, np.array([networks.fit(each, run.rng)[1] for each in scales]), scales)


def _planned_starts(spec: Spec, plan: Plan) -> Starts:
    thetas, latent = plan.starts()
    return _inside(spec, latent, plan.axes.scales(thetas))


def _inside(spec: Spec, latent: Array, scales: Array) -> Starts:
    local = np.ones((len(latent), len(spec.sparse_coordinates)))
    return OtherPriors(spec).inside(latent, 1e-3), scales, local


def _nuts(spec: Spec, starts: Starts, draws: int, run: Run) -> Draws:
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
