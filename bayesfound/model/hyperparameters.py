"""The parameters that are not coefficients, and the runs of coefficients that they govern."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import storable
from bayesfound.data.table import Table
from bayesfound.priors.joint import Correlated, covariance_root
from bayesfound.priors.scalar import Prior
from bayesfound.terms.base import Sparsity
from bayesfound.terms.dictionary import Nonlinear, Radial
from bayesfound.terms.groups import Grouping

_KEPT_VALUES = 2**23


@storable
@dataclass(frozen=True, eq=False)
class Scale:
    """A positive parameter or a correlation, sampled at the program's site `name`.

    A penalty's scale is `gain`·(φ/λ)^`power`, and has no prior if `lam` gives λ. A summary shows
    it as ``kind[label]``.
    """

    name: str
    prior: Prior | None
    typical: float
    kind: str = ""
    label: str = ""
    gain: float = math.nan
    power: float = 0.5
    lam: float | None = None
    limit: float = math.inf
    is_flat_at_mode: bool = False  # Whether `map()` leaves its prior out.

    @property
    def shown(self) -> str:
        return f"{self.kind}[{self.label}]" if self.kind else self.name

    def at(self, lam: AnyArray, dispersion: AnyArray) -> AnyArray:
        return self.gain / lam**self.power * dispersion**self.power

    @property
    def is_learned(self) -> bool:
        return self.prior is not None and self.prior.kind != "fixed"

    @property
    def is_correlation(self) -> bool:
        return self.kind == "cor"


@storable
@dataclass(frozen=True, eq=False)
class Shrunk:
    """A run of latent coordinates with precision Σⱼ `weights`[j]/τⱼ², or a `sparsity` prior."""

    label: str
    latent: slice
    scales: tuple[int, ...]
    weights: Array
    sparsity: Sparsity | None = None

    def sd(self, scales: AnyArray, local: AnyArray) -> AnyArray:
        """Return each coordinate's prior sd, given a sequence with an array for each scale."""
        return prior_sd(self.weights, self.sparsity, [scales[i] for i in self.scales], local)


def prior_sd(
    weights: AnyArray, sparsity: Sparsity | None, taus: Sequence[AnyArray], local: AnyArray
) -> AnyArray:
    """Return (Σⱼ `weights`[j]/τⱼ²)^−½, or what a sparse prior makes of its `local` scales."""
    if sparsity:
        return sparsity.sd(local, taus)
    # Relative to the first, since the square of a small τ can underflow in float32.
    shape, parts = (1,) * (np.ndim(taus[0]) - 1) + (-1,), zip(weights, taus, strict=True)
    return taus[0] * sum(w.reshape(shape).copy() * (taus[0] / t) ** 2 for w, t in parts) ** -0.5


@storable
@dataclass(frozen=True, eq=False)
class Pooled:
    """A group term's effects, which lie in the latent vector effect by effect.

    They multiply the term's values less `centres`. Its scales are an sd for each effect and then,
    if `is_correlated`, their partial correlations.
    """

    label: str
    term: Grouping
    predictor: int
    run: Correlated
    centres: Array

    @property
    def is_correlated(self) -> bool:
        return self.term.correlated and self.run.effects > 1

    @property
    def scales(self) -> slice:
        own = slice(self.run.first_scale, self.run.first_scale + self.run.effects)
        return self.run.scales if self.is_correlated else own

    @property
    def to_data(self) -> Array:
        """The matrix that takes one level's latent effects to those of the uncentred values."""
        return np.eye(self.run.effects) - np.outer(np.eye(1, self.run.effects), self.centres)

    def root(self, scales: AnyArray) -> AnyArray:
        """Return the Cholesky factor of a level's covariance, (q, q, ...), from (scales, ...)."""
        return level_root(self.run, self.is_correlated, scales)

    def shown(self, scales: AnyArray) -> list[AnyArray]:
        """Return the sds and correlations of the effects in the data's own terms."""
        return shown_moments(self.to_data, self.root(scales))


def level_root(run: Correlated, is_correlated: bool, scales: AnyArray) -> AnyArray:
    own, count = list(scales[run.scales]), run.effects
    partials = own[count:] if is_correlated else [0 * own[0]] * math.comb(count, 2)
    return covariance_root(own[:count], partials)


def shown_moments(to_data: AnyArray, root: AnyArray) -> list[AnyArray]:
    xp = namespace(root)
    root = xp.tensordot(to_data, root, 1)
    covariance = xp.einsum("ik...,jk...->ij...", root, root)
    sds = [xp.sqrt(covariance[i, i]) for i in range(len(root))]
    with np.errstate(invalid="ignore"):
        return sds + [covariance[i, j] / sds[i] / sds[j] for j, i in pairs(len(root))]


@storable
@dataclass(frozen=True, eq=False)
class Flexible:
    """A term whose columns differ from draw to draw: a network, or one with a learned width.

    Its weights are `rotation` @ (its run of the latent vector). `scale` is its width's place.
    """

    label: str
    term: Radial | Nonlinear
    predictor: int
    latent: slice
    rotation: Array
    scale: int | None
    _seen: dict[float, Radial] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_radial(self) -> bool:
        return self.scale is not None

    def values(self, points: AnyArray, latent: AnyArray, scales: AnyArray) -> AnyArray:
        """Return its contribution: (rows,) in JAX, or (rows, draws) for NumPy's (any, draws)."""
        if isinstance(self.term, Nonlinear):
            return self.term.values(points, latent[self.latent])
        weights, widths = self.rotation.copy() @ latent[self.latent], scales[self.scale]
        if namespace(latent) is not np:
            return self.term.at(widths).columns(points) @ weights
        values, order = np.empty((len(points), len(widths))), np.argsort(widths)
        for alike in np.split(order, np.flatnonzero(np.diff(widths[order])) + 1):
            values[:, alike] = self._at(float(widths[alike[0]])).columns(points) @ weights[:, alike]
        return values

    def _at(self, width: float) -> Radial:
        """A posterior has few distinct widths, and each costs a factorisation."""
        assert isinstance(self.term, Radial)
        term = self._seen.get(width) or self.term.at(width)
        if len(self._seen) * term.width**2 < _KEPT_VALUES:
            self._seen[width] = term
        return term


def add_flexible(
    predictors: Array, terms: Iterable[Flexible], table: Table, latent: Array, scales: Array
) -> None:
    """Add these terms to predictors (K, rows, draws), given arrays of shape (any, draws)."""
    for each in terms:
        predictors[each.predictor] += each.values(each.term.inputs(table), latent, scales)


@storable
@dataclass(frozen=True, eq=False)
class Survey:
    """What the search for a width found: the sd of its log, and logs that the data allow."""

    sd: float
    plausible: tuple[float, ...]


def pairs(count: int) -> list[tuple[int, int]]:
    """Return (column, row) below a matrix's diagonal, row by row."""
    return sorted(combinations(range(count), 2), key=lambda pair: pair[::-1])
