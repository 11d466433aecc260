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
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import held
from bayesfound.model.runs import add_nonlinear

ENGINES = ("auto", "collapsed", "whitened", "nuts")
_WATCHED_ROWS = 32
_WATCHED_COEF = 16
_LAPLACE_TOLERANCE = 1e-3
_WATCHED_LATENT = {"nuts": 64, "whitened": 6}  # The coordinates that look slowest, by engine.
_START_MARGIN = 1e-3  # Inside a prior's support, in typical coefficients.
_NETWORK_START, _NETWORK_ACCEPTANCE = 2.0, 0.99  # Its weights' first prior sd, and NUTS's target.

type Plan = CollapsedPlan | WhitenedPlan
type Starts = tuple[Array, Array, Array]
"""Each chain's latent vector, hyperparameters and local scales."""


@dataclass(frozen=True, eq=False)
class Run:
    """What the user asked of `sample()`."""

    chains: int
    engine: str
    warmup: int
    target_accept: float | None
    rng: np.random.Generator


def fast_engine(model: LatentModel) -> str:
    if other_priors(model) or (model.nonlinear and not suits_lattice(model)):
        return "nuts"
    return "collapsed" if model.is_collapsible else "whitened"


def sample_posterior(model: LatentModel, initial: Array | None, draws: int, run: Run) -> Result:
    """Return the draws, their diagnostics, and notes on what a reader must know of the run."""
    result, mixing, notes = _sample(model, initial, draws, run)
    if level := model.family.sandwich_level:
        if model.nonlinear and not result.evidence:
            notes.append(
                "With a network, or a width that NUTS samples, a quantile's draws have no sandwich "
                "adjustment, and its intervals may be too narrow. Use s() or te(), or give width."
            )
        else:
            result = adjusted(model, result, level)
    # The collapsed engine's coefficients are exact given θ. A network's can swap places.
    if result.engine == "collapsed" or model.has_network:
        return result, mixing, notes
    # Engines watch their own coordinates, and a reader sees the coefficients.
    varying = np.flatnonzero(model.coef.affine_map[1].any(axis=1))
    if len(varying):
        coef = model.coef(result.latent)[..., varying]
        shown = {model.coef.names[varying[j]]: coef[..., j] for j in slowest(coef, _WATCHED_COEF)}
        mixing = mixing.with_worst_of(shown)
    return result, mixing, notes


def _sample(model: LatentModel, initial: Array | None, draws: int, run: Run) -> Result:
    fast, space = fast_engine(model), UnconstrainedSpace(held(model), sampling=True)
    if run.engine not in ("auto", "nuts", fast):
        raise BayesfoundError(
            f"The {run.engine} engine does not suit this model, which needs {fast!r}. The "
            "collapsed engine is for Gaussian noise with normal or flat coefficient priors, and "
            "the whitened one for other families, lasso and horseshoe. Use engine='auto'."
        )
    if not model.latent.size and not len(space):
        raise BayesfoundError("Every parameter is fixed, so there is nothing to sample. Use map().")
    if run.engine == "nuts":
        model.rows.loaded_for("NUTS")
    elif fast == "nuts":
        model.rows.loaded_for("Sampling under a coefficient prior that is not normal or flat")
    elif model.sparse and not model.family.is_quadratic:
        model.rows.loaded_for(
            f"Sampling {model.sparse[0].label} for the {model.family.name} family"
        )
    require_proper_posterior(space, initial)
    if not model.nonlinear:
        return _sample_linear(space, initial, draws, run)
    if "nuts" not in (run.engine, fast) and (
        mixed := run_lattice(model, partial(_sample_held, run), draws, run.rng)
    ):
        return *_checked(model, mixed), []
    return *_checked(model, _nuts(model, _starts(model, space, initial, run), draws, run)), []


def _sample_held(run: Run, linear: LatentModel, draws: int) -> Draws:
    return _sample_linear(UnconstrainedSpace(linear, sampling=True), None, draws, run)[0]


def _sample_linear(
    space: UnconstrainedSpace, initial: Array | None, draws: int, run: Run
) -> Result:
    laplace = Laplace(space, initial, _LAPLACE_TOLERANCE)

    def around(peak: Peak | None, count: int, confine: Confine = lambda own: own) -> Result:
        return _follow(space.model, _plan(laplace, peak, run), count, run, confine)

    if len(peaks := weighty_peaks(laplace)) > 1:
        return sample_peaks(space.model, peaks, around, draws, run.rng)
    return around(next(iter(peaks), None), draws)


