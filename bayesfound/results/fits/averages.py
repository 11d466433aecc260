"""A model's prediction averaged over rows in every draw: exactly, or if they are many, closely."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import warn
from bayesfound.base.runtime import computing, in_parallel, slices
from bayesfound.data.streamed import at_hand, is_far
from bayesfound.data.table import Table
from bayesfound.results.estimands.grid import Grid, Slope, crossed
from bayesfound.results.estimands.population import Cells, Population
from bayesfound.results.fits.evaluator import Evaluator
from bayesfound.results.fits.row_average import RowAverage
from bayesfound.results.prediction.integration import Rule, rule_for
from bayesfound.results.prediction.quantity import Quantity

# Of points × rows × draws that pass through a link. Up to the first, all rows are used: for each
# stratum, up to a few. Past the second, no more rows are added to cut the error.
_EXACT_VALUES, _EXACT_STRATA, _MOST_VALUES = 2 * 10**8, 4, 4 * 10**9
_NONLINEAR_COST, _DISTRIBUTION_COST = 16, 4  # Of a value, over one that only passes through a link.
_FEWEST_ROWS, _FEWEST_STRATUM_ROWS, _GROWTH = 256, 32, 4  # At first; and their rise at a failure.
_TOLERANCE, _NOTABLE_ERROR = 0.03, 0.1  # In posterior sds: the root mean square error of a draw.
_TRIAL_DRAWS, _TRIAL_POINTS = 12, 3
_TYPICAL_ROWS, _TYPICAL_DRAWS = 16, 100  # That a rule of integration is made to suit.
_EVEN_SWAY = 0.1  # Added to every row's, whose mean is 1, so that any row may be picked.
_ROUNDING = 1e-9  # Of a value. A smaller sd is none.


def averaged(
    at: Evaluator, grid: Grid, population: Population, quantity: Quantity, omitted: Collection[str]
) -> Array:
    """Return each point's strata in turn, shape (classes or 1, points × strata, draws)."""
    if is_far(population.rows):
        return _averaged_far(at, grid, population, quantity, omitted)
    set_ = grid.points.columns.keys()
    reads = {label: own for label, own in at.reads.items() if label not in omitted}
    moved = {*set_, *([grid.slope.name] if grid.slope else [])}
    moving = {
        label: tuple(name for name in own if name not in set_)
        for label, own in reads.items()
        if not moved.isdisjoint(own)
    }
    still = [label for label in reads if label not in moving]
    average = RowAverage(at, grid.points, grid.slope, population, quantity, moving, still)
    with computing(at.model.latent.width):
        if quantity.is_linear and not average.has_crossed_kernels:
            values = average.by_term(with_still=not (grid.is_difference or grid.slope))
        else:
            values = _by_row(average)
    return values.reshape(len(values), -1, values.shape[-1])


def _averaged_far(
    at: Evaluator, grid: Grid, population: Population, quantity: Quantity, omitted: Collection[str]
) -> Array:
    """Average over a sample in every draw, and correct that by a pass at the central draw."""
    rows, weights = population.rows, population.weights
    some = replace(population, rows=at_hand(rows))
    rough = averaged(at.with_central(), grid, some, quantity, omitted)
    one = replace(at.central, model=at.model.without_rows)
    quantity = replace(quantity, model=one.model)

    def sums(part: Table) -> tuple[Array, float]:
        count = (own := Population(part, weights)).sizes(part).sum()
        return count * averaged(one, grid, own, quantity, omitted), count

    total, count = rows.fold(sums, task="Averaging")
    return _corrected(quantity, grid.slope, rough, total / count)


def _corrected(
    quantity: Quantity,
    slope: Slope | None,
    rough: Array,
    fine: Array,
    tangents: Sequence[Any] = (0, 0),
) -> Array:
    """Move some draws by what takes the last, which is the central one, to its exact value.

    `tangents` are the rough and the exact average's first-order changes from there to each draw.
    """
    draws, central = rough[..., :-1], rough[..., -1:]
    if slope:
        return draws + (fine + tangents[1]) - (central + tangents[0])
    return quantity.moved(draws, (central, tangents[0]), (fine, tangents[1]))


