"""The log likelihood of rows in memory, and its derivatives, from the family's own distribution."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import KERNEL_ROWS, in_parallel, padded, slices
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.inference.rows import kernels
from bayesfound.linalg.columns import Columns
from bayesfound.linalg.wide import Wide
from bayesfound.model.latent_model import LatentModel

# So many rows in so many draws stay in a core's cache.
_DRAWN_ROWS, _TILE_DRAWS = 512, 256
_LEAST_WEIGHT = 1e-12  # Of the mean.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Observed:
    """Some rows. `data` is as the kernels take it."""

    columns: Columns
    data: AnyArray  # (any, rows)
    family: Family = field(metadata={"static": True})

    def __call__(self, latent: AnyArray, parameters: AnyArray) -> AnyArray:
        """Return the log likelihood, inside a trace."""
        predictors = self.columns.predictors(latent)
        return kernels.row_density(self.family, predictors, parameters, self.data).sum()


@dataclass(frozen=True, eq=False)
class Derivatives:
    """The log likelihood at one point, in each row's K predictors and the F parameters."""

    predictors: Array  # (K, rows)
    parameters: Array  # (F,)
    value: float
    densities: Array  # (rows,)
    score: Array  # (K, rows)
    observed: Array  # (K, K, rows) minus the Hessian
    working: Array  # (K, K, rows) positive in its place
    slopes: Array  # (F, rows)
    curvature: Array  # (F, F)
    mixed: Array  # (F, K, rows) the score's derivatives

    @property
    def slope(self) -> Array:
        return self.slopes.sum(axis=1)

    @cached_property
    def positive(self) -> Array:
        """The observed weights if no row's are negative, else the working weights."""
        diagonal = np.einsum("kki->ki", self.observed)
        is_dominant = (2 * diagonal >= np.abs(self.observed).sum(axis=0) - 1e-12).all()
        return self.observed if is_dominant else self.working


class Likelihood:
    """Of all the training rows, or of one `block` of them with its columns.

    `shares` multiplies each row's log density, as holding rows out needs.
    """

    def __init__(
        self,
        model: LatentModel,
        family: Family,
        shares: Array | float = 1.0,
        block: tuple[Table, Columns] | None = None,
    ) -> None:
        self.model, self.family, response = model, family, model.response
        self.columns, rows = block[::-1] if block else (model.training, model.rows.whole)
        powers = shares * response.counts(rows) * response.powers(rows)
        given = response.given(rows, with_censoring=True) if family.inputs else {}
        own = response.observed(rows), response.precisions(rows), powers
        self.data = np.stack([*own, *(given[name] for name in family.inputs)])
        self._tiles = slices(len(rows), KERNEL_ROWS)

    def with_columns(self, columns: Columns) -> Likelihood:
        """Return a view for `expand` and `gram` on other columns of the same rows."""
        view = copy.copy(self)
        view.columns, view._data_tiles = columns, self._data_tiles
        return view

    def rows(self, part: slice, size: int) -> Observed:
        """Return some rows, padded to `size` with ones that count for nothing."""
        return Observed(self.columns.take(part).padded(size), self._data(part, size), self.family)

    def expand(self, latent: Array, parameters: Array) -> Derivatives:
        predictors = self.columns.predictors(latent)
        count, size = len(predictors), len(predictors) + len(parameters)
        packed = self._by_tiles(kernels.derivatives, [*predictors, *parameters])
        ends = np.cumsum([size, size * count, len(parameters) ** 2])
        gradient, hessian, curvature, information = np.split(packed[1:], ends)
        hessian, main = hessian.reshape(size, count, -1), self.family.informed
        working, powers = np.zeros((count, count, packed.shape[1])), self.data[2]
        working[np.ix_(main, main)] = information.reshape(len(main), len(main), -1)
        with np.errstate(all="ignore"):
            if not self.family.has_information:
                own = -hessian[0, 0]
                working[0, 0] = np.maximum(own, _LEAST_WEIGHT * abs(own).mean() * (powers > 0))
            for k in set(range(count)).difference(main):
                # A log scale's Fisher information is about the same in every row.
                variance = gradient[k] ** 2 @ (1 / np.where(powers > 0, powers, np.inf))
                total = max(-hessian[k, k].sum(), min(variance, 2 * powers.sum()))
                working[k, k] = powers * total / powers.sum()
            value = float(packed[0].sum())
            return Derivatives(
                predictors,
                parameters,
                value if np.isfinite(value + packed.sum()) else -np.inf,
                packed[0],
                gradient[:count],
                -hessian[:count],
                working,
                gradient[count:],
                curvature.sum(axis=1).reshape(len(parameters), len(parameters)),
                hessian[count:],
            )

    def skew(self, predictors: Array, parameters: Array, covariances: Array) -> tuple[Array, Array]:
        """Return the gradient of −½ Σ tr(covarianceᵢ·observedᵢ) in the latent and parameters."""
        by_row = [*predictors, *parameters, *covariances.reshape(-1, covariances.shape[-1])]
        in_rows, in_parameters = np.split(self._by_tiles(kernels.skew, by_row), [len(predictors)])
        return self.transposed_times(in_rows), in_parameters.sum(axis=1)

    def transposed_times(self, scores: Array) -> Array:
        return self.columns.transposed_times(scores, self.model.latent.size)

    def gram(self, weights: Array, is_wide: bool = False) -> Any:
        if is_wide:
            return Wide(
                np.sqrt(weights[0]).T * self.columns.dense[0], np.zeros(self.model.latent.size)
            )
        return self.columns.gram(weights, self.model.latent.size, self.model.latent.tail)

    def totals(self, latent: Array, parameters: Array) -> Array:
        """Return the log likelihood for each row of `latent` and `parameters`."""
        tiles = [self.rows(part, _DRAWN_ROWS) for part in slices(len(self.columns), _DRAWN_ROWS)]

        def run(part: slice) -> Array:
            draws, own = (padded(x[part], _TILE_DRAWS) for x in (latent, parameters))
            draws, total = draws.T.copy(), np.zeros(_TILE_DRAWS)
            with np.errstate(all="ignore"):
                for tile in tiles:
                    predictors = tile.columns.predictors(draws)
                    total += np.asarray(kernels.totals(self.family, own, predictors, tile.data))
            return total[: part.stop - part.start]

        totals = np.concatenate(
            list(in_parallel(run, slices(len(latent), _TILE_DRAWS), "Sampling"))
        )
        return np.where(np.isfinite(totals), totals, -np.inf)

    @cached_property
    def _data_tiles(self) -> list[AnyArray]:
        return [jax.device_put(self._data(part, KERNEL_ROWS)) for part in self._tiles]

    def _data(self, part: slice, size: int) -> Array:
        data = padded(self.data[:, part].T, size).T.copy()
        data[2, part.stop - part.start :] = 0
        return data

    def _by_tiles(self, kernel: Any, inputs: list[Array]) -> Array:
        """Each of `inputs` is a number, or has one for each row."""
        by_row, pending = np.array(np.broadcast_arrays(*inputs)), []
        for part, data in zip(self._tiles, self._data_tiles, strict=True):
            tile, size = np.zeros((len(by_row), KERNEL_ROWS)), part.stop - part.start
            tile[:, :size] = by_row[:, part]
            strips = np.int32(-(-size // kernels.STRIP_ROWS))
            pending.append((kernel(self.family, tile, data, strips), size))
        return np.hstack([np.asarray(each)[:, :size] for each, size in pending])
