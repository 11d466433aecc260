"""``(1 + x|g)``: effects that differ by group, held as indices rather than as columns."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, counted, listing
from bayesfound.base.records import record
from bayesfound.data.labels import joined_labels
from bayesfound.data.table import Table, hashed
from bayesfound.formula.expressions import Call, columns_in
from bayesfound.priors.gaussian import GaussianPrior
from bayesfound.priors.hyperparameters import Hyperparameter
from bayesfound.priors.kronecker import KroneckerPrior, pairs
from bayesfound.priors.scalar import CORRELATION, Prior, half_t
from bayesfound.terms.base import Training
from bayesfound.terms.encoding import Levels, sorted_levels
from bayesfound.terms.indexed import IndexedTerm, NewEffects, Setting
from bayesfound.terms.linear import Linear, learn_linear

_ROUNDING = 1e-13  # A spread this small beside its mean is no spread.


@record("term/group", "label written factors labels cells intercept slopes correlated centres")
@dataclass(frozen=True, eq=False)
class Grouping(IndexedTerm):
    """`cells` numbers the combinations of the factors' levels that training had, in order."""

    label: str
    written: str
    factors: tuple[Levels, ...]
    labels: tuple[pd.Index, ...]  # Of each factor's levels.
    cells: pd.Index
    intercept: bool
    slopes: tuple[Linear, ...]
    correlated: bool
    # The effects multiply the values less these, once the priors are known.
    centres: Array | float = 0.0

    is_population = True
    arviz_names = "group", "effect"

    @property
    def factor(self) -> str:
        return _name_of(self.factors)

    @cached_property
    def effects(self) -> tuple[str, ...]:
        return ("1",) * self.intercept + tuple(name for s in self.slopes for name in s.names)

    @property
    def description(self) -> str:
        kind = "" if len(self.effects) == 1 else f"{'un' * (not self.correlated)}correlated "
        effects = counted(len(self.effects), f"{kind}effect")
        return f"{effects} for each of {len(self.cells):,} groups"

    @cached_property
    def levels(self) -> list[str]:
        codes = np.unravel_index(self.cells, [len(levels.values) for levels in self.factors])
        parts = [own.astype(str)[c] for own, c in zip(self.labels, codes, strict=True)]
        return joined_labels(parts).tolist()

    @property
    def effect_labels(self) -> list[str]:
        return [f"{effect}|{self.factor}" for effect in self.effects]

    @property
    def variables(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for slope in self.slopes for name in slope.variables)

    @property
    def naming(self) -> tuple[str, ...]:
        return columns_in(*(each.expression for each in self.factors))

    @cached_property
    def prior(self) -> KroneckerPrior:
        return KroneckerPrior(self.to_data, len(self.cells), bool(self._correlation_labels))

    @property
    def prior_note(self) -> str:
        return " at the columns' means" if np.any(self.centres) else ""

    @property
    def to_data(self) -> Array:
        count = len(self.effects)
        return np.eye(count) - np.eye(count, 1) * self.centres

    @property
    def _correlation_labels(self) -> list[str]:
        effects, listed = self.effects, pairs(len(self.effects) * self.correlated)
        return [f"{effects[j]}, {effects[i]}|{self.factor}" for j, i in listed]

    def prior_names(self) -> dict[str, str]:
        """``x|g`` names the slope's sd, also where the term was typed as (x|g)."""
        own = [f"cor[{label}]" for label in self._correlation_labels]
        own += ["cor"] * bool(own) + [f"tau[{label}]" for label in self.effect_labels]
        return {name: name for name in own} | {x: f"tau[{x}]" for x in self.effect_labels}

    def specified(self, setting: Setting) -> tuple[Self, list[Hyperparameter]]:
        """Centre the values, unless the user's own priors speak of the uncentred effects.

        Default priors on the effects at x = 0 would force the slopes together when x is far from 0.
        """
        choices, labels, count = setting.choices, self.effect_labels, len(self.effects)
        correlations = {
            label: choices.for_correlation(count, column, f"cor[{label}]", "cor")
            for label, (column, _) in zip(self._correlation_labels, pairs(count), strict=False)
        }

        def sd_prior(label: str, size: float) -> Prior:
            return choices.for_scale(half_t(size), f"tau[{label}]", self.label, self.written)

        centres, deciding = np.zeros(count), [sd_prior(labels[0], 1), *correlations.values()]
        if self.intercept and correlations and all(p.kind in ("default", "flat") for p in deciding):
            centres[1:] = setting.mean(self.values)[1:]
        term, sizes = replace(self, centres=centres), np.ones(1)
        if self.slopes:
            sizes = np.sqrt(setting.mean(lambda part: np.square(term.values(part))))
        if (is_constant := sizes <= _ROUNDING * np.abs(centres)).any():
            raise BayesfoundError(
                f"In {self.label}, {listing(np.array(self.effects)[is_constant])} is the same in "
                "every row, so it has no slope. Remove it."
            )
        hyperparameters = [
            Hyperparameter.of("tau", setting.named(label), sd_prior(label, size), size)
            for label, size in zip(labels, setting.spread / sizes, strict=True)
        ]
        for label, prior in correlations.items():
            hyper = Hyperparameter.of("cor", setting.named(label), prior, 0.0)
            name = hyper.name if count == 2 and not centres.any() else f"partial_{hyper.name}"
            hyperparameters.append(replace(hyper, name=name, support=CORRELATION))
        if centres.any():
            hyperparameters[0] = replace(
                hyperparameters[0], name=f"centred_{hyperparameters[0].name}"
            )
        return term, hyperparameters

    def values(self, table: Table) -> Array:
        ones = np.ones((len(table), int(self.intercept)))
        return np.hstack([ones, *(slope.inputs(table) for slope in self.slopes)]) - self.centres

    def conditional(self, table: Table, hyperparameters: AnyArray) -> NewEffects:
        roots = self.values(table) @ self.prior.root(hyperparameters)
        return NewEffects(np.zeros((len(table), 0), int), roots[..., :0], (roots**2).sum(axis=-1))

    def innovations(self, table: Table, hyperparameters: AnyArray, normals: AnyArray) -> AnyArray:
        return ((self.prior.root(hyperparameters) @ normals) * self.values(table).T).sum(axis=-2)

    def independent_sets(self, table: Table) -> Array:
        return self.codes(table)

    def within(self, sets: Array) -> tuple[Array, GaussianPrior]:
        places = len(self.cells) * np.arange(len(self.effects))[:, None] + sets
        return places.ravel(), replace(self.prior, levels=len(sets))

    def is_noise(self, observations: float) -> bool:
        return self.intercept and len(self.cells) >= observations

    def codes(self, table: Table) -> Array:
        cells = _cells(self.factors, table)
        if len(self.factors) == 1:
            return cells
        known = self.cells.to_numpy()  # Threads cannot safely share an index's own lookup.
        places = np.searchsorted(known[:-1], cells)
        return np.where(known[places] == cells, places, -1)

    def require_clear(self, table: Table) -> None:
        for levels in self.factors:
            levels.require_clear(table)

    def keys(self, table: Table) -> Array:
        """A table that has no labels is one group."""
        if not set(self.naming).issubset(table.columns):
            return np.zeros(len(table), np.uint64)
        return hashed((levels.observed(table) for levels in self.factors), len(table))


