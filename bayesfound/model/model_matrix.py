"""The map from the latent vector to the predictors of any rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bayesfound.data.table import Table
from bayesfound.linalg.columns import Columns
from bayesfound.model.coordinates import Part
from bayesfound.model.runs import IndexedRun


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """It holds no training rows, so it can be sent to other machines."""

    parts: Sequence[Part]
    indexed: Sequence[IndexedRun]
    omitted: Sequence[str]  # The terms that have no fixed columns.

    def columns(
        self, table: Table, exclude: Collection[str] = (), at_origin: bool = False
    ) -> Columns:
        """Return the predictors of complete rows. A level that training lacked adds 0."""
        exclude = [*exclude, *self.omitted]
        offset, dense, indexed = np.empty((len(table), len(self.parts))), [], []
        nothing = np.zeros((len(table), 0), int), np.zeros((len(table), 0))
        for k, (predictor, layout, _) in enumerate(self.parts):
            design, omitted = predictor.design, predictor.own(exclude)
            columns = design.columns(table, omitted, at_origin)
            offset[:, k] = design.offset(table, omitted) + design.remainder(table, omitted)
            if len(based := np.flatnonzero(layout.base_weights)):
                offset[:, k] += columns[:, based] @ layout.base_weights[based]
            dense.append(columns @ layout.to_weights)
            own = (t for t in self.indexed if t.predictor == k and t.label not in exclude)
            pairs = zip(nothing, *(each.design(table) for each in own), strict=True)
            indexed.append([np.hstack(arrays) for arrays in pairs])
        return Columns(offset, tuple(dense), *zip(*indexed, strict=True))

    def only(self, table: Table, labels: Collection[str]) -> Columns:
        """Return some terms' columns about the origin. Those of all the terms add up to η."""
        every = {each.named(label) for each, _, _ in self.parts for label in each.design.labels}
        return self.columns(table, every.difference(labels), at_origin=True)

    def blank(self, rows: int) -> Columns:
        """Return rows whose predictors are all zero."""
        dense = tuple(np.zeros((rows, layout.size)) for _, layout, _ in self.parts)
        places, values = ((np.zeros((rows, 0), kind),) * len(dense) for kind in (int, float))
        return Columns(np.zeros((rows, len(dense))), dense, places, values)