def _follow(model: LatentModel, plan: Plan, draws: int, run: Run, confine: Confine) -> Result:
    """Make a plan's attempts until one mixes, and then try NUTS."""
    fast = fast_engine(model)
    if "nuts" in (run.engine, fast):
        return *_checked(model, confine(_nuts(model, _planned_starts(model, plan), draws, run))), []
    for attempt in plan.attempts(draws):
        result, mixing = _checked(model, confine(attempt))
        if not (mixing.is_poor or (fast == "whitened" and mixing.is_short)):
            break
    if not mixing.is_poor or run.engine == fast:
        return result, mixing, []
    last = result.latent[:, -1], result.hyperparameters[:, -1], result.local[:, -1]
    second, second_mixing = _checked(model, confine(_nuts(model, last, draws, run)))
    cause = f"The {fast} engine mixed badly (ESS {mixing.ess:.0f}, R-hat {mixing.r_hat:.3f})"
    if (len(second_mixing.problems), -second_mixing.ess) > (len(mixing.problems), -mixing.ess):
        return result, mixing, [f"{cause}, and NUTS did no better."]
    return second, second_mixing, [f"{cause}, so NUTS was used instead."]


def _plan(laplace: Laplace, peak: Peak | None, run: Run) -> Plan:
    if laplace.space.model.is_collapsible:
        return CollapsedPlan(laplace.space, run.chains, run.rng)
    return WhitenedPlan(peak.laplace if peak else laplace, peak, run.chains, run.rng)


def _starts(
    model: LatentModel, space: UnconstrainedSpace, initial: Array | None, run: Run
) -> Starts:
    """Start NUTS on a model with a network or a learned width."""
    if not model.has_network:
        laplace = Laplace(space, initial, _LAPLACE_TOLERANCE)
        return _planned_starts(model, _plan(laplace, next(iter(weighty_peaks(laplace)), None), run))
    networks = Networks(model)
    hyperparameters = np.tile(networks.sized(_NETWORK_START), (run.chains, 1))
    return _inside(
        model,
        np.array([networks.fit(each, run.rng)[1] for each in hyperparameters]),
        hyperparameters,
    )


def _planned_starts(model: LatentModel, plan: Plan) -> Starts:
    thetas, latent = plan.starts()
    return _inside(model, latent, plan.space.hyperparameters(thetas))


def _inside(model: LatentModel, latent: Array, hyperparameters: Array) -> Starts:
    local = np.ones((len(latent), len(model.latent.sparse_coordinates)))
    return OtherPriors(model).inside(latent, _START_MARGIN), hyperparameters, local


def _nuts(model: LatentModel, starts: Starts, draws: int, run: Run) -> Draws:
    rate = run.target_accept or (_NETWORK_ACCEPTANCE if model.has_network else None)
    return run_nuts(model, starts, draws, run.warmup, rate, run.rng)


def _checked(model: LatentModel, draws: Draws) -> tuple[Draws, Mixing]:
    shown = model.shown(draws.hyperparameters)
    watched = {
        hyper.shown: shown[..., i]
        for i, hyper in enumerate(model.hyperparameters)
        if hyper.is_learned and i not in model.network_places
    }
    if model.network_places:  # Its units can swap places or signs, so only their sum can converge.
        watched |= _predictions(model, draws)
    # The collapsed engine's coefficients are exact given θ, and mix at least as well.
    elif draws.engine != "collapsed" or not watched:
        for j in slowest(draws.latent, _WATCHED_LATENT.get(draws.engine, 1)):
            watched[_coordinate_name(model, j)] = draws.latent[..., j]
    return draws, Mixing.of(draws.statistics["diverging"], watched)


def _coordinate_name(model: LatentModel, j: int) -> str:
    is_alike = model.latent.labels == model.latent.labels[j]
    return model.latent.labels[j] + f" (its part {is_alike[: j + 1].sum()})" * int(
        is_alike.sum() > 1
    )


def _predictions(model: LatentModel, draws: Draws) -> dict[str, Array]:
    """Return the draws of the predictors at some training rows."""
    table = model.rows.take(
        np.unique(np.linspace(0, len(model.rows) - 1, _WATCHED_ROWS).astype(int))
    )
    latent, hyperparameters = (
        np.concatenate(each).T for each in (draws.latent, draws.hyperparameters)
    )
    predictors = model.matrix.columns(table).predictors(latent)
    add_nonlinear(predictors, model.nonlinear, table, latent, hyperparameters)
    return {
        f"{predictor.named('prediction')} at row {label}": values.reshape(
            draws.hyperparameters.shape[:2]
        )
        for predictor, own in zip(model.predictors, predictors, strict=True)
        for label, values in zip(table.index, own, strict=True)
    }
