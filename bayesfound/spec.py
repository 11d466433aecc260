"""The frozen description of a model: its design, family, priors and reduced data."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayesfound.arrays import Array
from bayesfound.data.table import Table
from bayesfound.design import INTERCEPT, Design
from bayesfound.errors import BayesfoundError, listing
from bayesfound.families.base import Family
from bayesfound.layout import Layout, build_layout
from bayesfound.priors import Prior, PriorChoices
from bayesfound.terms.base import Block, Term


@dataclass(frozen=True, eq=False)
class Scale:
    """A positive parameter: it has a prior, or `lam` holds it at `ratio` times the noise scale."""

    name: str
    prior: Prior | None
    typical: float
    ratio: float = math.nan

    @property
    def is_learned(self) -> bool:
        return self.prior is not None and self.prior.kind != "fixed"


@dataclass(frozen=True)
class Part:
    """A row of `edf`: a term, or one curve of a smooth that has several."""

    has_penalty: bool
    lam: float | None


@dataclass(frozen=True, eq=False)
class Spec:
    """`scales` lists the family's parameters, then one for each of the layout's penalised blocks.

    `factor` is the design's R. `centre` and `spread` are the mean and standard deviation of the
    response net of offsets, and `count` is the number of observations.
    """

    design: Design
    family: Family
    rows: Table
    factor: Array
    layout: Layout
    scales: tuple[Scale, ...]
    parts: Mapping[str, Part]
    count: float
    centre: float
    spread: float
    notes: tuple[str, ...]

    @cached_property
    def reduced(self) -> tuple[Array, Array]:
        """Return (Z, z) with ‖z − Z·latent‖² equal to the weighted residual sum of squares."""
        base = self.layout.base_weights.copy()
        base[0] -= self.design.response_origin
        columns, response = self.factor[:, :-1], self.factor[:, -1]
        latent_columns = columns @ self.layout.to_weights
        for block in self.layout.penalised:  # A small penalty would magnify their rounding error.
            latent_columns[:, block.latent][:, block.rank :] = 0
        return latent_columns, response - columns @ base

    @cached_property
    def information(self) -> Array:
        """The diagonal of ZᵀZ."""
        return np.square(self.reduced[0]).sum(axis=0)

    def typical_coefficient(self, coordinate: int) -> float:
        """The value at which a latent coordinate moves the predictor by the response's spread."""
        return self.spread / (float(np.sqrt(self.information[coordinate]) / self.factor[0, 0]) or 1)

    @cached_property
    def rough_noise(self) -> float:
        """A guess at σ that needs no fit. It only scales coordinates, and changes no result."""
        spare, typical = self.count - self.design.width, self.scales[0].typical
        unpenalised = self.factor[-1, -1] / math.sqrt(spare) if spare >= 5 else 0.3 * typical
        return max(float(unpenalised), 1e-9 * typical)

    @cached_property
    def coef_names(self) -> pd.Index:
        named = [name for term in self.design.terms for name in term.names]
        return pd.Index([INTERCEPT] * self.design.intercept + named, dtype="str")

    @cached_property
    def coef_columns(self) -> list[int]:
        """The design's column for each of `coef_names`."""
        places = (self.design.positions[term.label] for term in self.design.terms if term.names)
        return [0] * self.design.intercept + [j for at in places for j in range(at.start, at.stop)]

    @cached_property
    def coef_map(self) -> tuple[Array, Array]:
        """Return (b, M) with coef = b + M·latent, in the data's units. An aliased b is NaN."""
        layout, design = self.layout, self.design
        weights = np.column_stack([layout.base_weights, layout.to_weights])
        weights[0] -= design.origin @ weights
        base, matrix = weights[self.coef_columns, 0], weights[self.coef_columns, 1:]
        base[self.coef_names.isin(layout.aliased)] = np.nan
        # Exactly, rather than through the origin and back.
        for i, column in enumerate(layout.unpenalised):
            if column.name == INTERCEPT and column.prior.kind == "fixed":
                base[i], matrix[i] = column.prior.value, 0
        return base, matrix

    @cached_property
    def basis_entries(self) -> pd.Series:
        """The layout's entries that are not in `coef`, by name: the smooths' coefficients."""
        layout, unnamed = self.layout, {t.label for t in self.design.terms if not t.names}
        entries = [(c.label, i) for i, c in enumerate(layout.unpenalised) if c.name is None]
        lag = len(layout.unpenalised) - len(layout.order)
        for block in layout.penalised:
            if block.term in unnamed:
                span = range(block.latent.start + lag, block.latent.stop + lag)
                entries += [(block.label, i) for i in span]
        rank = {label: i for i, label in enumerate(self.parts)}
        entries.sort(key=lambda entry: rank[entry[0]])
        seen: Counter[str] = Counter()
        names = []
        for label, _ in entries:
            seen[label] += 1
            names.append(f"{label}.{seen[label]}")
        return pd.Series([i for _, i in entries], index=pd.Index(names, dtype="str"), dtype=int)


