"""A model's effects: one term's own curve, and the prediction averaged over rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import computing, in_parallel, slices
from bayesfound.data.streamed import at_hand, is_far
from bayesfound.data.table import Table
from bayesfound.model.hyperparameters import add_flexible
from bayesfound.model.latent_model import Spec
from bayesfound.results.prediction.grid import Grid, crossed
from bayesfound.results.prediction.population import cost_of_integrating, population_mean
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.terms.dictionary import Nonlinear

_MOST_VALUES = 2 * 10**8  # Of points × rows × draws that pass through a link.
_MOST_CROSSED = 10**6  # Of points × rows whose columns are formed.
_FEWEST_ROWS = 256
_BLOCK_VALUES = 2**20
_CODE_BITS = 48


class Form(NamedTuple):
    """How an effect depends on the latent vector."""

    is_linear: bool
    has_groups: bool  # Whether it reads fitted group effects.
    lacks_moments: bool = False


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Sums of terms at some latent vectors and scales, which are the columns of these arrays.

    The `integrated` group terms add their variance over the population, and no fitted effect.
    """

    spec: Spec
    latent: Array
    scales: Array
    integrated: frozenset[str] = frozenset()

    @property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The data columns that each term reads."""
        pooled = (each for each in self.spec.pooled if each.label in self.integrated)
        return self.spec.reads | {each.label: each.term.variables(levels=False) for each in pooled}

    def term(self, k: int, label: str, points: Table, is_centred: bool, rows: Table) -> Array:
        """Return one term's contribution, shape (points, draws), or that less its mean."""
        predictor, layout, run = self.spec.parts[k]
        own, design = [predictor.named(label)], predictor.design
        with computing(self.spec.width):
            parts = [self.each(points.take(s), own)[k] for s in slices(len(points), self.block)]
            values, term = np.vstack(parts), design.part(label)
            if isinstance(term, Nonlinear) or own[0] in (f.label for f in self.spec.flexible):
                if is_centred:
                    some = rows.spaced(4 * _FEWEST_ROWS)
                    values -= self.mean(some, own, self.spec.response.counts(some))[k]
            elif place := design.positions.get(label):
                level = -predictor.root[0, place] if is_centred else design.origin[place]
                values += level @ layout.to_weights[place] @ self.latent[run]
                values += level @ layout.base_weights[place]
        return values

    def averaged(self, grid: Grid, rows: Table, quantity: Quantity, omitted: set[str]) -> Array:
        """Return the quantity's mean over `rows` at each point: (classes or 1, points, draws)."""
        if is_far(rows):
            return self._averaged_far(grid, rows, quantity, omitted)
        spec, counts, points = self.spec, self.spec.response.sizes(rows), grid.points
        reads = {name: own for name, own in self.reads.items() if name not in omitted}
        others = {
            label: tuple(name for name in own if name not in points.columns)
            for label, own in reads.items()
            if not points.columns.keys().isdisjoint(own)
        }
        moving, still = list(others), [label for label in reads if label not in others]
        shared = list(dict.fromkeys(name for names in others.values() for name in names))
        is_flexible = bool(shared) and any(each.label in moving for each in spec.flexible)
        with computing(spec.width):
            if is_flexible or not quantity.is_linear:
                average = _Average(points, rows, quantity, moving, still, shared)
                return average.over(self, 16 if is_flexible else 1)
            # A sum's mean needs only each term's own columns, which stand-ins follow closely.
            total = np.zeros(1) if grid.is_difference else self.mean(rows, still, counts)
            for names in dict.fromkeys(others.values() or [()]):
                labels = [label for label in moving if others[label] == names]
                total = total + self._crossed_mean(points, rows, labels, names)
            return quantity.of(total)

    def _averaged_far(
        self, grid: Grid, rows: Table, quantity: Quantity, omitted: set[str]
    ) -> Array:
        """Average over a sample in every draw, and correct that by a pass at the mean draw."""
        every, one = self.with_central_draw()
        rough = every.averaged(grid, at_hand(rows), quantity, omitted)
        one = replace(one, spec=self.spec.without_rows)
        quantity = replace(quantity, spec=one.spec)

        def sums(part: Table) -> tuple[Array, float]:
            count = one.spec.response.sizes(part).sum()
            return count * one.averaged(grid, part, quantity, omitted), count

        total, count = rows.fold(sums, task="Averaging")
        return quantity.moved(rough[..., :-1], rough[..., -1:], total / count)

    def with_central_draw(self) -> tuple[Evaluator, Evaluator]:
        """Return these draws followed by one more, and that one alone.

        It is central, unless weights can swap places, as a network's can.
        """
        one = replace(self, latent=self.latent[:, :1], scales=self.scales[:, :1])
        if not self.spec.flexible:
            middle = np.median(self.scales, axis=1, keepdims=True)
            one = replace(self, latent=self.latent.mean(axis=1, keepdims=True), scales=middle)
        latent, scales = np.hstack([self.latent, one.latent]), np.hstack([self.scales, one.scales])
        return replace(self, latent=latent, scales=scales), one

    def _crossed_mean(
        self, points: Table, rows: Table, labels: list[str], shared: Collection[str]
    ) -> Array:
        kinds, homes = rows.distinct(shared)
        shares = np.bincount(homes, self.spec.response.sizes(rows))
        if len(kinds) > (most := max(_MOST_CROSSED // len(points), _FEWEST_ROWS)):
            picked, shares = _even_picks(shares, [kinds.keys(name) for name in shared], most)
            kinds = kinds.take(picked)

        def run(part: slice) -> Array:
            return self.mean(crossed(points.take(part), kinds), labels, shares)

        tasks = slices(len(points), max(1, self.block // len(kinds)))
        return np.concatenate(list(in_parallel(run, tasks, "Averaging")), axis=1)

    @property
    def block(self) -> int:
        draws = self.latent.shape[1] if self.spec.flexible else 0
        return max(16, _BLOCK_VALUES // max(draws, self.spec.width, 256))

    def each(self, table: Table, labels: Collection[str]) -> Array:
        """Return the sum of some terms, each about its origin, shape (K, rows, draws).

        If any terms are `integrated`, K more follow: the variances that they add.
        """
        values = self.spec.only(table, set(labels) - self.integrated).predictors(self.latent)
        flexible = (each for each in self.spec.flexible if each.label in labels)
        add_flexible(values, flexible, table, self.latent, self.scales)
        if not self.integrated:
            return values
        variances = np.zeros_like(values)
        for each in self.spec.pooled:
            if each.label in labels and each.label in self.integrated:
                roots = np.tensordot(
                    each.term.values(table) - each.centres, each.root(self.scales), 1
                )
                variances[each.predictor] += np.square(roots).sum(axis=1)
        return np.concatenate([values, variances])

    def mean(self, table: Table, labels: Collection[str], weights: Array) -> Array:
        """Average `each` over every run of len(weights) rows, without forming it."""
        runs = sparse.eye_array(len(table) // len(weights))
        pool = sparse.kron(runs, (weights / weights.sum())[None], format="csc")
        flexible = [each for each in self.spec.flexible if each.label in labels]
        blocks = slices(len(table), self.block)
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


@dataclass(frozen=True, eq=False)
class _Average:
    """A mean over `rows` that is not linear in the weights, at each of some points.

    The `moving` terms change with the points, and also read the rows' `shared` columns.
    """

    points: Table
    rows: Table
    quantity: Quantity
    moving: list[str]
    still: list[str]
    shared: list[str]

    def over(self, at: Evaluator, cost: int) -> Array:
        """Where rows × draws are too many, use stand-ins, corrected by all rows in one draw."""
        spec, counts = at.spec, at.spec.response.sizes(self.rows)
        read = {name for label in self.still for name in at.reads[label]}
        kinds, homes = self.rows.distinct(sorted(read.union(self.shared)))
        shares = np.bincount(homes, counts)
        nodes = cost_of_integrating(self.quantity) if at.integrated else 1
        budget = _MOST_VALUES // (len(self.points) * len(spec.parts) * cost * nodes)
        most = max(_FEWEST_ROWS // min(nodes, 4), budget // at.latent.shape[1])
        if len(kinds) <= most and not (at.integrated and self.quantity.classes is not None):
            return self._weighted(at, kinds, shares, np.zeros(1))

        at, one = at.with_central_draw()
        blocks = slices(len(kinds), one.block)
        levels = np.hstack([one.each(kinds.take(block), self.still) for block in blocks])
        keys = [*levels[..., 0], *map(kinds.keys, self.shared)]
        # Under a log link a few rows can carry the mean, so rows are picked by their sway.
        sway = np.hstack([self._sway(one, kinds.take(b), levels[:, b]) for b in blocks])
        with np.errstate(all="ignore"):
            sway = np.nan_to_num(sway / (sway @ shares)[:, None]).mean(axis=0) + 0.1 / shares.sum()
        picked, times = _even_picks(shares * sway, keys, most)
        some, weights = kinds.take(picked), times / sway[picked]
        # In every draw, they get the same mean predictor as all the rows.
        fixed = set(self.still).difference(at.integrated, (each.label for each in spec.flexible))
        shift = at.mean(kinds, fixed, shares * sway) - at.mean(some, fixed, times)
        shift = np.pad(shift, [(0, len(levels) - len(shift)), (0, 0), (0, 0)])
        rough = self._weighted(at, some, weights, shift)
        fine = self._weighted(one, kinds, shares, np.zeros(1))
        return self.quantity.moved(rough[..., :-1], rough[..., -1:], fine)

    def _of(self, sums: Array) -> Array:
        """Map what `Evaluator.each` gives to the quantity."""
        if len(sums) == len(self.quantity.spec.parts):
            return self.quantity.of(sums)
        return population_mean(self.quantity, *np.split(sums, 2))

    def _sway(self, one: Evaluator, rows: Table, levels: Array) -> Array:
        """Return how fast the quantity moves with the predictors, shape (a few points, rows)."""
        found = []
        for place in np.linspace(0, len(self.points) - 1, 3).astype(int):
            own = levels + one.each(crossed(self.points.take(np.r_[place]), rows), self.moving)
            found.append(np.abs(self._of(own + 0.01) - self._of(own)).sum((0, 2)))
        return np.array(found)

    def _weighted(self, at: Evaluator, rows: Table, weights: Array, shift: Array) -> Array:
        shares, steps = weights / weights.sum(), slices(len(self.points), 8)
        alike = [] if self.shared else [at.each(self.points.take(s), self.moving) for s in steps]

        def run(block: slice) -> Array:
            own, means = rows.take(block), []
            base = at.each(own, self.still) + shift
            for i, part in enumerate(steps):
                points = self.points.take(part)
                added = alike[i] if alike else at.each(crossed(points, own), self.moving)
                added = added.reshape(len(base), part.stop - part.start, -1, base.shape[2])
                means += [shares[block] @ self._of(base + x) for x in added.swapaxes(0, 1)]
            return np.stack(means, axis=1)

        size = max(32, min(2**17 // at.latent.shape[1], at.block // (1 if alike else 2)))
        return reduce(np.add, in_parallel(run, slices(len(rows), size), "Averaging"))


def _even_picks(weights: Array, keys: list[Array], count: int) -> tuple[Array, Array]:
    """Step evenly by weight along a Z-order curve through the ranks of `keys`.

    Returns the rows that are met, and how often.
    """
    keys, code = keys[:_CODE_BITS], np.zeros(len(weights), np.int64)
    bits = min(20, _CODE_BITS // len(keys))
    ranks = [(np.searchsorted(np.sort(key), key) << bits) // len(key) for key in keys]
    for bit in reversed(range(bits)):
        for rank in ranks:
            code = code << 1 | rank >> bit & 1
    order = np.argsort(code, kind="stable")
    totals = np.cumsum(weights[order])
    steps = np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])
    return np.unique(order[steps], return_counts=True)
