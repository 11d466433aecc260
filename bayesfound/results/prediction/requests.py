"""A model's predictive distributions as a `Request`, which decisions and averages read."""

from collections.abc import Callable

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows
from bayesfound.results.prediction.weighted import Discrete, Request


def request_of(
    rows: Rows,
    quantity: Quantity,
    size: int,
    outcomes: Callable[[RowBlock], Array],
    log_density: Callable[[RowBlock, Array], Array],
    lacks_moments: Callable[[RowBlock], Array],
) -> Request:
    """`outcomes` gives equally likely values, of shape (classes or 1, rows, `size`)."""
    count = (
        1 if quantity.classes is None or quantity.kind == "observation" else len(quantity.classes)
    )

    def discrete(part: slice) -> Discrete:
        def flat(block: RowBlock) -> Array:
            return outcomes(block).swapaxes(0, 1).reshape(-1, count * size)

        values = rows.map(flat, count * size, size, np.r_[part])
        return Discrete.even(values.reshape(-1, count, size).swapaxes(0, 1))

    def masses(part: slice, values: Array) -> Array:
        def mass(block: RowBlock) -> Array:
            observed = values[block.positions - part.start]
            return np.exp(log_density(block, observed))[:, None]

        return rows.map(mass, 1, size, np.r_[part])[:, 0]

    def heavy(part: slice) -> Array:
        marks = rows.map(lambda b: lacks_moments(b)[:, None], 1, 0, np.r_[part])
        return marks[:, 0] > 0

    is_count = rows.model.family.is_counted
    return Request(
        rows.table.index, discrete, masses if is_count else None, [heavy] * bool(rows.model.indexed)
    )
