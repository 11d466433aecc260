"""Leave-one-out scores, without ever holding a draws × rows array."""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bayesfound.arrays import Array
from bayesfound.data.table import Table, name_rows
from bayesfound.errors import BayesfoundError, counted, warn
from bayesfound.fits.observations import Observations, shares_of
from bayesfound.inference.draws import Draws
from bayesfound.inference.likelihood import Likelihood
from bayesfound.inference.map import Mode
from bayesfound.predictive.mixture import Mixture
from bayesfound.predictive.quantity import Quantity
from bayesfound.predictive.rows import RowBlock, Rows
from bayesfound.response import Response
from bayesfound.spec import Spec

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData

_MOST_EFFECTS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """A leave-one-out score that needed no draws, under the names that ArviZ's result uses."""

    elpd: float
    se: float
    p: float
    n_data_points: int
    elpd_i: "xr.DataArray"
    method: str
    leverage: "xr.DataArray | None" = None

    @classmethod
    def of(cls, response: Response, rows: Table, by_row: Array, method: str) -> "Loo":
        """Total the training rows' columns: held-out score, fitted score, and any leverage."""
        observations = Observations.of(response, rows)
        if (decisive := np.isnan(by_row[:, 0])).any():
            warn(
                f"The leave-one-out score is undefined: {name_rows(rows.index, decisive)} cannot "
                "be predicted from the others. Merge rare levels, pool them, or smooth more."
            )
        has_leverage = by_row.shape[1] > 2
        leverage = _labelled(by_row[observations.rows, 2], observations) if has_leverage else None
        return cls(**_totals(by_row, observations), method=method, leverage=leverage)

    @classmethod
    def pointwise(cls, scores: "xr.DataArray", fitted: float, method: str) -> "Loo":
        return cls(**_summed(scores, fitted), method=method)

    def __repr__(self) -> str:
        return (
            f"Leave-one-out from {self.method} ({counted(self.n_data_points, 'observation')})\n"
            f"elpd_loo {self.elpd:.2f} (se {self.se:.2f}), p_loo {self.p:.2f}"
        )


def held_out_by_laplace(spec: Spec, mode: Mode) -> tuple[Array, Array, Array]:
    """Return each row's log density, leverage and predictors with one observation left out.

    With score s, weight W and fitted covariance H of the row's predictors, the rest of the data
    give them the covariance V = (I − HW)⁻¹H, and the density is ℓ − ½sᵀVs + ½ log|I − HW|.
    """
    assert mode.loadings is not None
    counts, powers = spec.response.counts(spec.rows), spec.response.powers(spec.rows)
    likelihood = Likelihood(spec, spec.family, 1 / (counts * powers))
    rows = likelihood.expand(mode.latent, np.log(mode.scales[: len(spec.family.free)]))
    covariance = spec.training.covariances(mode.loadings).T
    share, score = shares_of(spec.response, spec.rows)[:, None, None], rows.score.T[..., None]
    hat, identity = covariance @ rows.positive.T, np.eye(len(spec.predictors))
    leverage = np.linalg.eigvals(share * hat).real.max(axis=1)
    is_decisive = leverage > 1 - 1e-8
    hat[is_decisive] = 0
    # What is left after taking the observation's share out, and then putting one whole back.
    without, with_one = identity - share * hat, identity + (1 - share) * hat
    shift = share * np.linalg.solve(without, covariance @ score)
    moved = score + rows.positive.T @ shift
    density = rows.densities - ((score + moved) * shift).sum(axis=(1, 2)) / 2
    density += (moved * np.linalg.solve(with_one, covariance @ moved)).sum(axis=(1, 2)) / 2
    density += (np.linalg.slogdet(without)[1] - np.linalg.slogdet(with_one)[1]) / 2
    predictors = np.where(is_decisive[None], np.nan, rows.predictors - shift[..., 0].T)
    return np.where(is_decisive, np.nan, density), np.where(is_decisive, 1, leverage), predictors


