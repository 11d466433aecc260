"""Sums of a model's terms in many draws at once."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.runtime import computing, slices
from bayesfound.data.table import Table
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import IndexedRun
from bayesfound.terms.dictionary import networks_in

_CENTRING_ROWS = 1024
_COPIED_VALUES = 2**24
_BLOCK_VALUES, _FEWEST_BLOCK_ROWS, _LEAST_ROW_COST = 2**20, 16, 256


class Form(NamedTuple):
    """How an effect depends on the latent vector."""

    is_linear: bool
    has_groups: bool  # Whether it reads fitted group effects.
    needs_draws: bool = False  # Whether no derivative gives its sd, as when it draws new effects.
    lacks_moments: bool = False
    is_exponential: bool = False
    reads_parameters: bool = False  # Whether the family's parameters add to its uncertainty.


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Sums of terms at some latent vectors and hyperparameters, the columns of these arrays.

    The `integrated` group terms add their variance over the population, and no fitted effect.
    `unseen` has, by term, a row for each level that training lacked and that is to be drawn.
    """

    model: LatentModel
    latent: Array
    hyperparameters: Array
    is_drawn: Array  # The columns in which a new level gets a draw, and not just its mean.
    seed: int
    integrated: frozenset[str] = frozenset()
    unseen: Mapping[str, Table] = field(default_factory=dict)

    @cached_property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The data columns that each term reads."""
        indexed = (each for each in self.model.indexed if each.label in self.integrated)
        return self.model.terms.reads | {each.label: each.term.variables for each in indexed}

    @property
    def labels_by_draw(self) -> list[str]:
        """The terms that are not linear in the latent vector."""
        return [*(each.label for each in self.model.nonlinear), *self.unseen]

    @property
    def block(self) -> int:
        """How many rows to take at once."""
        draws = self.latent.shape[1] if self.labels_by_draw else 0
        return max(
            _FEWEST_BLOCK_ROWS,
            _BLOCK_VALUES // max(draws, self.model.latent.width, _LEAST_ROW_COST),
        )

    @cached_property
    def central(self) -> Evaluator:
        """One column: the estimate if that leads, or else the draws' centre.

        A network's weights can swap places and so have no centre, and the first draw stands in.
        """
        latent, hyperparameters = self.latent[:, :1], self.hyperparameters[:, :1]
        if self.is_drawn[0] and not self.model.nonlinear:
            latent = self.latent.mean(axis=1, keepdims=True)
            hyperparameters = np.median(self.hyperparameters, axis=1, keepdims=True)
        return self._at(latent, hyperparameters, np.zeros(1, bool))

    def with_central(self, most: int | None = None) -> Evaluator:
        """Return all the columns, or up to `most` of those that are draws, and then `central`."""
        drawn = np.flatnonzero(self.is_drawn)
        kept = slice(None) if most is None else drawn[:: 1 + len(drawn) // most]
        pairs = zip(self._columns, self.central._columns, strict=True)
        return self._at(*(np.concatenate([own[..., kept], one], axis=-1) for own, one in pairs))

    @property
    def _columns(self) -> tuple[Array, Array, Array]:
        return self.latent, self.hyperparameters, self.is_drawn

    def _at(self, latent: Array, hyperparameters: Array, is_drawn: Array) -> Evaluator:
        return replace(self, latent=latent, hyperparameters=hyperparameters, is_drawn=is_drawn)

    @cached_property
    def _by_coordinate(self) -> Array:
        """`latent`, with each effect's draws together in memory if a copy is cheap."""
        return (
            np.ascontiguousarray(self.latent) if self.latent.size <= _COPIED_VALUES else self.latent
        )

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
                    counts = self.model.response.counts(some := rows.spaced(_CENTRING_ROWS))
                    values -= self.pooled(some, own, sparse.csc_array([counts / counts.sum()]))[k]
            elif place := design.positions.get(label):
                level = -predictor.root[0, place] if is_centred else design.origin[place]
                values += level @ layout.to_weights[place] @ self.latent[run]
                values += level @ layout.base_weights[place]
        return values

    def each(self, table: Table, labels: Collection[str]) -> Array:
        """Return the sum of some terms, each about its origin, shape (K, rows, draws).

        If any terms are `integrated`, K more follow: the variances that they add.
        """
        columns = self.model.matrix.only(table, set(labels) - self.integrated)
        values = columns.predictors(self._by_coordinate)
        for k, rows, more in self._by_draw(table, labels):
            values[k, rows] += more
        if not self.integrated:
            return values
        variances = np.zeros_like(values)
        for each in self.model.indexed:
            if each.label in labels and each.label in self.integrated:
                # Without slopes, all the rows have one variance.
                some = table if each.term.variables else table.take(slice(1))
                found = each.term.conditional(some, each.own(self.hyperparameters.T))
                variances[each.predictor] += found.variances.T
        return np.concatenate([values, variances])

    def pooled(self, table: Table, labels: Collection[str], pool: sparse.csc_array) -> Array:
        """Return `pool` @ (those sums), shape (K, pool's rows, draws), without forming them."""
        model, blocks = self.model, slices(len(table), self.block)
        values = np.zeros((len(model.parts), pool.shape[0], self.latent.shape[1]))
        offset = np.zeros(values.shape[:2])
        matrix = sparse.csr_array((offset.size, model.latent.size))
        for block in blocks:
            rows, own = table.take(block), pool[:, block]
            more = model.matrix.only(rows, labels).pooled(own, model.latent.size)
            offset, matrix = offset + more[0], matrix + more[1]
            for k, places, drawn in self._by_draw(rows, labels):
                touched = np.unique(own.indices)
                values[k, touched] += own[:, places].tocsr()[touched] @ drawn
        return values + offset[..., None] + (matrix @ self.latent).reshape(values.shape)

    def _by_draw(self, table: Table, labels: Collection[str]) -> Iterator[tuple[int, Any, Array]]:
        """Yield what fixed columns lack: a predictor, some rows, and their (rows, draws) values."""
        for each in self.model.nonlinear:
            if each.label in labels:
                values = each.values(each.term.inputs(table), self.latent, self.hyperparameters)
                yield each.predictor, slice(None), values
        for run in self.model.indexed:
            is_read = run.label in labels and run.label in self.unseen
            if is_read and len(rows := np.flatnonzero(run.term.codes(table) < 0)):
                if run.term.is_population:
                    yield run.predictor, rows, self._drawn(run, table.take(rows))
                else:
                    keys, drawn = self._paths[run.label]
                    yield (
                        run.predictor,
                        rows,
                        drawn[np.searchsorted(keys, run.term.keys(table)[rows])],
                    )

    def _drawn(self, run: IndexedRun, table: Table) -> Array:
        return run.draw_new(table, self.latent.T, self.hyperparameters.T, self.seed, self.is_drawn)

    @cached_property
    def _paths(self) -> dict[str, tuple[Array, Array]]:
        """Each series' keys and draws at all its new times, which depend on each other."""
        paths = {}
        for run in (run for run in self.model.series if run.label in self.unseen):
            keys, first = np.unique(run.term.keys(table := self.unseen[run.label]), True)
            size = len(keys) * self.latent.shape[1]
            limits.check_array(size, f"Draws of {run.label} at so many new times", "Ask for fewer.")
            paths[run.label] = keys, self._drawn(run, table.take(first))
        return paths
