"""Pareto-smoothed leave-one-out, by ArviZ, without ever holding a draws × rows array."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted, warn
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.summaries import log_mean_exp
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.fits.loo import summed
from bayesfound.results.fits.observations import shares_of
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData

FEWEST_DRAWS = 100
SAMPLED_ROWS = 10_000  # Checks and reports score no more than these.
_MOST_EFFECTS = 1000  # About so many enter the mean effective sample size.
_RESAMPLED = 64  # Draws, picked by their weights, that rank a row's response.
_TIE_BREAK = 1e-11


@dataclass(frozen=True, eq=False)
class LeftOut:
    """The training rows at `positions`, each predicted without it. Rows are on the last axis."""

    positions: Array
    scores: Array
    fitted: Array  # The score with the row left in.
    pareto_k: Array
    ranks: Array  # (2, rows)
    means: Array  # (classes or 1, rows)
    draws: int
    totals: Array | None  # Each draw's whole log likelihood, if the rows are few and all here.

    @classmethod
    def of(cls, positions: Array, rows: Array, draws: int, totals: Array | None) -> "LeftOut":
        """Split an array that holds the scores, Pareto k, ranks and means in turn."""
        return cls(positions, rows[0], rows[1], rows[2], rows[3:5], rows[5:], draws, totals)

    @property
    def good_k(self) -> float:
        return greatest_good_k(self.draws)


def greatest_good_k(draws: int) -> float:
    """Return the Pareto k above which so many draws are unreliable (Vehtari et al. 2024)."""
    return min(1 - 1 / np.log10(draws), 0.7)


def efficiency_of(model: LatentModel, draws: Draws) -> float:
    """Return the relative effective sample size as ArviZ has it: the mean of all."""
    import arviz_stats

    from bayesfound.results.fits.export import parameter_groups

    if len(draws.hyperparameters) < 2 or model.has_network or draws.engine == "laplace":
        return 1.0
    varying = parameter_groups(model, draws)[0]
    thinned = slice(None, None, 1 + model.latent.size // _MOST_EFFECTS)
    some = {each.term.arviz_names[1]: thinned for each in model.indexed}
    sizes = arviz_stats.ess(varying.isel(some, missing_dims="ignore"), method="mean")
    mean = np.hstack([np.ravel(values) for values in sizes.values()]).mean()
    return float(mean / np.prod(draws.hyperparameters.shape[:2]))


def smooth_weights(values: Array, efficiency: float) -> tuple[Array, Array]:
    """Return the log weights that leave out each row of log likelihoods, and its Pareto k."""
    from arviz_stats.base import array_stats

    # Where draws tie, as beyond a hinge's margin, no Pareto tail can be fitted.
    untied = values + _TIE_BREAK * np.linspace(0, 1, values.shape[1])[None] * (
        1 + abs(values[:, :1])
    )
    try:
        with np.errstate(all="ignore"):
            log_weights, pareto_k = array_stats.psislw(untied, r_eff=efficiency)
    except ValueError as error:
        raise BayesfoundError(
            f"Cannot smooth the importance weights: {error}. Take more draws."
        ) from error
    return log_weights, np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf)


def scored(values: Array, log_weights: Array) -> list[Array]:
    """Return each row's log score when it is left out, and when it is left in."""
    return [log_mean_exp(values + log_weights) + np.log(values.shape[1]), log_mean_exp(values)]


def pareto_smoothed(mixture: Mixture, efficiency: float, positions: Array) -> LeftOut:
    model, quantity, totals = mixture.model, Quantity(mixture.model, "mean"), {}
    response, levels = model.response, (np.arange(_RESAMPLED) + 0.5) / _RESAMPLED

    def score(block: RowBlock) -> Array:
        table, predictors = block.table, mixture.predictors(block)
        values = mixture.log_likelihood(block, predictors=predictors)
        shares = shares_of(response, table)[:, None]
        log_weights, pareto_k = smooth_weights(shares * values, efficiency)
        weights = np.exp(log_weights)
        picks = np.array([np.searchsorted(own[:-1], levels) for own in weights.cumsum(axis=1)])
        ranks = model.family.ranks(
            response.observed(table),
            *response.arguments(
                table,
                np.take_along_axis(predictors, picks[None], axis=2),
                mixture.parameters[:, picks],
                True,
            ),
        )
        if len(model.rows) <= SAMPLED_ROWS:
            totals[block.positions[0]] = response.counts(table) * response.powers(table) @ values
        means = np.einsum(
            "crd,rd->cr", quantity.at(mixture.parameters, table).of(predictors), weights
        )
        return np.vstack([*scored(values, log_weights), pareto_k, ranks, means]).T

    count = 1 if quantity.classes is None else len(quantity.classes)
    found = Rows(model, model.rows).map(score, 5 + count, len(mixture), positions).T
    total = np.sum([totals[key] for key in sorted(totals)], axis=0) if totals else None
    return LeftOut.of(positions, found, len(mixture), total)


def psis_result(scores: "xr.DataArray", fitted: float, pareto_k: Array, draws: int) -> "ELPDData":
    """Return ArviZ's result for these held-out scores, of observations or of groups."""
    from arviz_stats.utils import ELPDDataLOO

    good_k = greatest_good_k(draws)
    unit = "group" if scores.dims == ("group",) else "observation"
    if unreliable := int((pareto_k > good_k).sum()):
        warn(
            f"Leave-one-out is unreliable for {counted(unreliable, unit)} with Pareto k above "
            f"{good_k:.2f}. They sway the fit: see pareto_k, and "
            + ("refit without each to score it." if unit == "group" else "check them.")
        )
    return ELPDDataLOO(
        **summed(scores, fitted),
        n_samples=draws,
        scale="log",
        good_k=good_k,
        pareto_k=scores.copy(data=pareto_k),
        warning=bool(unreliable),
    )
