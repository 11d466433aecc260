"""``ar1(t, by=g)``: a stationary series with covariance τ²·ρ^|Δt|, one for each level of g.

It has an effect for each distinct time. Given the one before, an effect is N(a·that, τ²(1 − a²))
with a = ρ^Δt, so the precision is tridiagonal. The engines see the correlation across a typical
gap, which suits any unit of time, and a summary shows it for one unit.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.labels import joined_labels
from bayesfound.data.table import Table, hashed
from bayesfound.formula.expressions import Call, Expression, columns_in, numbers
from bayesfound.priors.gaussian import GaussianPrior, SparsePrecision
from bayesfound.priors.hyperparameters import Hyperparameter
from bayesfound.priors.scalar import CORRELATION, SHARE, correlation_prior, half_t
from bayesfound.terms.base import Training, label_of, options
from bayesfound.terms.encoding import Levels, sorted_levels
from bayesfound.terms.indexed import IndexedTerm, NewEffects, Setting

# Times that are closer than this share of the typical gap differ by rounding, and are one time.
_SAME_TIME = 1e-7
_TYPICAL_CORRELATION = 0.5
_TINY = 1e-30  # Keeps the log of a correlation of 0 finite.


class Lags(NamedTuple):
    """Steps in time, in typical gaps. Across an odd one, a negative ρ changes the sign."""

    lengths: AnyArray
    is_odd: AnyArray
    is_linked: AnyArray  # False where there is nothing at the other end.

    def correlations(self, rho: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return a and 1 − a², for ρ of shape (..., 1)."""
        xp = namespace(rho)
        logs = self.lengths * xp.log(rho**2 + _TINY)
        signs = xp.where(self.is_odd & (rho.real < 0), -1, 1) * self.is_linked
        return signs * xp.exp(logs / 2), xp.where(self.is_linked, -xp.expm1(logs), 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class AutoregressivePrior(GaussianPrior):
    """Its hyperparameters are τ and the correlation across `gap`."""

    lags: Lags  # From each effect back to the one before.
    gap: AnyArray

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.lags.lengths)

    @property
    def penalties(self) -> Array:
        return np.ones(self.shape)

    @property
    def neighbours(self) -> Array:
        own, is_linked = np.arange(self.shape[1]), self.lags.is_linked
        return np.where([is_linked, np.roll(is_linked, -1)], [own - 1, own + 1], -1)

    def precision(self, values: AnyArray) -> SparsePrecision:
        xp, (a, rest) = namespace(values), self.lags.correlations(values[..., 1:])
        inverse = 1 / (values[..., :1] ** 2 * rest)
        diagonal, links = inverse + xp.roll(a**2 * inverse, -1, axis=-1), -a * inverse
        both = xp.stack([links, xp.roll(links, -1, axis=-1)], axis=-2)
        return SparsePrecision(diagonal, both, xp.log(inverse).sum(axis=-1))

    def conditional_sds(self, values: AnyArray) -> AnyArray:
        return values[..., :1] * self.lags.correlations(values[..., 1:])[1] ** 0.5

    def colour(self, values: AnyArray, normals: AnyArray) -> AnyArray:
        a = self.lags.correlations(values[..., 1:])[0]
        return _accumulated(a, self.conditional_sds(values) * normals)

    def whiten(self, values: Array, coefficients: Array) -> Array:
        expected = self.lags.correlations(values[..., 1:])[0] * np.roll(coefficients, 1, axis=-1)
        return (coefficients - expected) / self.conditional_sds(values)

    def shown(self, values: AnyArray) -> AnyArray:
        xp, rho = namespace(values), values[..., 1]
        return xp.stack([values[..., 0], xp.sign(rho) * abs(rho) ** (1 / self.gap)], axis=-1)


def _accumulated(a: AnyArray, x: AnyArray) -> AnyArray:
    """Solve uⱼ = aⱼ·uⱼ₋₁ + xⱼ, where a₀ = 0, in steps that double in length."""
    xp = namespace(a, x)
    for step in 2 ** np.arange((x.shape[-1] - 1).bit_length()):
        x, a = x + a * xp.roll(x, step, axis=-1), a * xp.roll(a, step, axis=-1)
    return x


