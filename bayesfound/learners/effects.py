"""The effects of neighbours, local fits and averages."""

from collections.abc import Callable, Sequence

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import slices
from bayesfound.data.table import Table, sampled
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.grid import Grid, crossed
from bayesfound.results.estimands.population import Cells, Population

_MOST_CROSSED = 30_000
_FEWEST_ROWS = 20
_DRAWS = 4000


def smoothed_curves(
    predict: Callable[[Table], tuple[Array, Array]],
    freedom: float,
    grid: Grid,
    population: Population,
) -> Curves:
    """Average a smoother's predictions, given a function from rows to estimates and their sds.

    Those sds hold for a single prediction only, and not for a mean or a difference of several.
    """
    if grid.derivative or grid.slope:
        raise BayesfoundError(
            "Neighbours and local fits have no derivative. Use a Model with s() or gp()."
        )
    points = grid.points
    cells = population.cells(population.rows.columns.keys() - points.columns.keys())
    if population.may_be_sampled and len(cells) > (
        most := max(_FEWEST_ROWS, _MOST_CROSSED // len(points))
    ):
        some = sampled(len(cells), most)
        cells = Cells.of(cells.rows.take(some), cells.strata[some], cells.shares[some])
    steps = slices(len(points), max(1, _MOST_CROSSED // len(cells)))
    parts = [predict(crossed(points.take(step), cells.rows)) for step in steps]
    estimate, sd = (np.hstack(each).reshape(-1, len(cells)) for each in zip(*parts, strict=True))
    means = (estimate @ cells.pool().T).reshape(-1, len(points) * cells.strata_count)
    none = np.zeros((*means.shape, 0))
    if len(cells) == cells.strata_count and not grid.is_difference:
        return Curves(means, sd.reshape(*means.shape, 1), none, freedom)
    return Curves(
        means, none, none, notes=("Neighbours and local fits have no intervals for an average.",)
    )


def mixed_curves(
    parts: Sequence[Curves], shares: Array, restaters: Sequence[Callable[[Array], Array]]
) -> Curves:
    """Take each draw from one fit. A fit that has no draws counts as certain."""
    pairs = list(zip(parts, restaters, strict=True))
    estimate = np.tensordot(shares, [restate(own.estimate) for own, restate in pairs], 1)
    counts, draws = np.diff(np.round(np.cumsum([0, *shares]) * _DRAWS)).astype(int), []
    for (own, restate), count in zip(pairs, counts, strict=True):
        values = own.draws if own.draws.size else own.estimate[..., None]
        draws.append(restate(values[..., np.linspace(0, values.shape[2] - 1, count).astype(int)]))
    mixed = np.concatenate(draws, axis=2)
    is_known = any(own.draws.size for own in parts)
    return Curves(
        estimate,
        mixed[..., :0],
        mixed if is_known else mixed[..., :0],
        by_median=any(own.by_median for own in parts),
        is_exponential=any(own.is_exponential for own in parts),
        notes=tuple(note for own in parts for note in own.notes),
    )
