"""The frozen description of a model.

The *latent* vector holds each predictor's own coordinates in turn, and then the group effects,
with those of the largest grouping factor last.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd
from scipy import linalg

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.names import resolve
from bayesfound.base.records import storable
from bayesfound.data.table import NEEDS_ROWS, Table, Withheld
from bayesfound.families.base import Family
from bayesfound.linalg.columns import Columns
from bayesfound.model.design import INTERCEPT
from bayesfound.model.hyperparameters import Flexible, Pooled, Scale, Shrunk, Survey
from bayesfound.model.layout import Layout, Unpenalised
from bayesfound.model.predictor import Predictor
from bayesfound.model.response import Response
from bayesfound.model.training import TrainingColumns
from bayesfound.priors.scalar import DEFAULT_WIDTH, half_t
from bayesfound.terms.dictionary import Nonlinear

WIDTH_LABEL = "default"


@storable
@dataclass(frozen=True, eq=False)
class Spec:
    """`scales` lists the family's free parameters first.

    `lams` has each penalty's λ if it was given, None if it is learned, and NaN if it has none.
    """

    formulas: tuple[str, ...]
    response: Response
    rows: Table
    predictors: tuple[Predictor, ...]
    layouts: tuple[Layout, ...]
    scales: tuple[Scale, ...]
    shrunk: tuple[Shrunk, ...]
    pooled: tuple[Pooled, ...]
    lams: Mapping[str, float | None]
    count: float  # Of observations.
    notes: tuple[str, ...]
    flexible: tuple[Flexible, ...]
    surveys: tuple[Survey, ...] = ()  # One for each of `width_scales`.

    kept = ("information",)  # It needs the rows, which a saved fit may lack.

    @property
    def family(self) -> Family:
        return self.response.family

    @cached_property
    def parts(self) -> list[tuple[Predictor, Layout, slice]]:
        """Each predictor, with its layout and its run of the latent vector."""
        ends = accumulate((layout.size for layout in self.layouts), initial=0)
        runs = (slice(*pair) for pair in pairwise(ends))
        return list(zip(self.predictors, self.layouts, runs, strict=True))

    @cached_property
    def width(self) -> int:
        """The number of latent coordinates before the group effects."""
        return self.parts[-1][2].stop

    @cached_property
    def size(self) -> int:
        return max([self.width, *(term.run.latent.stop for term in self.pooled)])

    @cached_property
    def last(self) -> tuple[int, int]:
        """The effects and levels of the largest grouping factor."""
        if not self.pooled:
            return 1, 0
        final = max(self.pooled, key=lambda term: term.run.start)
        alike = (each for each in self.pooled if each.term.factor == final.term.factor)
        return sum(each.run.effects for each in alike), final.run.levels

    @cached_property
    def dense_size(self) -> int:
        """The side of the largest matrix that is factorised whole."""
        return self.size - math.prod(self.last)

    @cached_property
    def is_correlation(self) -> Array:
        """Which of `scales` are correlations."""
        return np.array([scale.is_correlation for scale in self.scales], bool)

    @cached_property
    def width_scales(self) -> list[int]:
        """Which of `scales` are the widths of kernels."""
        return [i for i, scale in enumerate(self.scales) if scale.kind == "width"]

    @cached_property
    def network_scales(self) -> list[int]:
        """Which of `scales` govern the weights of a network that is not held."""
        runs = [each.latent for each in self.flexible if not each.is_radial]
        return [block.scales[0] for block in self.shrunk if block.latent in runs]

    @cached_property
    def has_network(self) -> bool:
        return any(isinstance(t, Nonlinear) for each in self.predictors for t in each.design.terms)

    @cached_property
    def sparse(self) -> list[Shrunk]:
        return [block for block in self.shrunk if block.sparsity]

    @cached_property
    def sparse_coordinates(self) -> list[int]:
        """The latent coordinates that have a local scale."""
        return [j for block in self.sparse for j in range(self.size)[block.latent]]

    @cached_property
    def unpenalised(self) -> dict[int, Unpenalised]:
        """The columns that have no penalty, by latent coordinate, under their model-wide names."""
        return {
            j: replace(c, label=predictor.named(c.label), name=c.name and predictor.named(c.name))
            for predictor, layout, run in self.parts
            for j, c in enumerate(map(layout.column, range(len(layout.order))), run.start)
        }

    def coordinates(self, kind: str) -> list[int]:
        return [j for j, column in self.unpenalised.items() if column.prior.kind == kind]

    @cached_property
    def labels(self) -> Array:
        """The term or curve of each latent coordinate."""
        labels = np.empty(self.size, object)
        for predictor, layout, run in self.parts:
            labels[run] = [predictor.named(label) for label in layout.labels]
        for term in self.pooled:
            labels[term.run.latent] = term.label
        return labels

    @cached_property
    def edf_labels(self) -> list[str]:
        """Every term or curve, predictor by predictor."""
        return [
            predictor.named(label)
            for predictor in self.predictors
            for label in dict.fromkeys(
                [INTERCEPT] * predictor.design.intercept
                + [block.label for _, block in predictor.blocks]
                + [group.label for group in predictor.design.groups]
            )
        ]

    @cached_property
    def spreads(self) -> Array:
        """The unit of each latent coordinate's predictor."""
        spreads = np.empty(self.size)
        for predictor, _, run in self.parts:
            spreads[run] = predictor.spread
        for term in self.pooled:
            spreads[term.run.latent] = self.predictors[term.predictor].spread
        return spreads

    @cached_property
    def coef_names(self) -> pd.Index:
        names = [each.named(name) for each in self.predictors for name in each.coef_names]
        return pd.Index(names, dtype="str")

    @cached_property
    def coef_map(self) -> tuple[Array, Array]:
        """Return (b, M) with coef = b + M·latent[:width], in the data's units."""
        bases, matrices = zip(*(p.coef_map(layout) for p, layout, _ in self.parts), strict=True)
        return np.concatenate(bases), linalg.block_diag(*matrices)

    def coef(self, latent: Array) -> Array:
        base, matrix = self.coef_map
        return base + latent[..., : self.width] @ matrix.T

    def shown_scales(self, scales: AnyArray) -> AnyArray:
        """Restate the group terms' scales, along the first axis, in the data's own terms."""
        shown = list(scales)
        for term in self.pooled:
            if term.is_correlated:
                shown[term.scales] = term.shown(scales)
        return namespace(scales).stack(shown) if shown else scales

    def dispersion(self, scales: AnyArray) -> AnyArray:
        """Return the φ that λ is relative to, from the scales along the first axis."""
        return scales[0] ** self.family.noise_power if self.family.noise_power else 1.0

    def find(self, names: str | Iterable[str], argument: str) -> frozenset[str]:
        """Return the model-wide labels of the terms that the user names."""
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        found = (resolve(name, self._spellings[0], argument) for name in listed)
        return frozenset(label for name in found for label in self._spellings[1][name])

    @property
    def spellings(self) -> dict[str, str]:
        """Every name that reaches a term, with the term's own."""
        return self._spellings[0]

    @cached_property
    def _spellings(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        meanings: dict[str, list[str]] = {}
        for predictor in self.predictors:
            for name, labels in predictor.design.spellings.items():
                for spelling in predictor.spellings(name):
                    meanings.setdefault(spelling, []).extend(map(predictor.named, labels))
        names = {name: " + ".join(labels) for name, labels in meanings.items()}
        return names, {names[name]: labels for name, labels in meanings.items()}

    def variables(self, exclude: Collection[str] = (), levels: bool = True) -> tuple[str, ...]:
        """Return the data columns that the predictors read."""
        read = (p.design.variables(_own(p, exclude), levels) for p in self.predictors)
        return tuple(dict.fromkeys(name for names in read for name in names))

    @cached_property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The data columns that each term reads, by its model-wide label."""
        return {
            predictor.named(label): names
            for predictor in self.predictors
            for label, names in predictor.design.reads().items()
        }

    @cached_property
    def factors(self) -> frozenset[str]:
        return frozenset(name for each in self.predictors for name in each.design.factors)

    @cached_property
    def group_columns(self) -> frozenset[str]:
        """The columns that only name groups, and so may hold any new label."""
        return self.factors.difference(self.variables(levels=False), self.response.variables)

    def only(self, table: Table, labels: Collection[str]) -> Columns:
        """Return some terms' columns about the origin. Those of all the terms add up to η."""
        return self.columns(table, self.reads.keys() - set(labels), at_origin=True)

    def columns(
        self,
        table: Table,
        exclude: Collection[str] = (),
        fitted: bool = True,
        at_origin: bool = False,
        compiled: bool = False,
    ) -> Columns:
        """Return the predictors of complete rows. A group that is not `fitted` or known adds 0.

        The `flexible` terms are left out, since they have no fixed columns. Passes over the
        training rows are `compiled`; a prediction would seldom repay that.
        """
        exclude = [*exclude, *(each.label for each in self.flexible)]
        offset, dense, places, values = np.empty((len(table), len(self.parts))), [], [], []
        for k, (predictor, layout, _) in enumerate(self.parts):
            omitted = _own(predictor, exclude)
            columns = predictor.design.columns(table, omitted, at_origin, compiled)
            offset[:, k] = predictor.design.offset(table, omitted)
            if len(based := np.flatnonzero(layout.base_weights)):
                offset[:, k] += columns[:, based] @ layout.base_weights[based]
            offset[:, k] += predictor.design.remainder(table, omitted)
            dense.append(columns @ layout.to_weights)
            indices, multipliers = [np.zeros((len(table), 0), int)], [np.zeros((len(table), 0))]
            for term in self.pooled if fitted else ():
                if term.predictor == k and term.label not in exclude:
                    codes, run = term.term.codes(table)[:, None], term.run
                    first = run.start + run.levels * np.arange(run.effects)
                    indices.append(first + np.maximum(codes, 0))
                    multipliers.append((term.term.values(table) - term.centres) * (codes >= 0))
            places.append(np.hstack(indices))
            values.append(np.hstack(multipliers))
        return Columns(offset, tuple(dense), tuple(places), tuple(values))

    def blank_columns(self, rows: int) -> Columns:
        """Return rows whose predictors are all zero."""
        dense = tuple(np.zeros((rows, layout.size)) for layout in self.layouts)
        places, values = ((np.zeros((rows, 0), kind),) * len(dense) for kind in (int, float))
        return Columns(np.zeros((rows, len(dense))), dense, places, values)

    @cached_property
    def without_rows(self) -> Spec:
        """What a worker on another machine needs."""
        return replace(self, rows=Withheld(self.rows.types, len(self.rows)))

    @cached_property
    def blocks(self) -> TrainingColumns:
        # Each block makes sums as large as the groups' cross-products, and must repay that.
        rows = max(self.predictors[0].design.block_rows, 4 * (self.size - self.width))
        return TrainingColumns(
            self.rows, partial(self.without_rows.columns, compiled=True), self.width, rows
        )

    @property
    def training(self) -> Columns:
        """The predictors of every training row, for the engines that need them all at once."""
        return self.blocks.whole

    @property
    def is_collapsible(self) -> bool:
        """Whether, under normal priors, the coefficients are Gaussian given the scales."""
        return self.family.is_quadratic and not self.sparse

    @property
    def is_reduced(self) -> bool:
        """Whether the triangular factor holds all that the likelihood needs."""
        return self.family.is_quadratic and not self.pooled and not self.has_network

    @cached_property
    def reduced(self) -> tuple[Array, Array]:
        """Return (Z, z) with ‖z − Z·latent‖² the weighted residual sum of squares, groups apart."""
        predictor, layout, _ = self.parts[0]
        if not predictor.has_products:
            raise BayesfoundError(NEEDS_ROWS)
        base = layout.base_weights.copy()
        base[0] -= predictor.origin
        columns, response = predictor.factor[:, :-1], predictor.factor[:, -1]
        latent_columns = columns @ layout.to_weights
        for block in layout.penalised:  # A small penalty would magnify their rounding error.
            latent_columns[:, block.latent][:, block.rank :] = 0
        return latent_columns, response - columns @ base

    @cached_property
    def information(self) -> Array:
        """Each latent coordinate's weighted sum of squares over the training rows."""
        information = np.empty(self.size)
        for predictor, layout, run in self.parts:
            information[run] = np.square(predictor.factor[:, :-1] @ layout.to_weights).sum(axis=0)
        if self.pooled:
            terms, response, size = self.pooled, self.response, self.size

            def sums(part: Table) -> Array:
                total, weights = np.zeros(size), response.weights(part)
                for each in terms:
                    codes, run = each.term.codes(part), each.run
                    squares = weights * np.square(each.term.values(part) - each.centres).T
                    total[run.latent] = np.ravel(
                        [np.bincount(codes, s, run.levels) for s in squares]
                    )
                return total

            information[self.width :] = self.rows.fold(sums)[self.width :]
        return information

    def typical_coefficient(self, coordinate: int) -> float:
        """The value at which a latent coordinate moves its predictor by one `spread`."""
        size = float(np.sqrt(self.information[coordinate]) / self.predictors[0].factor[0, 0])
        return self.spreads[coordinate] / (size or 1)

    @cached_property
    def rough_noise(self) -> float:
        """A guess at σ that needs no fit. It only scales coordinates, and changes no result."""
        predictor = self.predictors[0]
        typical = predictor.spread * predictor.factor[0, 0] / math.sqrt(self.count)
        spare = self.count - predictor.design.width
        unpenalised = predictor.factor[-1, -1] / math.sqrt(spare) if spare >= 5 else 0.3 * typical
        return max(float(unpenalised), 1e-9 * typical)

    @cached_property
    def default_sd(self) -> Array:
        """The prior sd of each coordinate that has the default prior with its usual width."""
        sd, chosen = np.full(self.size, np.inf), self.coordinates("default")
        sd[chosen] = DEFAULT_WIDTH * self.spreads[chosen]
        for block in self.shrunk:
            sd[block.latent] = np.inf
        return sd

    def with_learned_width(self, k: int, size: float, note: str) -> Spec:
        """Make the width of one predictor's default coefficient prior a scale of its own.

        `size` takes the place of the predictor's spread in that scale's prior.
        """
        predictor, layout, run = self.parts[k]
        label, count = predictor.named(WIDTH_LABEL), len(layout.coordinates("default"))
        scale = Scale(f"tau[{label}]", half_t(size), DEFAULT_WIDTH * size, "tau", label)
        latent = slice(run.start, run.start + count)
        block = Shrunk(label, latent, (len(self.scales),), np.ones((1, count)))
        return replace(
            self,
            scales=(*self.scales, scale),
            shrunk=(*self.shrunk, block),
            notes=(*self.notes, note),
        )


def _own(predictor: Predictor, labels: Collection[str]) -> list[str]:
    """Return those of the model-wide labels that are this predictor's, as its design has them."""
    return [x for x in predictor.design.labels if predictor.named(x) in labels] if labels else []
