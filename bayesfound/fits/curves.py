"""A model's effects: one term's own curve, and the prediction averaged over rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import sparse

from bayesfound.arrays import Array
from bayesfound.data.table import Table
from bayesfound.numerics.runtime import computing, in_parallel, slices
from bayesfound.predictive.grid import Grid, crossed
from bayesfound.predictive.quantity import Quantity
from bayesfound.scales import add_flexible
from bayesfound.spec import Spec
from bayesfound.terms.dictionary import Nonlinear

_MOST_VALUES = 2 * 10**8  # Of points × rows × draws that pass through a link.
_MOST_CROSSED = 10**6  # Of points × rows whose columns are formed.
_FEWEST_ROWS = 256
_BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Sums of terms at some latent vectors and scales, which are the columns of these arrays."""

    spec: Spec
    latent: Array
    scales: Array

    def term(self, k: int, label: str, points: Table, is_centred: bool, rows: Table) -> Array:
        """Return one term's contribution, shape (points, draws), or that less its mean."""
        predictor, layout, run = self.spec.parts[k]
        own, design = [predictor.named(label)], predictor.design
        with computing(self.spec.width):
            parts = [self._each(points.take(s), own)[k] for s in slices(len(points), self._block)]
            values, term = np.vstack(parts), design.part(label)
            if isinstance(term, Nonlinear) or own[0] in (f.label for f in self.spec.flexible):
                if is_centred:
                    some = rows.spaced(4 * _FEWEST_ROWS)
                    values -= self._mean(some, own, self.spec.response.counts(some))[k]
            elif place := design.positions.get(label):
                level = -predictor.root[0, place] if is_centred else design.origin[place]
                values += level @ layout.to_weights[place] @ self.latent[run]
                values += level @ layout.base_weights[place]
        return values

    def averaged(self, grid: Grid, rows: Table, quantity: Quantity, omitted: set[str]) -> Array:
        """Return the quantity's mean over `rows` at each point: (classes or 1, points, draws)."""
        spec, counts, points = self.spec, self.spec.response.counts(rows), grid.points
        reads = {name: own for name, own in spec.reads.items() if name not in omitted}
        moving = [name for name, own in reads.items() if not points.columns.keys().isdisjoint(own)]
        still = [name for name in reads if name not in moving]
        shared = {name: None for label in moving for name in reads[label]}
        shared = {name: None for name in shared if name not in points.columns}
        is_flexible = bool(shared) and any(each.label in moving for each in spec.flexible)
        with computing(spec.width):
            if is_flexible or not quantity.is_linear:
                budget = _MOST_VALUES // (len(points) * self.latent.shape[1] * len(spec.parts))
                most = max(_FEWEST_ROWS, budget // (16 if is_flexible else 1))
                return self._through_link(points, rows, quantity, moving, still, shared, most)
            kinds, homes = rows.distinct(shared)
            shares, most = np.bincount(homes, counts), _MOST_CROSSED // len(points)
            if len(kinds) > (most := max(most, _FEWEST_ROWS)):
                kinds, shares = _stand_ins(kinds, shares, [kinds.keys(n) for n in shared], most)

            def run(part: slice) -> Array:
                return self._mean(crossed(points.take(part), kinds), moving, shares)

            tasks = slices(len(points), max(1, self._block // len(kinds)))
            total = np.concatenate(list(in_parallel(run, tasks, "Averaging")), axis=1)
            return quantity.of(
                total + (0 if grid.is_difference else self._mean(rows, still, counts))
            )

    def _through_link(
        self,
        points: Table,
        rows: Table,
        quantity: Quantity,
        moving: list[str],
        still: list[str],
        shared: Collection[str],
        most: int,
    ) -> Array:
        counts = self.spec.response.counts(rows)
        read = {name for label in still for name in self.spec.reads[label]}
        some, homes = rows.distinct(sorted(read.union(shared)))
        shares, correction = np.bincount(homes, counts), np.zeros(1)
        if len(some) > most:
            centre = replace(self, latent=self.latent[:, :1], scales=self.scales[:, :1])
            blocks = slices(len(some), centre._block)
            levels = np.concatenate([centre._each(some.take(s), still)[0, :, 0] for s in blocks])
            some, shares = _stand_ins(some, shares, [levels, *map(some.keys, shared)], most)
            # In every draw, the stand-ins get the mean predictor of all the rows.
            fixed = [name for name in still if name not in (f.label for f in self.spec.flexible)]
            correction = self._mean(rows, fixed, counts) - self._mean(some, fixed, shares)
        shares, steps = shares / shares.sum(), slices(len(points), 8)
        alike = [] if shared else [self._each(points.take(part), moving) for part in steps]

        def run(block: slice) -> Array:
            own, means = some.take(block), []
            base = self._each(own, still) + correction
            for i, part in enumerate(steps):
                added = self._each(crossed(points.take(part), own), moving) if shared else alike[i]
                added = added.reshape(len(base), part.stop - part.start, -1, base.shape[2])
                means += [shares[block] @ quantity.of(base + at) for at in added.swapaxes(0, 1)]
            return np.stack(means, axis=1)

        return reduce(np.add, in_parallel(run, slices(len(some), 32), "Averaging"))

    @property
    def _block(self) -> int:
        draws = self.latent.shape[1] if self.spec.flexible else 0
        return max(16, _BLOCK_VALUES // max(draws, self.spec.width, 256))

    def _each(self, table: Table, labels: Collection[str]) -> Array:
        """Return the sum of some terms, each about its origin, shape (K, rows, draws)."""
        values = self.spec.only(table, labels).predictors(self.latent)
        flexible = (each for each in self.spec.flexible if each.label in labels)
        add_flexible(values, flexible, table, self.latent, self.scales)
        return values

    def _mean(self, table: Table, labels: Collection[str], weights: Array) -> Array:
        """Average `_each` over every run of len(weights) rows, without forming it."""
        runs = sparse.eye_array(len(table) // len(weights))
        pool = sparse.kron(runs, (weights / weights.sum())[None], format="csc")
        flexible = [each for each in self.spec.flexible if each.label in labels]
        blocks = slices(len(table), self._block)
        offset, matrix = self.spec.only(table.take(blocks[0]), labels).pooled(
            pool[:, blocks[0]], self.spec.size
        )
        for block in blocks[1:]:
            more = self.spec.only(table.take(block), labels).pooled(pool[:, block], self.spec.size)
            offset, matrix = offset + more[0], matrix + more[1]
        values = offset[..., None] + (matrix @ self.latent).reshape(*offset.shape, -1)
        for each in flexible:
            for block in blocks:
                inputs = each.term.inputs(table.take(block))
                values[each.predictor] += pool[:, block] @ each.values(
                    inputs, self.latent, self.scales
                )
        return values


def _stand_ins(rows: Table, counts: Array, keys: list[Array], most: int) -> tuple[Table, Array]:
    """Return rows at even steps of weight through the order of `keys`, and their weights."""
    order = np.lexsort(keys)
    totals = np.cumsum(counts[order])
    picked = order[np.searchsorted(totals, (np.arange(most) + 0.5) / most * totals[-1])]
    return rows.take(picked), np.ones(most)
