"""One linear predictor: a design, its reduced columns, and their latent coordinates."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.families.base import Means
from bayesfound.families.links import LINKS
from bayesfound.formula.expressions import columns_in
from bayesfound.model.assembly import Assembled
from bayesfound.model.design import INTERCEPT, SAMPLE_ROWS, Design
from bayesfound.model.layout import Layout, build_layout
from bayesfound.model.response import Response
from bayesfound.priors.choices import PriorChoices
from bayesfound.terms.base import Block, Term


@record("predictor", "design factor centre spread origin steps parameter label has_products")
@dataclass(frozen=True, eq=False)
class Predictor:
    """A predictor of the location, of one class's log odds, or of another parameter.

    `factor` is the R of the weighted columns and, under an identity link, of the response less
    its offsets and `origin`. The default priors are centred on `centre`, in units of `spread`.
    """

    design: Design
    factor: Array
    centre: float
    spread: float
    origin: float = 0.0
    steps: Array | None = None
    parameter: str = ""
    label: str | None = None  # Of its class.
    has_products: bool = True  # False if `factor` has only the columns' means and spreads.

    def withheld(self) -> Predictor:
        """Return it without the cross-products, from which a row can be read back.

        The response's spread becomes that of its residuals, as in the last entry of R.
        """
        factor = np.diag(np.linalg.norm(self.factor[1:], axis=0))
        factor[0], factor[-1, -1] = self.factor[0], self.factor[-1, -1]
        return replace(self, factor=factor, has_products=False)

    def named(self, name: str) -> str:
        """Return the model-wide name of one of its terms or coefficients."""
        if self.label is not None:
            return f"{name}[{self.label}]"
        return f"{self.parameter}_{name}" if self.parameter else name

    def spellings(self, name: str) -> list[str]:
        """Return the names that reach it; a class's terms also answer to their plain names."""
        return [self.named(name), *[name] * (self.label is not None)]

    def own(self, labels: Collection[str]) -> list[str]:
        """Return those of the model-wide labels that are its own, as its design has them."""
        return [x for x in self.design.labels if self.named(x) in labels] if labels else []

    @property
    def root(self) -> Array:
        return self.factor[:, :-1] / self.factor[0, 0]

    @cached_property
    def blocks(self) -> list[tuple[Term, Block]]:
        root = self.root
        return [
            (term, block)
            for term in self.design.terms
            for block in term.blocks(root[:, self.design.positions[term.label]], root[:, 0])
        ]

    @cached_property
    def coef_names(self) -> list[str]:
        named = [name for term in self.design.terms for name in term.coef_names]
        return [INTERCEPT] * self.design.intercept + named

    @cached_property
    def coef_columns(self) -> list[int]:
        """The design's column for each of `coef_names`."""
        places = (
            self.design.positions[term.label] for term in self.design.terms if term.coef_names
        )
        return [0] * self.design.intercept + [j for at in places for j in range(at.start, at.stop)]

    def with_terms(self, terms: Sequence[Term], response: Response, rows: Table) -> Predictor:
        """Swap terms for ones of the same label and width, and reduce the rows again."""
        design = self.design.with_terms(terms)
        has_response = response.family.is_additive and not self.parameter
        factor = _factor(design, response, rows, self.origin if has_response else None)
        return replace(self, design=design, factor=factor)

    def lay_out(self, choices: PriorChoices) -> Layout:
        steps = np.zeros(self.design.width) if self.steps is None else self.steps
        return build_layout(self.design, self.root, self.centre, self.blocks, choices, steps)

    def coef_map(self, layout: Layout) -> tuple[Array, Array]:
        """Return (b, M) with coef = b + M·latent, in the data's units. An aliased b is NaN."""
        weights = np.column_stack([layout.base_weights, layout.to_weights])
        weights[0] -= self.design.origin @ weights
        base, matrix = weights[self.coef_columns, 0], weights[self.coef_columns, 1:]
        base[np.isin(self.coef_names, layout.aliased)] = np.nan
        # Exactly, rather than through the origin and back.
        for i, column in enumerate(layout.unpenalised):
            if column.name == INTERCEPT and column.prior.kind == "fixed":
                base[i], matrix[i] = column.prior.value, 0
        return base, matrix

    def basis_entries(self, layout: Layout) -> pd.Series:
        """Return the layout's entries that are not in `coef`, by name: those of the smooths."""
        unnamed = {term.label for term in self.design.terms if not term.coef_names}
        entries = [(c.label, i) for i, c in enumerate(layout.unpenalised) if c.name is None]
        for block in layout.penalised:
            if block.term in unnamed:
                entries += [(block.label, i) for i in np.r_[layout.entries(block)]]
        rank = {block.label: i for i, (_, block) in enumerate(self.blocks)}
        entries.sort(key=lambda entry: rank[entry[0]])
        seen: Counter[str] = Counter()
        names = []
        for label, _ in entries:
            seen[label] += 1
            names.append(self.named(f"{label}.{seen[label]}"))
        return pd.Series([i for _, i in entries], index=pd.Index(names, dtype="str"), dtype=int)


