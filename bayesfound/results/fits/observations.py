"""The training observations one by one, where a row with frequency weight 5 is five of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.data.table import Table
from bayesfound.model.response import Response


@dataclass(frozen=True, eq=False)
class Observations:
    """`rows` gives each observation's training row.

    A fractional weight is split evenly among its ceiling's worth of observations, each of which
    counts for its entry of `shares`. Whole weights have shares of 1.
    """

    rows: Array
    shares: Array
    labels: pd.Index

    @classmethod
    def of(cls, response: Response, table: Table) -> Observations:
        counts = response.counts(table)
        copies = np.ceil(counts).astype(int)
        limits.check_array(
            8 * int(copies.sum()),
            "Listing every observation that the frequency weights stand for",
            "If the weights are not counts, pass them as var_weights.",
        )
        rows = np.repeat(np.arange(len(counts)), copies)
        labels = table.index[rows]
        if not labels.is_unique or labels.nlevels > 1:
            labels = pd.RangeIndex(len(rows))
        elif labels.to_numpy().dtype == object:  # netCDF cannot hold periods or zoned times.
            labels = labels.astype(str)
        return cls(rows, shares_of(response, table)[rows], labels)


def shares_of(response: Response, table: Table) -> Array:
    """Return what the log density of each of a row's observations is multiplied by."""
    counts = response.counts(table)
    return counts / np.ceil(counts) * response.powers(table)
