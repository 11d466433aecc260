"""The log likelihood of rows in memory, and its derivatives, from the family's own distribution.

Rows go to the compiled kernels in tiles of one size, so a new n compiles nothing.
"""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import compiled, in_parallel, padded, slices, to_device
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.linalg.columns import Columns
from bayesfound.linalg.reduce import LARGE_TILE_ROWS
from bayesfound.linalg.wide import Wide
from bayesfound.model.latent_model import Spec

_STRIP_ROWS = 512
_DRAWN_ROWS = 1024
_TILE_DRAWS = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Observed:
    """Some rows. `data` holds their responses, precisions and the powers of their densities."""

    columns: Columns
    data: AnyArray  # (3, rows)
    family: Family = field(metadata={"static": True})

    def __call__(self, latent: AnyArray, parameters: AnyArray) -> AnyArray:
        """Return the log likelihood, inside a trace, given the logs of the free parameters."""
        observed, precision, power = self.data
        response = self.family.at(self.columns.predictors(latent), jnp.exp(parameters), precision)
        return response.log_prob(observed) @ power


@dataclass(frozen=True, eq=False)
class Derivatives:
    """The log likelihood at one point, in each row's K predictors and the F log parameters."""

    predictors: Array  # (K, rows)
    parameters: Array  # (F,)
    value: float
    densities: Array  # (rows,)
    score: Array  # (K, rows)
    observed: Array  # (K, K, rows) minus the Hessian
    working: Array  # (K, K, rows) positive in its place
    slope: Array  # (F,)
    curvature: Array  # (F, F)
    mixed: Array  # (F, K, rows) the score's derivatives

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
        spec: Spec,
        family: Family,
        shares: Array | float = 1.0,
        block: tuple[Table, Columns] | None = None,
    ) -> None:
        self.spec, self.family, response = spec, family, spec.response
        self.columns, rows = block[::-1] if block else (spec.training, spec.rows.whole)
        powers = shares * response.counts(rows) * response.powers(rows)
        self.data = np.stack([response.observed(rows), response.precisions(rows), powers])
        self._tiles = slices(len(rows), LARGE_TILE_ROWS)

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
        packed = self._by_tiles(_derivatives, parameters, predictors)
        gradient, hessian, information = np.split(packed[1:], [size, size + size**2])
        hessian, main = hessian.reshape(size, size, -1), self.family.locations
        working, powers = np.zeros((count, count, packed.shape[1])), self.data[2]
        working[:main, :main] = information.reshape(main, main, -1)
        with np.errstate(all="ignore"):
            for k in range(main, count):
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
                -hessian[:count, :count],
                working,
                gradient[count:].sum(axis=1),
                hessian[count:, count:].sum(axis=2),
                hessian[count:, :count],
            )

    def skew(self, predictors: Array, parameters: Array, covariances: Array) -> tuple[Array, Array]:
        """Return the gradient of −½ Σ tr(covarianceᵢ·observedᵢ) in the latent and parameters."""
        by_row = np.vstack([predictors, covariances.reshape(-1, covariances.shape[-1])])
        in_rows, in_parameters = np.split(
            self._by_tiles(_skew, parameters, by_row), [len(predictors)]
        )
        return self.transposed_times(in_rows), in_parameters.sum(axis=1)

    def transposed_times(self, scores: Array) -> Array:
        return self.columns.transposed_times(scores, self.spec.size)

    def gram(self, weights: Array, is_wide: bool = False) -> Any:
        if is_wide:
            return Wide(np.sqrt(weights[0]).T * self.columns.dense[0], np.zeros(self.spec.size))
        return self.columns.gram(weights, self.spec.size, self.spec.last)

    def totals(self, latent: Array, parameters: Array) -> Array:
        """Return the log likelihood for each row of `latent` and `parameters`."""
        tiles = [
            to_device(self.rows(part, _DRAWN_ROWS))
            for part in slices(len(self.columns), _DRAWN_ROWS)
        ]

        def run(part: slice) -> Array:
            batch = to_device(tuple(padded(x[part], _TILE_DRAWS) for x in (latent, parameters)))
            pending = [_totals(tile, *batch) for tile in tiles]
            return np.sum([np.asarray(each) for each in pending], axis=0)[: part.stop - part.start]

        with np.errstate(invalid="ignore"):
            totals = np.concatenate(
                list(in_parallel(run, slices(len(latent), _TILE_DRAWS), "Sampling"))
            )
        return np.where(np.isfinite(totals), totals, -np.inf)

    @cached_property
    def _data_tiles(self) -> list[AnyArray]:
        return [to_device(self._data(part, LARGE_TILE_ROWS)) for part in self._tiles]

    def _data(self, part: slice, size: int) -> Array:
        data = padded(self.data[:, part].T, size).T.copy()
        data[2, part.stop - part.start :] = 0
        return data

    def _by_tiles(self, kernel: Any, parameters: Array, by_row: Array) -> Array:
        pending = []
        for part, data in zip(self._tiles, self._data_tiles, strict=True):
            tile, size = np.zeros((len(by_row), LARGE_TILE_ROWS)), part.stop - part.start
            tile[:, :size] = by_row[:, part]
            strips = np.int32(-(-size // _STRIP_ROWS))
            pending.append((kernel(self.family, parameters, tile, data, strips), size))
        return np.hstack([np.asarray(each)[:, :size] for each, size in pending])


def _by_strips(
    row: Any, outputs: int, by_row: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    """Apply a function of one row to a tile's first strips, so that few rows cost little."""

    def strip(i: AnyArray) -> AnyArray:
        own = (
            jax.lax.dynamic_slice_in_dim(x, i * _STRIP_ROWS, _STRIP_ROWS, 1) for x in (by_row, data)
        )
        return jax.vmap(row, 1, 1)(*own)

    def fill(i: AnyArray, result: AnyArray) -> AnyArray:
        return jax.lax.dynamic_update_slice_in_dim(result, strip(i), i * _STRIP_ROWS, 1)

    return jax.lax.fori_loop(0, strips, fill, jnp.zeros((outputs, by_row.shape[1])))


def _row_density(family: Family, point: AnyArray, data: AnyArray) -> AnyArray:
    """One row's weighted log density at (its predictors, the log parameters)."""
    count = len(point) - len(family.free)
    return data[2] * family.at(point[:count], jnp.exp(point[count:]), data[1]).log_prob(data[0])


@partial(jax.jit, static_argnums=0)
def _derivatives(
    family: Family, parameters: AnyArray, predictors: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    def row(eta: AnyArray, own: AnyArray) -> AnyArray:
        def gradient(point: AnyArray) -> Any:
            value, slope = jax.value_and_grad(_row_density, 1)(family, point, own)
            return slope, (value, slope)

        hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(jnp.append(eta, parameters))
        at = *family.unpack(eta, jnp.exp(parameters)), own[1]
        information = own[2] * family.information(*at) * family.robustness_weight(own[0], *at)
        return jnp.hstack([value, slope, hessian.ravel(), information.ravel()])

    size = len(predictors) + len(parameters)
    return _by_strips(row, 1 + size + size**2 + family.locations**2, predictors, data, strips)


@partial(jax.jit, static_argnums=0)
def _skew(
    family: Family, parameters: AnyArray, by_row: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    count = family.locations + len(family.modelled)

    def row(packed: AnyArray, own: AnyArray) -> AnyArray:
        def trace(point: AnyArray) -> AnyArray:
            def density(eta: AnyArray) -> AnyArray:
                return _row_density(family, jnp.append(eta, point[count:]), own)

            return jax.hessian(density)(point[:count]).ravel() @ packed[count:] / 2

        return jax.grad(trace)(jnp.append(packed[:count], parameters))

    return _by_strips(row, count + len(parameters), by_row, data, strips)


@compiled
def _totals(rows: Observed, latent: AnyArray, parameters: AnyArray) -> AnyArray:
    def row(predictors: AnyArray, data: AnyArray) -> AnyArray:
        return data[2] * rows.family.at(predictors, jnp.exp(parameters.T), data[1]).log_prob(
            data[0]
        )

    return jax.vmap(row, 1)(rows.columns.predictors(latent.T), rows.data).sum(axis=0)