def refuse_groups(group: str | None) -> None:
    if group is not None:
        raise BayesfoundError(
            "Leaving out whole groups is not available. Call loo() without group."
        )


def pareto_smoothed(draws: Draws, mixture: Mixture) -> Array:
    """Return for each training row (held-out score, fitted score, Pareto k, held-out means...)."""
    import arviz_stats
    from arviz_stats.base import array_stats

    from bayesfound.fits.export import parameter_groups

    spec, efficiency, quantity = mixture.spec, 1.0, Quantity(mixture.spec, "mean")
    if len(draws.scales) > 1 and not spec.has_network:  # As ArviZ has it: the mean of all.
        varying = parameter_groups(spec, draws)[0]
        some = {"effect": slice(None, None, 1 + spec.size // _MOST_EFFECTS)}
        sizes = arviz_stats.ess(varying.isel(some, missing_dims="ignore"), method="mean")
        efficiency = float(np.hstack([np.ravel(v) for v in sizes.values()]).mean()) / len(mixture)

    def score(block: RowBlock) -> Array:
        shares, predictors = (
            shares_of(spec.response, block.table)[:, None],
            mixture.predictors(block),
        )
        values = mixture.log_likelihood(block, predictors=predictors)
        # Beyond a hinge's margin every draw has the same weight, which no Pareto tail can fit.
        values += 0 if spec.family.is_normalised else 1e-9 * np.linspace(0, 1, len(mixture))[None]
        log_weights, pareto_k = array_stats.psislw(shares * values, r_eff=efficiency)
        held_out = special.logsumexp(values + log_weights, axis=1)
        fitted = special.logsumexp(values, axis=1) - np.log(len(mixture))
        means = np.einsum("crd,rd->rc", quantity.of(predictors), np.exp(log_weights))
        return np.column_stack([held_out, fitted, pareto_k, means])

    try:
        count = 1 if quantity.classes is None else len(quantity.classes)
        return Rows(spec, spec.rows).map(score, 3 + count, len(mixture))
    except ValueError as error:
        raise BayesfoundError(
            f"Cannot smooth the importance weights: {error}. Take more draws."
        ) from error


def psis_loo(spec: Spec, shape: tuple[int, ...], by_row: Array) -> "ELPDData":
    """Return ArviZ's result for `pareto_smoothed`'s rows. `shape` is (chains, draws)."""
    import arviz_stats
    import xarray as xr

    observations = Observations.of(spec.response, spec.rows)
    # ArviZ's result class differs between versions, so let it make one and fill that in.
    noise = np.random.default_rng(0).normal(size=(*shape, 2))
    stand_in = xr.Dataset({"y": (("chain", "draw", "row"), noise)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        template = arviz_stats.loo(xr.DataTree.from_dict({"log_likelihood": stand_in}), reff=1.0)
    pareto_k = by_row[observations.rows, 2]
    unreliable = int((pareto_k > template.good_k).sum())
    if unreliable:
        warn(
            f"Leave-one-out is unreliable for {counted(unreliable, 'observation')} with Pareto k "
            f"above {template.good_k:.2f}. They sway the fit: see pareto_k, and check them."
        )
    return replace(
        template,
        **_totals(by_row, observations),
        pareto_k=_labelled(pareto_k, observations),
        warning=bool(unreliable),
        log_weights=None,
    )


def _totals(by_row: Array, observations: Observations) -> dict:
    held_out, fitted = by_row[observations.rows, :2].T * observations.shares
    return _summed(_labelled(held_out, observations), float(fitted.sum()))


def _summed(scores: "xr.DataArray", fitted: float) -> dict:
    values = scores.to_numpy()
    return {
        "elpd": float(values.sum()),
        "se": float(np.sqrt(len(values) * values.var(ddof=len(values) > 1))),
        "p": fitted - float(values.sum()),
        "n_data_points": len(values),
        "elpd_i": scores,
    }


def _labelled(values: Array, observations: Observations) -> "xr.DataArray":
    import xarray as xr

    return xr.DataArray(values, {"row": observations.labels.to_numpy()}, "row")