def learn_predictors(assembled: Assembled, count: float) -> tuple[list[Predictor], float]:
    """Return the predictors, and the standard deviation of a response of unit precision."""
    response, rows, (design, *others) = assembled.response, assembled.rows, assembled.designs
    family = response.family
    if family.is_additive:
        predictors = [_in_response_units(design, response, rows, count)]
        noise = predictors[0].spread * predictors[0].factor[0, 0] / math.sqrt(count)
    else:
        means, squares = _means(design, response, rows)
        noise, centres = math.sqrt(squares / count) or means.magnitude or 1.0, family.centres(means)
        factor, steps = _factor(design, response, rows), design.steps(rows)
        spread = 1.0 if LINKS[family.link].is_unitless else abs(centres[0])
        labels: Sequence[str | None] = [None]
        if response.classes and family.is_by_class:
            labels = response.classes.values.astype(str)[1:].tolist()
        predictors = [
            Predictor(design, factor, float(centre), spread, steps=steps, label=label)
            for centre, label in zip(centres, labels, strict=True)
        ]
    typical = {each.name: each.typical if each.prior else noise for each in family.parameters}
    for name, design in zip(family.modelled, others, strict=True):
        centre = float(LINKS[family.link_of(name)].forward(typical[name])) - _mean_offset(
            design, rows
        )
        factor = _factor(design, response, rows)
        predictors.append(Predictor(design, factor, centre, 1.0, 0.0, design.steps(rows), name))
    return [_in_units(each) for each in predictors], noise


def _means(design: Design, response: Response, rows: Table) -> tuple[Means, float]:
    """Return the means, and the response's weighted sum of squares about its own."""
    classes = 0 if response.many_classes is None else len(response.many_classes)

    def shares(part: Table) -> Array:
        observed = response.observed(part)
        return observed / response.precisions(part) if response.trials else observed

    origin = shares(rows.take(slice(1)))[0]

    def sums(part: Table) -> tuple[Array, float]:
        observed, weights, offset = shares(part), response.weights(part), design.offset(part)
        moved, total = observed - origin, weights.sum()
        by_class: Any = np.bincount(observed.astype(int), weights, classes) if classes else []
        own = [values @ weights for values in (moved, moved**2, observed, abs(observed), offset)]
        exposure = special.logsumexp(offset, b=weights) if design.offsets else np.log(total)
        return np.hstack([total, own, by_class]), exposure

    totals, exposure = rows.fold(
        sums,
        lambda left, right: (left[0] + right[0], np.logaddexp(left[1], right[1])),
        names=[*response.variables, *columns_in(*design.offsets.values())],
    )
    total, (moved, squares, mean, magnitude, offset) = totals[0], totals[1:6] / totals[0]
    means = Means(total, mean, magnitude, offset, exposure - np.log(total), totals[6:] / total)
    return means, total * max(squares - moved**2, 0)


def _mean_offset(design: Design, rows: Table) -> float:
    if not design.offsets:
        return 0.0
    names = columns_in(*design.offsets.values())
    return rows.fold(lambda part: design.offset(part).sum(), names=names) / len(rows)


def _in_units(predictor: Predictor) -> Predictor:
    terms = (term.in_units(predictor.spread) for term in predictor.design.terms)
    return replace(predictor, design=predictor.design.with_terms(terms))


def _factor(design: Design, response: Response, rows: Table, origin: float | None = None) -> Array:
    """Reduce the columns and, given its origin, the response less its offsets."""

    def load(part: Table) -> tuple[Array, Array]:
        if origin is None:
            return np.zeros(len(part)), response.weights(part)
        return response.transformed(part) - design.offset(part) - origin, response.weights(part)

    return design.reduce(rows, load)


def _in_response_units(design: Design, response: Response, rows: Table, count: float) -> Predictor:
    sample = rows.spaced(SAMPLE_ROWS)
    net = response.transformed(sample) - design.offset(sample)
    origin = float(np.median(net)) if design.intercept else 0.0
    factor = _factor(design, response, rows, origin)
    centre = origin + float(factor[0, -1] / factor[0, 0])
    deviation = float(np.linalg.norm(factor[1:, -1])) / math.sqrt(max(count - 1, count / 2))
    spread = deviation * math.sqrt(count) / factor[0, 0]
    # A constant response has no spread, but the priors still need a unit.
    spread = spread if spread > 1e-15 * abs(centre) else abs(centre) or 1.0
    return Predictor(design, factor, centre, spread, origin)