def build_spec(
    design: Design, rows: Table, family: Family, priors: object, notes: Sequence[str]
) -> Spec:
    factor = design.reduce(rows)
    count = float(design.counts(rows).sum())
    root = factor[:, :-1] / factor[0, 0]
    centre = design.response_origin + float(factor[0, -1] / factor[0, 0])
    mean_precision = factor[0, 0] ** 2 / count
    # A constant response has no spread, but the priors still need a unit.
    deviation = float(np.linalg.norm(factor[1:, -1])) / math.sqrt(max(count - 1, count / 2))
    spread = deviation / math.sqrt(mean_precision)
    spread = spread if spread > 1e-15 * abs(centre) else abs(centre) or 1.0

    blocks = [
        (term, block)
        for term in design.terms
        for block in term.blocks(root[:, design.positions[term.label]], root[:, 0])
    ]
    choices = PriorChoices(priors, _prior_names(design, family, blocks))
    for term, block in blocks:
        if block.lam is not None and choices.names(
            _scale_name(block.label), block.label, term.label
        ):
            raise BayesfoundError(
                f"{block.label} has both lam and a prior, and lam is its prior. Give only one."
            )
    layout = build_layout(design, root, centre, blocks, choices)
    if not layout.unpenalised and not layout.penalised and not design.offsets:
        raise BayesfoundError(f"The formula {design.formula!r} has no terms. Add one, such as 1.")

    if count < len(rows) and count <= len(layout.order) + 1:
        raise BayesfoundError(
            f"The frequency weights add up to only {count:g} observations. If they are relative "
            "weights, pass them as var_weights."
        )

    noise = spread * math.sqrt(mean_precision)
    scales = [Scale(name, choices.for_scale(noise, name), noise) for name in family.parameters]
    for part in layout.penalised:
        name = _scale_name(part.label)
        if part.lam is None:
            scales.append(
                Scale(name, choices.for_scale(spread, name, part.label, part.term), spread)
            )
        else:
            scales.append(Scale(name, None, spread, part.size / math.sqrt(part.lam)))
    parts = {INTERCEPT: Part(False, None)} if design.intercept else {}
    parts |= {block.label: Part(block.has_penalty, block.lam) for _, block in blocks}
    all_notes = (*notes, *_design_notes(design, layout))
    return Spec(
        design, family, rows, factor, layout, tuple(scales), parts, count, centre, spread, all_notes
    )


def _scale_name(label: str) -> str:
    return f"tau[{label}]"


def _prior_names(
    design: Design, family: Family, blocks: Sequence[tuple[Term, Block]]
) -> dict[str, str]:
    """Return every name that can take a prior, with what it stands for."""
    parameters = [INTERCEPT] * design.intercept + [*family.parameters]
    for name, uses in Counter(parameters + [n for t in design.terms for n in t.names]).items():
        if uses > 1:
            raise BayesfoundError(
                f"Two parameters would be named {name!r}. Use the column in one term only, "
                f"rename it, or write I({name})."
            )
    for term, block in blocks:
        if block.has_penalty:
            parameters += [block.label, _scale_name(block.label)]
        if not block.has_penalty or block.lam == 0:
            parameters += term.names
    terms = {name: label for name, label in design.spellings.items() if label not in design.offsets}
    return terms | {name: name for name in parameters}


def _design_notes(design: Design, layout: Layout) -> list[str]:
    notes = [
        f"{term.label} has no columns, because a factor has a single level or earlier terms "
        "cover it. It was left out."
        for term in design.terms
        if term.width == 0
    ]
    if layout.aliased:
        notes.append(
            f"Left out {listing(layout.aliased)} as aliased: each is a combination of earlier "
            "columns, so its coefficient is NaN."
        )
    return notes
