"""What the training rows' sums of squares and products show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.table import NEEDS_ROWS, Table
from bayesfound.model.coordinates import Part
from bayesfound.model.layout import Layout
from bayesfound.model.predictor import Predictor
from bayesfound.model.response import Response
from bayesfound.model.runs import IndexedRun

_FEWEST_SPARE_ROWS = 5  # With fewer, the residuals say little of σ.
_GUESSED_NOISE, _LEAST_NOISE = 0.3, 1e-9  # Of the response's sd.


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The first predictor's regression on its dense columns, from their triangular factor."""

    predictor: Predictor
    layout: Layout
    count: float

    @cached_property
    def reduced(self) -> tuple[Array, Array]:
        """Return (Z, z) with ‖z − Z·latent‖² the weighted residual sum of squares, groups apart."""
        predictor, layout = self.predictor, self.layout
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
    def rough_noise(self) -> float:
        """A guess at σ that needs no fit. It only scales coordinates, and changes no result."""
        predictor = self.predictor
        typical = predictor.spread * predictor.factor[0, 0] / math.sqrt(self.count)
        spare = self.count - predictor.design.width
        unpenalised = (
            predictor.factor[-1, -1] / math.sqrt(spare)
            if spare >= _FEWEST_SPARE_ROWS
            else _GUESSED_NOISE * typical
        )
        return max(float(unpenalised), _LEAST_NOISE * typical)


def sums_of_squares(
    parts: Sequence[Part], indexed: Sequence[IndexedRun], size: int, response: Response, rows: Table
) -> Array:
    """Return each latent coordinate's weighted sum of squares over the rows."""

    def sums(part: Table) -> Array:
        weights, designs = response.weights(part)[:, None], (each.design(part) for each in indexed)
        return np.sum(
            [np.bincount(i.ravel(), (weights * x**2).ravel(), size) for i, x in designs], 0
        )

    total = rows.fold(sums) if indexed else np.empty(size)
    for predictor, layout, run in parts:
        total[run] = np.square(predictor.factor[:, :-1] @ layout.to_weights).sum(axis=0)
    return total