def _by_row(average: RowAverage) -> Array:
    at, quantity, model = average.at, average.quantity, average.at.model
    read = [name for label in average.still for name in at.reads[label]]
    rows = average.population.rows
    noise = [x for x in model.response.noise_columns if quantity.needs_noise and x in rows.columns]
    cells = average.population.cells([*read, *average.shared, *noise])
    typical = crossed(average.points.take(_few_points(average)), cells.rows.spaced(_TYPICAL_ROWS))
    some = at.with_central(_TYPICAL_DRAWS)
    sums = some.each(typical, [*average.moving, *average.still])
    rule = rule_for(quantity.at(some.hyperparameters, typical), sums)
    cost = len(average.points) * at.latent.shape[1] * len(model.parts) * rule.cost
    cost *= _NONLINEAR_COST**average.has_crossed_kernels * (2 if average.slope else 1)
    cost *= _DISTRIBUTION_COST ** (quantity.is_stepped + (quantity.kind == "survival"))
    is_small = cost * len(cells) <= _EXACT_VALUES * min(cells.strata_count, _EXACT_STRATA)
    if (is_small or len(cells) <= _FEWEST_ROWS) and not rule.is_shared:
        return average.over(at, cells, rule)
    return _from_some_rows(average, cells, rule, cost)


def _from_some_rows(average: RowAverage, cells: Cells, rule: Rule, cost: int) -> Array:
    """Take the average's tangent plane from all the rows, and only its curvature from some.

    Rows are added until a few draws at a few points agree with their exact values.
    """
    at, one, (keys, sway) = average.at, average.at.central, _keys_and_sway(average, cells, rule)
    points, exact = _few_points(average), None
    if at.is_drawn.any() and not rule.is_shared:
        trial = replace(average, points=average.points.take(points))
        exact = trial.over(at.with_central(_TRIAL_DRAWS), cells, rule)
    is_known = exact is not None and len(points) == len(average.points)
    fine = np.asarray(exact)[..., -1:] if is_known else average.over(one, cells, rule)
    gradient = average.gradient(cells, rule)

    def from_(some: Cells, most: int | None, points: Array | slice) -> Array:
        draws = at.with_central(most)
        rough = replace(average, points=average.points.take(points)).over(draws, some, rule)
        steps = draws.latent[:, :-1] - one.latent
        gradients = average.gradient(some, rule), gradient
        tangents = [(own @ steps).reshape(*fine.shape[:3], -1)[:, points] for own in gradients]
        return _corrected(average.quantity, average.slope, rough, fine[:, points], tangents)

    if exact is None:
        each = max(_FEWEST_ROWS, _EXACT_VALUES // (cost * cells.strata_count))
        return from_(cells.picked(keys, each, sway), None, slice(None))
    each = max(_FEWEST_ROWS // cells.strata_count, _FEWEST_STRATUM_ROWS)
    while len(some := cells.picked(keys, each, sway)) < len(cells) / 2:
        error = _error(from_(some, _TRIAL_DRAWS, points), exact[..., :-1])
        if error <= _TOLERANCE or _GROWTH * cost * len(some) > _MOST_VALUES:
            if error > _NOTABLE_ERROR:
                warn(
                    f"To save time this average uses {len(some):,} of the rows, and its draws are "
                    f"off by about {error:.2g} of an sd. For an exact one, ask for fewer points "
                    "or strata."
                )
            return from_(some, None, slice(None))
        each *= _GROWTH
    return average.over(at, cells, rule)


def _few_points(average: RowAverage) -> Array:
    return np.unique(np.linspace(0, len(average.points) - 1, _TRIAL_POINTS).astype(int))


def _keys_and_sway(average: RowAverage, cells: Cells, rule: Rule) -> tuple[list[Array], Array]:
    """Return what makes rows alike, and how fast each one's value moves with its predictors.

    Under a log link a few rows can carry the mean, so rows are picked by that sway.
    """
    one, points = average.at.central, average.points.take(_few_points(average))

    def run(block: slice) -> Array:
        table = crossed(points, rows := cells.rows.take(block))
        levels = one.each(rows, average.still)
        sums = np.tile(levels, (1, len(points), 1)) + one.each(table, average.moving)
        rates = abs(average.rates(table, sums, rule)).sum(axis=(0, 1))
        return np.vstack([rates.reshape(len(points), -1), levels[: len(one.model.parts), :, 0]])

    found = np.hstack(list(in_parallel(run, slices(len(cells), one.block), "Averaging")))
    sway, levels = found[: len(points)].T, found[len(points) :]
    with np.errstate(all="ignore"):
        sway = np.nan_to_num(sway / (cells.pool() @ sway)[cells.strata]).mean(axis=1)
    return [*levels, *map(cells.rows.keys, average.shared)], sway + _EVEN_SWAY


def _error(found: Array, exact: Array) -> float:
    """Return the greatest error, in sds, of the values and of the differences between points."""
    size = np.abs(exact).max()
    found, exact = (np.concatenate([x, np.diff(x, axis=1)], axis=1) for x in (found, exact))
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.square(found - exact).mean(axis=-1)) / (
            exact.std(axis=-1) + _ROUNDING * size
        )
    return float(np.nan_to_num(errors).max())
