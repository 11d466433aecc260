"""Leave-one-out scores, without ever holding a draws × rows array."""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bayesfound.arrays import Array
from bayesfound.data.table import name_rows
from bayesfound.errors import BayesfoundError, counted, warn
from bayesfound.fits.observations import Observations
from bayesfound.inference.draws import Draws
from bayesfound.predictive.mixture import Mixture
from bayesfound.predictive.rows import RowBlock, Rows
from bayesfound.spec import Spec

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData


@dataclass(frozen=True, eq=False, repr=False)
class LeverageLoo:
    """A `MapFit`'s leave-one-out score, under the names that ArviZ's result uses."""

    elpd: float
    se: float
    p: float
    n_data_points: int
    elpd_i: "xr.DataArray"
    leverage: "xr.DataArray"

    @classmethod
    def of(cls, spec: Spec, by_row: Array) -> "LeverageLoo":
        """Total the columns (held-out score, fitted score, leverage) of the training rows."""
        observations = Observations.of(spec)
        if (decisive := by_row[:, 2] == 1).any():
            warn(
                f"The leave-one-out score is undefined: {name_rows(spec.rows.index, decisive)} "
                "cannot be predicted from the others. Merge rare levels, or pool them with ridge()."
            )
        leverage = _labelled(by_row[observations.rows, 2], observations)
        return cls(**_totals(by_row, observations), leverage=leverage)

    def __repr__(self) -> str:
        return (
            f"Leave-one-out from leverages, with the amounts of smoothing held fixed "
            f"({counted(self.n_data_points, 'observation')})\n"
            f"elpd_loo {self.elpd:.2f} (se {self.se:.2f}), p_loo {self.p:.2f}"
        )


def refuse_groups(group: str | None) -> None:
    if group is not None:
        raise BayesfoundError(
            "Leaving out whole groups is not available. Call loo() without group."
        )


def psis_loo(draws: Draws, mixture: Mixture) -> "ELPDData":
    import arviz_stats
    import xarray as xr
    from arviz_stats.base import array_stats

    from bayesfound.fits.export import parameter_groups

    spec, shape = mixture.spec, draws.scales.shape[:2]
    observations, efficiency = Observations.of(spec), 1.0
    if shape[0] > 1:  # As ArviZ has it: the mean over all parameters.
        sizes = arviz_stats.ess(parameter_groups(spec, draws)[0], method="mean")
        efficiency = float(np.hstack([np.ravel(v) for v in sizes.values()]).mean()) / len(mixture)

    def score(block: RowBlock) -> Array:
        counts = spec.design.counts(block.table)
        shares = (counts / np.ceil(counts))[:, None]
        values = mixture.log_likelihood(block)
        log_weights, pareto_k = array_stats.psislw(shares * values, r_eff=efficiency)
        held_out = special.logsumexp(values + log_weights, axis=1)
        fitted = special.logsumexp(values, axis=1) - np.log(len(mixture))
        return np.column_stack([held_out, fitted, pareto_k])

    try:
        by_row = Rows(spec, spec.rows).map(score, 3, len(mixture))
    except ValueError as error:
        raise BayesfoundError(
            f"Cannot smooth the importance weights: {error}. Take more draws."
        ) from error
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
    return {
        "elpd": float(held_out.sum()),
        "se": float(np.sqrt(len(held_out) * held_out.var(ddof=len(held_out) > 1))),
        "p": float((fitted - held_out).sum()),
        "n_data_points": len(held_out),
        "elpd_i": _labelled(held_out, observations),
    }


def _labelled(values: Array, observations: Observations) -> "xr.DataArray":
    import xarray as xr

    return xr.DataArray(values, {"row": observations.labels.to_numpy()}, "row")
