"""The runs of the latent vector, each with its prior and its hyperparameters."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.priors.diagonal import DiagonalPrior
from bayesfound.priors.gaussian import GaussianPrior
from bayesfound.terms.base import Sparsity
from bayesfound.terms.dictionary import Radial
from bayesfound.terms.indexed import IndexedTerm, new_contributions

_KEPT_VALUES = 2**23  # Of the factors of a kernel's widths, each of which costs a factorisation.


@record("run/penalised", "label latent hyperparameters weights sparsity")
@dataclass(frozen=True, eq=False)
class PenalisedRun:
    """A run of dense columns' coefficients, with precision Σⱼ `weights`[j]/τⱼ² or a `sparsity`."""

    label: str
    latent: slice
    hyperparameters: tuple[int, ...]
    weights: Array
    sparsity: Sparsity | None = None

    @property
    def prior(self) -> DiagonalPrior:
        return DiagonalPrior(self.weights)

    def sd(self, hyperparameters: Array, local: Array | None) -> Array:
        """Return each coordinate's prior sd, given all the hyperparameters on the last axis."""
        return prior_sds(
            self.prior, self.sparsity, hyperparameters[..., list(self.hyperparameters)], local
        )


def prior_sds(
    prior: GaussianPrior, sparsity: Sparsity | None, values: AnyArray, local: AnyArray
) -> AnyArray:
    """Return a prior's conditional sds, or what a sparse one makes of its `local` scales."""
    if sparsity:
        return sparsity.sd(local, [values[..., i, None] for i in range(values.shape[-1])])
    return prior.conditional_sds(values)


@record("run/indexed", "label term predictor latent hyperparameters")
@dataclass(frozen=True, eq=False)
class IndexedRun:
    """The run of an indexed term's effects. `hyperparameters` are the places of its own."""

    label: str
    term: IndexedTerm
    predictor: int
    latent: slice
    hyperparameters: tuple[int, ...]

    @property
    def prior(self) -> GaussianPrior:
        return self.term.prior

    def own(self, hyperparameters: AnyArray) -> AnyArray:
        """Pick its hyperparameters from all of them, on the last axis."""
        return hyperparameters[..., np.array(self.hyperparameters)]

    def design(self, table: Table) -> tuple[Array, Array]:
        places, weights = self.term.design(table)
        return self.latent.start + places, weights

    def shown(self, latent: Array) -> Array:
        """Return its effects in the data's own terms, shape (..., effects, levels)."""
        effects = latent[..., self.latent]
        return self.term.to_data @ effects.reshape(*effects.shape[:-1], *self.prior.shape)

    def draw_new(
        self,
        table: Table,
        latent: Array,
        hyperparameters: Array,
        seed: int,
        noise: Array | float = 1.0,
    ) -> Array:
        """Draw the contributions of rows at new levels, (rows, draws), given (draws, any) arrays.

        A level's random numbers depend only on its key and the seed. `noise` multiplies them.
        """
        keys, homes = np.unique(self.term.keys(table), return_inverse=True)
        shape = self.prior.shape[0], len(hyperparameters)
        rngs = (np.random.default_rng([seed, self.latent.start, key]) for key in keys.tolist())
        normals = (noise * np.array([rng.standard_normal(shape) for rng in rngs]))[homes].T
        return new_contributions(
            self.term, table, latent[:, self.latent], self.own(hyperparameters), normals
        ).T


@record("run/nonlinear", "label term predictor latent rotation width_place")
@dataclass(frozen=True, eq=False)
class NonlinearRun:
    """A term whose columns differ from draw to draw: a network, or one with a learned width.

    Its weights are `rotation` @ (its run of the latent vector).
    `width_place` is its width's among the hyperparameters.
    """

    label: str
    term: Any  # A `Radial` or a `Nonlinear`.
    predictor: int
    latent: slice
    rotation: Array
    width_place: int | None
    _seen: dict[float, Radial] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_radial(self) -> bool:
        return self.width_place is not None

    def values(self, points: AnyArray, latent: AnyArray, hyperparameters: AnyArray) -> AnyArray:
        """Return its contribution: (rows,) in JAX, or (rows, draws) for NumPy's (any, draws)."""
        if self.width_place is None:
            return self.term.values(points, latent[self.latent])
        weights, widths = (
            self.rotation.copy() @ latent[self.latent],
            hyperparameters[self.width_place],
        )
        if namespace(latent) is not np:
            return self.term.at(widths).columns(points) @ weights
        values, order = np.empty((len(points), len(widths))), np.argsort(widths)
        for alike in np.split(order, np.flatnonzero(np.diff(widths[order])) + 1):
            values[:, alike] = self._at(float(widths[alike[0]])).columns(points) @ weights[:, alike]
        return values

    def _at(self, width: float) -> Radial:
        """A posterior has few distinct widths, and each costs a factorisation."""
        term = self._seen.get(width) or self.term.at(width)
        if len(self._seen) * term.width**2 < _KEPT_VALUES:
            self._seen[width] = term
        return term


def add_nonlinear(
    predictors: Array,
    terms: Iterable[NonlinearRun],
    table: Table,
    latent: Array,
    hyperparameters: Array,
) -> None:
    """Add these terms to predictors (K, rows, draws), given arrays of shape (any, draws)."""
    for each in terms:
        predictors[each.predictor] += each.values(each.term.inputs(table), latent, hyperparameters)


@record("width_profile", "sd plausible")
@dataclass(frozen=True, eq=False)
class WidthProfile:
    """What the search for a width found: the sd of its log, and logs that the data allow."""

    sd: float
    plausible: tuple[float, ...]