def learn_grouping(call: Call, training: Training) -> Grouping:
    given: dict[str, Any] = dict(call.keywords)
    factors = tuple(Levels.found_in(training.freeze(f), training.table) for f in call.arguments)
    if math.prod(len(levels.values) for levels in factors) >= 2**63:
        raise BayesfoundError(f"{call.text} crosses too many levels. Make one column of labels.")
    cells = pd.Index(np.arange(len(factors[0].values)))
    if len(factors) > 1:
        named = (levels.expression for levels in factors)
        cells = pd.Index(sorted_levels(partial(_cells, factors), training.table, *named))
    intercept = given["intercept"].value
    slopes = learn_linear(
        [each.arguments for each in given["effects"].arguments],
        intercept,
        training,
        lambda width: limits.check_effects(intercept + width, _name_of(factors)),
    )
    term = Grouping(
        call.text,
        given["written"].value,
        factors,
        tuple(levels.labels(training.table) for levels in factors),
        cells,
        intercept,
        tuple(slopes),
        given["correlated"].value,
    )
    if len(cells) < 2 or not term.effects:
        raise BayesfoundError(
            f"{call.text} needs at least two groups and an effect that varies, but has "
            f"{counted(len(cells), 'group')} and {counted(len(term.effects), 'effect')}. Remove it."
        )
    return term


def _name_of(factors: tuple[Levels, ...]) -> str:
    return ":".join(levels.expression.text for levels in factors)


def _cells(factors: tuple[Levels, ...], table: Table) -> Array:
    cells = np.zeros(len(table), int)
    for levels in factors:
        codes = levels.positions(table)
        cells = np.where((cells < 0) | (codes < 0), -1, cells * len(levels.values) + codes)
    return cells
