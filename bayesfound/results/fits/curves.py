"""A model's effects: one term's own curve, and the prediction averaged over rows."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import computing, in_parallel, slices
from bayesfound.data.streamed import at_hand, is_far
from bayesfound.data.table import Table
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.prediction.grid import Grid, crossed
from bayesfound.results.prediction.population import cost_of_integrating, population_mean
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.terms.dictionary import networks_in

_MOST_VALUES = 2 * 10**8  # Of points × rows × draws that pass through a link.
_MOST_CROSSED = 10**6  # Of points × rows whose columns are formed.
_FEWEST_ROWS = 256  # That represent all the rows in an average.
_CENTRING_ROWS = 4 * _FEWEST_ROWS
_BLOCK_VALUES, _FEWEST_BLOCK_ROWS, _LEAST_ROW_COST = 2**20, 16, 256
_TASK_VALUES, _FEWEST_TASK_ROWS, _POINTS_AT_ONCE = 2**17, 32, 8
_NONLINEAR_COST = 16  # Of a value, over one that only passes through a link.
_SWAY_POINTS, _SWAY_STEP = 3, 0.01
_EVEN_SWAY = 0.1  # Added to every row's, whose mean is 1, so that any row may be picked.
_CODE_BITS, _KEY_BITS = 48, 20  # Of a place on the Z-order curve, and of each key in it.


class Form(NamedTuple):
    """How an effect depends on the latent vector."""

    is_linear: bool
    has_groups: bool  # Whether it reads fitted group effects.
    lacks_moments: bool = False
    has_new_levels: bool = False  # Whether it may draw effects, as for a time between two others.


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Sums of terms at some latent vectors and hyperparameters, the columns of these arrays.

    The `integrated` group terms add their variance over the population, and no fitted effect.
    """

    model: LatentModel
    latent: Array
    hyperparameters: Array
    is_drawn: Array  # The columns in which a new level gets a draw, and not just its mean.
    integrated: frozenset[str] = frozenset()

    @property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The data columns that each term reads."""
        indexed = (each for each in self.model.indexed if each.label in self.integrated)
        return self.model.terms.reads | {each.label: each.term.variables for each in indexed}

    def term(self, k: int, label: str, points: Table, is_centred: bool, rows: Table) -> Array:
        """Return one term's contribution, shape (points, draws), or that less its mean."""
        predictor, layout, run = self.model.parts[k]
        own, design = [predictor.named(label)], predictor.design
        with computing(self.model.latent.width):
            parts = [self.each(points.take(s), own)[k] for s in slices(len(points), self.block)]
            values, term = np.vstack(parts), design.part(label)
            if own[0] in (each.label for each in self.model.nonlinear) or networks_in(
                filter(None, [term])
            ):
                if is_centred:
                    some = rows.spaced(_CENTRING_ROWS)
                    values -= self.mean(some, own, self.model.response.counts(some))[k]
            elif place := design.positions.get(label):
                level = -predictor.root[0, place] if is_centred else design.origin[place]
                values += level @ layout.to_weights[place] @ self.latent[run]
                values += level @ layout.base_weights[place]
        return values

    def averaged(self, grid: Grid, rows: Table, quantity: Quantity, omitted: set[str]) -> Array:
        """Return the quantity's mean over `rows` at each point: (classes or 1, points, draws)."""
        if is_far(rows):
            return self._averaged_far(grid, rows, quantity, omitted)
        model, counts, points = self.model, self.model.response.sizes(rows), grid.points
        reads = {name: own for name, own in self.reads.items() if name not in omitted}
        others = {
            label: tuple(name for name in own if name not in points.columns)
            for label, own in reads.items()
            if not points.columns.keys().isdisjoint(own)
        }
        moving, still = list(others), [label for label in reads if label not in others]
        shared = list(dict.fromkeys(name for names in others.values() for name in names))
        is_nonlinear = bool(shared) and any(each.label in moving for each in model.nonlinear)
        with computing(model.latent.width):
            if is_nonlinear or not quantity.is_linear:
                average = _Average(points, rows, quantity, moving, still, shared)
                return average.over(self, _NONLINEAR_COST if is_nonlinear else 1)
            # A sum's mean needs only each term's own columns, which a few rows follow closely.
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
        one = replace(one, model=self.model.without_rows)
        quantity = replace(quantity, model=one.model)

        def sums(part: Table) -> tuple[Array, float]:
            count = one.model.response.sizes(part).sum()
            return count * one.averaged(grid, part, quantity, omitted), count

        total, count = rows.fold(sums, task="Averaging")
        return quantity.moved(rough[..., :-1], rough[..., -1:], total / count)

    def with_central_draw(self) -> tuple[Evaluator, Evaluator]:
        """Return these draws followed by one more, and that one alone.

        It is central, unless weights can swap places, as a network's can.
        """
        never = np.zeros(1, bool)
        one = replace(
            self,
            latent=self.latent[:, :1],
            hyperparameters=self.hyperparameters[:, :1],
            is_drawn=never,
        )
        if not self.model.nonlinear:
            middle = np.median(self.hyperparameters, axis=1, keepdims=True)
            one = replace(
                one, latent=self.latent.mean(axis=1, keepdims=True), hyperparameters=middle
            )
        latent, hyperparameters = (
            np.hstack([self.latent, one.latent]),
            np.hstack([self.hyperparameters, one.hyperparameters]),
        )
        is_drawn = np.append(self.is_drawn, never)
        return replace(self, latent=latent, hyperparameters=hyperparameters, is_drawn=is_drawn), one

    def _crossed_mean(
        self, points: Table, rows: Table, labels: list[str], shared: Collection[str]
    ) -> Array:
        kinds, homes = rows.distinct(shared)
        shares = np.bincount(homes, self.model.response.sizes(rows))
        if len(kinds) > (most := max(_MOST_CROSSED // len(points), _FEWEST_ROWS)):
            picked, shares = _even_picks(shares, [kinds.keys(name) for name in shared], most)
            kinds = kinds.take(picked)

        def run(part: slice) -> Array:
            return self.mean(crossed(points.take(part), kinds), labels, shares)

        tasks = slices(len(points), max(1, self.block // len(kinds)))
        return np.concatenate(list(in_parallel(run, tasks, "Averaging")), axis=1)

    @property
    def block(self) -> int:
        is_by_draw = self.model.nonlinear or self.model.series
        draws = self.latent.shape[1] if is_by_draw else 0
        return max(
            _FEWEST_BLOCK_ROWS,
            _BLOCK_VALUES // max(draws, self.model.latent.width, _LEAST_ROW_COST),
        )

    def each(self, table: Table, labels: Collection[str]) -> Array:
        """Return the sum of some terms, each about its origin, shape (K, rows, draws).

        If any terms are `integrated`, K more follow: the variances that they add.
        """
        values = self.model.matrix.only(table, set(labels) - self.integrated).predictors(
            self.latent
        )
        for k, rows, more in self._by_draw(table, labels):
            values[k, rows] += more
        if not self.integrated:
            return values
        variances = np.zeros_like(values)
        for each in self.model.indexed:
            if each.label in labels and each.label in self.integrated:
                found = each.term.conditional(table, each.own(self.hyperparameters.T))
                variances[each.predictor] += found.variances.T
        return np.concatenate([values, variances])

    def mean(self, table: Table, labels: Collection[str], weights: Array) -> Array:
        """Average `each` over every run of len(weights) rows, without forming it."""
        runs = sparse.eye_array(len(table) // len(weights))
        pool = sparse.kron(runs, (weights / weights.sum())[None], format="csc")
        blocks = slices(len(table), self.block)
        offset, matrix = self.model.matrix.only(table.take(blocks[0]), labels).pooled(
            pool[:, blocks[0]], self.model.latent.size
        )
        for block in blocks[1:]:
            more = self.model.matrix.only(table.take(block), labels).pooled(
                pool[:, block], self.model.latent.size
            )
            offset, matrix = offset + more[0], matrix + more[1]
        values = offset[..., None] + (matrix @ self.latent).reshape(*offset.shape, -1)
        for block in blocks:
            for k, rows, own in self._by_draw(table.take(block), labels):
                values[k] += pool[:, block][:, rows] @ own
        return values

    def _by_draw(self, table: Table, labels: Collection[str]) -> Iterator[tuple[int, Any, Array]]:
        """Yield what fixed columns lack: a predictor, some rows, and their (rows, draws) values."""
        for each in self.model.nonlinear:
            if each.label in labels:
                values = each.values(each.term.inputs(table), self.latent, self.hyperparameters)
                yield each.predictor, slice(None), values
        for run in self.model.indexed:
            is_read = run.label in labels and not run.term.is_population
            if is_read and len(rows := np.flatnonzero(run.term.codes(table) < 0)):
                drawn = run.draw_new(
                    table.take(rows), self.latent.T, self.hyperparameters.T, 0, self.is_drawn
                )
                yield run.predictor, rows, drawn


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
        """Where rows × draws are too many, use some rows, corrected by all in one draw."""
        model, counts = at.model, at.model.response.sizes(self.rows)
        read = {name for label in self.still for name in at.reads[label]}
        if self.quantity.needs_noise and model.response.precision_column:
            read.add(model.response.precision_column)
        kinds, homes = self.rows.distinct(sorted(read.union(self.shared)))
        shares = np.bincount(homes, counts)
        nodes = cost_of_integrating(self.quantity) if at.integrated else 1
        budget = _MOST_VALUES // (len(self.points) * len(model.parts) * cost * nodes)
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
            sway = (
                np.nan_to_num(sway / (sway @ shares)[:, None]).mean(axis=0)
                + _EVEN_SWAY / shares.sum()
            )
        picked, times = _even_picks(shares * sway, keys, most)
        some, weights = kinds.take(picked), times / sway[picked]
        # In every draw, they get the same mean predictor as all the rows.
        fixed = set(self.still).difference(at.integrated, (each.label for each in model.nonlinear))
        shift = at.mean(kinds, fixed, shares * sway) - at.mean(some, fixed, times)
        shift = np.pad(shift, [(0, len(levels) - len(shift)), (0, 0), (0, 0)])
        rough = self._weighted(at, some, weights, shift)
        fine = self._weighted(one, kinds, shares, np.zeros(1))
        return self.quantity.moved(rough[..., :-1], rough[..., -1:], fine)

    def _of(self, at: Evaluator, rows: Table, sums: Array) -> Array:
        """Map what `Evaluator.each` gives to the quantity."""
        quantity = self.quantity.at(at.hyperparameters, rows)
        if len(sums) == len(quantity.model.parts):
            return quantity.of(sums)
        return population_mean(quantity, *np.split(sums, 2))

    def _sway(self, one: Evaluator, rows: Table, levels: Array) -> Array:
        """Return how fast the quantity moves with the predictors, shape (a few points, rows)."""
        found = []
        for place in np.linspace(0, len(self.points) - 1, _SWAY_POINTS).astype(int):
            own = levels + one.each(crossed(self.points.take(np.r_[place]), rows), self.moving)
            found.append(
                np.abs(self._of(one, rows, own + _SWAY_STEP) - self._of(one, rows, own)).sum((0, 2))
            )
        return np.array(found)

    def _weighted(self, at: Evaluator, rows: Table, weights: Array, shift: Array) -> Array:
        shares, steps = weights / weights.sum(), slices(len(self.points), _POINTS_AT_ONCE)
        alike = [] if self.shared else [at.each(self.points.take(s), self.moving) for s in steps]

        def run(block: slice) -> Array:
            own, means = rows.take(block), []
            base = at.each(own, self.still) + shift
            for i, part in enumerate(steps):
                points = self.points.take(part)
                added = alike[i] if alike else at.each(crossed(points, own), self.moving)
                added = added.reshape(len(base), part.stop - part.start, -1, base.shape[2])
                means += [shares[block] @ self._of(at, own, base + x) for x in added.swapaxes(0, 1)]
            return np.stack(means, axis=1)

        size = max(
            _FEWEST_TASK_ROWS,
            min(_TASK_VALUES // at.latent.shape[1], at.block // (1 if alike else 2)),
        )
        return reduce(np.add, in_parallel(run, slices(len(rows), size), "Averaging"))


def _even_picks(weights: Array, keys: list[Array], count: int) -> tuple[Array, Array]:
    """Step evenly by weight along a Z-order curve through the ranks of `keys`.

    Returns the rows that are met, and how often.
    """
    keys, code = keys[:_CODE_BITS], np.zeros(len(weights), np.int64)
    bits = min(_KEY_BITS, _CODE_BITS // len(keys))
    ranks = [(np.searchsorted(np.sort(key), key) << bits) // len(key) for key in keys]
    for bit in reversed(range(bits)):
        for rank in ranks:
            code = code << 1 | rank >> bit & 1
    order = np.argsort(code, kind="stable")
    totals = np.cumsum(weights[order])
    steps = np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])
    return np.unique(order[steps], return_counts=True)
