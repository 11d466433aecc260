"""Sums over a population's cells: of a model's prediction or its slope, and of their gradient."""

import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import in_parallel, slices
from bayesfound.data.table import Table
from bayesfound.results.estimands.grid import Slope, crossed
from bayesfound.results.estimands.population import Cells, Population
from bayesfound.results.fits.evaluator import Evaluator
from bayesfound.results.prediction.integration import Rule
from bayesfound.results.prediction.quantity import Quantity

_MOST_CROSSED, _FEWEST_ROWS = 10**6, 256  # Of points × rows whose columns are formed; and of rows.
_TASK_VALUES, _FEWEST_TASK_ROWS, _POINTS_AT_ONCE = 2**18, 32, 8
_JUMP = 8  # The change on one side of a row, over that on the other.
_STEP, _WIDE_STEP = 1e-3, 0.2  # In η's spread. The wide one is for what moves in whole numbers.


@dataclass(frozen=True, eq=False)
class RowAverage:
    """Its results have shape (classes or 1, points, strata, draws).

    The `moving` terms change with the points or the slope, and read these columns of the rows.
    """

    at: Evaluator
    points: Table
    slope: Slope | None
    population: Population
    quantity: Quantity
    moving: dict[str, tuple[str, ...]]
    still: list[str]

    @cached_property
    def shared(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.moving.values() for name in names))

    @property
    def has_crossed_kernels(self) -> bool:
        """Whether every point, row and draw needs a network's or a kernel's own columns."""
        return bool(self.shared) and any(x.label in self.moving for x in self.at.model.nonlinear)

    def by_term(self, with_still: bool) -> Array:
        """A sum's mean needs only each term's own columns, which a few rows follow closely."""
        at, population = self.at, self.population
        shape = len(at.model.parts), len(self.points), len(population.strata), at.latent.shape[1]
        total = np.zeros(shape)
        if with_still:
            cells = population.cells([x for label in self.still for x in at.reads[label]])
            total += at.pooled(cells.rows, self.still, cells.pool())[:, None]
        for names in dict.fromkeys(self.moving.values()):
            labels, cells = (
                [x for x in self.moving if self.moving[x] == names],
                population.cells(names),
            )
            each = max(_MOST_CROSSED // (len(self.points) * cells.strata_count), _FEWEST_ROWS)
            if len(cells) > each * cells.strata_count:
                cells = cells.picked([*map(cells.rows.keys, names)], each, np.ones(len(cells)))
            total += self._crossed_mean(cells, labels).reshape(shape)
        return self.quantity.of(total)

    def _crossed_mean(self, cells: Cells, labels: list[str]) -> Array:
        def run(part: slice) -> Array:
            table = crossed(self.points.take(part), cells.rows)
            pool = sparse.kron(sparse.eye_array(part.stop - part.start), cells.pool(), format="csc")
            sides = self._sides(table, labels)
            return reduce(
                np.add, (self.at.pooled(x, labels, (pool * by).tocsc()) for x, by in sides)
            )

        tasks = slices(len(self.points), max(1, self.at.block // len(cells)))
        return np.concatenate(list(in_parallel(run, tasks, "Averaging")), axis=1)

    def _sides(self, table: Table, labels: Collection[str]) -> list[tuple[Table, Array]]:
        """Return rows and multipliers, whose products add up to the rows' values or slopes.

        A jump, as in ``I(x > 0)``, is no slope, so a row beside one looks only the other way.
        """
        if not (slope := self.slope):
            return [(table, np.ones(len(table)))]
        one, places = self.at.central, slope.around(table)
        levels = [one.each(slope.moved(table, x), labels) for x in places]
        back, ahead = abs(np.diff(levels, axis=0)).sum(axis=(1, 3))
        low = np.where(back > _JUMP * ahead, places[1], places[0])
        high = np.where(ahead > _JUMP * back, places[1], places[2])
        return [
            (slope.moved(table, high), 1 / (high - low)),
            (slope.moved(table, low), 1 / (low - high)),
        ]

    def over(self, at: Evaluator, cells: Cells, rule: Rule) -> Array:
        """Average over all the `cells`, in these draws."""
        alike = [] if self.shared else list(self._added(at, cells.rows))

        def run(block: slice) -> Array:
            rows, pool = cells.rows.take(block), cells.pool(block).tocsr()
            base, quantity = at.each(rows, self.still), self.quantity.at(at.hyperparameters, rows)
            means = np.zeros((*self._shape(pool.shape[0]), base.shape[2]))
            for i, sides in enumerate(alike or self._added(at, rows)):
                for added, by in sides:
                    weights = (pool * by).tocsr() if self.slope else pool
                    sums = base + added if self.moving else base
                    means[:, i] += [weights @ values for values in rule(quantity, sums)]
            return means

        size = max(_FEWEST_TASK_ROWS, min(_TASK_VALUES // at.latent.shape[1], at.block))
        blocks = cells.blocks(size) if rule.is_shared else slices(len(cells), size)
        total = np.zeros((*self._shape(cells.strata_count), at.latent.shape[1]))
        for block, found in zip(blocks, in_parallel(run, blocks, "Averaging"), strict=True):
            total[:, :, cells.strata[block][0] : cells.strata[block][-1] + 1] += found
        return total

    def gradient(self, cells: Cells, rule: Rule) -> sparse.csr_array:
        """Return it at the central draw, of shape (classes × points × strata, latent)."""
        one, model, shape = self.at.central, self.at.model, self._shape(cells.strata_count)
        places = np.arange(math.prod(shape)).reshape(shape)
        still, moving = (
            set(x).difference(one.integrated, one.labels_by_draw) for x in (self.still, self.moving)
        )

        def run(block: slice) -> sparse.csr_array:
            rows, total = cells.rows.take(block), sparse.csr_array((places.size, model.latent.size))
            base, columns = one.each(rows, self.still), model.matrix.only(rows, still)
            for part, sides in self._crossed(rows):
                point, row = np.indices((part.stop - part.start, len(rows))).reshape(2, -1)
                homes = places[:, part.start + point, cells.strata[block][row]].ravel()
                own = np.arange(len(row)) if self.shared else point
                for table, by in sides:
                    sums = base[:, row] + one.each(table, self.moving)[:, own]
                    rates = self.rates(rows.take(row), sums, rule) * (
                        cells.shares[block][row] * by[own]
                    )
                    for design, picks in ((columns, row), (model.matrix.only(table, moving), own)):
                        entries, size = (
                            (homes, np.tile(picks, shape[0])),
                            (places.size, len(design)),
                        )
                        pools = [sparse.csr_array((x.ravel(), entries), size) for x in rates]
                        total += design.summed(pools, model.latent.size)
            return total

        return reduce(operator.add, in_parallel(run, slices(len(cells), one.block), "Averaging"))

    def rates(self, rows: Table, sums: Array, rule: Rule) -> Array:
        """Return the derivatives at the central draw's `sums`, shape (K, classes or 1, rows)."""
        spreads = np.array([each.spread for each in self.at.model.predictors])
        steps = spreads * (_WIDE_STEP if self.quantity.is_stepped else _STEP)
        moves = np.eye(len(sums), len(steps) + 1, 1) * np.append(0, steps)
        values = rule(
            self.quantity.at(self.at.central.hyperparameters, rows), sums + moves[:, None]
        )
        return np.moveaxis((values[..., 1:] - values[..., :1]) / steps, 2, 0)

    def _shape(self, strata: int) -> tuple[int, int, int]:
        classes = self.quantity.classes
        return 1 if classes is None else len(classes), len(self.points), strata

    def _crossed(self, rows: Table) -> Iterator[tuple[slice, list[tuple[Table, Array]]]]:
        """Yield a few points with their `_sides` in each row, or in one if all are alike."""
        rows = rows if self.shared else rows.take(slice(1))
        for part in slices(len(self.points), _POINTS_AT_ONCE):
            yield part, self._sides(crossed(self.points.take(part), rows), self.moving)

    def _added(self, at: Evaluator, rows: Table) -> Iterator[Sequence[tuple[Array, Array]]]:
        """Yield each point's `_sides` as the moving terms' sum, (K, rows or 1, draws)."""
        for part, sides in self._crossed(rows):
            count = part.stop - part.start
            pairs = [
                (np.split(at.each(x, self.moving), count, 1), np.split(by, count))
                for x, by in sides
            ]
            yield from zip(*(zip(*pair, strict=True) for pair in pairs), strict=True)