@record("term/ar1", "label time by series times time_labels typical_gap gap")
@dataclass(frozen=True, eq=False)
class Series(IndexedTerm):
    """Its effects are in order of series and then of time. `gap` is the unit of its `Lags`."""

    label: str
    time: Expression
    by: Levels | None
    series: Array
    times: Array
    time_labels: pd.Index
    typical_gap: float
    gap: float

    arviz_names = "series", "time"

    @property
    def variables(self) -> tuple[str, ...]:  # type: ignore[override]
        return columns_in(self.time)

    @property
    def naming(self) -> tuple[str, ...]:
        return columns_in(self.by.expression) if self.by else ()

    @property
    def description(self) -> str:
        count = f" in {len(self.by.values):,} series" if self.by else ""
        return f"first-order autoregression on {len(self.times):,} times{count}"

    @property
    def factor(self) -> str:
        return self.label

    @property
    def effect_labels(self) -> list[str]:
        return [self.label]

    @cached_property
    def levels(self) -> list[str]:
        series = [self.by.values.astype(str)[self.series]] if self.by else []
        return joined_labels([*series, self.time_labels.astype(str)]).tolist()

    @cached_property
    def prior(self) -> AutoregressivePrior:
        earlier = np.append(-np.inf, self._points[:-1])
        return AutoregressivePrior(self._lags(earlier, self._points), self.gap)

    @property
    def prior_note(self) -> str:
        return f" across a gap of {self.gap:g}"

    def prior_names(self) -> dict[str, str]:
        return {name: name for name in (f"tau[{self.label}]", f"rho[{self.label}]")}

    def specified(self, setting: Setting) -> tuple[Self, list[Hyperparameter]]:
        choices, label, spread = setting.choices, setting.named(self.label), setting.spread
        tau = choices.for_scale(half_t(spread), f"tau[{self.label}]", self.label)
        # The data show ρ's sign only across an odd number of whole units.
        lags = self.prior.lags
        is_signed = (lags.is_odd & lags.is_linked).any() and not (self.times % 1).any()
        prior = choices.for_bounded(correlation_prior(is_signed), f"rho[{self.label}]")
        gap = self.typical_gap if prior.kind == "default" else 1.0  # The user speaks of one unit.
        rho = Hyperparameter.of(
            "rho", label, prior, _TYPICAL_CORRELATION ** (gap / self.typical_gap)
        )
        name = rho.name if gap == 1 else f"typical_{rho.name}"
        support = CORRELATION if is_signed else SHARE
        hyperparameters = [
            Hyperparameter.of("tau", label, tau, spread),
            replace(rho, name=name, support=support),
        ]
        return replace(self, gap=gap), hyperparameters

    def codes(self, table: Table) -> Array:
        points, known = self._located(table), self._points
        tolerance = 1j * _SAME_TIME * self.typical_gap
        places = np.searchsorted(known[:-1], points - tolerance)
        gaps = known[places] - points
        return np.where((gaps.real == 0) & (abs(gaps.imag) <= abs(tolerance)), places, -1)

    def keys(self, table: Table) -> Array:
        series = [self.by.observed(table)] if self.by else []
        return hashed([*series, numbers(self.time, table)], len(table))

    def conditional(self, table: Table, hyperparameters: AnyArray) -> NewEffects:
        points = self._located(table)
        places, before, after = self._around(points)
        *weights, variances = self._bridge(before, points, after, hyperparameters)
        return NewEffects(places, namespace(hyperparameters).stack(weights, axis=-1), variances)

    def innovations(self, table: Table, hyperparameters: AnyArray, normals: AnyArray) -> AnyArray:
        """Draw each new time given the time before it, new or not, and the next fitted one."""
        points, first, homes = np.unique(self._located(table), True, True)
        _, before, after = self._around(points)
        follows = np.append(False, (np.diff(points.real) == 0) & ~(before[1:] > points[:-1]))
        before = np.where(follows, np.roll(points, 1), before)
        weights, _, variances = self._bridge(before, points, after, hyperparameters)
        return _accumulated(follows * weights, variances**0.5 * normals[..., 0, first])[..., homes]

    def independent_sets(self, table: Table) -> Array:
        return self.series[self.codes(table)]

    def within(self, sets: Array) -> tuple[Array, GaussianPrior]:
        places = np.flatnonzero(np.isin(self.series, sets))
        return places, AutoregressivePrior(Lags(*(x[places] for x in self.prior.lags)), self.gap)

    def copies_rows(self, table: Table) -> bool:
        return True

    def require_clear(self, table: Table) -> None:
        if self.by:
            self.by.require_clear(table)

    @cached_property
    def _points(self) -> Array:
        """Complex numbers sort by their real part first, so they hold (series, time)."""
        return self.series + 1j * self.times

    def _located(self, table: Table) -> Array:
        """Return the rows' points. Each series that training lacked has a negative number."""
        series = self.by.positions(table) if self.by else np.zeros(len(table), int)
        if self.by and (is_new := series < 0).any():
            labels = hashed([self.by.observed(table)], len(table))[is_new]
            series[is_new] = -1 - np.unique(labels, return_inverse=True)[1]
        return series + 1j * numbers(self.time, table)

    def _around(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the places of the effects on each side, and their points."""
        known, later = self._points, np.searchsorted(self._points, points)
        padded = np.hstack([-np.inf, known, np.inf])
        places = np.clip(np.column_stack([later - 1, later]), 0, len(known) - 1)
        return places, padded[later], padded[later + 1]

    def _lags(self, earlier: Array, later: Array) -> Lags:
        is_linked = earlier.real == later.real
        is_odd = (np.round(later.imag) - np.round(earlier.imag)) % 2 == 1
        return Lags(np.where(is_linked, later.imag - earlier.imag, 1) / self.gap, is_odd, is_linked)

    def _bridge(
        self, before: Array, points: Array, after: Array, hyperparameters: AnyArray
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return the weights of the effects on each side in a new one's mean, and its variance."""
        tau, rho = hyperparameters[..., :1], hyperparameters[..., 1:]
        a, left = self._lags(before, points).correlations(rho)
        b, right = self._lags(points, after).correlations(rho)
        total = left + a**2 * right
        return a * right / total, b * left / total, tau**2 * left * right / total


def learn_ar1(call: Call, training: Training) -> Series:
    by, table = options(call, {"by": None}, symbolic=("by",))["by"], training.table
    is_one = len(call.arguments) == 1 and "|" not in call.arguments[0].text
    if not (is_one and columns_in(call.arguments[0])) or (by and not columns_in(by)):
        raise BayesfoundError(
            f"{call.text} must have one column of times, and may name a column of series without "
            "quotes, as in ar1(t, by=g)."
        )
    time, label = training.freeze(call.arguments[0]), label_of(call) + (f":{by.text}" if by else "")
    levels = by and Levels.found_in(training.freeze(by), table)

    def points(part: Table) -> Array:
        return (levels.positions(part) if levels else 0) + 1j * numbers(time, part)

    found = sorted_levels(points, table, time, *[by] * bool(by))
    gaps = np.where(np.diff(found.real) == 0, np.diff(found.imag), np.inf)
    clear = gaps[np.isfinite(gaps) & (gaps > 8 * np.spacing(abs(found.imag[1:])))]
    if not len(clear):
        raise BayesfoundError(
            f"{call.text} needs a series with two different times. Check {time.text}, or for "
            "groups write (1|g)."
        )
    gap = float(np.quantile(clear, 0.5, method="lower"))
    found = found[np.append(True, gaps > _SAME_TIME * gap)]
    names = Levels(time, pd.Index(found.imag)).labels(table)
    names = names.astype(int) if names.dtype.kind == "f" and not (found.imag % 1).any() else names
    return Series(label, time, levels, found.real.astype(int), found.imag.copy(), names, gap, gap)
