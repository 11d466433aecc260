"""The effects of neighbours, local fits and averages."""

from collections.abc import Callable, Sequence

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import slices
from bayesfound.data.table import Table, sampled
from bayesfound.results.prediction.effects import Curves
from bayesfound.results.prediction.grid import Grid, crossed

_MOST_CROSSED = 30_000
_FEWEST_ROWS = 20
_DRAWS = 4000


def smoothed_curves(
    predict: Callable[[Table], tuple[Array, Array]], grid: Grid, rows: Table, freedom: float
) -> Curves:
    """Average a smoother's predictions, given a function from rows to estimates and their sds.

    Those sds hold for a single prediction only, and not for a mean or a difference of several.
    """
    if grid.derivative:
        raise BayesfoundError(
            "Neighbours and local fits have no derivative. Use a Model with s() or gp()."
        )
    kinds, homes = rows.distinct(name for name in rows.columns if name not in grid.points.columns)
    some = sampled(len(kinds), max(_FEWEST_ROWS, _MOST_CROSSED // len(grid.points)))
    shares, kinds = np.bincount(homes)[some] / np.bincount(homes)[some].sum(), kinds.take(some)
    steps = slices(len(grid.points), max(1, _MOST_CROSSED // len(kinds)))
    parts = [predict(crossed(grid.points.take(step), kinds)) for step in steps]
    estimate, sd = (
        np.hstack(each).reshape(-1, len(grid.points), len(kinds))
        for each in zip(*parts, strict=True)
    )
    has_sd = len(kinds) == 1 and not grid.is_difference
    return Curves(estimate @ shares, sd if has_sd else sd[..., :0], sd[..., :0], freedom)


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
    by_median = any(own.by_median for own in parts)
    return Curves(
        estimate, mixed[..., :0], mixed if is_known else mixed[..., :0], by_median=by_median
    )
