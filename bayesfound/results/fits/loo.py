"""Leave-one-out scores that need no draws, and the totals that all such scores share."""

import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted, suggestion, warn
from bayesfound.data.table import Table, as_given, name_rows
from bayesfound.inference.map import Mode
from bayesfound.inference.rows.likelihood import Derivatives, Likelihood
from bayesfound.inference.summaries import error_of_total
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.response import Response
from bayesfound.results.fits.observations import Observations, shares_of

if TYPE_CHECKING:
    import xarray as xr

_WHOLE_LEVERAGE = 1 - 1e-8  # Such a row cannot be predicted from the others.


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
        return cls(
            **summed(*by_observation(by_row[:, 0], by_row[:, 1], observations)),
            method=method,
            leverage=leverage,
        )

    @classmethod
    def pointwise(cls, scores: "xr.DataArray", fitted: float, method: str) -> "Loo":
        return cls(**summed(scores, fitted), method=method)

    def __repr__(self) -> str:
        unit = "group" if self.elpd_i.dims == ("group",) else "observation"
        return (
            f"Leave-one-out from {self.method} ({counted(self.n_data_points, unit)})\n"
            f"elpd_loo {self.elpd:.2f} (se {self.se:.2f}), p_loo {self.p:.2f}"
        )


def held_out_by_laplace(model: LatentModel, mode: Mode) -> Array:
    """Return each row's held-out log density, its fitted one, its leverage and held-out predictors.

    With score s, weight W and fitted covariance H of the row's predictors, the rest of the data
    give them the covariance V = (I − HW)⁻¹H, and the density is ℓ − ½sᵀVs + ½ log|I − HW|.
    """
    whole, parameters = mode.covariance, model.family.unconstrained(mode.hyperparameters)
    assert whole is not None
    coupling, shifts = mode.coupling, whole.shared[:, :0]
    if coupling is not None:
        held, shifts = np.split(whole.shared, [-len(coupling)], axis=1)
        whole = replace(whole, shared=held)

    def by_row(table: Table) -> list[Array]:
        shares = 1 / (model.response.counts(table) * model.response.powers(table))
        block = Likelihood(model, model.family, shares, (table, model.blocks.of(table)))
        rows, covariance = (
            block.expand(mode.latent, parameters),
            block.columns.covariances(whole).T,
        )
        share = shares_of(model.response, table)[:, None, None]
        hat = covariance @ rows.positive.T
        fitted = _without(0 * share, rows, covariance, hat)[0]
        greatest = hat[:, 0, 0] if hat.shape[1] == 1 else np.linalg.eigvals(hat).real.max(axis=1)
        leverage = share[:, 0, 0] * greatest
        is_decisive = leverage > _WHOLE_LEVERAGE
        hat[is_decisive] = 0
        density, predictors = _without(share, rows, covariance, hat)
        if coupling is not None:  # To first order, a row has also pulled the family's parameters.
            pull = rows.slopes.T @ coupling + np.einsum(
                "ki,kif->if", rows.score, block.columns.times(shifts)
            )
            density -= share[:, 0, 0] * np.square(pull).sum(axis=1)
        density[is_decisive], leverage[is_decisive], predictors[is_decisive] = np.nan, 1, np.nan
        return [np.column_stack([density, fitted, leverage, predictors])]

    return np.vstack(model.rows.whole.fold(by_row, operator.add, size=model.blocks.block_rows))


def _without(share: Array, rows: Derivatives, covariance: Array, hat: Array) -> tuple[Array, Array]:
    """Take each row's share out, and return one whole observation's log density and predictors."""
    identity, score = np.eye(hat.shape[1]), rows.score.T[..., None]
    without, with_one = identity - share * hat, identity + (1 - share) * hat
    solve = np.linalg.solve if len(identity) > 1 else lambda matrix, x: x / matrix
    shift = share * solve(without, covariance @ score)
    moved = score + rows.positive.T @ shift
    density = rows.densities - ((score + moved) * shift).sum(axis=(1, 2)) / 2
    density += (moved * solve(with_one, covariance @ moved)).sum(axis=(1, 2)) / 2
    density += (np.linalg.slogdet(without)[1] - np.linalg.slogdet(with_one)[1]) / 2
    return density, rows.predictors.T - shift[..., 0]


def group_codes(rows: Table, group: object) -> tuple[Array, pd.Index]:
    """Return each training row's group, by a column's name or from labels, and the groups."""
    if isinstance(group, str):
        names = [group] if group in rows.types else group.split(":")
        if not set(names).issubset(rows.types):
            raise BayesfoundError(
                f"The fit keeps only the columns that it uses, and {group!r} is not among them."
                f"{suggestion(group, rows.types)} Pass the labels themselves, as in "
                f"loo(group=data[{group!r}])."
            )
        parts = [as_given(rows.columns[name], rows.types[name]) for name in names]
        labels = parts[0] if len(parts) == 1 else reduce(_joined, parts)
    elif (
        isinstance(group, pd.Series)
        and group.index.is_unique
        and rows.index.isin(group.index).all()
    ):
        labels = pd.Index(group.loc[rows.index])
    else:
        labels = pd.Index(np.ravel(np.asarray(group)))
    if rows.used is not None and len(labels) == len(rows.used):
        labels = labels[rows.used]
    if len(labels) != len(rows) or labels.hasnans:
        raise BayesfoundError(
            f"group needs a label for each of the {len(rows):,} rows that were fitted, with none "
            "missing. Fill in the labels, or fit without those rows."
        )
    codes, groups = pd.factorize(labels, sort=True)
    if len(groups) < 2:
        raise BayesfoundError("All the rows are in one group, so none would be left. Use another.")
    return codes, groups


def _joined(left: pd.Index, right: pd.Index) -> pd.Index:
    return left.astype(str) + ":" + right.astype(str)


def by_group(values: Array, groups: pd.Index) -> "xr.DataArray":
    import xarray as xr

    return xr.DataArray(values, {"group": groups.to_numpy()}, "group")


def by_observation(
    held_out: Array, fitted: Array, observations: Observations
) -> tuple["xr.DataArray", float]:
    """Return the training rows' held-out scores for each observation, and the fitted total."""
    held_out, fitted = np.array([held_out, fitted])[:, observations.rows] * observations.shares
    return _labelled(held_out, observations), float(fitted.sum())


def summed(scores: "xr.DataArray", fitted: float) -> dict:
    values = scores.to_numpy()
    return {
        "elpd": float(values.sum()),
        "se": error_of_total(values),
        "p": fitted - float(values.sum()),
        "n_data_points": len(values),
        "elpd_i": scores,
    }


def _labelled(values: Array, observations: Observations) -> "xr.DataArray":
    import xarray as xr

    return xr.DataArray(values, {"row": observations.labels.to_numpy()}, "row")
